"""The output folder. docs/formats.md describes each file."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..files import replace_text
from .records import Key, Record
from .results import Evaluation
from .scores.intervals import Score
from .sources.fingerprints import conceal_identity

FORMAT_VERSION = 1
RUN, REPLIES, SCORES, EXAMPLES, REPORT = "run.json", "replies.jsonl", "scores.json", "examples.json", "report.html"
OFFICIAL, JUDGE_CACHE = "official", "judge_cache"
_DERIVED = (SCORES, EXAMPLES, REPORT, OFFICIAL)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    replace_text(path, json.dumps({"format_version": FORMAT_VERSION, **content}, ensure_ascii=False, indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    content = json.loads(path.read_text(encoding="utf-8"))
    version = content.pop("format_version", None) if isinstance(content, dict) else None
    if version != FORMAT_VERSION:
        raise ValueError(f"{path} has format_version {version}; this release of trl_speech reads {FORMAT_VERSION}.")
    return content


def json_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _read_records(folder: Path) -> dict[Key, Record]:
    # The piece after the last newline is empty, or a line that a kill cut short.
    *lines, _ = (folder / REPLIES).read_bytes().split(b"\n")
    records = (Record(**json.loads(line)) for line in lines if line.strip())
    return {record.key: record for record in records}


def _write_records(folder: Path, records: Iterable[Record]) -> None:
    replace_text(folder / REPLIES, json_lines(map(vars, records)))


def append_records(folder: Path, records: Iterable[Record]) -> None:
    """Put a batch of replies safely on disk."""
    with (folder / REPLIES).open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(json_lines(map(vars, records)))
        file.flush()
        os.fsync(file.fileno())


def _remove(folder: Path, names: Iterable[str]) -> None:
    for path in (folder / name for name in names):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _check_same_run(folder: Path, identity: Mapping[str, Any]) -> None:
    remedy = "Choose another output_dir, or pass overwrite=True (--overwrite) to discard them."
    if not (folder / RUN).exists():
        found = [name for name in (REPLIES, *_DERIVED) if (folder / name).exists()]
        if found:
            raise FileExistsError(f"{folder} holds files of unknown origin ({', '.join(found)}). {remedy}")
        return
    stored = conceal_identity(read_json(folder / RUN))
    if stored.get("scaffold") is None:  # then no reply was made under one
        stored["scaffold"] = identity.get("scaffold")
    changed = [name for name in sorted(stored.keys() | identity.keys()) if stored.get(name) != identity.get(name)]
    if changed and (folder / REPLIES).exists() and _read_records(folder):
        details = "; ".join(f"{name} was {stored.get(name)!r} and is {identity.get(name)!r}" for name in changed)
        raise FileExistsError(f"{folder} holds replies from another run: {details}. {remedy}")


@contextmanager
def open_run(folder: Path, identity: Mapping[str, Any], overwrite: bool) -> Iterator[dict[Key, Record]]:
    """Hold `folder` for the run that `identity` describes, and give the replies that the run already has."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise FileExistsError(f"Another evaluation is writing to {folder}.") from None
    try:
        if overwrite:
            _remove(folder, (*_DERIVED, REPLIES, JUDGE_CACHE))
        _check_same_run(folder, identity)
        write_json(folder / RUN, identity)
        done = _read_records(folder) if (folder / REPLIES).exists() else {}
        _write_records(folder, done.values())  # drops a cut line, which the next batch would otherwise continue
        yield {key: record for key, record in done.items() if record.reply is not None}
    finally:
        lock.release()


def discard_scores(folder: Path) -> None:
    """Called before new replies are added, so that no score on disk describes other replies than those beside it."""
    _remove(folder, _DERIVED)


def save_evaluation(folder: Path, result: Evaluation) -> None:
    _write_records(folder, result.records)
    scores = {name: asdict(score) for name, score in result.items()}
    content = {"about": result.about, "counts": result.counts, "notes": result.notes, "scores": scores}
    write_json(folder / SCORES, content | {"confusion_matrix": result.confusion_matrix})


def load_evaluation(folder: str | os.PathLike[str]) -> Evaluation:
    """Read back what `evaluate` wrote to `output_dir`."""
    folder = Path(folder)
    if not (folder / SCORES).exists():
        raise FileNotFoundError(f"{folder} has no {SCORES}: it is no evaluation folder, or its run has not finished.")
    saved = read_json(folder / SCORES)
    scores = {name: Score(**score) for name, score in saved["scores"].items()}
    return Evaluation(scores, list(_read_records(folder).values()), saved["about"], saved["notes"])
