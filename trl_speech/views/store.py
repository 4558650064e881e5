"""The folder that a build writes: audio first, then manifest lines, then the state that makes them count.

A kill at any point leaves at most some lines past the sizes in the state file. Resuming cuts them off and makes those
rows again. The manifest gets its name only when it is whole, so a half-built set is never trained on by mistake.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from filelock import FileLock, Timeout

from ..files import replace_text
from .voice import SAMPLING_RATE

Rows = Sequence[Mapping[str, Any]]

FORMAT_VERSION = 1
_STATE, _TEST = "state.json", "test.jsonl"


@dataclass(frozen=True)
class Report:
    """What a build kept, redrew and dropped. `views_redrawn` counts those kept after one or more failed attempts.

    Of the rows that were kept, `test_rows` are in test.jsonl, and `rows_without_reply` have nothing for `sft` to learn.
    """

    rows_read: int = 0
    rows_dropped: int = 0
    views_kept: int = 0
    views_redrawn: int = 0
    views_dropped: int = 0
    seconds: float = 0.0
    test_rows: int = 0
    rows_without_reply: int = field(default=0, compare=False)
    manifest: str = field(default="", compare=False)
    rejections: str = field(default="", compare=False)

    def __str__(self) -> str:
        summary = (
            f"{self.manifest}: {self.rows_read - self.rows_dropped:,} rows, {self.views_kept:,} views, "
            f"{self.seconds / 60:,.1f} minutes. {self.views_redrawn:,} views were redrawn; "
            f"{self.views_dropped:,} views and {self.rows_dropped:,} rows were dropped."
        )
        summary += f" Why: {self.rejections}" if self.views_redrawn or self.views_dropped or self.rows_dropped else ""
        if self.test_rows:
            summary += f"\n{self.test_rows:,} of those rows are in {Path(self.manifest).with_name(_TEST)} instead."
        if self.rows_without_reply:
            summary += (
                f"\n`sft` needs a reply in every row, and {self.rows_without_reply:,} here have none. To use it, build "
                "the views with --fill_references, or with --require_reply to leave those rows out."
            )
        return summary


def build_folder(output_dir: str | os.PathLike[str]) -> Path:
    """Where a build keeps its own files. Refuses an `output_dir` that holds anything else."""
    root = Path(output_dir).expanduser().absolute()
    private = root / ".build"
    taken = root.is_file() or (root.is_dir() and any(not entry.name.startswith(".") for entry in root.iterdir()))
    if taken and not (private / _STATE).is_file():
        raise FileExistsError(f"{root} already holds other files. Give a new or empty folder.")
    return private


def to_json(value: Any) -> str:
    def plain(item: Any) -> Any:
        if hasattr(item, "tolist"):
            return item.tolist()
        if hasattr(item, "isoformat"):
            return item.isoformat()
        raise TypeError(f"a {type(item).__name__} cannot be written to a manifest")

    return json.dumps(value, ensure_ascii=False, default=plain)


class Store:
    """One build's folder. `recipe` is everything that decides the result; only the same recipe may resume it."""

    def __init__(self, output_dir: str | os.PathLike[str], split: str, recipe: Mapping[str, Any]) -> None:
        if not re.fullmatch(r"\w+", split):
            raise ValueError(f"`split` names the manifest, and must be one word such as train or test; got {split!r}.")
        self._private = build_folder(output_dir)
        self.root = self._private.parent
        self.manifest = self.root / f"{split}.jsonl"
        self._logs = {"manifest": self._private / "manifest.partial", "rejections": self._private / "rejections.jsonl"}
        if recipe.get("test_share"):
            self._logs["test"] = self._private / "test.partial"
        self._recipe = json.loads(to_json(recipe))
        self._sizes = dict.fromkeys(self._logs, 0)
        self._counts: dict[str, Any] = {}

    @property
    def report(self) -> Report:
        return Report(**self._counts, manifest=str(self.manifest), rejections=str(self._logs["rejections"]))

    def columns_of_other_rows(self) -> list[str] | None:
        """The columns of the rows that the folder holds, if their digest is not this recipe's."""
        for manifest in (self.manifest, self._logs["manifest"]):
            with suppress(OSError, ValueError), manifest.open("rb") as file:
                stored = json.loads((self._private / _STATE).read_bytes())["recipe"]
                return list(json.loads(file.readline())) if stored["rows"] != self._recipe["rows"] else None
        return None

    @contextmanager
    def open(self) -> Iterator[None]:
        """Hold the folder, starting or resuming the build."""
        self._private.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._private / "lock").acquire(timeout=0)
        except Timeout:
            raise FileExistsError(f"Another process is building {self.root}. Wait for it, or stop it.") from None
        with lock:
            self._resume()
            yield

    def _resume(self) -> None:
        path = self._private / _STATE
        state = json.loads(path.read_bytes()) if path.exists() else None
        if state and state["counts"]:
            # Version 0.1.0 had no `require_reply`, and its builds go on whatever that is now.
            stored = {"require_reply": self._recipe.get("require_reply"), **state["recipe"]}
            if changed := [key for key, value in self._recipe.items() if stored.get(key) != value]:
                raise FileExistsError(
                    f"{self.root} holds views made with different {', '.join(changed)}. Give a new folder."
                )
            self._sizes, self._counts = state["sizes"], state["counts"]
        elif state:  # it stopped before any row was finished, perhaps over a setting that is now mended
            shutil.rmtree(self.root / "audio", ignore_errors=True)
        if self.manifest.exists():
            if not self._counts:
                raise FileExistsError(f"{self.manifest} exists already. Give a new or empty folder.")
            return
        for name, log in self._logs.items():
            with open(log, "ab") as file:
                if file.tell() < self._sizes[name]:
                    raise FileExistsError(f"Part of the build in {self.root} has been removed. Give a new folder.")
                file.truncate(self._sizes[name])
        self._save()

    def write_audio(self, row: int, view: int, samples: np.ndarray | None) -> str:
        """Store a view, or with None remove what a killed run left of it. Paths come from positions, never from ids."""
        relative = f"audio/{row // 1000:04d}/{row:07d}-{view}.flac"
        path = self.root / relative
        if samples is None:
            path.unlink(missing_ok=True)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(path, samples, SAMPLING_RATE, subtype="PCM_16")
        return relative

    def commit(self, rows: Rows, test_rows: Rows, rejections: Rows, added: Report) -> None:
        lines: dict[str, Rows] = {"rejections": rejections}
        for name, written in {"manifest": rows, "test": test_rows}.items():
            lines[name] = [{**row, "format_version": FORMAT_VERSION} for row in written]
        for name, log in self._logs.items():
            with open(log, "ab") as file:
                file.write("".join(to_json(line) + "\n" for line in lines[name]).encode())
                file.flush()
                os.fsync(file.fileno())
                self._sizes[name] = file.tell()
        for name, value in asdict(added).items():
            if not isinstance(value, str):
                self._counts[name] = self._counts.get(name, 0) + value
        self._save()

    def finish(self) -> None:
        """The main manifest comes last, since it shows that the build is whole."""
        if self.manifest.exists():
            return
        if test := self._logs.get("test"):
            if not all(self._sizes[name] for name in ("manifest", "test")):
                raise ValueError(
                    f"Every row of one split was dropped, as {self._logs['rejections']} shows. Build in a new folder, "
                    "with more rows or another `test_share`."
                )
            shutil.copyfile(test, self.root / _TEST)
        self._logs["manifest"].rename(self.manifest)
        if test:
            test.unlink()

    def _save(self) -> None:
        state = {"format_version": FORMAT_VERSION, "recipe": self._recipe, "counts": self._counts, "sizes": self._sizes}
        replace_text(self._private / _STATE, json.dumps(state, indent=2))
