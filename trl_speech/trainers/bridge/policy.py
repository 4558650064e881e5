"""The model to train, loaded and made ready for TRL's trainer."""

import copy
import os
import re
from dataclasses import dataclass
from typing import Any

from transformers import set_seed

from ...engine.tasks import accept_tasks
from ...models import Family
from ...models.dtypes import default_dtype
from ...models.family import backbone_of
from ...models.fingerprint import Fingerprint, fingerprint
from ...models.loading import (
    base_of,
    hub_options,
    is_adapter,
    keep_training_layout,
    load_family,
    load_model,
    stop_token_ids,
)
from ...models.shipped import merge_shipped_adapter
from ...models.tuning import Tuning

ModelLike = Any
"""A checkpoint's or an adapter's path or Hub id, or a loaded model."""

_CREDENTIAL = re.compile(r"(.*_)?(token|key|secret|password)|proxies|headers")


@dataclass(frozen=True, repr=False)
class Policy:
    """A model before training, and what is known of it.

    Attributes:
        model: as it was given or loaded. TRL has yet to add the adapter that `tuning` describes.
        source: the path or Hub id that it was loaded from, by us if `loaded`.
        options: the keywords of that load.
        base_weights: the fingerprint of its weights, less any adapter.
    """

    model: Any
    family: Family
    tuning: Tuning
    source: str
    loaded: bool
    options: dict[str, Any]
    base_weights: Fingerprint

    @classmethod
    def load(cls, model: ModelLike, args: Any, processor: Any, quantization_config: Any, peft_config: Any) -> "Policy":
        set_seed(args.seed)
        given, path = args.model_init_kwargs or {}, path_of(model)
        frozen = peft_config is not None or bool(path and is_adapter(path, **hub_options(given)))
        options = loading_options(args, given, frozen)
        if quantization_config is not None:
            if path is None:
                raise ValueError("`quantization_config` applies while a model loads, so pass `model` as a path.")
            options["quantization_config"] = quantization_config
        if path is not None:
            model = load_model(path, trainable=True, **options)
        keep_training_layout(model)
        hub = hub_options(options)
        family = load_family(model, processor, path, getattr(args, "chat_template_kwargs", None), **hub)
        merge_shipped_adapter(model, type(family))
        if uses_zero3(args) or args.fsdp:
            family.max_seconds = min(family.max_seconds, family.max_seconds_sharded)
        # TRL checkpoints activations by default, and Granite Speech refuses although its decoder can.
        bare = base_of(model)
        bare.supports_gradient_checkpointing |= family.decoder(backbone_of(bare)).supports_gradient_checkpointing
        model.generation_config.eos_token_id = stop_token_ids(model, family)
        tokenizer = family.processor.tokenizer
        if tokenizer.chat_template is None and family.processor.chat_template is not None:
            tokenizer.chat_template = family.processor.chat_template
        tuning = Tuning(model, family, peft_config, args.train_audio_encoder, args.train_projector)
        return cls(model, family, tuning, path or model.name_or_path, path is not None, options, fingerprint(model))

    def frozen_copy(self, args: Any) -> Any:
        """The model as it is now. ZeRO-3 has already sharded it, so there the copy comes from its checkpoint."""
        options = {**self.options, "dtype": self.model.dtype}
        frozen = load_model(self.source, **options) if uses_zero3(args) else copy.deepcopy(self.model)
        accept_tasks(frozen)
        return frozen.requires_grad_(False).eval()


def path_of(model: ModelLike) -> str | None:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else None


def uses_zero3(args: Any) -> bool:
    return args.deepspeed_plugin is not None and args.deepspeed_plugin.zero_stage == 3


def loading_options(args: Any, given: dict[str, Any] | None, frozen: bool = True) -> dict[str, Any]:
    """The keywords for loading a model in this run. `frozen` says that its own weights will not train."""
    options = {key: value for key, value in (given or {}).items() if value is not None or key == "device_map"}
    options.setdefault("dtype", default_dtype(frozen, half_precision=args.bf16 and not args.use_cpu))
    if args.world_size > 1 or args.deepspeed_plugin is not None:
        options["device_map"] = None
    return options


def conceal_credentials(args: Any) -> None:
    """Keep tokens out of the config, which `Trainer` pickles beside every model and sends to experiment trackers."""
    for name, value in list(vars(args).items()):
        if name.endswith("_init_kwargs"):
            setattr(args, name, _without_credentials(value))
        elif name.endswith("hub_token") and isinstance(value, str):
            setattr(args, name, _Unsaved(value))  # pushing still needs it


def _without_credentials(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_credentials(item) for key, item in value.items() if not _CREDENTIAL.fullmatch(str(key))}


class _Unsaved(str):
    """A string that is pickled as None."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: Any) -> "_Unsaved":
        return self
