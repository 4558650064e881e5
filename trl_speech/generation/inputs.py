"""What `generate` is given, as prompts that each have a name."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..answers.replies import content_text
from ..data.clips import Clip, describe_clip
from ..data.columns import AUDIO_SUFFIXES, CLIP_COLUMNS, MESSAGE_COLUMNS
from ..data.datasets import load_test_split
from ..data.folders import audio_files, is_only_recordings
from ..data.layouts.files import MANIFEST_SUFFIXES
from ..data.reading import Reading
from ..data.rows import SpeechPrompt, label_row, parse_row
from ..data.splits import ALL, split_name
from ..data.tables import undecoded
from ..data.templates import Template
from ..data.text import suffix_of

logger = logging.getLogger(__name__)

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Request:
    """One prompt to answer. `row` is its place in the input, and `view` is None where a row has only one."""

    prompt: SpeechPrompt
    row: int
    id: str | None
    view: str | None

    def name(self, folder: Path) -> str:
        """Its recordings' paths, which start from `folder` if they lie within it."""
        names = [describe_clip(clip).removeprefix(os.path.join(folder, "")) for clip in self.prompt.clips]
        return ", ".join(name for name in names if not name.startswith("<")) or f"row {self.row}"

    @property
    def text(self) -> str:
        return content_text(self.prompt.messages[-1]["content"]).strip()


class Requests:
    """Every view of every row of the inputs, checked. It can be gone through again, and holds no audio of its own.

    Args:
        inputs: as `generate` takes them.
        split: by default, all of a manifest's rows, and the held-out split of a folder or a Hub dataset with several.
        options: the keywords of `load_speech_dataset`.
    """

    def __init__(self, inputs: Any, split: str | None = None, **options: Any) -> None:
        self._split, self._options = split, options
        prompt, system = options.get("prompt") or None, options.get("system") or None
        self.asked = {"prompt": prompt, "system": system}
        self._reading = Reading(options.get("columns") or {}, Template(prompt) if prompt else None, system)
        self.paths: list[Path] = []
        self._recordings: set[str] = set()
        if isinstance(inputs, Iterator):
            inputs = list(inputs)
        self._tables = [self._open(each) for each in (inputs if isinstance(inputs, list | tuple) else [inputs])]
        here = Path.cwd()
        names = [request.name(here) if request.prompt.clips else None for request in self]
        if not any(names):
            raise ValueError(
                "The input has no audio. Give recordings, or map a manifest's column of paths to ours, as in "
                'columns={"wav": "audio"} (--columns).'
            )
        self._count, self.share_names = len(names), len(set(names)) < len(names)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Request]:
        written = (row for rows, is_read in self._tables for row in (rows if is_read else self._read(rows)))
        for index, columns in enumerate(written):
            row = parse_row(columns, label_row(columns, index))
            name = None if columns.get("id") is None else str(columns["id"])
            for view in range(row.num_views):
                yield Request(row.prompt(view), index, name, row.view_name(view) if row.num_views > 1 else None)

    def _read(self, rows: Iterable[Row]) -> Iterator[Row]:
        return self._reading.read_all(rows, "the input", self._options.get("audio_root"), None)

    def _open(self, given: Any) -> tuple[Iterable[Row], bool]:
        """An input's rows, and whether the loader has already applied the prompt and the columns."""
        if hasattr(given, "column_names"):
            if isinstance(given, Mapping):
                raise TypeError(f"Give one split of the dataset: one of {list(given)}.")
            return undecoded(given).with_format(None), False
        if isinstance(given, Mapping) and (self._reading.columns or given.keys() & {*CLIP_COLUMNS, *MESSAGE_COLUMNS}):
            return [given], False
        if not isinstance(given, str | os.PathLike) or "://" in os.fspath(given):
            return self._of_clips([given])
        path = Path(os.path.abspath(os.path.expanduser(given)))
        self.paths.append(path)
        if path.is_dir() and (self._options.get("unlabelled") or (not self._split and is_only_recordings(path))):
            return self._of_files(audio_files(path))
        if path.is_file() and suffix_of(path) not in (*MANIFEST_SUFFIXES, ".scp"):
            return self._of_files([path])
        if not path.exists() and (suffix_of(path) in AUDIO_SUFFIXES or "/" not in os.fspath(given)):
            raise FileNotFoundError(f"{path} does not exist. Give recordings, folders, manifests or a Hub id.")
        split = self._split or (ALL if path.is_file() else None)
        rows = load_test_split(given, split, **self._options)
        if not split and split_name(rows):
            logger.warning("Answering the split `%s` of %s.", split_name(rows), given)
        return rows, True

    def _of_files(self, files: list[Path]) -> tuple[list[Row], bool]:
        """A file that is named twice, as it is beside its own folder, is answered once."""
        new = [name for name in map(str, files) if name not in self._recordings]
        self._recordings.update(new)
        return self._of_clips(new)

    def _of_clips(self, clips: list[Clip]) -> tuple[list[Row], bool]:
        reading = Reading(prompt=self._reading.prompt, system=self._reading.system)
        return list(reading.read_all(({"audio": clip} for clip in clips), "a recording alone", None, None)), True
