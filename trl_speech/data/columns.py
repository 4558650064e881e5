"""The columns that have a meaning, and where clips stand in a row."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

AUDIO_TAG = "<audio>"
AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".w64", ".rf64", ".flac", ".aif", ".aiff", ".aifc", ".au", ".caf", ".sph"),
    *(".mp3", ".mp2", ".mpga", ".ogg", ".oga", ".opus", ".m4a", ".m4b", ".aac", ".webm", ".weba", ".mka", ".wma"),
    *(".amr", ".awb", ".3ga"),
)
# A text that ends in one of these names a recording. One that ends in .au may be an Australian web address.
SUFFIXES_IN_TEXT = tuple(suffix for suffix in AUDIO_SUFFIXES if suffix != ".au")
CLIP_COLUMNS = ("audio", "audios", "views")
CLIP_KEYS = ("audio", "path", "audio_url", "url")  # where a message's audio part may hold its clip
MESSAGE_COLUMNS = ("prompt", "messages", "completion", "chosen", "rejected", "teacher_prompt")
LIST_COLUMNS = ("audios", "views", "view_names", "messages", "choices", "instruction_id_list", "kwargs")
# What belongs to the instruction, and so must hold for every recording of it.
INSTRUCTION_COLUMNS = (
    *MESSAGE_COLUMNS,
    *("solution", "task", "choices", "instruction_id_list", "kwargs", "reference", "transcript", "scaffold", "cue"),
)
KNOWN_COLUMNS = frozenset((*CLIP_COLUMNS, *INSTRUCTION_COLUMNS, "view_names", "file_name", "split"))
MISSING = object()

_ROOTS_ABOVE = 3  # a recipe's manifests lie about this deep in it, as in data/manifests/train/


def plain_name(column: str) -> str:
    """`View Names` as `view_names`."""
    return column.strip().lower().replace(" ", "_").replace("-", "_")


def standard_name(column: str) -> str:
    """Our columns in our spelling. The user's own columns keep theirs."""
    return plain if (plain := plain_name(column)) in KNOWN_COLUMNS else column


def standard_names(columns: Iterable[str], where: str) -> dict[str, str]:
    """Each column's standard name. `file_name`, which audio folders use, is `audio` unless there is one already."""
    names: dict[str, str] = {}
    for column in columns:
        if standard_name(column) in names.values():
            raise ValueError(f"{where} has the column `{standard_name(column)}` twice. Rename or remove one.")
        names[column] = standard_name(column)
    if not set(names.values()) & set(CLIP_COLUMNS):
        names = {column: "audio" if name == "file_name" else name for column, name in names.items()}
    return names


def current_name(name: str, present: Collection[str]) -> str:
    """What a column that the user names is called by now: `Prompt` is `prompt`, and `file_name` may be `audio`."""
    name = standard_name(name)
    return "audio" if name == "file_name" and name not in present else name


def cell(row: Mapping[str, Any], name: str) -> Any:
    """The value of a column that the user names, or with `a.b` of a field within it. `MISSING` if there is none."""
    if name in row or (name := current_name(name, row)) in row:
        return row[name]
    column, _, field = name.partition(".")
    return cell(row[column], field) if field and isinstance(row.get(column), Mapping) else MISSING


def filled(row: Mapping[str, Any], *columns: str) -> str | None:
    """The first of these columns that has a value. Tables write a missing one as None, "" or []."""
    for column in columns:
        if column in row and (value := row[column]) is not None and not (isinstance(value, (str, list)) and not value):
            return column
    return None


def map_clips(row: Mapping[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """The row with `change` applied to every clip, in its audio columns and within its messages."""
    changed = dict(row)
    for column in _holding_clips(tuple(row)):
        changed[column] = (_map_cell if column in CLIP_COLUMNS else _map_messages)(row[column], change)
    return changed


def clips_in(row: Mapping[str, Any]) -> list[Any]:
    """Every clip that `map_clips` would change."""
    found: list[Any] = []
    for column in _holding_clips(tuple(row)):
        (_map_cell if column in CLIP_COLUMNS else _map_messages)(row[column], found.append)
    return found


def resolve_paths(row: Mapping[str, Any], root: str) -> dict[str, Any]:
    """The row with every relative clip path joined to the absolute folder `root`."""
    return map_clips(row, partial(_resolve_clip, root))


def find_root(row: Mapping[str, Any], folder: Path) -> str | None:
    """The folder that the row's relative paths start from, or None if it has no such path.

    That is the manifest's `folder`. But Kaldi, Lhotse and others write paths from where their recipe runs, so a path
    such as wavs/a.wav that is not there is also looked for in the folders above, and in the working directory.
    """
    paths = (clip.get("path") if isinstance(clip, dict) else clip for clip in clips_in(row))
    path = next((path for path in paths if isinstance(path, str) and path.strip() and _is_relative(path)), None)
    if path is None:
        return None
    roots = [folder, *folder.parents[:_ROOTS_ABOVE], Path.cwd()] if "/" in path else []
    return str(next((root for root in roots if os.path.exists(root / path)), folder))


@lru_cache(maxsize=1024)
def _holding_clips(columns: tuple[str, ...]) -> list[str]:
    return [column for column in columns if column in CLIP_COLUMNS or column in MESSAGE_COLUMNS]


def _map_cell(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list) and not (value and isinstance(value[0], int | float)):
        return [_map_cell(clip, change) for clip in value]
    return None if value is None else change(value)


def _map_messages(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        return [_map_messages(item, change) for item in value]
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("content"), list):
        return value | {"content": _map_messages(value["content"], change)}
    if value.get("type") in ("audio", "audio_url", None):
        return value | {key: _map_cell(value[key], change) for key in CLIP_KEYS if key in value}
    return value


def _resolve_clip(root: str, clip: Any) -> Any:
    if isinstance(clip, str):
        return _resolve_path(clip, root)
    if isinstance(clip, dict) and clip.get("bytes") is None and clip.get("array") is None:
        return clip | {key: _resolve_path(clip[key], root) for key in ("path", "url") if clip.get(key)}
    return clip


def _is_relative(path: str) -> bool:
    return not ("://" in path or path.startswith(("/", "~", "data:")))


def _resolve_path(path: str, root: str) -> str | None:
    if not path.strip():
        return None
    if "://" in path or path.startswith("data:"):
        return path
    if "\\" in path and not os.path.exists(os.path.join(root, path)):  # written on Windows
        path = path.replace("\\", "/")
    if path[0] == "~":
        path = os.path.expanduser(path)
    return path if os.path.isabs(path) else f"{root.rstrip(os.sep)}{os.sep}{path.removeprefix('./')}"
