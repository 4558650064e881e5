"""The flags that say how a model is loaded, and for `eval`, `generate` and `chat`, whether it is served."""

import difflib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..connection import MODEL_KEY
from ..options import as_mapping, option

if TYPE_CHECKING:
    from ..evaluation.sources.models import Source

_MODEL_FLAGS = ("model_name_or_path", "teacher_model_name_or_path", "encoder", "decoder", "asr_model", "check_model")


def check_models(flags: dict[str, Any]) -> None:
    """Refuse a mistyped folder by its flag's name. The Hub, which would be asked next, calls it a bad repository id."""
    for flag in _MODEL_FLAGS:
        is_ours = flag == "model_name_or_path"
        if flags.get(flag) and not (is_ours and flags.get("model_base_url")):
            # Some text models' ids name no owner, as gpt2 does not, but every speech model's has one.
            given, owned = flags[flag], is_ours and not flags.get("asr_model")
            names = [_checked(flag, str(name), owned) for name in (given if isinstance(given, list) else [given])]
            flags[flag] = names if isinstance(given, list) else names[0]


def _checked(flag: str, name: str, owned: bool) -> str:
    if "://" in name:
        raise ValueError(f"--{flag} takes a folder or a Hub id. A server's URL goes in --model_base_url.")
    path = Path(name := os.path.expanduser(name))
    if path.is_file():
        raise ValueError(f"--{flag} is the file {name}. Give the folder that holds the model.")
    if path.is_dir() and not any(path.glob("*config.json")):
        within = [str(config.parent) for config in sorted(path.glob("*/*config.json"))]
        raise ValueError(f"--{flag} is {name}, which holds no model." + (f" Try {within[-1]}." if within else ""))
    is_hub_id = name.count("/") in ((1,) if owned else (0, 1)) and name[0] not in "./" and name[-1] != "/"
    if not path.is_dir() and not is_hub_id:
        close = difflib.get_close_matches(path.name, [each.name for each in path.parent.glob("*/")], n=1)
        advice = f" Did you mean {path.parent / close[0]}?" if close else ""
        raise FileNotFoundError(f"--{flag} is {name}, which is neither a folder nor a Hub id like org/model.{advice}")
    return name


@dataclass
class FamilyArguments:
    """What some families of models need. Every command that loads a model has these."""

    _argument_group_name = "the model"

    model_family: str | None = option(None, "Your own subclass of `Family`, as a .py file or a dotted import path.")
    audio_tokenizer: str | None = option(
        None, "MiMo-Audio's audio tokenizer, as a folder or Hub id. By default the model's own, or the released one."
    )

    def __post_init__(self) -> None:
        if self.model_family:
            from ..models import import_family

            import_family(self.model_family)

    def loading(self) -> dict[str, Any]:
        """The keywords for `from_pretrained`."""
        return {"audio_tokenizer": self.audio_tokenizer} if self.audio_tokenizer else {}


@dataclass
class ModelArguments(FamilyArguments):
    """What answers: a local model, a served one or a cascade."""

    model_revision: str | None = option(None, "The checkpoint's branch, tag or commit.")
    dtype: str | None = option(None, "By default the checkpoint's on a GPU, and float32 on a CPU.")
    chat_template_kwargs: str | None = option(None, "A JSON object for the chat template.")
    truncate_audio: bool = option(False, "Cut clips at the model's limit, in place of refusing them.")
    model_base_url: str | None = option(None, "An OpenAI-compatible server that takes `input_audio`.")
    model_api_key_env: str = option(MODEL_KEY, "The name of the variable that holds that server's key.")
    model_extra_body: str | None = option(None, "A JSON object of further fields for each request to that server.")
    asr_model: str | None = option(None, "Make a cascade: this Whisper transcribes, and the model reads the words.")
    asr_language: str = option("en", "The language that the cascade hears.")

    def load(self, name: str, batch_size: int) -> "Source":
        """The checkpoint, adapter or served model of that name."""
        from ..evaluation.sources.cascade import Cascade, TextModel
        from ..evaluation.sources.models import Endpoint, LocalModel

        loading = {key: value for key, value in [("dtype", self.dtype), ("revision", self.model_revision)] if value}
        if not (self.model_base_url or self.asr_model):
            template = as_mapping(self.chat_template_kwargs, "--chat_template_kwargs")
            loading |= self.loading()
            return LocalModel(name, truncate_audio=self.truncate_audio, chat_template_kwargs=template, **loading)
        if self.chat_template_kwargs:
            raise ValueError("--chat_template_kwargs is for a local speech model. A server takes --model_extra_body.")
        if not self.model_base_url:
            return Cascade(TextModel(name, **loading), str(self.asr_model), self.asr_language)
        options: dict[str, Any] = {
            "extra_body": as_mapping(self.model_extra_body, "--model_extra_body"),
            "max_concurrency": batch_size,
        }
        server = Endpoint(self.model_base_url, name, api_key_env=self.model_api_key_env, **options)
        return Cascade(server, self.asr_model, self.asr_language) if self.asr_model else server
