"""The memory that a run's weights, gradients and optimizer need, worked out from the configs alone."""

import os
from dataclasses import dataclass, replace
from typing import Any

import torch
from peft import PeftConfig, get_peft_model
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from trl import DistillationConfig, DPOConfig, GRPOConfig

from ...models import family_of
from ...models.loading import hub_options, is_adapter, load_family
from ...models.tuning import Tuning
from ..bridge.teachers import is_text_model
from ..options import SpeechOptions
from .results import described, gibibytes

# How many numbers an optimizer keeps for each weight. Any other is taken to keep two, as Adam does.
_STATES = {"sgd": 0, "adafactor": 0, "lomo": 0, "lion": 1, "rmsprop": 1, "adagrad": 1, "ademamix": 3}
_STATE_BYTES = {"4bit": 0.5, "8bit": 1, "32bit": 4}
_BNB_BLOCK = 64  # 4-bit weights that share one scale
_DEQUANTISED = ("mxfp4", "fp8", "mxfp8")  # TRL loads these checkpoints in `dtype`


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes on one device that holds the whole model. A step's activations and the sampling cache come on top.

    Attributes:
        reference: the frozen model or adapter that the loss compares with: a reference, or a teacher.
        dtype: that of the weights that are not quantised.
    """

    weights: int
    gradients: int
    optimizer: int
    reference: int
    parameters: int
    trainable_parameters: int
    dtype: str

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.reference

    def __str__(self) -> str:
        parts = {"Weights": self.weights, "Gradients": self.gradients, "Optimizer": self.optimizer}
        parts |= {"Reference/teacher": self.reference, "Total": self.total}
        counts = f"{self.parameters:,} in {self.dtype} where not quantised, and {self.trainable_parameters:,} train"
        lines = [("Parameters", counts), *((title, gibibytes(size)) for title, size in parts.items())]
        return f"Memory before any activations. ZeRO-3 and FSDP divide it among their devices.\n{described(lines)}"


def estimate_memory(
    model: str | os.PathLike[str],
    args: Any,
    peft_config: Any = None,
    quantization_config: Any = None,
    teacher_model: str | os.PathLike[str] | None = None,
    device: str = "cuda",
) -> MemoryEstimate:
    """What a trainer with these arguments would hold on `device`. It loads no weights, so it runs on any machine.

    `model` is a checkpoint's or an adapter's path or Hub id. The kind of config in `args` tells the method.
    """
    path, options = os.fspath(model), args.model_init_kwargs or {}
    if not isinstance(args, SpeechOptions):  # a trainer loads a plain TRL config's model as TRL does
        options = {"dtype": "float32", **options}
    hub = hub_options(options)
    # A machine with no GPU has to turn bf16 off, which says nothing of the run on a GPU.
    bf16 = args.bf16 or (args.use_cpu and device != "cpu")
    half = bf16 and device != "cpu"
    base, adapter = _base_and_adapter(path, hub)
    skeleton = _Skeleton(base, options, half and bool(peft_config or adapter), quantization_config)

    family = load_family(skeleton.model, None, path, **hub)
    built = skeleton.model if adapter is None else get_peft_model(skeleton.model, adapter)
    parts = [getattr(args, name, False) for name in ("train_audio_encoder", "train_projector")]
    tuning = Tuning(built, family, peft_config, *parts)
    switches_back = tuning.can_switch_back(built)
    if tuning.peft_config is not None:
        built = get_peft_model(built, tuning.peft_config)
    tuning.apply(built)

    def width(name: str, weight: nn.Parameter) -> float:
        """Bytes a weight, after PEFT, TRL and `widen_trainable` have each had their say."""
        if not (tuning.adapted and weight.requires_grad):
            return skeleton.widths.get(weight, skeleton.dtype.itemsize)
        if ".lora_" in name:
            return 2 if skeleton.quantised and bf16 else 4
        return 4 if bf16 or args.fp16 else skeleton.dtype.itemsize

    sizes = {weight: weight.numel() * width(name, weight) for name, weight in built.named_parameters()}
    trained = {weight: size for weight, size in sizes.items() if weight.requires_grad}

    teacher = teacher_model or getattr(args, "teacher_model_name_or_path", None)
    reference = 0.0
    if teacher is not None:
        given = {"revision": args.teacher_model_revision, **(args.teacher_model_init_kwargs or {})}
        reference = _Skeleton(_base_and_adapter(os.fspath(teacher), hub_options(given))[0], given, half).bytes
    elif _compares_with_start(args):
        copies = not (switches_back if isinstance(args, DistillationConfig) else tuning.adapted)
        reference = skeleton.bytes if copies else sum(trained.values()) * (adapter is not None)
    return MemoryEstimate(
        weights=round(sum(sizes.values())),
        gradients=round(sum(trained.values())),
        optimizer=round(_optimizer_bytes(args.optim, trained)),
        reference=round(reference),
        parameters=sum(weight.numel() for weight in sizes),
        trainable_parameters=sum(weight.numel() for weight in trained),
        dtype=str(skeleton.dtype).removeprefix("torch."),
    )


class _Skeleton:
    """A checkpoint's model with no weights. `widths` has the bytes that each of its weights would take an element.

    With `as_stored`, it has the checkpoint's dtype unless `options` names another.
    """

    def __init__(self, path: str, options: dict[str, Any], as_stored: bool, quantization: Any = None) -> None:
        hub = hub_options(options)
        stored = AutoConfig.from_pretrained(path, **hub)
        dtype = options.get("dtype") or ("auto" if as_stored else "float32")
        dtype = (stored.dtype or stored.get_text_config().dtype or "float32") if dtype == "auto" else dtype
        self.dtype: torch.dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        family = None if is_text_model(stored) else family_of(stored)
        with torch.device("meta"):
            if family is None:
                self.model = AutoModelForCausalLM.from_config(stored)
            else:
                self.model = family.model_class(stored)(getattr(stored, "thinker_config", stored))
        self.model.config.name_or_path = path

        quantization = quantization or options.get("quantization_config") or getattr(stored, "quantization_config", {})
        settings = quantization if isinstance(quantization, dict) else quantization.to_dict()
        self.quantised = bool(settings) and settings.get("quant_method") not in _DEQUANTISED
        self.widths: dict[Any, float] = dict.fromkeys(self.model.parameters(), self.dtype.itemsize)
        if self.quantised:
            whole = {"lm_head", *((*family.encoders, *family.projector) if family else ())}
            whole |= {*(settings.get("llm_int8_skip_modules") or ()), *(settings.get("modules_to_not_convert") or ())}
            for name, layer in self.model.named_modules():
                if isinstance(layer, nn.Linear) and not any(f".{part}." in f".{name}." for part in whole):
                    self.widths[layer.weight] = _quantised_width(settings, layer.in_features)

    @property
    def bytes(self) -> float:
        return sum(weight.numel() * width for weight, width in self.widths.items())


def _base_and_adapter(path: str, hub: dict[str, Any]) -> tuple[str, Any]:
    if not is_adapter(path, **hub):
        return path, None
    adapter = PeftConfig.from_pretrained(path, **hub)
    return str(adapter.base_model_name_or_path), replace(adapter, inference_mode=False, base_model_name_or_path=None)


def _quantised_width(settings: dict[str, Any], inputs: int) -> float:
    """Bytes a weight, with its share of the scales."""
    if settings.get("load_in_4bit"):
        return 0.5 + (1 if settings.get("bnb_4bit_use_double_quant") else 4) / _BNB_BLOCK
    if settings.get("load_in_8bit"):
        return 1 + 4 / inputs
    if "bits" not in settings:
        raise ValueError(
            f"The size of weights quantised by {settings.get('quant_method')} is not known. Use a dry run."
        )
    group = settings.get("group_size", -1)
    return settings["bits"] / 8 + (2 + settings["bits"] / 8) / (group if group > 0 else inputs)


def _compares_with_start(args: Any) -> bool:
    if isinstance(args, DistillationConfig):
        return getattr(args, "teacher", "frozen") == "frozen"
    return args.beta != 0 if isinstance(args, GRPOConfig) else isinstance(args, DPOConfig)


def _optimizer_bytes(optim: Any, trained: dict[Any, float]) -> float:
    """PyTorch's optimizers keep their state in each weight's own dtype."""
    name = getattr(optim, "value", optim)
    states = next((count for kind, count in _STATES.items() if kind in name), 2)
    width = next((size for bits, size in _STATE_BYTES.items() if bits in name), None)
    return states * (sum(trained.values()) if width is None else width * sum(weight.numel() for weight in trained))
