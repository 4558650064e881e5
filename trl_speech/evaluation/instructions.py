"""Read a dataset once, before any reply is paid for, and keep all but its audio."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import Any

from ..answers.replies import ParsedReply, extract_answer
from ..answers.targets import Target, cell_text, read_target
from ..data.columns import CLIP_COLUMNS, MESSAGE_COLUMNS
from ..data.datasets import load_test_split, undecoded
from ..data.layouts import standard_row
from ..data.rows import SpeechPrompt, SpeechRow, label_row, parse_row
from ..data.scaffolds import resolve_scaffold
from ..data.summary import Summary
from ..rewards.samples import Sample
from .records import Key, Record

Rows = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Instruction:
    """What scoring needs of one row. `request` is all the text that a judge may know of it.

    `groups` has, for each view, a label for each column that the scores are broken down by.
    """

    index: int
    label: str
    columns: Mapping[str, Any]
    target: Target
    prompt: Any
    request: str
    asked: str
    reference: str
    view_names: Sequence[str]
    cue: str | None
    groups: Sequence[Sequence[str]]

    @property
    def expected(self) -> str | None:
        target = self.target
        if target.task == "choice":
            letters = dict(enumerate(ascii_uppercase))
            texts = [(letters.get(i, str(i + 1)), target.choices[i]) for i in sorted(target.correct)]
            return " / ".join(text if text == letter else f"{letter}. {text}" for letter, text in texts)
        return " / ".join(target.answers or self.columns.get("instruction_id_list") or ()) or None

    def scaffold(self, default: str) -> str:
        """The text that this row is answered under in the second pass. Its own columns win."""
        return self.columns.get("teacher_prompt") or resolve_scaffold(self.columns.get("scaffold") or default)

    def records(self, scaffold: bool) -> list[Record]:
        """A record, still without its reply, for each view."""
        name, expected = cell_text(self.columns.get("id")) or None, self.expected
        return [
            Record(self.index, view, scaffold, view_name, name, self.request, expected, self.cue, *_grouping(labels))
            for view, (view_name, labels) in enumerate(zip(self.view_names, self.groups, strict=True))
        ]


def _grouping(labels: Sequence[str]) -> tuple[str | None, list[str]]:
    known = list(filter(None, labels))
    return ", ".join(known) or None, known if len(labels) > 1 else []


def _value_in_view(columns: Mapping[str, Any], name: str, view: int, num_views: int) -> str:
    """A list as long as the row's views has a value for each. "view_params.voice" is a field of such a value."""
    column, _, key = (name, "", "") if name in columns else name.partition(".")
    value = columns.get(column)
    if isinstance(value, list | tuple) and len(value) == num_views:
        value = value[view]
    for part in key.split(".") if key else ():
        value = json.loads(value) if isinstance(value, str) and value.startswith("{") else value
        value = value.get(part) if isinstance(value, Mapping) else None
    return cell_text(value)


def _group_labels(columns: Mapping[str, Any], group_by: Sequence[str], num_views: int) -> list[list[str]]:
    def label(name: str, view: int) -> str:
        value = _value_in_view(columns, name, view, num_views)
        return f"{name}={value}" if value and len(group_by) > 1 else value

    return [[label(name, view) for name in group_by] for view in range(num_views)]


def as_rows(dataset: Any) -> Rows:
    """Any dataset as rows that can be indexed, with audio left undecoded."""
    if isinstance(dataset, str | os.PathLike):
        dataset = load_test_split(dataset)
    if isinstance(dataset, Mapping):
        raise TypeError(f"The dataset must be one split, or a list of rows. Choose one of {list(dataset)}.")
    dataset = undecoded(dataset)
    if getattr(dataset, "format", {}).get("type") not in (None, "custom"):
        dataset = dataset.with_format(None)  # tensors and arrays in place of lists would confuse the checkers
    rows = dataset if hasattr(dataset, "__len__") else list(dataset)
    if not len(rows):
        raise ValueError("The dataset has no rows.")
    return rows


def speech_row(rows: Rows, index: int) -> SpeechRow:
    row = rows[index]
    return parse_row(row, label_row(row, index))


def prompts_for(rows: Rows, keys: Sequence[Key], scaffold: str | None) -> Iterator[SpeechPrompt]:
    """The prompt of each key. A row is read once for a run of its keys."""
    index = None
    for key in keys:
        if key.row != index:
            index, row = key.row, speech_row(rows, key.row)
        yield row.prompt(key.view, scaffold if key.scaffold else None)


def read_instructions(rows: Rows, group_by: Sequence[str], summary: Summary | None = None) -> list[Instruction]:
    """Every row, checked and added to `summary`. A malformed one raises a `ValueError` that names it."""
    read = []
    for index, written in enumerate(rows):
        label = label_row(written, index)
        row = standard_row(written, label)
        parsed = parse_row(row, label)
        if summary is not None:
            summary.add(row, parsed)
        columns = {name: value for name, value in row.items() if name not in (*CLIP_COLUMNS, *MESSAGE_COLUMNS)}
        sample = Sample(ParsedReply("", ""), parsed.prompt().messages, columns)
        instruction = Instruction(
            index,
            label,
            columns,
            read_target(row, label),
            sample.prompt,
            sample.request,
            sample.asked,
            extract_answer(parsed.reference or ""),
            [str(parsed.view_name(view)) for view in range(parsed.num_views)],
            cell_text(columns.get("cue")),
            _group_labels(columns, group_by, parsed.num_views),
        )
        read.append(instruction)
    present = {name for instruction in read for name in instruction.columns}
    for place, name in enumerate(group_by):
        if name not in present and not any(labels[place] for each in read for labels in each.groups):
            raise ValueError(f"`group_by` is {name!r}, but the dataset's columns are {', '.join(sorted(present))}.")
    return read if "cue" in present else [replace(instruction, cue=None) for instruction in read]
