"""Time and peak memory, on an accelerator or a CPU."""

import threading
import time
from dataclasses import dataclass
from typing import Any, Self

import psutil
import torch
from accelerate.utils import gather_object

_SAMPLED_EVERY_SECONDS = 0.005


@dataclass(frozen=True)
class Cost:
    """The time that some work took, and the most memory that was in use meanwhile, on any one process."""

    seconds: float
    peak_bytes: int


class Meter:
    """Measures one stretch of work after another. Every process must take the same laps.

    On a GPU the memory is what PyTorch has allocated. On a CPU it is the process's resident memory, which a thread
    samples, since the system's own peak would remember whatever the program did before.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._backend: Any = torch.get_device_module(device)
        self._on_host = not hasattr(self._backend, "max_memory_allocated")
        self._process, self._resident, self._done = psutil.Process(), 0, threading.Event()

    def __enter__(self) -> Self:
        if self._on_host:
            threading.Thread(target=self._watch, daemon=True).start()
        self._restart()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()

    def lap(self) -> Cost:
        """The cost since the last lap."""
        self._backend.synchronize()
        peak = self._resident if self._on_host else self._backend.max_memory_allocated(self._device)
        costs = gather_object([Cost(time.perf_counter() - self._since, peak)])
        self._restart()
        return Cost(max(cost.seconds for cost in costs), max(cost.peak_bytes for cost in costs))

    def _restart(self) -> None:
        if not self._on_host:
            self._backend.reset_peak_memory_stats(self._device)
        self._resident, self._since = self._process.memory_info().rss, time.perf_counter()

    def _watch(self) -> None:
        while not self._done.wait(_SAMPLED_EVERY_SECONDS):
            now = self._process.memory_info().rss
            self._resident = max(self._resident, now)
