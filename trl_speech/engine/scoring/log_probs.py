"""Score replies without ever building their full logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from trl.kernels.chunked_logprob import ChunkedLogProbFunction
from trl.trainer.utils import FusedCausalLMOutput

from ...models.head import Head
from ..attention.layout import Layout
from ..attention.prefill import Prefill
from ..network import Network
from ..prompts import Prompt, Sound
from ..stock import stock_logits

_FIELDS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


class ForwardPass:
    """One pass of the decoder over replies and their prompts, from which the head reads scores.

    With `router`, a mixture of experts keeps its router's logits, for the load-balancing loss. With
    `prefill`, the pass goes on from that one over the same prompts.

    An empty reply scores nothing, and a prompt that has only such replies is left out of the pass. On the slow path,
    the states are the stock forward's logits.
    """

    def __init__(
        self,
        network: Network,
        prompts: Sequence[Prompt],
        replies: Sequence[Sequence[int]],
        router: bool = False,
        prefill: Prefill | None = None,
    ) -> None:
        self.network, self.router = network, router
        self.heard: dict[Sound, Tensor] = {}  # each sound's embeddings, which the slow path does not show
        if network.family.slow_path:
            self._run_stock(prompts, replies)
            return
        needed = dict.fromkeys(prompt for prompt, reply in zip(prompts, replies, strict=True) if len(reply))
        # The backward pass would cover all of a prefill's prompts, which is worth it only while most are needed.
        if not router and len(needed) < len(set(prompts)) * (0.6 if prefill else 1):
            # Something always runs, so that every weight gets its gradient, if only of zeros: an optimizer passes
            # over a weight that has none, and other processes would wait for it.
            audible = any(prompt.sounds for prompt in prompts)
            filler = next((p for p in needed if p.sounds or not audible), None) or network.shortest_prompt(audible)
            prompts, prefill = [prompt if prompt in needed else filler for prompt in prompts], None
        self.prompts = prompts
        self.layout = Layout(prompts, replies, network.family.chat.placeholder_id)
        self._sources = self.layout.sources
        if prefill is not None and not router:
            self.hidden, self.heard = prefill.continue_to(network, self.layout), prefill.heard
        else:
            self.output = network.forward(self.layout, None, **({"output_router_logits": True} if router else {}))
            self.hidden, self.heard = self.output.last_hidden_state[0], network.heard

    def _run_stock(self, prompts: Sequence[Prompt], replies: Sequence[Sequence[int]]) -> None:
        logits, self._stock_balance = stock_logits(self.network, prompts, replies, self.router)
        starts = dict(zip(logits, np.cumsum([0, *map(len, logits.values())]), strict=False))
        self.hidden = torch.cat([*logits.values()])
        self.layout = Layout(prompts, replies, self.network.family.chat.placeholder_id)
        self._sources = np.zeros_like(self.layout.sources)
        for prompt, reply, span in zip(prompts, replies, self.layout.spans, strict=True):
            self._sources[span] = starts.get((prompt, tuple(reply)), 0) + np.arange(len(span))

    def logits(self) -> Tensor:
        """The whole (tokens, vocabulary) logits of each reply in turn. It is for a few tokens."""
        return self.states() if self.network.family.slow_path else self.network.logits(self.states())

    def states(self, tokens: np.ndarray | None = None) -> Tensor:
        """The (tokens, hidden) states that predict these of the layout's targets; by default, each reply's in turn."""
        sources = self._sources[np.concatenate(self.layout.spans) if tokens is None else tokens]
        return self.hidden.index_select(0, torch.from_numpy(sources).to(self.hidden.device))

    def scores(
        self,
        rows: slice = slice(None),
        *,
        width: int | None = None,
        temperature: float = 1.0,
        outputs: tuple[str, ...] = ("log_probs",),
        fp32_head: bool = False,
        support: Tensor | None = None,
    ) -> Any:
        """Each token's log-probability in these replies, as zero-padded (replies, width) fields of TRL's output.

        Args:
            outputs: the fields to compute.
            fp32_head: project onto the vocabulary in float32.
            support: (replies, width, K) ids padded with -1, over which to normalise in place of the whole vocabulary.
        """
        spans = self.layout.spans[rows]
        lengths = np.array([len(span) for span in spans], dtype=np.int64)
        real = np.arange(width or lengths.max(initial=0)) < lengths[:, None]
        # One token is always scored, so that a batch with nothing to score still gives a graph.
        tokens, first, places = np.unique(np.concatenate([*spans, [-1]]), return_index=True, return_inverse=True)

        def project(hidden: Tensor, head: Head) -> tuple[Tensor | None, ...]:
            kind, allowed = hidden.device.type, None
            if support is not None:
                allowed = torch.cat([support[torch.from_numpy(real)], support.new_zeros(1, support.shape[-1])])[first]
            targets = torch.from_numpy(self.layout.targets[tokens]).to(hidden.device)
            if head.weight is None:
                return _from_logits(hidden.float() / temperature, targets, outputs, allowed)
            # Tiles that fit the cache are faster on a CPU, and large ones on a GPU.
            tile = 32768 if hidden.is_cuda else max(1024, 2**19 // len(tokens))
            autocast = torch.is_autocast_enabled(kind) and not fp32_head
            with torch.autocast(kind, enabled=autocast, dtype=torch.get_autocast_dtype(kind)):
                hidden = hidden.float() if fp32_head else hidden
                options = (temperature, tile, head.scaling.cap, head.scaling.scale, outputs, allowed)
                return ChunkedLogProbFunction.apply(hidden, head.weight, head.bias, targets, *options)

        values = self.network.at_head(project, self.states(tokens))
        mask, index = (torch.from_numpy(x).to(values[0].device) for x in (real, places[:-1]))
        fields = {
            name: value.new_zeros(mask.shape).masked_scatter(mask, value[index])
            for name, value in zip(_FIELDS, values, strict=False)
            if value is not None
        }
        return FusedCausalLMOutput(**fields, label_mask=mask, aux_loss=self._balance(rows) if self.router else None)

    def _balance(self, rows: slice) -> Tensor | None:
        """The router's loss, with a prompt counted once for each of its replies, as with one reply a row."""
        if self.network.family.slow_path:
            return self._stock_balance
        layout, logits = self.layout, self.output.router_logits
        if not logits:  # a config may name a router for a model that has no experts
            return self.hidden.new_zeros(())
        paths = [layout.paths[prompt] for prompt in self.prompts[rows]]
        tokens = torch.from_numpy(np.concatenate([*paths, *(layout.sources[s[1:]] for s in layout.spans[rows])]))
        chosen = self.network.model.config.get_text_config().num_experts_per_tok
        return load_balancing_loss_func(tuple(x[tokens.to(x.device)] for x in logits), logits[0].shape[-1], chosen)


def _from_logits(logits: Tensor, targets: Tensor, outputs: Sequence[str], allowed: Tensor | None) -> tuple[Any, ...]:
    """The fields that TRL's kernel gives."""
    log_probs = logits.log_softmax(-1)
    chosen = log_probs.gather(1, targets[:, None])[:, 0]
    if allowed is not None:
        chosen = chosen - log_probs.gather(1, allowed.clamp(min=0)).masked_fill(allowed < 0, -torch.inf).logsumexp(1)
    others = {
        "entropy": lambda: -(log_probs.exp() * log_probs.nan_to_num()).sum(1),
        "log_sum_sq_probs": lambda: (2 * log_probs).logsumexp(1),
        "mean_logits": lambda: logits.mean(1),
        "is_top1": lambda: logits.argmax(1) == targets,
    }
    return chosen, *(others[name]() if name in outputs else None for name in _FIELDS[1:])


def score(network: Network, prompts: Sequence[Prompt], replies: Sequence[Sequence[int]], **options: Any) -> Any:
    """`ForwardPass.scores` for all the replies."""
    return ForwardPass(network, prompts, replies).scores(**options)
