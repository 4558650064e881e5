"""Which of a speech model's weights train, and how to get back the ones that training began with."""

from dataclasses import dataclass
from typing import Any

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from peft.utils.other import set_additional_trainable_modules
from torch import nn

from . import adapters
from .family import Family, backbone_of
from .loading import base_of
from .targets import scoped_peft_config


@dataclass(eq=False)
class _Mark:
    """What a `Tuning` did to a model. It stays on the model, so that the next one can undo it."""

    adapted: bool
    has_reference: bool = False


class Tuning:
    """Decides what trains in one run, whatever an earlier run left on the model, and owns the reference adapter.

    Make it before a new adapter is added, add the one that `peft_config` describes, and then call `apply`.

    Attributes:
        peft_config: the new adapter's config, limited to the parts that train. None if no adapter is to be added.
        encoder, projector: whether these parts train.
        adapted: whether an adapter trains, and not the model's own weights.
    """

    def __init__(self, model: Any, family: Family, peft_config: Any, encoder: bool, projector: bool) -> None:
        self.family, self.encoder, self.projector = family, encoder, projector
        if encoder and not (family.encoder_trains and family.encoders):
            raise ValueError("This model has no audio encoder that can train. Leave out `train_audio_encoder`.")
        if projector and not family.projector:
            raise ValueError("No projector was found in this model. Leave out `train_projector`.")
        self.peft_config = None
        self.adapted = peft_config is not None or isinstance(model, PeftModel)
        self._keeps_reference = False
        earlier: _Mark = getattr(base_of(model), "tuning_mark", _Mark(adapted=False))
        if isinstance(model, PeftModel):
            if peft_config is not None:
                _check_continues(model.active_peft_config, peft_config)
            if not _any_trains(dict(model.named_parameters())):
                raise ValueError("No parameter of the model can train. Load an adapter with `is_trainable=True`.")
            if earlier.has_reference:
                adapters.drop_reference(model)
            if projector:
                _add_projector(model, family)
        elif peft_config is not None:
            self.projector |= bool(set(family.projector) & set(peft_config.modules_to_save or []))
            self.peft_config = scoped_peft_config(peft_config, model, family, encoder, self.projector)
        elif earlier.adapted:
            if any(isinstance(module, BaseTunerLayer) for module in model.modules()):
                raise ValueError(
                    "An earlier trainer has put its adapter into `model`. Pass that trainer's `.model` to go on with "
                    "the adapter, or its `.model.merge_and_unload()` to tune the whole model."
                )
            _unfreeze(dict(model.named_parameters()))  # the adapter froze everything, and has been merged since
        has_reference = adapters.REFERENCE in getattr(model, "peft_config", ())
        self._users_reference = has_reference and not earlier.has_reference
        self._mark = _Mark(self.adapted, has_reference and earlier.has_reference)

    def apply(self, model: Any) -> None:
        """Unfreeze the parts that train and freeze the others. Layers that the user froze within a part stay so."""
        backbone = backbone_of(base_of(model))
        parameters = dict(backbone.named_parameters())
        # Whisper's position table is a fixed sinusoid, but comes out of `from_pretrained` trainable.
        encoder = {k: v for k, v in self.family.encoder_parameters(backbone).items() if "embed_positions" not in k}
        in_projector = tuple(f"{name}." for name in self.family.projector)
        projector = {k: v for k, v in parameters.items() if k.startswith(in_projector)}
        in_decoder = tuple(f"{name}." for name in self.family.decoder_parts)
        free = {name for name in parameters if name.startswith(in_decoder)}
        for wanted, part in ((self.encoder, encoder), (self.projector, projector)):
            if wanted:
                free |= set(part)
                _unfreeze({k: v for k, v in part.items() if not self.adapted or model.active_adapter in k.split(".")})
        for name in parameters.keys() - free:
            parameters[name].requires_grad_(False)
        if self.encoder and not _any_trains(encoder):
            raise ValueError(
                "`train_audio_encoder=True`, but nothing in the encoder can train. Give `target_modules` a name that "
                'the encoder has too, or "all-linear". To extend a trained adapter, merge it first with '
                "`trl-speech export`."
            )
        if not _any_trains(dict(model.named_parameters())):
            raise ValueError("No parameter of the model can train. Unfreeze some, or give a `peft_config`.")
        for norm in backbone.modules() if not hasattr(base_of(model), "tuning_mark") else ():
            if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
                norm.register_forward_pre_hook(_keep_statistics)
        base_of(model).tuning_mark = self._mark

    def reapply(self, model: Any) -> None:
        """Take the model back, if another trainer has been built on it since `apply`."""
        if base_of(model).tuning_mark is not self._mark:
            self._mark.has_reference = base_of(model).tuning_mark.has_reference
            self.apply(model)
            if self._keeps_reference:
                self.keep_reference(model)

    def can_switch_back(self, model: Any) -> bool:
        """Whether switching the adapter will be enough to get the starting weights back."""
        if self.peft_config is not None:
            return getattr(self.peft_config, "bias", "none") == "none"
        trainable = (name for name, parameter in model.named_parameters() if parameter.requires_grad)
        return self.adapted and all(model.active_adapter in name.split(".") for name in trainable)

    def keep_reference(self, model: Any) -> None:
        """Make `adapters.starting_weights` give the model as it is now. An untrained adapter needs no copy."""
        self._keeps_reference = True
        if self._users_reference:
            return
        new = self.peft_config is not None and getattr(self.peft_config, "init_lora_weights", True) in (
            True,
            "gaussian",
        )
        if adapters.REFERENCE in model.peft_config or not (new or adapters.changes_nothing(model)):
            adapters.copy_to_reference(model)
            self._mark.has_reference = True


