"""95% intervals that hold for few instructions, and at 0 of n.

A plain bootstrap knows only the instructions that it was given, so it is certain whenever they all agree. This one
weights them at random (the Bayesian bootstrap), and adds one unseen instruction that tells against each end of the
interval. For a share of right answers that is Clopper and Pearson's exact interval. For the change in such a share,
the interval leaves out zero where the exact McNemar test rejects.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import stdtrit

from .statistics import Difference, Extreme, Pooled, Statistic

_TAIL = 0.025
_WEIGHTS_AT_ONCE = 1_000_000
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Score:
    """A value, its 95% interval, and the number of instructions it rests on. `f"{score:.1%}"` formats the value."""

    value: float
    low: float
    high: float
    n: int

    def __float__(self) -> float:
        return self.value

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else repr(self)


def _upper(draws: np.ndarray, unseen: float, n: float, tail: float) -> float:
    """The upper end, once an instruction that scores `unseen` has joined the `n` behind the draws.

    Its share of the weight is Beta(1, n), which is integrated out, so that 0 of n has no sampling error.
    """
    gaps = unseen - draws
    if np.mean(gaps <= _ROUNDING) >= tail:
        return max(unseen, float(np.quantile(draws, 1 - tail)) - _ROUNDING)
    logs = np.log(np.maximum(gaps, _ROUNDING))

    def excess(log_gap: float) -> float:
        return np.exp(np.clip(n * (log_gap - logs), -50, 0)).mean() - tail

    return unseen - float(np.exp(brentq(excess, logs.min() + np.log(tail) / n - 1e-6, logs.max(), xtol=1e-7 / n)))


def _between(draws: np.ndarray, bounds: tuple[float, float], n: float, tails: tuple[float, float]) -> np.ndarray:
    return np.array([-_upper(-draws, -bounds[0], n, tails[0]), _upper(draws, bounds[1], n, tails[1])])


def _pooled_in(statistic: Statistic) -> Iterator[Pooled]:
    if isinstance(statistic, Pooled):
        yield statistic
    else:
        for part in statistic.parts:
            yield from _pooled_in(part)


class Bootstrap:
    """Draws of these statistics, all under the same weights. Any difference between two of them is therefore paired."""

    def __init__(self, statistics: Iterable[Statistic], instructions: int, resamples: int = 1000, seed: int = 0):
        self._instructions = instructions
        blocks: dict[Pooled, list[np.ndarray]] = {each: [] for whole in statistics for each in _pooled_in(whole)}
        rng, step = np.random.default_rng(seed), max(1, _WEIGHTS_AT_ONCE // instructions)
        for start in range(0, 1 + resamples, step):  # a block at a time, so that memory stays flat
            weights = rng.standard_exponential((instructions, min(step, 1 + resamples - start)))
            if not start:
                weights[:, 0] = 1  # the first column gives the value itself
            with np.errstate(invalid="ignore", divide="ignore"):
                for each, drawn in blocks.items():
                    drawn.append(each.compute(weights))
        self._drawn = {each: np.concatenate(drawn) for each, drawn in blocks.items()}

    def score(self, statistic: Statistic) -> Score | None:
        """The statistic with its interval, or None if the data leave it undefined."""
        value = float(self._draws(statistic)[0])
        if not np.isfinite(value):
            return None
        low, high = self._interval(statistic, (_TAIL, _TAIL))
        return Score(value, min(float(low), value) + 0.0, max(float(high), value), statistic.n)

    def _draws(self, statistic: Statistic) -> np.ndarray:
        if isinstance(statistic, Pooled):
            return self._drawn[statistic]
        parts = [self._draws(part) for part in statistic.parts]
        return statistic.pick.reduce(parts) if isinstance(statistic, Extreme) else parts[0] - parts[1]

    def _interval(self, statistic: Statistic, tails: tuple[float, float]) -> np.ndarray:
        if isinstance(statistic, Extreme):
            # The lowest of several rates is low partly by luck, so its upper end shares the risk among them all.
            parts = [part for part in statistic.parts if np.isfinite(self._draws(part)[0])]
            shared = _TAIL / len(parts)
            tails = (_TAIL, shared) if statistic.pick is np.fmin else (shared, _TAIL)
            return statistic.pick.reduce([self._interval(part, tails) for part in parts])
        drawn, n = self._draws(statistic), self._support(statistic)
        value, draws = drawn[0], drawn[1:]
        if isinstance(statistic, Difference):
            # The unseen instruction changes as much as those that changed, among which one is counted at full range.
            changed, width = min(n, int(np.count_nonzero(self._values(statistic).round(9)))), statistic.width
            squares = n * (n + 1) * draws.var() + n * value**2
            size = min(width, (np.sqrt(squares * changed) + width) / (changed + 1))
            return _between(draws, (-size, size), n, tails)
        if np.isfinite(statistic.bounds).all():
            return _between(draws, statistic.bounds, n, tails)
        # With no range to put the unseen instruction in, it takes Student's t, or else a range of 0 to twice the value.
        if n < 2 or draws.std() <= _ROUNDING * abs(value):
            return _between(draws, (value - abs(value), value + abs(value)), n, tails)
        reach = stdtrit(n - 1, 1 - np.array(tails)) * np.sqrt(draws.var() * (n + 1) / (n - 1))
        return np.clip(value + reach * [-1, 1], *statistic.bounds)

    def _worst(self, statistic: Extreme) -> Statistic:
        value = self._draws(statistic)[0]
        return next(part for part in statistic.parts if self._draws(part)[0] == value)

    def _support(self, statistic: Statistic) -> float:
        if isinstance(statistic, Extreme):
            return self._support(self._worst(statistic))
        if isinstance(statistic, Difference):
            return min(map(self._support, statistic.parts))
        return statistic.support or statistic.n

    def _values(self, statistic: Statistic) -> np.ndarray:
        """What each instruction scores by itself; 0 for those that the statistic leaves out."""
        if isinstance(statistic, Extreme):
            return self._values(self._worst(statistic))
        if isinstance(statistic, Difference):
            return np.subtract(*map(self._values, statistic.parts))
        return np.bincount(statistic.rows, statistic.values, self._instructions)


def bootstrap(
    statistics: Mapping[str, Statistic], instructions: int, resamples: int = 1000, seed: int = 0
) -> dict[str, Score]:
    """Each statistic on the data, with its interval. One that the data leave undefined is left out."""
    drawn = Bootstrap(statistics.values(), instructions, resamples, seed)
    return {name: score for name, each in statistics.items() if (score := drawn.score(each))}
