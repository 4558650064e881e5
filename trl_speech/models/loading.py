"""Load a speech model or an adapter, and its processor."""

import copy
import inspect
import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model_state_dict, load_peft_weights
from safetensors import SafetensorError, safe_open
from transformers import MODEL_MAPPING, AutoConfig, BitsAndBytesConfig, PreTrainedTokenizerBase
from transformers.core_model_loading import revert_weight_conversion
from transformers.distributed.fsdp import is_fsdp_enabled
from transformers.distributed.utils import is_local_dist_rank_0
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.utils import cached_file, find_adapter_config_file
from trl.trainer.utils import create_model_from_path

from .attention import plan_obstacle
from .family import Family, backbone_of
from .fingerprint import FINGERPRINT_FILE, changed_weight, fingerprint, read_fingerprint
from .registry import family_of, find_family
from .shipped import load_shipped_adapter

FULL_CHECKPOINT = "full_checkpoint"
"""The entry of an Omni thinker's config that names the checkpoint it came from, where export finds the talker."""
_HUB_KEYS = ("revision", "token", "cache_dir", "local_files_only")


def load_model(path: str | os.PathLike[str], *, trainable: bool = False, **kwargs: Any) -> Any:
    """A checkpoint, or an adapter on its base model. `kwargs` go to `from_pretrained`."""
    path = absolute(path)
    hub = hub_options(kwargs)
    if not is_adapter(path, **hub):
        stored = AutoConfig.from_pretrained(path, **hub)
        family = family_of(stored)
        takes = inspect.signature(family.model_class(stored).from_pretrained).parameters
        if "audio_tokenizer" in kwargs and "audio_tokenizer" not in takes:
            raise ValueError(f"`audio_tokenizer` is for MiMo-Audio, and {path} is {stored.model_type!r}. Leave it out.")
        # Import the decoder's class now. ZeRO-3's loader breaks, for the next model, a class first imported within it.
        MODEL_MAPPING.get(type(stored.get_text_config()), None)
        if isinstance(kwargs.get("quantization_config"), BitsAndBytesConfig):
            kwargs["quantization_config"] = _decoder_only(kwargs["quantization_config"], family)
        try:
            model, report = create_model_from_path(path, family.model_class(stored), output_loading_info=True, **kwargs)
        except SafetensorError as error:
            raise ValueError(
                f"The weights in {path} cannot be read ({error}). Download them again, or run `git lfs pull`."
            ) from error
        if lacking := sorted(report["missing_keys"]):
            raise ValueError(f"{path} lacks {len(lacking)} of the model's weights, such as {lacking[0]}.")
        load_shipped_adapter(model, family, path, hub)
        if is_deepspeed_zero3_enabled():
            # Saving would undo every renaming that ZeRO-3's loader knows, used or not, and write keys that never load.
            model._weight_conversions = []
        if hasattr(stored, "thinker_config"):
            setattr(model.config, FULL_CHECKPOINT, path)
        return model

    config = PeftConfig.from_pretrained(path, **hub)
    _check_adapter_folder(path, config.base_model_name_or_path)
    try:
        base = load_model(
            config.base_model_name_or_path, **{**_recorded_options(path, hub), **kwargs, "revision": config.revision}
        )
    except OSError as error:
        raise OSError(f"{_lost_base(path, config.base_model_name_or_path)} Loading it said: {error}") from error
    recorded = read_fingerprint(path, **hub)
    has_weights = is_local_dist_rank_0() or not is_fsdp_enabled()  # FSDP fills the other processes' models later
    if recorded and has_weights and (weight := changed_weight(recorded, fingerprint(base))):
        raise ValueError(
            f"The adapter {path} was trained on other weights than {config.base_model_name_or_path} now holds: "
            f"{weight} differs. Set `base_model_name_or_path` in its adapter_config.json to the model that it was "
            f"trained on. To use it on these weights all the same, delete its {FINGERPRINT_FILE}."
        )
    model = PeftModel.from_pretrained(base, path, is_trainable=trainable, **hub)
    # PEFT only warns of a tensor that it finds no weights for, and says nothing of weights that it finds no place for.
    expected = set(get_peft_model_state_dict(model, save_embedding_layers=False))
    saved = set(load_peft_weights(path, device="cpu", **hub))
    missing, unused = expected - saved, saved - expected - set(model.state_dict())
    if missing or unused:
        raise ValueError(
            f"The adapter {path} does not fit {config.base_model_name_or_path}: {len(missing)} of the tensors that it "
            f"should hold are missing and {len(unused)} that it holds match nothing, such as {min(unused or missing)}. "
            "It was saved from another model or layout."
        )
    return model


def is_adapter(path: str, **hub: Any) -> bool:
    """Whether this is an adapter, and not a whole model, which may ship a speech LoRA beside its weights."""
    if find_adapter_config_file(path, **hub) is None:
        return False
    if not cached_file(path, "config.json", _raise_exceptions_for_missing_entries=False, **hub):
        return True
    config = AutoConfig.from_pretrained(path, **hub)
    family = find_family(config)
    return not (family and family.shipped_adapter == "" and getattr(config, "has_lora_adapter", False))


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those of a model's loading options that say where its other files are, and how to reach them."""
    return {key: options[key] for key in _HUB_KEYS if key in options}


def keep_training_layout(model: Any) -> None:
    """Keep 4-bit weights in the layout that has a backward pass.

    On a CPU with AVX-512 bf16, bitsandbytes repacks a layer for inference the first time that it runs in eval mode, as
    it does whenever we sample. Its state dict undoes that, for a model that has generated before it came to us.
    """
    for layer in model.modules():
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            layer.support_avx512bf16_for_cpu = False
            layer.state_dict()


