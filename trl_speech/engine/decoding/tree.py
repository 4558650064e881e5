"""Decode replies as a tree, in which samples share a branch for as long as they agree, and check drafts along it.

Every token is drawn from the model's own distribution, with a random number that belongs to its sample and position.
A draft only has the distributions after it computed early, and they are used only if the draw is the drafted token.
So a tree gives the same replies with any draft or none.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..attention.prefill import Prefill
from ..attention.tree import Path, TreeCache
from ..network import Network
from ..prompts import Prompt
from .drafts import Drafter
from .sampler import NOT_FINITE, Sampler, SamplingParams, left_padded

_TOKENS_BETWEEN_TRIES = 4  # while drafts do not pay, a guess now and then shows whether they would again
_SAMPLES_PER_ROW = 8  # those in one cache row can share a branch, but each also multiplies through the others' slots


@dataclass(slots=True)
class _Branch:
    """The samples of one prompt that have drawn the same `reply` so far.

    Attributes:
        path: its slots in the cache. They cover the prompt, the reply, and the first `drafted` tokens of `guess`,
            except that the reply's last token has none while it waits for a pass.
    """

    prompt: Prompt
    samples: list[int]
    path: Path
    reply: list[int] = field(default_factory=list)
    guess: list[int] = field(default_factory=list)
    drafted: int = 0


class TreeRollout:
    def __init__(
        self,
        network: Network,
        prompts: Sequence[Prompt],
        sampling: SamplingParams,
        given: Prefill | None,
        drafters: Mapping[Prompt, Drafter],
    ) -> None:
        self.network, self.limit, self.longest_draft = network, sampling.max_new_tokens, sampling.longest_draft
        self.drafters = drafters if self.longest_draft else {}
        self.sampler = Sampler(sampling, network.banned_ids(), network.device)
        self.stops = set(self.sampler.stop_ids.tolist())
        self.uniforms = torch.rand(len(prompts), self.limit, dtype=torch.float64, device=network.device)
        self.replies: list[list[int]] = [[] for _ in prompts]

        prefill, self.roots = given or Prefill(network, prompts), list[_Branch]()
        for prompt, samples in _grouped(prompts, range(len(prompts))).items():
            for start in range(0, len(samples), _SAMPLES_PER_ROW):
                path = Path(len(self.roots), prefill.layout.paths[prompt])
                self.roots.append(_Branch(prompt, samples[start : start + _SAMPLES_PER_ROW], path))
        self.first_states = prefill.hidden[[root.path.slots[-1] for root in self.roots]]
        heads = network.model.config.get_text_config().num_attention_heads
        self.cache = TreeCache([layer[1:] for layer in prefill.layers], heads)

    def run(self) -> list[list[int]]:
        branches, states = self.roots, self.first_states
        self._guess(branches)
        while branches := self._draw(branches, self.network.logits(states)):
            self._guess(branches)
            states = self._decode(branches)
        return self.replies

    def _guess(self, branches: list[_Branch]) -> None:
        lengths = {drafter: drafter.worthwhile_length(len(branches)) for drafter in set(self.drafters.values())}
        for branch in branches:
            drafter = self.drafters.get(branch.prompt)
            if drafter and (lengths[drafter] or len(branch.reply) % _TOKENS_BETWEEN_TRIES == 0):
                branch.guess = drafter.guess(branch.reply)[: self.limit - len(branch.reply) - 1]
                if branch.reply:  # the first token comes from the prefill
                    branch.drafted = min(len(branch.guess), lengths[drafter], self.longest_draft)

    def _decode(self, branches: list[_Branch]) -> Tensor:
        """The states after each branch's last token and after each token of its draft."""
        tokens, positions = list[int](), list[int]()
        for branch in branches:
            tokens += [branch.reply[-1], *branch.guess[: branch.drafted]]
            positions += range(len(branch.path.slots), len(branch.path.slots) + 1 + branch.drafted)
        paths = self.cache.extend([b.path for b in branches], [1 + b.drafted for b in branches])
        for branch, path in zip(branches, paths, strict=True):
            branch.path = path
        ids, places = self.network.tensor(np.array([tokens, positions]))
        return self.network.decode(ids, places, self.cache).last_hidden_state[0]

    def _draw(self, branches: list[_Branch], logits: Tensor) -> list[_Branch]:
        """Draw tokens for as long as `logits` has their distributions. Return the branches that need another pass."""
        walking = list(zip(branches, accumulate((1 + b.drafted for b in branches), initial=0), strict=False))
        waiting = []
        while walking:
            here, walking = walking, []
            rows = logits if len(here) == len(logits) else logits[[index for _, index in here]]
            for (branch, index), tokens in zip(here, self._next_tokens([b for b, _ in here], rows), strict=True):
                children = _grouped(tokens, branch.samples)
                if branch.guess:
                    self.drafters[branch.prompt].observe(len(children.get(branch.guess[0], ())) / len(branch.samples))
                for token, samples in children.items():
                    child = _Branch(branch.prompt, samples, branch.path, [*branch.reply, token])
                    if token in self.stops or len(child.reply) == self.limit:
                        for sample in samples:
                            self.replies[sample] = child.reply.copy()
                    elif branch.drafted and token == branch.guess[0]:
                        child.guess, child.drafted = branch.guess[1:], branch.drafted - 1
                        walking.append((child, index + 1))
                    else:
                        if branch.drafted:
                            child.path = Path(branch.path.row, branch.path.slots[: -branch.drafted])
                        waiting.append(child)
        return waiting

    def _next_tokens(self, branches: list[_Branch], logits: Tensor) -> list[list[int]]:
        """For each branch, a token for each of its samples, and then padding."""
        width, history = max(len(b.samples) for b in branches), None
        samples = self.network.tensor(np.array([(b.samples * width)[:width] for b in branches]))
        steps = self.network.tensor(np.array([len(b.reply) for b in branches]))
        if self.sampler.reads_history:
            history = left_padded([b.prompt.ids + b.reply for b in branches]).to(self.network.device)
        tokens = self.sampler.draw(logits, history, steps, self.uniforms[samples, steps[:, None]])
        if (tokens < 0).any():
            raise FloatingPointError(NOT_FINITE)
        return tokens.expand(-1, width).tolist()


def _grouped(keys: Sequence[Any], samples: Sequence[int]) -> dict[Any, list[int]]:
    groups = defaultdict(list)
    for key, sample in zip(keys, samples, strict=False):
        groups[key].append(sample)
    return groups
