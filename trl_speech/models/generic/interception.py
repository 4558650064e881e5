"""Run part of a model's own forward: up to its decoder, and perhaps without its encoders."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from ..modes import overriding


def decoder_inputs(backbone: Any, decoder: Any, inputs: dict[str, Any]) -> dict[str, Tensor]:
    """The tensors that the backbone would give its decoder, less the mask and the positions."""
    given: dict[str, Any] = {}

    def stop(input_ids: Tensor | None = None, **kwargs: Any) -> Any:
        given.update(kwargs)
        if given.get("inputs_embeds") is None:
            given["inputs_embeds"] = decoder.get_input_embeddings()(input_ids)
        return BaseModelOutputWithPast(last_hidden_state=given["inputs_embeds"])

    with overriding(decoder, forward=stop):
        backbone(**inputs, use_cache=False)
    ours = ("attention_mask", "position_ids")
    return {name: value for name, value in given.items() if isinstance(value, Tensor) and name not in ours}


@contextmanager
def recording(modules: Sequence[nn.Module]) -> Iterator[list[Any]]:
    """Lists the outputs of these modules, in the order of their calls. Calls within those calls are left out."""
    outputs: list[Any] = []

    def record(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        place = len(outputs)
        outputs[place:] = [method(*args, **kwargs)]
        return _own_copy(outputs[place])

    with _calling(modules, record):
        yield outputs


@contextmanager
def replaying(modules: Sequence[nn.Module], outputs: Sequence[Any]) -> Iterator[None]:
    """These modules give the recorded outputs, and compute nothing."""
    remaining = map(_own_copy, outputs)
    with _calling(modules, lambda *args, **kwargs: next(remaining)):
        yield


@contextmanager
def _calling(modules: Sequence[nn.Module], function: Callable[..., Any]) -> Iterator[None]:
    """Send each call of an encoder, with its method first, to `function`. A codec is called by `encode`."""
    with ExitStack() as stack:
        for module in modules:
            methods = {name: getattr(module, name) for name in ("forward", "encode") if hasattr(type(module), name)}
            stack.enter_context(overriding(module, **{name: partial(function, m) for name, m in methods.items()}))
        yield


def _own_copy(output: Any) -> Any:
    """`get_audio_features` writes the projector's result into the encoder's output."""
    return output if isinstance(output, Tensor) else copy.copy(output)