def restore_weights(model: Any, folder: str) -> None:
    """Put a checkpoint's weights back into the model that it was saved from, one at a time and each in its own dtype.

    `save_pretrained` writes the released names and layouts, which `load_state_dict` would skip with only a warning.
    """
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(shard, "pt")) for shard in weight_files(Path(folder))]
        homes = {key: file for file in files for key in file.offset_keys()}
        weights, restored = model.state_dict(), set()
        for name, weight in weights.items():
            # Numbering the elements shows where the saved layout puts each. Most weights are only renamed.
            stand_in = torch.empty_like(weight, device="meta")
            places = {name: stand_in} if name in homes else revert_weight_conversion(model, {name: stand_in})
            if not places.keys() <= homes.keys():
                continue
            if [part is stand_in for part in places.values()] == [True]:
                weight.copy_(homes[min(places)].get_tensor(min(places)))
            else:
                numbered = torch.arange(weight.numel(), device=weight.device).view(weight.shape)
                for key, place in revert_weight_conversion(model, {name: numbered}).items():
                    weight.view(-1)[place] = homes[key].get_tensor(key).to(weight)
            restored.add(weight.data_ptr())  # tied weights are saved once
    if lacking := [name for name, weight in weights.items() if weight.data_ptr() not in restored]:
        raise ValueError(f"{folder} lacks {len(lacking)} of the model's weights, such as {lacking[0]}.")


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the weights of the whole model in this folder. None, if it holds no such model."""
    if (single := folder / "model.safetensors").exists():
        return [single]
    if not (index := folder / "model.safetensors.index.json").exists():
        return []
    return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]


def load_family(
    model: Any,
    processor: Any = None,
    source: str | None = None,
    template_kwargs: dict[str, Any] | None = None,
    **hub: Any,
) -> Family:
    """The model's adapter. With no `processor`, or only a tokenizer, the rest comes from `source` or the model's."""
    family = family_of(model.config)
    if processor is None or isinstance(processor, PreTrainedTokenizerBase):
        path = source if source is not None and _has_processor(source, **hub) else model.config._name_or_path
        if not path:
            raise ValueError("The model was not loaded from a checkpoint, so pass its processor too.")
        tokenizer, processor = processor, family.load_processor(path, **hub)
        if tokenizer is not None:
            processor.tokenizer = tokenizer
    made = family.for_model(base_of(model), processor, template_kwargs)
    made.slow_path = plan_obstacle(made.decoder(backbone_of(base_of(model))))
    return made


def base_of(model: Any) -> Any:
    """The transformers model under a PEFT wrapper."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def stop_token_ids(model: Any, family: Family) -> list[int]:
    """Every token that ends a reply. Some checkpoints name none, or not the one that their template uses."""
    named = model.generation_config.eos_token_id
    ids = [family.processor.tokenizer.eos_token_id, *(named if isinstance(named, list) else [named])]
    ids, size = [*ids, *family.chat.end_of_turn_ids()], model.config.get_text_config().vocab_size
    return list(dict.fromkeys(index for index in ids if index is not None and index < size))


def _recorded_options(path: str, hub: dict[str, Any]) -> dict[str, Any]:
    """The audio tokenizer that an adapter was trained with, if it has one and that is still there."""
    file = cached_file(path, "processor_config.json", _raise_exceptions_for_missing_entries=False, **hub)
    place = json.loads(Path(file).read_bytes()).get("codec_path") if file else None
    return {"audio_tokenizer": place} if place and (os.path.isdir(place) or not os.path.isabs(place)) else {}


def _check_adapter_folder(path: str, base: str | None) -> None:
    if not base or (os.path.isabs(base) and not os.path.isdir(base)):
        raise FileNotFoundError(_lost_base(path, base))
    if os.path.realpath(base) == os.path.realpath(path):
        raise ValueError(
            f"{path} holds both an adapter and its base model, and they cannot be loaded from one folder. Move the "
            "adapter_* files to a new folder, and load that."
        )
    saved_at = [file.stat().st_mtime for file in Path(path).glob("adapter_model.*")]
    if saved_at and any(file.stat().st_mtime > max(saved_at) for file in weight_files(Path(path))):
        raise ValueError(
            f"{path} holds a whole model and also an older adapter, so two runs were saved there. Move the adapter_* "
            "files to a folder of their own, and load the one that you mean."
        )


def _lost_base(path: str, base: str | None) -> str:
    return (
        f"The adapter {path} needs its base model, which was not found at {base!r}. If the model has moved, set "
        "`base_model_name_or_path` in the adapter's adapter_config.json to its new folder or Hub id."
    )


def _has_processor(path: str, **hub: Any) -> bool:
    names = ("processor_config.json", "preprocessor_config.json")
    return any(cached_file(path, name, _raise_exceptions_for_missing_entries=False, **hub) for name in names)


def _decoder_only(quantization: Any, family: type[Family]) -> Any:
    """The encoder and projector are small and may train, and the head's weight is read directly: none is quantised."""
    quantization = copy.deepcopy(quantization)
    whole = [*(f"model.{part}" for part in (*family.encoders, *family.projector)), "lm_head"]
    quantization.llm_int8_skip_modules = [*(quantization.llm_int8_skip_modules or []), *whole]
    return quantization


def absolute(path: str | os.PathLike[str]) -> str:
    """An adapter records its base model's path, which should hold from any working directory."""
    return os.path.abspath(path) if os.path.isdir(path) else os.fspath(path)
