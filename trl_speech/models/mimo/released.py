"""The authors' layout: a Qwen2 checkpoint with speech weights beside it, and the audio tokenizer in another."""

import json
import os
import re
import shutil
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from huggingface_hub import save_torch_state_dict, snapshot_download
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig, PreTrainedConfig, Qwen2Config

from ..loading import absolute, weight_files
from .config import PLACEHOLDER, MiMoAudioConfig, MiMoAudioTokenizerConfig

AUDIO_TOKENIZER = "XiaomiMiMo/MiMo-Audio-Tokenizer"
_SUBFOLDER = "audio_tokenizer"
_SETTINGS = ["*.json", "*.txt", "*.jinja"]
_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]
_NAME_IT = f"Give the folder or Hub id of the model's own, such as {AUDIO_TOKENIZER}, as `audio_tokenizer`."
_PROJECTOR = "model.multi_modal_projector."
# How the names of the weights that we use begin, in the release and in our model. The others only speak.
_PREFIXES = {
    "model.": "model.language_model.",
    "lm_head.": "lm_head.",
    "speech_embeddings.": f"{_PROJECTOR}speech_embeddings.",
    "speech_group_downcast.": f"{_PROJECTOR}speech_group_downcast.",
    "input_local_transformer.layers.": f"{_PROJECTOR}layers.",
    "input_local_transformer.norm.": f"{_PROJECTOR}norm.",
}
_TOWER = "model.audio_tower."
_CODEBOOK = re.compile(r"encoder\.quantizer\.vq\.layers\.(\d+)\._codebook\.embed")
# The audio tokenizer's settings that our encoder has only one way of, with the released values.
_FIXED = {
    "encoder_causal": False,
    "encoder_attn_window_size": [-1, -1],
    "kernel_size": 3,
    "stride_size": 2,
    "avg_pooler": 2,
    "activation_function": "gelu",
    "ln_type": "LayerNorm",
    "position_embedding_type": "rope",
    "rope_type": "default",
}


