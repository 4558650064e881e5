"""Find where a processor cuts a clip. Most do so in silence, and each keeps its limit somewhere else."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_FIRST_TRY_S = 8


class ProcessorLimit:
    """Tries the processor on whole seconds, and only as far as the longest clip that it is asked about."""

    def __init__(self, process: Callable[[np.ndarray], dict[str, Any]], sampling_rate: int) -> None:
        self._process, self._rate = process, sampling_rate
        self._whole_s = 0
        self._cuts = False

    def heard(self, num_samples: int) -> int:
        while num_samples > self._whole_s * self._rate and not self._cuts:
            longer = range(self._whole_s + 1, max(_FIRST_TRY_S, 2 * self._whole_s) + 1)
            self._cuts = self._is_cut(longer[-1])
            self._whole_s += bisect_left(longer, True, key=self._is_cut) if self._cuts else len(longer)
        return min(num_samples, self._whole_s * self._rate)

    def _is_cut(self, seconds: int) -> bool:
        """Whether a sound in the last tenth of a second leaves the processor's output as it was."""
        silent = np.zeros(seconds * self._rate, dtype=np.float32)
        sounding = silent.copy()
        sounding[-self._rate // 10 :] = np.random.default_rng(0).uniform(-0.5, 0.5, self._rate // 10)
        with torch.random.fork_rng(devices=[]):
            one, other = (self._repeatably(clip) for clip in (silent, sounding))
        return all(torch.equal(value, other[name]) for name, value in one.items() if isinstance(value, torch.Tensor))

    def _repeatably(self, clip: np.ndarray) -> dict[str, Any]:
        torch.default_generator.manual_seed(0)  # an extractor may dither
        return self._process(clip)
