"""A pass over the prompts that later passes continue from."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...models.attention import BlockPlan, Layer
from ..network import Network
from ..prompts import Prompt
from .layout import Layout


class Prefill:
    """The decoder's work on the prompts alone. Sampling starts from it.

    If it is made with gradients on, the update can start from it too, and then decodes only the replies.

    Attributes:
        hidden: the (tokens, hidden) output for the layout's flat row.
        heard: each sound's embeddings.
        layers: each layer's queries, keys and values. Only a prefill with gradients keeps its queries.
    """

    def __init__(self, network: Network, prompts: Sequence[Prompt]) -> None:
        self.layout = Layout(prompts, [], network.family.chat.placeholder_id)
        recorder = _Recorder(self.layout.plan(network.device))
        self.hidden = network.forward(self.layout, recorder).last_hidden_state[0]
        self.heard = network.heard
        # Activation checkpointing keeps the recorder, to replay layers with. It must not keep the graph alive in turn.
        self.layers, recorder.layers = recorder.layers or [], None

    def continue_to(self, network: Network, layout: Layout) -> Tensor:
        """The output for the whole flat row of a layout of the same prompts, in the same order, with replies."""
        done = len(self.layout.ids)
        if layout.prompts != self.layout.prompts:
            raise RuntimeError("These replies belong to other prompts than the prefill's.")
        if len(layout.ids) == done:
            return self.hidden
        plan = _Continuation(self.layers, layout.plan(network.device, prompts=False))
        ids, positions = network.tensor(layout.ids[done:]), network.tensor(layout.positions[done:])
        return torch.cat([self.hidden, network.decode(ids, positions, plan).last_hidden_state[0]])


class _Recorder:
    def __init__(self, plan: BlockPlan) -> None:
        self.plan = plan
        self.layers: list[tuple[Tensor, Tensor, Tensor]] | None = []

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.layers is not None:
            self.layers.append((query if torch.is_grad_enabled() else query.new_empty(0), key, value))
        return self.plan.attend(layer, query, key, value)


class _Continuation:
    def __init__(self, layers: list[tuple[Tensor, Tensor, Tensor]], plan: BlockPlan) -> None:
        self.layers, self.plan = layers, plan

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        q, k, v = (torch.cat(pair) for pair in zip(self.layers[layer.number], (query, key, value), strict=True))
        return self.plan.attend(layer, q, k, v)[-len(query) :].clone()
