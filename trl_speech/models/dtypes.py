"""The precision in which weights are held, where the user names none."""

import torch
from torch import nn


def default_dtype(frozen: bool = True, half_precision: bool = True) -> str:
    """The checkpoint's own dtype for frozen weights on a GPU, and float32 otherwise.

    Widening frozen weights doubles their memory and adds nothing to them. Weights that train need float32, since bf16
    rounds away an update of less than about 0.4% of its weight. `half_precision` is whether the run may use bf16.
    """
    return "auto" if frozen and half_precision and torch.cuda.is_available() else "float32"


def widen_trainable(model: nn.Module) -> None:
    """Hold in float32 what trains in full beside an adapter, such as the projector. It must then run under autocast.

    PEFT does so for LoRA's own matrices, but leaves the copies in `modules_to_save` in the dtype of the base model.
    """
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and ".lora_" not in name:
            parameter.data = parameter.data.float()
