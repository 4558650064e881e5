"""The file of replies: one JSON object a line, each with the hashes that let a second run take it up."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..data.folders import REPLY_KEY
from ..evaluation.store import json_lines
from ..files import replace_text

Line = dict[str, Any]
REMEDY = "Choose another output_file, or pass overwrite=True (--overwrite) to discard them."


@dataclass(frozen=True)
class Generation:
    """A reply beside the name of its recording. If there is none, `error` says why.

    Attributes:
        truncated: the reply reached `max_completion_length` before it ended.
        id, view: the row's id, and the view's name, where the input has them.
        heard: a cascade's transcript.
    """

    audio: str
    reply: str | None = None
    error: str | None = None
    truncated: bool = False
    prompt: str = ""
    id: str | None = None
    view: str | None = None
    heard: str | None = None

    @classmethod
    def from_line(cls, line: Line) -> "Generation":
        return cls(**{field.name: line[field.name] for field in fields(cls) if field.name in line})

    def to_line(self) -> Line:
        return {name: value for name, value in vars(self).items() if value is not None or name == "reply"}


class ReplyFile:
    """`lines` are those that it held when it was opened. Nothing is changed before `keep`."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        self.lines = [] if overwrite or not path.exists() else list(self._read())

    def _read(self) -> Iterator[Line]:
        for number, text in enumerate(self.path.read_bytes().splitlines(keepends=True), 1):
            try:
                line = json.loads(text) if text.strip() else None
            except ValueError:
                if not text.endswith((b"\n", b"\r")) and b'{"audio": "'.startswith(text[:11]):
                    return  # a kill cut the last line short
                line = {}
            if line is None:
                continue
            if not isinstance(line, dict) or not line.keys() >= {"audio", REPLY_KEY}:
                raise FileExistsError(
                    f"{self.path} has lines that `generate` did not write, such as line {number}. {REMEDY}"
                )
            yield line

    def keep(self, lines: Iterable[Line]) -> None:
        """Make these the file's only lines."""
        replace_text(self.path, json_lines(lines))

    def append(self, lines: Iterable[Line]) -> None:
        with self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(json_lines(lines))
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def open_replies(output_file: str | os.PathLike[str], overwrite: bool, inputs: Iterable[Path]) -> Iterator[ReplyFile]:
    """Hold the file, so that no other run writes to it."""
    path = Path(output_file).expanduser().resolve()
    if path.suffix.lower() != ".jsonl" or path.is_dir():
        raise ValueError(f"Replies are written as JSON Lines, so give a file such as replies.jsonl, not {output_file}.")
    if any(path == each.resolve() for each in inputs):
        raise ValueError(f"{output_file} is one of the inputs. Choose another output_file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path.with_name(f".{path.name}.lock")).acquire(blocking=False)
    except Timeout:
        raise FileExistsError(f"Another run is writing to {path}. Wait for it, or stop it.") from None
    with lock:
        yield ReplyFile(path, overwrite)