@dataclass(frozen=True)
class Release:
    """The two checkpoints, each a folder or a Hub id, and the options with which to reach the Hub."""

    model: str
    audio_tokenizer: str
    hub: dict[str, Any]

    @classmethod
    def find(cls, model: str | os.PathLike[str], audio_tokenizer: Any, hub: dict[str, Any]) -> "Release":
        """By default the audio tokenizer is the one in the model's folder, or beside it, or else on the Hub."""
        if audio_tokenizer is None:
            folder = _folder(os.fspath(model), hub, [f"{_SUBFOLDER}/*"])
            nearby = [folder / _SUBFOLDER, folder.parent / Path(AUDIO_TOKENIZER).name, folder.parent / "tokenizer"]
            audio_tokenizer = next(filter(_is_audio_tokenizer, nearby), AUDIO_TOKENIZER)
        return cls(absolute(model), absolute(audio_tokenizer), hub)

    def configs(self) -> tuple[MiMoAudioConfig, GenerationConfig]:
        folder = _folder(self.model, self.hub, _SETTINGS)
        settings, tokenizer = _settings(folder), AutoTokenizer.from_pretrained(folder)
        if PLACEHOLDER not in tokenizer.get_added_vocab():
            raise ValueError(f"The text tokenizer of {self.model} lacks {PLACEHOLDER}, which stands for audio.")
        sizes = [int(size) for size in str(settings.get("speech_vocab_size", "1025-1025" + "-129" * 6)).split("-")]
        sizes = sizes * settings.get("audio_channels", 8) if len(sizes) == 1 else sizes
        audio = self._audio_config()
        if [size + 1 for size in audio.codebook_size[: len(sizes)]] != sizes:  # each table has an entry for no sound
            raise ValueError(f"The codebooks of {self.audio_tokenizer} do not fit {self.model}. {_NAME_IT}")
        config = MiMoAudioConfig(
            text_config=Qwen2Config.from_dict(settings),
            audio_config=audio,
            audio_token_id=tokenizer.convert_tokens_to_ids(PLACEHOLDER),
            speech_vocab_sizes=sizes,
            input_local_dim=settings.get("input_local_dim") or settings.get("local_dim", 1024),
            input_full_attention=bool(settings.get("input_full_attention")),
            audio_tokenizer=self.audio_tokenizer,
            full_checkpoint=self.model,
            dtype=settings.get("dtype") or settings.get("torch_dtype"),
            **{
                name: settings[name]
                for name in ("group_size", "input_local_layers", "local_attn_heads")
                if name in settings
            },
        )
        stops = list(dict.fromkeys([tokenizer.convert_tokens_to_ids("<|im_end|>"), tokenizer.eos_token_id]))
        return config, GenerationConfig(eos_token_id=stops, pad_token_id=tokenizer.pad_token_id)

    def weights(self, codebooks: int) -> dict[str, Tensor]:
        """Those that hear and write, under our names. They stay on the disk until they are read."""
        released = _tensors(_folder(self.model, self.hub, _WEIGHTS))
        weights = {ours: tensor for name, tensor in released.items() if (ours := _our_name(name))}
        return weights | self._tower_weights(codebooks)

    def export(self, model: Any, folder: Path) -> None:
        """Write `model` in this layout. Every weight and setting that it does not hold is copied as it was."""
        source = _folder(self.model, self.hub, _SETTINGS + _WEIGHTS)
        released, trained = _tensors(source), model.state_dict()
        names = {ours: name for name in released if (ours := _our_name(name))}
        tower = self._tower_weights(len(model.config.speech_vocab_sizes))
        for ours, tensor in trained.items():
            if ours in names and released[names[ours]].shape == tensor.shape:
                released[names[ours]] = tensor
            elif not ours.startswith(_TOWER):
                raise ValueError(
                    f"The trained model does not fit {self.model}: {ours} differs in name or shape. Name the "
                    "checkpoint that training started from with `full_checkpoint`."
                )
            elif ours not in tower or not _same_in_bf16(tower[ours], tensor):
                raise ValueError(
                    f"The model was trained with another audio tokenizer than {self.audio_tokenizer}. {_NAME_IT}"
                )
        # The authors' code needs transformers 4, which cannot read the tokenizer files that transformers 5 writes.
        _copy(source, folder, _SETTINGS, but="model.safetensors.index.json")
        _copy(self._tokenizer_folder(), folder / _SUBFOLDER, _SETTINGS + _WEIGHTS)
        save_torch_state_dict(released, folder, max_shard_size="5GB")
        settings = _settings(source)
        settings |= dict.fromkeys(
            settings.keys() & {"dtype"} | {"torch_dtype"}, str(model.dtype).removeprefix("torch.")
        )
        (folder / "config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")

    def _tokenizer_folder(self, patterns: list[str] = _SETTINGS + _WEIGHTS) -> Path:
        try:
            folder = _folder(self.audio_tokenizer, {**self.hub, "revision": None}, patterns)
        except (OSError, ValueError) as error:
            raise OSError(
                f"MiMo-Audio's audio tokenizer was not found at {self.audio_tokenizer}. {_NAME_IT}"
            ) from error
        if not _is_audio_tokenizer(folder):
            raise ValueError(f"{self.audio_tokenizer} is not MiMo-Audio's audio tokenizer. {_NAME_IT}")
        return folder

    def _audio_config(self) -> MiMoAudioTokenizerConfig:
        settings = _settings(self._tokenizer_folder(_SETTINGS))
        for name, value in _FIXED.items():
            if settings.get(name, value) != value:
                raise ValueError(f"{self.audio_tokenizer} has {name}={settings[name]}. Only {value} is supported.")
        names = {field.name for field in fields(MiMoAudioTokenizerConfig)} & settings.keys()
        return MiMoAudioTokenizerConfig(**{name: settings[name] for name in names})

    def _tower_weights(self, codebooks: int) -> dict[str, Tensor]:
        weights = {}
        for name, tensor in _tensors(self._tokenizer_folder()).items():
            if (codebook := _CODEBOOK.fullmatch(name)) and int(codebook[1]) < codebooks:
                weights[f"{_TOWER}codebooks.{codebook[1]}.weight"] = tensor
            elif name.startswith("encoder.") and not name.startswith("encoder.quantizer."):
                weights[_TOWER + name.removeprefix("encoder.")] = tensor
        return weights


def is_released(path: str | os.PathLike[str], hub: dict[str, Any]) -> bool:
    return PreTrainedConfig.get_config_dict(path, **hub)[0].get("model_type") != MiMoAudioConfig.model_type


def _our_name(name: str) -> str | None:
    return next((new + name.removeprefix(old) for old, new in _PREFIXES.items() if name.startswith(old)), None)


def _folder(source: str, hub: dict[str, Any], patterns: list[str]) -> Path:
    if os.path.isdir(source):
        return Path(source).absolute()
    if os.path.isabs(source):
        raise FileNotFoundError(f"{source} is not there. If it has moved, give its place as `full_checkpoint`.")
    return Path(snapshot_download(source, allow_patterns=["config.json", *patterns], **hub))


def _settings(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "config.json").read_bytes())


def _is_audio_tokenizer(folder: Path) -> bool:
    return (folder / "config.json").exists() and "codebook_size" in _settings(folder)


def _tensors(folder: Path) -> dict[str, Tensor]:
    if not (files := weight_files(folder)):
        raise FileNotFoundError(f"{folder} has no model.safetensors, and no index of its shards.")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def _same_in_bf16(one: Tensor, other: Tensor) -> bool:
    """A model that was tuned in half precision holds its encoder rounded."""
    return one.shape == other.shape and one.float().allclose(other.float(), rtol=2**-7, atol=1e-4)


def _copy(source: Path, target: Path, patterns: list[str], but: str = "") -> None:
    target.mkdir(parents=True, exist_ok=True)
    for file in (file for pattern in patterns for file in source.glob(pattern) if file.name != but):
        shutil.copyfile(file, target / file.name)