def _keep_statistics(norm: nn.Module, args: Any) -> None:
    """A batch norm that learnt its statistics would change the reference too, and no adapter would save them."""
    norm.training = False


def _any_trains(parameters: dict[str, nn.Parameter]) -> bool:
    return any(parameter.requires_grad for parameter in parameters.values())


def _unfreeze(part: dict[str, nn.Parameter]) -> None:
    """Let a wholly frozen part train."""
    if not _any_trains(part):
        for parameter in part.values():
            parameter.requires_grad_(parameter.is_floating_point())


def _check_continues(saved: Any, wanted: Any) -> None:
    if name := adapters.differing_setting(saved, wanted):
        raise ValueError(
            f"`model` is an adapter with {name}={getattr(saved, name, None)}, but `peft_config` asks for "
            f"{getattr(wanted, name, None)}. Leave out `peft_config` (or `--use_peft`) to go on training that "
            "adapter, or merge it with `trl-speech export` to start a new one."
        )


def _add_projector(model: Any, family: Family) -> None:
    """Make the projector part of an adapter that was made without it."""
    config = model.active_peft_config
    if not set(family.projector) <= set(config.modules_to_save or []):
        config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or []), *family.projector]))
        set_additional_trainable_modules(base_of(model), config, model.config, model.active_adapter)


def encoder_is_fixed(model: Any, family: Family) -> bool:
    """Whether the encoder gives the same output throughout training, with any adapter on or off."""
    backbone = backbone_of(base_of(model))
    projector = {part for module in family.projector_modules(backbone) for part in module.modules()}
    adapted = any(
        isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper) and module not in projector
        for encoder in family.encoder_modules(backbone)
        for module in encoder.modules()
    )
    return not adapted and not any(p.requires_grad for p in family.encoder_parameters(backbone).values())


def has_dropout(model: Any, family: Family, encoder: bool) -> bool:
    """Whether a forward in training mode is random. The audio encoder's settings count only if `encoder`."""
    backbone = backbone_of(base_of(model))
    parts = [family.decoder(backbone), *(family.encoder_modules(backbone) if encoder else ())]
    settings = (vars(part.config) for part in parts if hasattr(part, "config"))
    rates = [rate for named in settings for name, rate in named.items() if name.endswith(("dropout", "layerdrop"))]
    return any(rates) or any(isinstance(module, nn.Dropout) and module.p for module in model.modules())
