"""A trained model as a whole checkpoint that stock transformers loads, or for MiMo-Audio its authors' code."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from peft import PeftModel
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForMultimodalLM

from .loading import FULL_CHECKPOINT, load_family, load_model, stop_token_ids, weight_files
from .mimo import MiMoAudio
from .mimo.released import Release

_INDEX = "model.safetensors.index.json"
_BESIDE_WEIGHTS = ("generation_config.json", "spk_dict.pt")  # Qwen2.5-Omni does not load without its speakers


def export_model(
    model: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    full_checkpoint: str | os.PathLike[str] | None = None,
    thinker_only: bool = False,
    dtype: str = "float32",
    audio_tokenizer: str | os.PathLike[str] | None = None,
) -> Path:
    """Merge an adapter into its base model, and put back the weights that only speak. Returns the folder.

    Args:
        model: a trainer's output folder or a Hub id: an adapter, or a tuned checkpoint.
        output_dir: a new or empty folder. It appears only once it is whole.
        full_checkpoint: the Omni or MiMo-Audio checkpoint to take those from. By default, where training started.
        thinker_only: leave an Omni thinker without its talker.
        dtype: of the exported weights. `bfloat16` halves their size, but rounds away the smallest updates.
        audio_tokenizer: MiMo-Audio's, if it is no longer where training found it.
    """
    output = Path(output_dir).expanduser().resolve()
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise FileExistsError(f"{output} already exists, and export never overwrites. Choose a new folder.")
    if dtype not in ("float32", "bfloat16", "float16"):
        raise ValueError(f"`dtype` must be float32, bfloat16 or float16, not {dtype!r}.")
    if thinker_only and full_checkpoint is not None:
        raise ValueError("`thinker_only` leaves out the talker that `full_checkpoint` would supply. Give one of them.")

    named: dict[str, Any] = {} if audio_tokenizer is None else {"audio_tokenizer": audio_tokenizer}
    trained = load_model(model, dtype=dtype, device_map=None, **named)
    family = load_family(trained, source=os.fspath(model))
    if isinstance(trained, PeftModel):
        trained = trained.merge_and_unload(safe_merge=True)
    is_thinker = trained.config.model_type.endswith("_thinker")
    is_mimo = isinstance(family, MiMoAudio)
    if full_checkpoint is not None and not (is_thinker or is_mimo):
        raise ValueError(
            f"`full_checkpoint` is for an Omni thinker or MiMo-Audio, but {model} is {trained.config.model_type!r}."
        )
    full_checkpoint = full_checkpoint or getattr(trained.config, FULL_CHECKPOINT, None)
    if is_thinker and not thinker_only and full_checkpoint is None:
        raise ValueError(
            f"{model} does not say which Omni checkpoint its thinker came from. Name it with `full_checkpoint`, "
            "or set `thinker_only`."
        )

    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{output.name}.", dir=output.parent) as staging:
        folder = Path(staging, "model")
        if full_checkpoint is None or thinker_only:
            trained.generation_config.eos_token_id = stop_token_ids(trained, family)  # a thinker may name none
            trained.save_pretrained(folder)
            family.processor.save_pretrained(folder)
        elif is_mimo:
            Release.find(full_checkpoint, trained.config.audio_tokenizer, {}).export(trained, folder)
        else:
            _save_with_talker(trained, os.fspath(full_checkpoint), folder, dtype)
            family.processor.save_pretrained(folder)
        folder.rename(output)  # fails if something has been put there since
    return output


def _save_with_talker(thinker: Any, source: str, folder: Path, dtype: str) -> None:
    """The talker is copied tensor by tensor and never built, so it keeps its own bits and dtypes."""
    if os.path.isabs(source) and not os.path.isdir(source):
        raise FileNotFoundError(f"The talker is in {source}, which is not there. Give its place as `full_checkpoint`.")
    config = AutoConfig.from_pretrained(source, enable_audio_output=False)
    if f"{config.model_type}_thinker" != thinker.config.model_type:
        raise ValueError(
            f"{source} is {config.model_type!r}, which is not the full model of a {thinker.config.model_type!r}. "
            "Name the released checkpoint with `full_checkpoint`."
        )
    with torch.device("meta"):
        full = AutoModelForMultimodalLM.from_config(config)
    ours, theirs = ({(k, v.shape) for k, v in part.state_dict().items()} for part in (thinker, full.thinker))
    if unmatched := sorted({name for name, _ in ours ^ theirs}):
        raise ValueError(
            f"The trained thinker does not fit {source}: {len(unmatched)} tensors differ in name or shape, such as "
            f"{unmatched[0]}. Name the checkpoint that training started from with `full_checkpoint`."
        )
    full.thinker.load_state_dict(thinker.state_dict(), assign=True)
    full.save_pretrained(folder, max_shard_size="5GB")

    patterns = ["config.json", "model*.safetensors", _INDEX, *_BESIDE_WEIGHTS]
    released = Path(source if os.path.isdir(source) else snapshot_download(source, allow_patterns=patterns))
    _add_talker(released, folder)
    for name in _BESIDE_WEIGHTS:
        if (released / name).exists():
            shutil.copyfile(released / name, folder / name)
    settings = json.loads((released / "config.json").read_text(encoding="utf-8"))
    _set_dtype(settings["thinker_config"], dtype)
    settings.pop("torch_dtype", None)
    (folder / "config.json").write_text(json.dumps({**settings, "dtype": dtype}, indent=2), encoding="utf-8")


def _add_talker(released: Path, folder: Path) -> None:
    talker: dict[str, torch.Tensor] = {}
    for shard in weight_files(released):
        with safe_open(shard, "pt") as tensors:
            talker |= {k: tensors.get_tensor(k) for k in tensors.offset_keys() if not k.startswith("thinker.")}
    if not talker:  # Qwen3-Omni's Thinking and Captioner releases have none
        return
    # A file named model.safetensors would be read in place of the index.
    shards = [path.rename(folder / path.name.replace("model.", "model-thinker.")) for path in weight_files(folder)]
    shards.append(folder / "model-talker.safetensors")
    save_file(talker, shards[-1], metadata={"format": "pt"})
    homes: dict[str, str] = {}
    for shard in shards:
        with safe_open(shard, "pt") as tensors:
            homes |= dict.fromkeys(tensors.keys(), shard.name)
    index = {"metadata": {"total_size": sum(shard.stat().st_size for shard in shards)}, "weight_map": homes}
    (folder / _INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")


def _set_dtype(settings: dict[str, Any], dtype: str) -> None:
    for name, value in settings.items():
        if name in ("dtype", "torch_dtype"):
            settings[name] = dtype
        elif isinstance(value, dict):
            _set_dtype(value, dtype)
