"""Folders of recordings: plain ones, class folders, Speech Commands and LibriSpeech."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ..columns import AUDIO_SUFFIXES
from ..splits import is_held_out, is_split_word
from ..text import read_lines
from .classes import Class

logger = logging.getLogger(__name__)

_LISTS = {"validation_list.txt": "validation", "testing_list.txt": "test"}  # Speech Commands names its held-out clips
_SIDECARS = (".normalized.txt", ".txt", ".lab")
# Videos, which may have no sound, and kinds of audio that we cannot decode.
_OTHER_MEDIA = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".3gp", ".wmv", ".asf", ".avi", ".flv", ".mpg", ".mpeg"),
    *(".ac3", ".ape", ".wv", ".shn", ".gsm", ".pcm"),
)


def visible(folder: Path) -> list[Path]:
    """What a folder holds, in a fixed order, without hidden files and those that editors and archivers leave."""
    return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith((".", "__", "~$"))]


def _files_under(folder: Path) -> Iterator[Path]:
    for entry in visible(folder):
        yield from _files_under(entry) if entry.is_dir() else [entry]


def recordings_under(folder: Path) -> list[Path]:
    """Every recording under the folder, in a fixed order. Other media files are left out, with a warning."""
    files = list(_files_under(folder))
    if others := [file for file in files if file.suffix.lower() in _OTHER_MEDIA]:
        _warn_once(
            f"Passing over {len(others):,} media file(s) in {folder}, such as {others[0].relative_to(folder)}. To use "
            "them, convert them to WAV or FLAC. An MP4, MOV or MKV video can also be named in a manifest."
        )
    return [file for file in files if file.suffix.lower() in AUDIO_SUFFIXES]


@cache
def _warn_once(message: str) -> None:
    """A folder is read again for each split, and for each pass of a stream."""
    logger.warning(message)


def holds_recordings(folder: Path) -> bool:
    return any(file.suffix.lower() in AUDIO_SUFFIXES for file in _files_under(folder))


def read_recordings(folder: Path) -> Iterator[dict[str, Any]]:
    """A row for each recording, with its words if they lie beside it, and else its subfolder's name as `label`."""
    places = {file: file.parts[len(folder.parts) :] for file in recordings_under(folder)}
    listed = {line.strip(): split for name, split in _LISTS.items() for line in _lines(folder / name)}
    if listed:
        places = {file: parts for file, parts in places.items() if not parts[0].startswith("_")}  # its background noise
    divided = any(is_split_word(name) and is_held_out(name) for parts in places.values() for name in parts[:-1])
    above = {file: [n for n in parts[:-1] if not (divided and is_split_word(n))] for file, parts in places.items()}
    labels = {tuple(names) for names in above.values()}
    classes = _classes(folder, {names[0] for names in labels}) if {len(names) for names in labels} == {1} else []
    words, is_chapter = cache(_words_in), cache(lambda parent: any(parent.glob("*.trans.txt")))
    for file, parts in places.items():
        row: dict[str, Any] = {"audio": str(file)}
        if file.stem in words(file.parent):
            row |= {"id": file.stem, "text": words(file.parent)[file.stem]}
        elif words(file.parent) and is_chapter(file.parent):
            raise ValueError(f"{file} is missing from its chapter's .trans.txt. Add its words, or remove it.")
        elif len(labels) > 1 or len(classes) > 1:
            label = (above[file] or [folder.name])[-1]
            row["label"] = Class(label, label, classes) if classes else label
        if listed or divided:
            row["split"] = listed.get("/".join(parts)) or next(filter(is_split_word, parts[:-1]), "train")
        yield row


def read_metadata(rows: Iterable[Mapping[str, Any]], file: Path, whole_folder: bool) -> Iterator[dict[str, Any]]:
    """A manifest of the recordings in the subfolders beside it, whose names may be their classes or their splits."""
    names = [entry.name for entry in visible(file.parent) if entry.is_dir()]
    divided = whole_folder and any(is_split_word(name) and is_held_out(name) for name in names)
    classes = _classes(file.parent, set(names)) if file.name.lower().startswith("metadata.") else []
    classes = [name for name in classes if name not in names or holds_recordings(file.parent / name)]
    for written in rows:
        row = dict(written)
        top = str(row.get("audio")).replace("\\", "/").removeprefix("./").partition("/")[0]
        if divided and "split" not in row and row.get("label") != top:
            row["split"] = top if is_split_word(top) else "train"
        if row.get("label") == top and top in classes:
            row["label"] = Class(top, top, classes)
        yield row


def _classes(folder: Path, names: set[str]) -> list[str]:
    """The classes of all the splits, so that each is offered the same choices under the same letters."""
    splits = [each for each in visible(folder.parent) if is_split_word(each.name)] if is_split_word(folder.name) else []
    others = (entry for split in splits if split.is_dir() for entry in visible(split) if entry.is_dir())
    return sorted(names | {entry.name for entry in others if holds_recordings(entry)})


def _words_in(folder: Path) -> dict[str, str]:
    """Each recording's words, from LibriSpeech's .trans.txt or from a text file of the recording's own name."""
    names = {entry.name for entry in visible(folder)}
    lines = (line for name in names if name.endswith(".trans.txt") for line in _lines(folder / name))
    words = {parts[0]: "".join(parts[1:]).strip() for line in lines if (parts := line.split(maxsplit=1))}
    for stem in (name.rpartition(".")[0] for name in names if name.lower().endswith(AUDIO_SUFFIXES)):
        if sidecar := next((stem + suffix for suffix in _SIDECARS if stem + suffix in names), None):
            words[stem] = "".join(read_lines(folder / sidecar)).strip()
    return words


def _lines(file: Path) -> Iterable[str]:
    return read_lines(file) if file.is_file() else ()
