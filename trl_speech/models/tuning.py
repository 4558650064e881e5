"""Which of a speech model's weights train, and how to get back the ones that training began with."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from peft.utils.integrations import gather_params_ctx
from peft.utils.other import set_additional_trainable_modules
from torch import nn
from trl.trainer.utils import use_adapter

from .family import Family
from .loading import base_of

START_ADAPTER = "ref"
"""TRL's name for a frozen copy of the adapter that training began with."""


def scoped_peft_config(config: Any, model: Any, family: Family, encoder: bool, projector: bool) -> Any:
    """A copy of `config` that adapts the language model, and the audio encoder only if `encoder`.

    With `projector`, the projector trains in full and is saved with the adapter.
    """
    if config.is_prompt_learning or not hasattr(config, "exclude_modules"):
        raise ValueError(f"`peft_config` of type {config.peft_type} cannot be used with audio. Use `LoraConfig`.")
    config = copy.deepcopy(config)
    scopes = {"language_model": model.model.language_model.layers}
    if encoder:
        scopes["audio_tower"] = model.model.audio_tower.layers
    if config.target_modules is None and not getattr(config, "target_parameters", None):
        config.target_modules = {"q_proj", "v_proj"}  # PEFT's default for these decoders on their own
    if config.target_modules in ("all-linear", {"all-linear"}):
        linear = {
            n.rpartition(".")[2] for s in scopes.values() for n, m in s.named_modules() if isinstance(m, nn.Linear)
        }
        config.target_modules = rf".*({'|'.join(scopes)})\.layers\..*\.({'|'.join(sorted(linear))})"

    others = [name for name, _ in model.model.named_children() if name not in scopes]
    excluded = [rf"(.*\.)?{re.escape(name)}(\..*)?" for name in dict.fromkeys([*others, *family.projector])]
    own = config.exclude_modules or []
    excluded += [own] if isinstance(own, str) else [rf"(.*\.)?{re.escape(name)}" for name in own]
    config.exclude_modules = "|".join(f"(?:{pattern})" for pattern in excluded)
    if projector:
        config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or []), *family.projector]))
    return config


def add_projector(model: Any, family: Family) -> None:
    """Make the projector part of an adapter that was made without it."""
    config = model.active_peft_config
    if not set(family.projector) <= set(config.modules_to_save or []):
        config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or []), *family.projector]))
        set_additional_trainable_modules(base_of(model), config, model.config, model.active_adapter)


def frozen_parameters(model: Any, family: Family, encoder: bool, projector: bool) -> list[str]:
    """The names, under the backbone, of the parameters that must not train. A vision tower never does."""
    backbone = base_of(model).model
    free = ("language_model.", *(f"{name}." for name in family.projector if projector))
    # Whisper's position table is a fixed sinusoid, but comes out of `from_pretrained` trainable.
    in_encoder = {
        k: v for k, v in family.encoder_parameters(backbone).items() if encoder and "embed_positions" not in k
    }
    if encoder and not any(parameter.requires_grad for parameter in in_encoder.values()):
        raise ValueError(
            "`train_audio_encoder=True`, but nothing in the encoder can train. Give `target_modules` a name that the "
            'encoder has too, or "all-linear". To extend a trained adapter, merge it first with `trl-speech export`.'
        )
    return [name for name, _ in backbone.named_parameters() if not name.startswith(free) and name not in in_encoder]


def encoder_is_fixed(model: Any, family: Family) -> bool:
    """Whether the encoder gives the same output throughout training, with any adapter on or off."""
    backbone = base_of(model).model
    projector = {part for module in family.projector_modules(backbone) for part in module.modules()}
    adapted = any(
        isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper) and module not in projector
        for module in backbone.audio_tower.modules()
    )
    return not adapted and not any(p.requires_grad for p in family.encoder_parameters(backbone).values())


def has_dropout(model: Any, encoder: bool) -> bool:
    """Whether a forward in training mode is random. The audio encoder's settings count only if `encoder`."""
    backbone = base_of(model).model
    parts = [backbone.language_model, backbone.audio_tower] if encoder else [backbone.language_model]
    rates = [rate for part in parts for name, rate in part.config.to_dict().items() if name.endswith("dropout")]
    return any(rates) or any(isinstance(module, nn.Dropout) and module.p for module in model.modules())


def only_adapter_trains(model: Any) -> bool:
    """Whether switching the adapter is enough to get the starting weights back."""
    trainable = (name for name, parameter in model.named_parameters() if parameter.requires_grad)
    return isinstance(model, PeftModel) and all(model.active_adapter in name.split(".") for name in trainable)


def keep_start_adapter(model: Any) -> None:
    """Keep a frozen copy of the adapter as it is now."""
    config = copy.copy(model.active_peft_config)
    if hasattr(config, "init_lora_weights"):
        config.init_lora_weights = True  # other initialisers rewrite the base weights
    with keeping_trainable(model):
        model.add_adapter(START_ADAPTER, config)
    fill_start_adapter(model)


def fill_start_adapter(model: Any) -> None:
    """Copy the active adapter's weights into the frozen one, also where ZeRO-3 has sharded them."""
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        if START_ADAPTER in name.split("."):
            source = parameters[".".join(model.active_adapter if p == START_ADAPTER else p for p in name.split("."))]
            with gather_params_ctx([source, parameter]):
                parameter.requires_grad_(False).data = parameter.data.to(source.dtype).copy_(source.data)


@contextmanager
def whole_adapters(model: Any) -> Iterator[None]:
    """Mark every adapter weight trainable for a while. ZeRO-3 saves no others, and an adapter may hold frozen ones."""
    adapters = set(getattr(model, "peft_config", ()))
    with keeping_trainable(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad |= bool(adapters & set(name.split(".")))
        yield


@contextmanager
def starting_weights(model: Any) -> Iterator[None]:
    """The PEFT model as it was when training began."""
    with keeping_trainable(model), use_adapter(model, START_ADAPTER if START_ADAPTER in model.peft_config else None):
        yield


@contextmanager
def keeping_trainable(model: nn.Module) -> Iterator[None]:
    """Switching adapters makes PEFT unfreeze all of the active one, a projector that we froze included."""
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad = False
