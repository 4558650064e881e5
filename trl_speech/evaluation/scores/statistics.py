"""Scores as functions of the instructions' weights, which is the form that a bootstrap needs.

The views of one instruction succeed and fail together, so the instruction is the unit that is weighted. A resample is
a column of weights, one for each instruction, and every statistic takes many columns at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

# AlpacaEval restrains its length coefficient with gamed baselines that it downloads. This ridge stands in for them.
LENGTH_PENALTY = 0.02

Bounds = tuple[float, float]
RATE: Bounds = (0.0, 1.0)


@dataclass(frozen=True, eq=False)
class Pooled:
    """A score that pools instructions.

    Args:
        compute: Maps weights (instructions, resamples) to values (resamples,).
        rows: The instructions that it rests on.
        values: What each of them scores by itself.
        bounds: The least and the most that an instruction could score.
        support: One instruction can move the score by its range over this number. By default it is their count.
    """

    compute: Callable[[np.ndarray], np.ndarray]
    rows: np.ndarray
    values: np.ndarray
    bounds: Bounds = RATE
    support: float | None = None

    @property
    def n(self) -> int:
        return len(self.rows)

    @property
    def width(self) -> float:
        """The range of its scores. Where it has no bounds, that is the range from 0 to the values that were seen."""
        return float(np.ptp(self.bounds if np.isfinite(self.bounds).all() else [0, *self.values]))


@dataclass(frozen=True)
class Extreme:
    """The lowest (`np.fmin`) or the highest (`np.fmax`) of several statistics."""

    parts: Sequence["Statistic"]
    pick: np.ufunc
    n: int

    @property
    def width(self) -> float:
        return max(part.width for part in self.parts)


@dataclass(frozen=True)
class Difference:
    """`first - second`, on the same instructions."""

    first: "Statistic"
    second: "Statistic"

    @property
    def parts(self) -> tuple["Statistic", "Statistic"]:
        return self.first, self.second

    @property
    def n(self) -> int:
        return min(self.first.n, self.second.n)

    @property
    def width(self) -> float:
        """The most that one instruction can differ by. A difference between differences can reach twice as far."""
        return max(part.width * (1 + isinstance(part, Difference)) for part in self.parts)


Statistic: TypeAlias = Pooled | Extreme | Difference


def of_sums(
    rows: Sequence[int], counts: ArrayLike, formula: Callable[[np.ndarray], np.ndarray], bounds: Bounds = RATE
) -> Pooled:
    """A function of column sums. `counts` has one line for each entry of `rows`, the instruction it belongs to."""
    instructions, owner = np.unique(rows, return_inverse=True)
    totals = np.array([np.bincount(owner, column) for column in np.asarray(counts, dtype=float).T])
    with np.errstate(invalid="ignore", divide="ignore"):
        values = np.nan_to_num(formula(totals), posinf=bounds[1])

    def compute(weights: np.ndarray) -> np.ndarray:
        # Picking the instructions' weights copies them, which takes longer than the product.
        return formula(totals @ (weights if len(weights) == len(instructions) else weights[instructions]))

    return Pooled(compute, instructions, values, bounds)


def ratio(rows: Sequence[int], numerators: ArrayLike, denominators: ArrayLike = 1.0, bounds: Bounds = RATE) -> Pooled:
    """Sum of `numerators` over sum of `denominators`; by default, the mean."""
    counts = np.column_stack(np.broadcast_arrays(numerators, denominators))
    return of_sums(rows, counts, lambda sums: sums[0] / sums[1], bounds)


def length_controlled(rows: Sequence[int], wins: ArrayLike, extra_characters: ArrayLike) -> Pooled:
    """The win rate that a logistic regression predicts for replies as long as the baseline's.

    `wins` are probabilities and `extra_characters` the baseline's length minus the reply's. NaN there marks a reply
    that failed: it stays a loss outside the regression, which would otherwise excuse it for being short.
    """
    owners, y, d = np.asarray(rows), np.asarray(wins, dtype=float), np.asarray(extra_characters, dtype=float)
    replied = ~np.isnan(d)
    share, raw = ratio(rows, replied), ratio(rows, y)
    if not replied.any():
        return share
    owners, y, d = owners[replied], y[replied], d[replied]
    return replace(raw, compute=lambda weights: share.compute(weights) * _rate_at_equal_length(y, d, weights[owners]))


def _rate_at_equal_length(y: np.ndarray, d: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Fit `sigmoid(theta + phi * tanh(d / std(d)))` to `y` by Newton's method, once for each column of `weights`."""
    count = weights.sum(axis=0)
    w = weights / count
    spread = np.sqrt(np.maximum(d**2 @ w - (d @ w) ** 2, 0) * count / np.maximum(count - 1, 1))
    x = np.where(spread > 1e-3, np.tanh(d[:, None] / spread), 0.0)
    raw = y @ w
    # With only wins or only losses the intercept is infinite, and the answer is the raw rate.
    mixed = (raw > 1e-9) & (raw < 1 - 1e-9)
    w, x = w[:, mixed], x[:, mixed]
    theta, phi = np.log(raw[mixed] / (1 - raw[mixed])), np.zeros(mixed.sum())
    for _ in range(100):
        p = expit(theta + phi * x)
        residual, curvature = w * (p - y[:, None]), w * p * (1 - p)
        g0, g1 = residual.sum(0), (residual * x).sum(0) + LENGTH_PENALTY * phi
        h00, h01, h11 = curvature.sum(0), (curvature * x).sum(0), (curvature * x * x).sum(0) + LENGTH_PENALTY
        step = np.array([h11 * g0 - h01 * g1, h00 * g1 - h01 * g0]) / (h00 * h11 - h01**2)
        size = np.abs(step).max(axis=0)
        step /= np.maximum(size, 1)  # a full Newton step can overshoot when the outcomes are nearly separable
        theta, phi = theta - step[0], phi - step[1]
        if not (size > 1e-4).any():  # the error left after a Newton step is about its square
            break
    raw[mixed] = expit(theta)
    return raw
