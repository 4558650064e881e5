"""Choose, among the batches that a run will draw, a few that stand for all of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...data.rows import reply_text
from ...engine.prompts import PromptReader
from ..bridge.examples import Example

_BYTES_A_TOKEN = 4  # of UTF-8, which is about right for English and for Chinese
_TEMPLATE_TOKENS = 16
_TIMING_NOISE = 0.1  # batches of one size still differ in time, so they too are worth trying more than once


@dataclass(frozen=True)
class Typical:
    """A batch, by its number, and the share of all the batches that it stands for."""

    index: int
    share: float


def row_tokens(example: Example, reader: PromptReader, most_views: int | None) -> float:
    """Roughly how many tokens a step takes from the row. It only ranks batches, so the text is not tokenised."""
    row, family = example.row, reader.family
    seconds = [min(reader.seconds(clip) or 0.0, family.max_seconds) for view in row.views for clip in view]
    audio = sum(family.num_tokens(max(round(s * family.sampling_rate), family.min_samples)) for s in seconds)
    texts = [part.get("text") for message in row.messages for part in message["content"]]
    texts += [row.reference or row.solution, *(reply_text(example.columns.get(n)) for n in ("chosen", "rejected"))]
    text = sum(len(str(text).encode(errors="replace")) for text in texts if text) / _BYTES_A_TOKEN
    return min(row.num_views, most_views or row.num_views) * (audio / row.num_views + text + _TEMPLATE_TOKENS)


def typical_batches(sizes: Sequence[float] | np.ndarray, count: int) -> list[Typical]:
    """Up to `count` batches, from small to large, whose times give the mean time when weighted by their shares.

    The batches are sorted and cut into parts of like size, and each part sends the one nearest to its mean. A random
    choice would miss the rare long recordings that take much of a run's time.
    """
    sizes = np.asarray(sizes, dtype=float)
    parts = [np.argsort(sizes, kind="stable")]
    while len(parts) < min(count, len(sizes)):
        worst = max((i for i, part in enumerate(parts) if len(part) > 1), key=lambda i: _errors(sizes[parts[i]])[-1])
        part = parts[worst]
        cut = 1 + int(np.argmin(_errors(sizes[part])[:-1] + _errors(sizes[part[::-1]])[-2::-1]))
        parts[worst : worst + 1] = part[:cut], part[cut:]
    return [Typical(int(p[np.abs(sizes[p] - sizes[p].mean()).argmin()]), len(p) / len(sizes)) for p in parts]


def _errors(sizes: np.ndarray) -> np.ndarray:
    """For each beginning of `sizes`, the squared error to expect in its total when one batch stands for it."""
    counts, totals = np.arange(1, len(sizes) + 1), np.cumsum(sizes)
    return counts * np.cumsum(sizes**2) - totals**2 + (_TIMING_NOISE * totals) ** 2
