"""The key-value cache for sampling, in which a prompt is stored once for several of its samples.

A cache row holds one prompt and then, step by step, one slot for each of `width` samples. A mask shows each sample
the prompt and its own slots. Decoding is bound by reading memory, so the masked arithmetic is free while `width` is
small, and the prompt is read once in place of `width` times.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...models.attention import Layer, last_visible, sdpa


class StepMasks:
    """A pass's additive (rows, 1, queries, slots) mask, in each form that a layer needs.

    Query heads that share a key head become extra queries of that head, so the mask repeats each query `groups` times.
    """

    def __init__(self, mask: Tensor, groups: int, longest: float) -> None:
        self._mask, self._groups, self._longest = mask, groups, longest
        self._forms: dict[tuple[int, int | None], Tensor] = {(groups, None): mask}

    def of(self, groups: int, window: int | None) -> Tensor:
        form = groups, window if window and window < self._longest else None
        if form not in self._forms:
            mask = self._mask[:, :, :: self._groups]
            if form[1]:
                mask = mask.where(last_visible(mask == 0, form[1]), -torch.inf)
            self._forms[form] = mask[:, :, :, None].expand(-1, -1, -1, groups, -1).flatten(2, 3)
        return self._forms[form]


class Cache:
    """A plan for one decoding step. Between calls to `reshape`, its tensors stay in place, as a CUDA graph needs.

    Attributes:
        seats: for each token of a step, its index in the flattened (rows, width) grid.
        fixed_length: attend over the whole capacity, so that no shape changes from step to step.
    """

    def __init__(self, layers: list[Tensor], in_prompt: Tensor, width: int, seats: Tensor, heads: int) -> None:
        self.layers = layers  # each (2, rows, key heads, slots, head size)
        self.width, self.seats = width, seats
        self.fixed_length = False
        self.used = self.longest = in_prompt.shape[1]
        device, self._groups = in_prompt.device, heads // layers[0].shape[2]
        self._mask = layers[0].new_zeros(len(in_prompt), 1, width * self._groups, self.used, device=device)
        self._mask.masked_fill_(~in_prompt[:, None, None], -torch.inf)
        own = torch.eye(width, device=device).repeat_interleave(self._groups, 0)
        self._own = own.log().to(self._mask.dtype)
        self._slots = torch.arange(self.used - width, self.used, device=device)

    @property
    def rows(self) -> int:
        return self._mask.shape[0]

    @property
    def full(self) -> bool:
        return self.used + self.width > self._mask.shape[-1]

    def reshape(self, steps: int) -> None:
        """Drop the rows in which no seat is taken, and make room for `steps` more steps."""
        kept, rows = (self.seats // self.width).unique(return_inverse=True)
        self.seats = rows * self.width + self.seats % self.width
        extra = steps * self.width
        extra += -(self.used + extra) % 16  # the GPU kernel wants its mask aligned
        rows_kept = slice(None) if len(kept) == self.rows else kept
        self._mask = pad(self._mask[rows_kept, ..., : self.used], (0, extra), value=-torch.inf)
        for index, layer in enumerate(self.layers):
            here = rows_kept.to(layer.device) if isinstance(rows_kept, Tensor) else rows_kept
            self.layers[index] = pad(layer[:, here, :, : self.used], (0, 0, 0, extra))

    def advance(self) -> None:
        """Open the next slot of every sample."""
        self._mask[..., self.used : self.used + self.width] = self._own
        self._slots += self.width
        self.used += self.width
        self.longest += 1
        if self.fixed_length:
            self._masks = StepMasks(self._mask, self._groups, self._mask.shape[-1])
        else:
            self._masks = StepMasks(self._mask[..., : self.used], self._groups, self.longest)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        stored, device = self.layers[layer.number], query.device
        heads, size = key.shape[1:]
        seats = None if len(query) == self.rows * self.width else self.seats.to(device)

        def on_grid(tokens: Tensor) -> Tensor:
            if seats is not None:
                tokens = tokens.new_zeros(self.rows * self.width, *tokens.shape[1:]).index_copy_(0, seats, tokens)
            return tokens.reshape(self.rows, self.width, heads, -1, size).transpose(1, 2).flatten(2, 3)

        length = stored.shape[3] if self.fixed_length else self.used
        if self.fixed_length:
            stored.index_copy_(3, self._slots, torch.stack([on_grid(key), on_grid(value)]))
        else:
            stored[0, :, :, length - self.width : length] = on_grid(key)
            stored[1, :, :, length - self.width : length] = on_grid(value)
        keys, values = stored[:, :, :, :length]
        mask = self._masks.of(query.shape[1] // heads, layer.window)
        output = sdpa(on_grid(query), keys, values, mask.to(device), scale=layer.scale)
        output = output.unflatten(2, (self.width, -1)).transpose(1, 2).reshape(self.rows * self.width, -1, size)
        return output if seats is None else output.index_select(0, seats)
