"""From a decoder's last states to logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.functional import linear


@dataclass(frozen=True)
class LogitScaling:
    """What a model does to its head's output: it multiplies by `scale`, and then squeezes into (-`cap`, `cap`)."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitScaling":
        """As the config of a model that applies these settings names them."""
        text = config.get_text_config()
        factors = (getattr(text, name, None) for name in ("logit_scale", "output_multiplier", "lm_head_multiplier"))
        scale = next((factor for factor in factors if factor is not None), None)
        if scale is None:
            scale = 1 / (getattr(text, "logits_scaling", None) or 1)
        return cls(float(scale), getattr(text, "final_logit_softcapping", None))

    def __call__(self, logits: Tensor) -> Tensor:
        scaled = logits if self.scale == 1 else logits * self.scale
        return scaled if self.cap is None else (scaled / self.cap).tanh() * self.cap


@dataclass(frozen=True, eq=False)
class Head:
    """An LM head's whole weights. With no `weight`, the states that it is given are already logits."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    scaling: LogitScaling = LogitScaling()

    def logits(self, states: Tensor) -> Tensor:
        """In float32."""
        if self.weight is None:
            return states.float()
        return self.scaling(linear(states.to(self.weight.dtype), self.weight, self.bias).float())

    def copy(self) -> "Head":
        return self._with(Tensor.clone)

    def float(self) -> "Head":
        return self._with(Tensor.float)

    def _with(self, change: Callable[[Tensor], Tensor]) -> "Head":
        weight, bias = (None if part is None else change(part) for part in (self.weight, self.bias))
        return Head(weight, bias, self.scaling)
