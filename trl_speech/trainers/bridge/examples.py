"""From a user's dataset to numbered rows, and the choice among a row's views."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from datasets import Dataset, IterableDataset

from ...data.columns import CLIP_COLUMNS
from ...data.layouts import standard_row
from ...data.rows import SpeechRow, conversation, parse_row

ROW_NUMBER, _IDENTITY = "trl_speech_row", "trl_speech_identity"


@dataclass(eq=False)
class Example:
    """A row, read only if it is used: TRL's samplers ask for each row many times over, and use it once."""

    index: int
    name: str
    source: Dataset | dict[str, Any]

    @property
    def label(self) -> str:
        return f"Row {self.index} of the {self.name} dataset"

    @cached_property
    def columns(self) -> Mapping[str, Any]:
        return standard_row(self.source[self.index] if isinstance(self.source, Dataset) else self.source, self.label)

    @cached_property
    def row(self) -> SpeechRow:
        if self.columns.get("image") is not None or self.columns.get("images"):
            raise ValueError(f"{self.label} has an image, which would not reach the model. Remove that column.")
        return parse_row(self.columns, self.label, raw_text=True)

    @property
    def is_standard(self) -> bool:
        """Whether TRL would give rewards its prompt and completion as strings."""
        prompt = self.columns.get("prompt", [])
        return isinstance(prompt, str | None) and not self.columns.get("messages")

    def for_rewards(self, standard: bool) -> dict[str, Any]:
        """The row's columns without their audio, and the prompt as it was written."""
        columns = {
            k: v for k, v in self.columns.items() if k not in (*CLIP_COLUMNS, "image", "images", ROW_NUMBER, _IDENTITY)
        }
        if standard:
            return {**columns, "prompt": columns.get("prompt") or ""}
        written = conversation(self.columns)
        prompt = [
            {**parsed, "content": turn["content"]} if isinstance(turn.get("content"), str) else parsed
            for parsed, turn in zip(self.row.messages, [*written, {}], strict=False)
        ]
        return {**columns, "prompt": prompt, **({"messages": prompt} if "messages" in columns else {})}


def reward_rows(samples: Sequence[tuple[Example, int, int]]) -> list[dict[str, Any]]:
    """What rewards are told of each (row, group, view). All have the same keys, and the same form of prompt."""
    standard = all(example.is_standard for example, _, _ in samples)
    columns = {example: example.for_rewards(standard) for example in dict.fromkeys(e for e, _, _ in samples)}
    blank = {name: None for row in columns.values() for name in row}
    return [{**blank, **columns[example], "group_id": group, "view_id": view} for example, group, view in samples]


class Examples(torch.utils.data.Dataset):
    def __init__(self, dataset: Dataset, name: str) -> None:
        self.dataset, self.name = dataset, name

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Example:
        return Example(int(index), self.name, self.dataset)


def as_examples(batch: Sequence[Example | dict[str, Any]], name: str) -> list[Example]:
    """A loader's batch, in which repeats of a row are one object."""
    distinct: dict[int | str, Example] = {}
    return [
        distinct.setdefault(item.index, item)
        if isinstance(item, Example)
        else distinct.setdefault(item[_IDENTITY], Example(item[ROW_NUMBER], name, item))
        for item in batch
    ]


def numbered(stream: IterableDataset) -> IterableDataset:
    """The stream with what `as_examples` needs: each row's number, and a mark that its repeats share."""
    return stream.map(_number, with_indices=True)


def choose_views(available: int, wanted: int, *seed: int) -> list[int]:
    """`wanted` of a row's views, in order. None is used twice until all are used once."""
    if available == 1:
        return [0] * wanted
    return sorted(np.resize(np.random.default_rng(seed).permutation(available), wanted).tolist())


@lru_cache(maxsize=1024)  # each member of a group asks, and so does reading ahead
def spread_views(available: int, wanted: int, size: int, *seed: int) -> tuple[int, ...]:
    """The view of each of a group's `size` members: `wanted` of the row's views, in runs of about equal length."""
    views = choose_views(available, min(wanted, size), *seed)
    return tuple(views[member * len(views) // size] for member in range(size))


def _number(columns: dict[str, Any], index: int) -> dict[str, int | str]:
    return {ROW_NUMBER: index, _IDENTITY: uuid4().hex}  # each shard of a stream may count from 0
