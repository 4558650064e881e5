"""CUDA graphs for decoding, where launching kernels takes longer than running them."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ...models import Generic
from ..network import Network

# Another model's forward may copy from the host, which a graph cannot record.
_PLAIN_DECODERS = ("llama", "mistral", "qwen2", "qwen3")


def can_capture(network: Network) -> bool:
    """Whether a decoding step is a fixed sequence of kernels on one GPU."""
    model = network.model
    config = model.config.get_text_config()
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    return (
        network.device.type == "cuda"
        and not network.lockstep
        and (config.model_type in _PLAIN_DECODERS or not isinstance(network.family, Generic))
        and not hasattr(config, "num_experts_per_tok")  # the experts that run depend on the tokens
        and not getattr(model, "is_quantized", False)
        and rope not in ("dynamic", "longrope")
        and len({parameter.device for parameter in model.parameters()}) == 1
    )


class Replayed:
    """Runs `step` once as it is, records its kernels on the next call, and from then on replays them.

    Recording costs about one step and compiles nothing. So each rollout records its own graph, which holds no memory
    during the update and can never point at weights that have moved.
    """

    def __init__(self, step: Callable[..., Tensor]) -> None:
        self._step = step
        self._inputs: list[Tensor] = []
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        if not self._inputs:
            self._inputs = [tensor.clone() for tensor in inputs]
            return self._step(*self._inputs)
        for fixed, tensor in zip(self._inputs, inputs, strict=True):
            fixed.copy_(tensor)
        if self._graph is None:
            self._graph = self._record()
        self._graph.replay()
        return self._output

    def _record(self) -> torch.cuda.CUDAGraph:
        # `torch.cuda.graph` would also empty the allocator's cache, which costs more than the recording.
        graph, device = torch.cuda.CUDAGraph(), self._inputs[0].device
        current, side = torch.cuda.current_stream(device), _side_stream(device)
        side.wait_stream(current)
        with torch.cuda.stream(side):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._output = self._step(*self._inputs)
            finally:
                graph.capture_end()
        current.wait_stream(side)
        return graph


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all recordings, since cuBLAS keeps a workspace for each stream it meets."""
    return torch.cuda.Stream(device)
