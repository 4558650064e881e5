"""Find the prompt that each line of a file of replies answers. A wrong match would give a wrong score in silence."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, reduce
from typing import Any, TypeVar

from ...answers.targets import cell_text
from ...data.columns import AUDIO_SUFFIXES
from ..benchmarks.loading import BenchmarkSet
from ..instructions import Rows, speech_row

K = TypeVar("K")
Line = Mapping[str, Any]
Place = tuple[int, int]
"""A row and one of its views."""
Places = frozenset[Place]
Finder = Callable[[Any], Places | None]

_ID = re.compile(r"(?:(?:question|sample|example|item|case|doc|utt|utterance)_?|q|uu?|_)?id|key|utt|index|idx")
_AUDIO = re.compile(r"audios?|wav|(?:audio_?|wav_?)?(?:file_?(?:name|path)?|path)|audio_(?:id|url|name)")
_ASKED = ("question", "prompt", "instruction", "transcript")
_CONTENT = (*_ASKED, "choices", "options", "solution", "answer", "reference")
_SUFFIX = re.compile(f"(?:{'|'.join(map(re.escape, AUDIO_SUFFIXES))})$", re.IGNORECASE)
_LETTER = re.compile(r"^\(?[A-Z][.)] +")


def plain_names(line: Line) -> dict[str, Any]:
    """The line with `ID` as `id` and `Audio Path` as `audio_path`. A name that is already plain wins."""
    return {re.sub(r"[ -]", "_", name.strip().lower()): value for name, value in line.items()} | dict(line)


def cell_key(value: Any) -> str:
    """A cell, such that 7, "7" and the 7.0 that pandas writes in a column with blanks are equal."""
    if isinstance(value, list | tuple):
        return "\n".join(_LETTER.sub("", cell_key(item)) for item in value).lower()
    return re.sub(r"^(\d+)\.0$", r"\1", " ".join(cell_text(value).split()))


def _path_tails(clip: Any) -> list[tuple[str, ...]]:
    """The ends of a clip's path, longest first. Another machine has other folders, and perhaps another format."""
    path = clip.get("path") or clip.get("url") if isinstance(clip, Mapping) else clip
    if not isinstance(path, str | os.PathLike) or os.fspath(path).startswith("data:"):
        return []
    parts = [part for part in re.split(r"[/\\]", _SUFFIX.sub("", os.fspath(path).strip())) if part not in ("", ".")]
    return [tuple(parts[start:]) for start in range(len(parts))]


def _index(pairs: Iterable[tuple[K, Place]]) -> dict[K, Places]:
    places = defaultdict(list)
    for key, place in pairs:
        places[key].append(place)
    return {key: frozenset(found) for key, found in places.items()}


