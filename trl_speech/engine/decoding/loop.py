"""Sample replies: one prefill for each distinct prompt, then decoding over a shared cache."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from ...models.attention import gather, padded
from ...models.modes import evaluating
from ..attention.cache import Cache
from ..attention.prefill import Prefill
from ..network import Network
from ..prompts import Prompt
from ..stock import stock_sample
from .drafts import Drafter
from .graphs import Replayed, can_capture
from .linears import decoding_linears
from .sampler import NOT_FINITE, Sampler, SamplingParams, left_padded
from .tree import TreeRollout

_FIRST_STEPS = 64  # the cache begins with room for this many steps, and doubles
_STEPS_BETWEEN_CHECKS = 8  # under a CUDA graph, since looking for finished replies makes the host wait


def sample(
    network: Network,
    prompts: Sequence[Prompt],
    sampling: SamplingParams,
    prefill: Prefill | None = None,
    drafters: Mapping[Prompt, Drafter] | None = None,
) -> list[list[int]]:
    """One reply for each entry of `prompts`, with the token that ended it. Repeat a prompt to sample it again.

    `prefill` is the pass over these prompts, if the caller has made it already.
    `drafters` save passes and leave the distribution as it is.
    """
    with evaluating(network.model):
        if network.family.slow_path:
            return stock_sample(network, prompts, sampling)
        rollout: TreeRollout | _Rollout
        if _as_tree(network, sampling) and (drafters or len(set(prompts)) < len(prompts)):
            rollout = TreeRollout(network, prompts, sampling, prefill, drafters or {})
        else:
            rollout = _Rollout(network, prompts, sampling, prefill)
        # Sharded weights are there only within their own module's forward.
        head = network.model.get_output_embeddings()
        with nullcontext() if network.lockstep else decoding_linears(network.decoder, head):
            return rollout.run()


def _as_tree(network: Network, sampling: SamplingParams) -> bool:
    """A tree's shapes change with every pass, which neither a CUDA graph nor processes in lockstep can follow."""
    return not network.lockstep and (network.device.type == "cpu" or bool(sampling.prompt_lookup_num_tokens))


class _Rollout:
    """Every sample takes one token in each pass."""

    def __init__(
        self, network: Network, prompts: Sequence[Prompt], sampling: SamplingParams, given: Prefill | None
    ) -> None:
        self.network, self.limit = network, sampling.max_new_tokens
        self.sampler = Sampler(sampling, network.banned_ids(), network.device)
        self.graphed = can_capture(network) and self.limit > 2 * _STEPS_BETWEEN_CHECKS

        prefill = given or Prefill(network, prompts)
        layout = prefill.layout
        width = _samples_per_row(prompts, self.limit, network.device)
        rows, seats = _seat(prompts, width)
        order = np.argsort(seats)
        seated = [prompts[i] for i in order]
        index, in_prompt = padded([layout.paths[prompt] for prompt in rows])
        self.logits = network.logits(prefill.hidden[[layout.paths[prompt][-1] for prompt in seated]])
        layers, recorded = [], list(prefill.layers) if given else prefill.layers
        while recorded:  # one layer at a time, so that the prompts are not held twice
            layers.append(torch.stack([gather(tokens, index) for tokens in recorded.pop(0)[1:]]))
        heads = network.model.config.get_text_config().num_attention_heads
        self.cache = Cache(layers, network.tensor(in_prompt), width, network.tensor(seats[order]), heads)
        self.cache.fixed_length = self.graphed

        # These four have a row for each sample still in the batch.
        self.live = network.tensor(order)
        self.positions = network.tensor(np.array([len(prompt.ids) for prompt in seated]))
        self.history = left_padded([prompt.ids for prompt in seated]).to(network.device)
        self.done = torch.zeros_like(self.live, dtype=torch.bool)
        self.prompt_width = self.history.shape[1]
        self.replies: list[list[int]] = [[] for _ in prompts]

    def run(self) -> list[list[int]]:
        forward: Callable[[Tensor, Tensor], Tensor] = self._step
        broken = self.done.new_zeros(())
        for step in range(self.limit):
            tokens = self.sampler(self.logits, self.history, step)
            self.history = torch.cat([self.history, tokens[:, None].clamp(min=0)], dim=1)
            self.done |= torch.isin(tokens, self.sampler.stop_ids)
            broken |= (tokens < 0).any()
            if step + 1 == self.limit:
                break
            reshape = self.cache.full
            if not self.graphed or reshape or step % _STEPS_BETWEEN_CHECKS == 0:
                running = int((~self.done).sum())
                if not self.network.all_reduce_max(running):
                    break
                # A graph is captured for one batch size, so it keeps finished samples until half of them are.
                if running < len(self.live) and (not self.graphed or reshape or 2 * running <= len(self.live)):
                    self._retire(self.done, keep_one=not running)
                    rows_in_use = len((self.cache.seats // self.cache.width).unique())
                    reshape |= self.graphed or 2 * rows_in_use <= self.cache.rows
            if reshape:
                self.cache.reshape(min(max(step, _FIRST_STEPS), self.limit - step - 1))
                forward = Replayed(self._step) if self.graphed else self._step
            self.cache.advance()
            self.logits = forward(self.history[:, -1], self.positions + step)
        if broken:
            raise FloatingPointError(NOT_FINITE)
        self._retire(torch.ones_like(self.done))
        return self.replies

    def _step(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.network.logits(self.network.decode(tokens, positions, self.cache).last_hidden_state[0])

    def _retire(self, leaving: Tensor, keep_one: bool = False) -> None:
        """Record these samples and take them out of the batch. A process in lockstep goes on with one."""
        stops = set(self.sampler.stop_ids.tolist())
        drawn = self.history[leaving, self.prompt_width :].tolist()
        for index, tokens in zip(self.live[leaving].tolist(), drawn, strict=True):
            self.replies[index] = tokens[: next((i + 1 for i, token in enumerate(tokens) if token in stops), None)]
        stay = ~leaving
        stay[0] |= keep_one
        self.live, self.positions, self.history = self.live[stay], self.positions[stay], self.history[stay]
        self.done, self.cache.seats = self.done[stay], self.cache.seats[stay]


def _samples_per_row(prompts: Sequence[Prompt], max_new_tokens: int, device: torch.device) -> int:
    """Samples in one cache row share its prompt, but each also multiplies through the others' masked slots."""
    counts = Counter(prompts)
    worthwhile = 8 if device.type == "cuda" else 1 + 2 * max(len(prompt.ids) for prompt in counts) // max_new_tokens

    def slots(width: int) -> int:
        return sum(-(-count // width) * (len(p.ids) + width * max_new_tokens) for p, count in counts.items())

    return min(range(1, min(worthwhile, 8) + 1), key=slots)


def _seat(prompts: Sequence[Prompt], width: int) -> tuple[list[Prompt], np.ndarray]:
    """The prompt of each cache row, and each sample's index in the flattened (rows, width) grid."""
    rows: list[Prompt] = []
    last: dict[Prompt, int] = {}
    seats = []
    for prompt in prompts:
        if prompt in last and (last[prompt] + 1) % width:
            last[prompt] += 1
        else:
            last[prompt] = len(rows) * width
            rows.append(prompt)
        seats.append(last[prompt])
    return rows, np.array(seats)
