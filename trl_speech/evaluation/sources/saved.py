"""Replies that were generated earlier, here or by other software."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from ...answers.targets import TASKS
from ...data.columns import CLIP_COLUMNS, MESSAGE_COLUMNS
from ...data.manifests import read_manifest
from ...data.rows import AUDIO_TAG
from ...judge.local import short_name
from ..instructions import Rows
from ..records import Key, Record
from ..results import scaffolds_in
from ..store import REPLIES, RUN, SCORES, read_json
from .matching import Matcher, cell_key, plain_names

_COLUMNS = ("reply", "response", "answer_prediction", "predict_answer", "model_output", "model_prediction")


class SavedReplies:
    """A JSONL, JSON or CSV file with a reply on each line, or an earlier run's output folder.

    A line finds its instruction by `row` (from 0), by an id, by its audio's path, or by the dataset's text that it
    repeats. It finds its view by `view`, by that path, or by its order among the instruction's lines. Position decides
    only where nothing in the file speaks against it, and `notes` then says so. A reply that the file lacks counts as
    failed.

    Args:
        column: The column that holds the reply. By default `reply`, or the name that a benchmark's own files use.
    """

    def __init__(self, path: str | os.PathLike[str], column: str | None = None) -> None:
        self.path = Path(path) / REPLIES if Path(path).is_dir() else Path(path)
        lines = list(read_manifest(str(self.path), str(self.path.parent)))
        self._lines = [plain_names(line) for line in lines]
        # MMAU's official file holds each reply under two names.
        columns = {name: [line.get(name) for line in self._lines] for name in ([column] if column else _COLUMNS)}
        found = [name for name in columns if any(name in line for line in self._lines)]
        if not found or any(columns[name] != columns[found[0]] for name in found):
            present = ", ".join(dict.fromkeys(name for line in lines for name in line))
            raise ValueError(f"Name the column of {self.path} that holds the replies. It has: {present}.")
        self._column = found[0]
        self.notes: list[str] = []
        self.name = short_name(self.path)
        self.has_scaffold = any(map(_is_scaffolded, self._lines))
        run = self.path.with_name(RUN)
        self.dataset_hash = read_json(run)["dataset"] if self.path.name == REPLIES and run.exists() else None
        scores = self.path.with_name(SCORES)
        self.scaffolds = scaffolds_in(read_json(scores)["about"]) if self.dataset_hash and scores.exists() else []

    def identity(self) -> Any:
        return {"replies": xxhash.xxh3_128_hexdigest(self.path.read_bytes()), "column": self._column}

    def as_dataset(self) -> list[dict[str, Any]]:
        """The file's lines as the rows that they answer, for a file that keeps each `solution` beside its reply."""
        if not any(line.get("solution") is not None or line.get("answer") is not None for line in self._lines):
            raise ValueError(f"{self.path} has no `solution` column. Give the dataset that it answers.")
        left_out = (self._column, *_COLUMNS, *CLIP_COLUMNS, *MESSAGE_COLUMNS, "answer")
        rows = []
        for line in self._lines:
            row = {name: value for name, value in line.items() if name not in left_out}
            if cell_key(row.get("task")).lower() not in ("", *TASKS):  # such as MMAU's sound, speech and music
                row = {"group": row.pop("task")} | row
            rows.append(row | {"solution": line.get("solution", line.get("answer")), "prompt": _question(line)})
        return rows

    def fill(self, records: Sequence[Record], rows: Rows) -> list[Record]:
        """The records, which are those of the dataset `rows`, with their replies."""
        order = [(record.row, record.view) for record in records]
        keys = [line | {self._column: None, self._column.lower(): None} for line in self._lines]
        matched, by_position = Matcher(rows, order, keys, str(self.path)).match()
        self.notes = [f"The replies in {self.name} were matched to the dataset's rows by their order."] * by_position
        names = {(record.row, record.view_name): record.view for record in records}
        wanted = set(order)
        found: dict[Key, Mapping[str, Any]] = {}
        for number, (places, line) in enumerate(zip(matched, self._lines, strict=True), 1):
            row, view, scaffold = places[0][0], cell_key(line.get("view")), _is_scaffolded(line)
            if view:
                places = [(row, int(view) if view.isdecimal() else names.get((row, view), -1))]
            if places[0] not in wanted:
                raise ValueError(
                    f"Reply {number} of {self.path} is for a prompt that the dataset lacks: row {row}, view {view}."
                )
            key = next((key for place in places if (key := Key(*place, scaffold)) not in found), None)
            if key is None:
                raise ValueError(f"Reply {number} of {self.path} repeats row {row}, view {places[-1][1]}.")
            found[key] = line
        return [self._filled(record, found.get(record.key, {})) for record in records]

    def _filled(self, record: Record, line: Mapping[str, Any]) -> Record:
        if (reply := line.get(self._column)) is None:
            return replace(record, error=line.get("error") or "the file has no reply to this prompt")
        kept = {name: line[name] for name in ("truncated", "heard", "latency_seconds", "batch_size") if name in line}
        return replace(record, reply=str(reply), **(kept if self.dataset_hash else {}))


def _question(line: Mapping[str, Any]) -> str:
    asked = (line.get(name) for name in ("prompt", "question", "instruction"))
    return next((text.replace(AUDIO_TAG, "") for text in asked if isinstance(text, str)), "") or "(not saved)"


def _is_scaffolded(line: Mapping[str, Any]) -> bool:
    return str(line.get("scaffold")).lower() == "true"
