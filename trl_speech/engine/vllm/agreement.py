"""Compare vLLM's next-token distributions with the trainer's, for the same audio and for other audio."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..network import Network
from ..prompts import Prompt, PromptReader
from ..scoring.log_probs import ForwardPass

# Distances are total variations between next-token distributions, averaged over a probe's tokens.
_EQUAL = 0.005  # below this, vLLM and the trainer agree whatever else is near
_ROUNDING = 0.03  # for float16, and for float32, which a GPU may multiply with as few digits (TF32)
_ROUNDING_IN_BF16 = 0.12


def rounding_limit(dtypes: Sequence[torch.dtype]) -> float:
    """The distance that rounding may explain, where either side computes in these types."""
    return _ROUNDING_IN_BF16 if torch.bfloat16 in dtypes else _ROUNDING


def variants(prompt: Prompt, batch: list[Prompt], reader: PromptReader) -> list[Prompt]:
    """The prompt, the same ids around other sound, and the same ids around silence."""
    known = [sound.samples for other in batch for sound in other.sounds]

    def other(samples: np.ndarray) -> np.ndarray:
        fitted = (np.resize(clip, len(samples)) for clip in known)
        return next((clip for clip in fitted if not np.array_equal(clip, samples)), samples[::-1].copy())

    def changed(change: Callable[[np.ndarray], np.ndarray]) -> Prompt:
        return reader.with_sounds(prompt.source, tuple(reader.sound(change(s.samples)) for s in prompt.sounds))

    return [prompt, changed(other), changed(np.zeros_like)]


@dataclass(frozen=True)
class Comparison:
    """Distances on one probe.

    Attributes:
        own: from vLLM to the trainer, for the same audio.
        rival: from vLLM to the trainer, for the nearest other audio.
        rival_share: the share of tokens at which that audio is twice as near.
    """

    label: str
    own: float
    rival: float
    rival_share: float

    @classmethod
    def of(cls, label: str, theirs: Tensor, ours: Tensor, rivals: Tensor) -> "Comparison":
        """From (tokens, candidates) probabilities. `rivals` is a stack of them."""
        own, distances = _distances(theirs, ours), _distances(theirs, rivals)
        rival = distances[distances.mean(1).argmin()]
        return cls(label, float(own.mean()), float(rival.mean()), float((own > 2 * rival).float().mean()))

    @property
    def heard_rival(self) -> bool:
        # Rounding adds alike to every distance. It can switch an expert at a token or two, but not at most of them.
        return self.own > max(_EQUAL, 2 * self.rival) and self.rival_share >= 0.75


def reply_logits(prompts: list[Prompt], replies: list[Sequence[int]], network: Network) -> list[Tensor]:
    """For each reply, its (prompts, tokens, vocabulary) logits after every prompt."""
    decoded = ForwardPass(network, prompts * len(replies), [reply for reply in replies for _ in prompts])
    logits = decoded.logits().float().cpu()
    parts = logits.split([len(prompts) * len(reply) for reply in replies])
    return [part.unflatten(0, (len(prompts), -1)) for part in parts]


def _distances(one: Tensor, other: Tensor) -> Tensor:
    """The total variation at each token."""
    return (one - other).abs().sum(-1) / 2