class Matcher:
    """The dataset's prompts, indexed by whatever `lines` may know them by.

    `order` is that of a file with a line for every prompt, and `file` names the lines in errors.
    """

    def __init__(self, rows: Rows, order: Sequence[Place], lines: Sequence[Line], file: str) -> None:
        self._rows, self._order, self._lines, self._file = rows, order, lines, file
        self._views = _index((place[0], place) for place in order)
        self._both = cache(frozenset.intersection)  # thousands of lines may share a file's name or a solution
        present = list(dict.fromkeys(name for line in lines for name, value in line.items() if value is not None))
        self._keys = [name for name in present if name == "row" or _ID.fullmatch(name) or _AUDIO.fullmatch(name)]
        self._cells = [self._read(index, [*self._keys, "id", *_CONTENT]) for index in range(len(rows))]
        self._has_ids = any(cells["id"] for cells in self._cells)
        self._by_tail = _index(
            (tail, (index, view))
            for index in (range(len(rows)) if set(self._keys) - {"row"} else ())
            for view, clips in enumerate(speech_row(rows, index).views)
            for clip in clips
            for tail in _path_tails(clip)
        )
        self._finders = {name: self._finder(name) for name in self._keys}
        self._content = [name for name in _CONTENT if name in present and self._tells_rows_apart(name)]
        self._by_content = _index((tuple(self._cells[p[0]][name] for name in self._content), p) for p in order)

    def _read(self, index: int, names: Sequence[str]) -> dict[str, str]:
        """A benchmark's replies carry its published columns, so those come before ours."""
        published: Line = self._rows.source_row(index) if isinstance(self._rows, BenchmarkSet) else {}
        row = plain_names({**self._rows[index], **published})
        return {name: cell_key(row.get(name)) for name in names if not _AUDIO.fullmatch(name)}

    def _tells_rows_apart(self, name: str) -> bool:
        """A prompt that every row has says nothing, and nor does one in another program's template."""
        ours = {cells[name] for cells in self._cells} - {""}
        return len(ours) > 1 and any(cell_key(line.get(name)) in ours for line in self._lines)

    def _finder(self, name: str) -> Finder:
        if name == "row":
            return lambda value: self._views.get(int(key)) if (key := cell_key(value)).isdecimal() else None
        has_column = any(cells.get(name) for cells in self._cells)
        if name in ("index", "idx") and not has_column:  # a count may differ from the ids by one
            return lambda value: None
        index = _index((self._cells[place[0]][name if has_column else "id"], place) for place in self._order)
        if _AUDIO.fullmatch(name):
            return lambda value: self._heard(value) or (index.get(key) if (key := cell_key(value)) else None)
        if has_column or self._has_ids:  # a blank id finds the rows whose id is blank too
            return lambda value: index.get(cell_key(value))
        return lambda value: self._heard(cell_key(value))  # a dataset without ids is often keyed by its files' names

    def _heard(self, value: Any) -> Places | None:
        clips = value if isinstance(value, list) else [value]
        found = [next(filter(None, map(self._by_tail.get, _path_tails(clip))), frozenset()) for clip in clips]
        return reduce(self._both, found) if found else None

    def _candidates(self, number: int, line: Line) -> tuple[Places | None, bool]:
        """The prompts that the line may answer, or None if nothing in it tells; and whether that settles its row."""
        found = {name: places for name, find in self._finders.items() if (places := find(line.get(name)))}
        if "row" in self._keys and "row" not in found and (row := cell_key(line.get("row"))):
            raise ValueError(f"Reply {number} of {self._file} is for a prompt that the dataset lacks: row {row}.")
        if not found and self._has_ids and cell_key(line.get("id")):
            raise ValueError(f"{self._file} has a reply for the id {line['id']!r}, which the dataset lacks.")
        alike = self._by_content.get(tuple(cell_key(line.get(name)) for name in self._content), frozenset())
        if not found:
            return self._narrowed(alike) if self._content else (None, False)
        if not (places := reduce(self._both, found.values())):
            raise ValueError(f"Reply {number} of {self._file} names different rows by {' and by '.join(found)}.")
        if not self._is_one_row(places):
            return self._narrowed(self._both(places, alike)) if self._content else (places, False)
        row_of = next(iter(places))[0]
        # A corrected solution changes no reply, but other choices make it the answer to another question.
        if self._cells[row_of]["choices"] and cell_key(line.get("choices")) not in ("", self._cells[row_of]["choices"]):
            raise ValueError(f"Reply {number} of {self._file} has other `choices` than row {row_of} of the dataset.")
        return places, True

    def _narrowed(self, places: Places) -> tuple[Places, bool]:
        """A solution can bear the order out. It cannot place a line, since it may be the model's own answer."""
        return places, self._is_one_row(places) and any(name in _ASKED for name in self._content)

    def match(self) -> tuple[list[list[Place]], bool]:
        """For each line, the views of one row that it may answer; and whether any line went by position alone."""
        order = self._order
        read = [self._candidates(number, line) for number, line in enumerate(self._lines, 1)]
        found, unsure = [places for places, _ in read], [n for n, (_, settled) in enumerate(read, 1) if not settled]
        if not unsure:
            return [sorted(places or ()) for places in found], False
        remedy = "Give each line its row's `id`, its `audio` path, or its `row` from 0."
        if len(found) != len(order):
            raise ValueError(
                f"{self._file} has {len(found):,} replies for {len(order):,} prompts, and nothing in reply "
                f"{unsure[0]} names one of them. {remedy}"
            )
        unread = [name for name in self._keys if not self._counts(name)]
        for number, (place, places, line) in enumerate(zip(order, found, self._lines, strict=True), 1):
            if places is not None and place not in places:
                raise ValueError(
                    f"{self._file} is not in the dataset's order, or answers another dataset: reply {number} differs "
                    f"from row {place[0]} in {', '.join(self._keys + self._content)}. {remedy}"
                )
            if places is None and unread:
                raise ValueError(
                    f"Reply {number} of {self._file} has the {unread[0]} {line.get(unread[0])!r}, which names no "
                    f"prompt of the dataset. {remedy}"
                )
        return [sorted(self._views[row]) for row, _ in order], True

    def _is_one_row(self, places: Places | None) -> bool:
        return bool(places and places <= self._views[next(iter(places))[0]])

    def _counts(self, name: str) -> bool:
        """Whether the column only numbers the lines or their rows, from 0 or 1, and so bears their order out."""
        values = [cell_key(line.get(name)) for line in self._lines]
        counts = (range(len(self._order)), [row for row, _ in self._order])
        return any(values == [str(number + start) for number in count] for count in counts for start in (0, 1))
