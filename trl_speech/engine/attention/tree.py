"""The key-value cache for replies that are decoded as a tree, several tokens at a time.

A cache row holds one prompt and, in the order that they came, the tokens of all its branches. A mask shows each token
its own path. So a branch forks, or takes back a wrong draft, without any copying.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...models.attention import Layer, sdpa
from .cache import StepMasks

_MIN_ROOM = 64


class Path(NamedTuple):
    """The slots, all in one row and in ascending order, that hold a prompt and the start of a reply."""

    row: int
    slots: np.ndarray


class TreeCache:
    """A plan for one pass of decoding, which `extend` sets up.

    Args:
        layers: each layer's (slots, key heads, head size) keys and values. The first paths may lie anywhere in them.
    """

    def __init__(self, layers: list[tuple[Tensor, Tensor]], heads: int) -> None:
        self._layers, self._groups = layers, heads // layers[0][0].shape[1]
        self._used, self._capacity = np.zeros(0, int), 0

    def extend(self, paths: Sequence[Path], counts: Sequence[int]) -> list[Path]:
        """Add `counts` slots to the paths, for the next pass's tokens in order. All other paths are given up."""
        added = np.bincount([path.row for path in paths], counts, len(self._used)).astype(int)
        width = int(added.max())
        if not self._capacity or (self._used + added).max() > self._capacity or 2 * (added > 0).sum() <= len(added):
            paths, added = self._repack(paths, width), added[added > 0]
        used, taken, seats, extended = self._used.tolist(), [0] * len(added), list[int](), []
        for (row, slots), count in zip(paths, counts, strict=True):
            first = row * self._capacity + used[row] + taken[row]
            seats += range(row * width + taken[row], row * width + taken[row] + count)
            taken[row] += count
            extended.append(Path(row, np.concatenate([slots, self._numbers[first : first + count]])))
        # Each token sees its path up to itself.
        seen = [
            path.slots[: len(path.slots) - later]
            for path, count in zip(extended, counts, strict=True)
            for later in reversed(range(count))
        ]
        visible = np.zeros((len(added), width, (self._used + added).max()), bool)
        visible[..., 0] = True  # so that a seat with no token sees something
        starts = np.array(seats) * visible.shape[2] - np.array(seats) // width * self._capacity
        visible.ravel()[np.concatenate(seen) + starts.repeat([len(slots) for slots in seen])] = True
        keys, (rows, within) = self._layers[0][0], np.divmod(seats, width)
        self._seats = torch.tensor(seats, device=keys.device)
        self._new = torch.from_numpy(rows * self._capacity + self._used[rows] + within).to(keys.device)
        additive = np.where(visible, np.float32(0), np.float32(-np.inf)).repeat(self._groups, 1)
        mask = torch.from_numpy(additive).to(keys)[:, None]
        self._masks = StepMasks(mask, self._groups, max(len(path.slots) for path in extended))
        self._used = self._used + added
        return extended

    def _repack(self, paths: Sequence[Path], room: int) -> list[Path]:
        """Keep only these paths' rows and slots, and leave at least `room` free slots in each row."""
        by_row: dict[int, list[np.ndarray]] = {row: [] for row in sorted({path.row for path in paths})}
        for row, slots in paths:
            by_row[row].append(slots)
        kept = {row: np.unique(np.concatenate(slots)) for row, slots in by_row.items()}
        self._used = np.array([len(slots) for slots in kept.values()])
        longest = int(self._used.max())
        self._capacity = longest + room + max(_MIN_ROOM, longest // 2)
        self._capacity += -self._capacity % 16
        self._numbers = np.arange(len(kept) * self._capacity)
        sources = np.zeros((len(kept), self._capacity), int)
        sources[np.arange(self._capacity) < self._used[:, None]] = np.concatenate([*kept.values()])
        for number, (keys, values) in enumerate(self._layers):
            index = torch.from_numpy(sources.ravel()).to(keys.device)
            self._layers[number] = keys.index_select(0, index), values.index_select(0, index)
        moved = {row: number for number, row in enumerate(kept)}
        return [Path(moved[row], moved[row] * self._capacity + kept[row].searchsorted(slots)) for row, slots in paths]

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        heads, size = key.shape[1:]
        mask = self._masks.of(groups := query.shape[1] // heads, layer.window)
        mask, seats, new = (tensor.to(query.device) for tensor in (mask, self._seats, self._new))
        rows, _, queries, length = mask.shape
        width = queries // groups
        keys, values = (
            stored.index_copy_(0, new, tokens).view(rows, -1, heads, size)[:, :length].transpose(1, 2)
            for stored, tokens in zip(self._layers[layer.number], (key, value), strict=True)
        )
        grid = query.new_zeros(rows * width, *query.shape[1:]).index_copy_(0, seats, query)
        grid = grid.view(rows, width, heads, -1, size).transpose(1, 2).flatten(2, 3)
        output = sdpa(grid, keys, values, mask, scale=layer.scale).unflatten(2, (width, -1)).transpose(1, 2)
        return output.reshape(rows * width, -1, size).index_select(0, seats)
