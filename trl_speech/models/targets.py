"""Which modules of a speech model a new adapter goes on."""

import copy
import re
from typing import Any

from torch import nn

from .family import Family, backbone_of


def scoped_peft_config(config: Any, model: Any, family: Family, encoder: bool, projector: bool) -> Any:
    """A copy of `config` that adapts the language model, and the audio encoder only if `encoder`.

    With `projector`, the projector trains in full and is saved with the adapter.
    """
    if config.is_prompt_learning or not hasattr(config, "exclude_modules"):
        raise ValueError(f"`peft_config` of type {config.peft_type} cannot be used with audio. Use `LoraConfig`.")
    config = copy.deepcopy(config)
    backbone = backbone_of(model)
    scopes = [*family.decoder_parts, *(family.encoders if encoder else ())]
    linears = {name: _linear_names(stack) for scope in scopes for name, stack in _stacks(backbone, scope).items()}
    if config.target_modules is None and not getattr(config, "target_parameters", None):
        usual = {"q_proj", "v_proj", "qkv_proj"}  # as PEFT chooses for these decoders on their own
        config.target_modules = usual & next(iter(linears.values()))
    wrappers = []
    if config.target_modules in ("all-linear", {"all-linear"}):
        patterns = (
            rf"{re.escape(stack)}\..*\.({'|'.join(sorted(names))})" for stack, names in linears.items() if names
        )
        config.target_modules = rf"(.*\.)?({'|'.join(patterns)})"
    elif encoder and isinstance(config.target_modules, set):
        # Gemma 4's encoder wraps each linear layer in a module that PEFT cannot adapt.
        wrappers = [n for n, m in backbone.named_modules() if _wraps_linear(m, n, config.target_modules)]
        config.target_modules |= {f"{name.rpartition('.')[2]}.linear" for name in wrappers}

    others = _other_parts(backbone, scopes)
    excluded = [rf"(.*\.)?{re.escape(name)}(\..*)?" for name in dict.fromkeys([*others, *family.projector])]
    excluded += [rf"(.*\.)?{re.escape(name)}" for name in wrappers]
    own = config.exclude_modules or []
    excluded += [own] if isinstance(own, str) else [rf"(.*\.)?{re.escape(name)}" for name in own]
    config.exclude_modules = "|".join(f"(?:{pattern})" for pattern in excluded)
    if projector:
        config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or []), *family.projector]))
    return config


def _stacks(backbone: nn.Module, scope: str) -> dict[str, nn.ModuleList]:
    """The lists of layers within this part, by their names under the backbone."""
    lists = {n: m for n, m in backbone.get_submodule(scope).named_modules(prefix=scope) if isinstance(m, nn.ModuleList)}
    return {name: stack for name, stack in lists.items() if name.rpartition(".")[2] == "layers"} or lists


def _linear_names(module: nn.Module) -> set[str]:
    return {name.rpartition(".")[2] for name, part in module.named_modules() if isinstance(part, nn.Linear)}


def _wraps_linear(module: nn.Module, name: str, targets: set[str]) -> bool:
    return name.rpartition(".")[2] in targets and isinstance(getattr(module, "linear", None), nn.Linear)


def _other_parts(module: nn.Module, scopes: list[str], prefix: str = "") -> list[str]:
    """The names of the largest parts that hold none of `scopes`."""
    others = []
    for name, child in ((prefix + name, child) for name, child in module.named_children()):
        if any(scope.startswith(f"{name}.") for scope in scopes):
            others += _other_parts(child, scopes, f"{name}.")
        elif name not in scopes:
            others.append(name)
    return others
