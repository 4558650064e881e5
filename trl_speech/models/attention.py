"""Attention over one flat row of tokens, as a plan directs.

Linear layers cost the same for any arrangement of tokens, so we give them each distinct token once and no padding.
Only attention needs to know who sees whom. A call that passes `plan=` has its attention done by that plan, through
transformers' attention interface; every other call keeps the model's own backend, FlashAttention included.
"""

import copy
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

_NAME = "trl_speech_planned"
# cuDNN's kernel is left out: it builds itself anew for each shape, and our shapes change with every batch.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Plan(Protocol):
    def attend(self, layer: "Layer", query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All tensors are (tokens, heads, head size)."""


class Layer(NamedTuple):
    """One attention layer's settings. With a `window`, a token sees only so many tokens, up to itself."""

    number: int
    scale: float
    dropout: float
    window: int | None


@dataclass(frozen=True)
class Block:
    """A batch of attention problems of similar size. With no `visible`, they are plainly causal or plainly full."""

    queries: Tensor  # (rows, queries): indices into the flat row
    keys: Tensor  # (rows, keys)
    visible: Tensor | None = None  # (rows, 1, queries or 1, keys)
    causal: bool = False

    def within(self, window: int) -> "Block":
        """The same block under a sliding window. Its keys must stand in the order of their positions."""
        if self.keys.shape[1] <= window:
            return self
        if self.visible is not None:
            return Block(self.queries, self.keys, last_visible(self.visible, window))
        band = torch.ones(self.keys.shape[1], self.keys.shape[1], dtype=torch.bool, device=self.keys.device)
        return Block(self.queries, self.keys, band.tril_().triu_(1 - window)[None, None])


@dataclass(frozen=True)
class BlockPlan:
    """Gathers tokens into blocks, attends within each, and returns each token's result to its place."""

    blocks: list[Block]
    results: Tensor  # (tokens,): each token's index among all the blocks' queries
    _windowed: dict[int, list[Block]] = field(default_factory=dict)

    @classmethod
    def of(cls, blocks: Sequence[tuple[Block, np.ndarray]], num_tokens: int, device: torch.device) -> "BlockPlan":
        """`blocks` pairs each block, on the CPU, with a (rows, queries) mask of the queries that are not padding."""
        queries = np.concatenate([block.queries.numpy().ravel() for block, _ in blocks])
        real = np.flatnonzero(np.concatenate([mask.ravel() for _, mask in blocks]))
        results = np.zeros(num_tokens, dtype=np.int64)
        results[queries[real]] = real
        moved = [
            Block(
                b.queries.to(device), b.keys.to(device), None if b.visible is None else b.visible.to(device), b.causal
            )
            for b, _ in blocks
        ]
        return cls(moved, torch.from_numpy(results).to(device))

    @classmethod
    def separate(cls, lengths: Sequence[int], device: torch.device) -> "BlockPlan":
        """Consecutive runs of tokens, each of which sees all of itself and nothing else."""
        runs = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
        blocks = []
        for bucket in similar_lengths(lengths):
            index, real = padded([runs[i] for i in bucket])
            blocks.append((Block(index, index, None if real.all() else torch.from_numpy(real)[:, None, None]), real))
        return cls.of(blocks, sum(lengths), device)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.window and layer.window not in self._windowed:
            self._windowed[layer.window] = [block.within(layer.window) for block in self.blocks]
        outputs = []
        for block in self._windowed[layer.window] if layer.window else self.blocks:
            q, k, v = gather(query, block.queries), gather(key, block.keys), gather(value, block.keys)
            visible = None if block.visible is None else block.visible.to(q.device)
            if q.is_cuda and k.shape[1] != q.shape[1] and (visible is not None or q.dtype == torch.float32):
                # The GPU kernel for masks and for float32 does not take grouped heads.
                k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
            grouped = k.shape[1] != q.shape[1]
            output = sdpa(q, k, v, visible, layer.dropout, block.causal, scale=layer.scale, enable_gqa=grouped)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        joined = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return joined.index_select(0, self.results.to(joined.device))


def last_visible(visible: Tensor, window: int) -> Tensor:
    """Of the keys that each query sees, which stand in the order of their positions, the last `window`."""
    seen = visible.cumsum(-1, dtype=torch.int32)
    return visible & (seen > seen[..., -1:] - window)


def sdpa(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    with sdpa_kernel(_KERNELS) if query.is_cuda else nullcontext():
        return scaled_dot_product_attention(query, *args, **kwargs)


def gather(tokens: Tensor, index: Tensor) -> Tensor:
    """(tokens, heads, size) to (rows, heads, length, size), by a (rows, length) index."""
    return tokens.index_select(0, index.flatten().to(tokens.device)).unflatten(0, index.shape).transpose(1, 2)


def padded(rows: Sequence[np.ndarray], left: bool = False) -> tuple[Tensor, np.ndarray]:
    """Rows of integers as one zero-padded tensor, and the mask of what is not padding."""
    lengths = np.array([len(row) for row in rows])
    real = np.arange(lengths.max()) < lengths[:, None]
    real = real[:, ::-1].copy() if left else real
    index = np.zeros(real.shape, dtype=np.int64)
    index[real] = np.concatenate(rows)
    return torch.from_numpy(index), real


def similar_lengths(lengths: Sequence[int]) -> list[list[int]]:
    """Indices in buckets that can be padded together at little cost."""
    buckets: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if not buckets or lengths[index] + 32 < 0.7 * lengths[buckets[-1][0]]:
            buckets.append([])
        buckets[-1].append(index)
    return buckets


def plan_obstacle(decoder: Any) -> str | None:
    """Why a plan cannot run this decoder, as far as its parts tell. None if nothing is in the way."""
    if not (layers := getattr(decoder, "layers", None)):
        return f"its decoder, {type(decoder).__name__}, is not a stack of attention layers"
    kinds = set(getattr(decoder.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds or not all(hasattr(layer, "self_attn") for layer in layers):
        return f"its decoder has layers that are not plain attention ({min(kinds, default=type(layers[0]).__name__)})"
    return None


def accept_plans(layers: Iterable[nn.Module]) -> None:
    """Let these transformer layers take `plan=`.

    The switch is a hook on each attention module, so it is made again when activation checkpointing replays a layer.
    """
    for index, layer in enumerate(layers):
        attention: Any = layer.self_attn
        if hasattr(attention, "planned_config"):
            return
        attention.stock_config, attention.planned_config = attention.config, copy.deepcopy(attention.config)
        attention.planned_config._attn_implementation = _NAME
        kinds = getattr(attention.config, "layer_types", None)
        sliding = kinds and kinds[index] == "sliding_attention"  # some decoders put the window in their mask alone
        attention.planned_layer, attention.planned_window = index, attention.config.sliding_window if sliding else None
        attention.register_forward_pre_hook(_switch_to_plan, with_kwargs=True)
        attention.register_forward_hook(_switch_back, always_call=True)


def _switch_to_plan(attention: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if "plan" in kwargs:
        vars(attention)["config"] = attention.planned_config


def _switch_back(attention: Any, args: Any, output: Any) -> None:
    vars(attention)["config"] = attention.stock_config


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *,
    plan: Plan,
    scaling: float,
    dropout: float = 0.0,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if kwargs.get("softcap") is not None or kwargs.get("s_aux") is not None:
        raise ValueError(f"{type(module).__name__} caps its scores or has attention sinks, which are not supported.")
    # Under autocast the rotary embedding leaves queries and keys in float32.
    query, key, value = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    layer = Layer(module.planned_layer, scaling, dropout, kwargs.get("sliding_window") or module.planned_window)
    return plan.attend(layer, query, key, value)[None], None


AttentionInterface.register(_NAME, _attend)
