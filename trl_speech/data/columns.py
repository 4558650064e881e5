"""The columns that have a meaning, and where clips stand in a row."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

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


def standard_name(column: str) -> str:
    """`Audio` and `View Names` as `audio` and `view_names`. The user's own columns keep their spelling."""
    plain = column.strip().lower().replace(" ", "_").replace("-", "_")
    return plain if plain in KNOWN_COLUMNS else column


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


def path_resolver(column: str, root: str) -> Callable[[Any], Any] | None:
    """A function that makes the clip paths in a value of `column` absolute, or None if the column holds no clips."""
    if column in CLIP_COLUMNS:
        return partial(resolve_clips, root=root)
    return partial(_resolve_messages, root=root) if column in MESSAGE_COLUMNS else None


def resolve_paths(row: Mapping[str, Any], root: str) -> dict[str, Any]:
    """The row with every relative clip path joined to the absolute folder `root`."""
    return {
        column: resolve(value) if (resolve := path_resolver(column, root)) else value for column, value in row.items()
    }


def resolve_clips(value: Any, root: str) -> Any:
    """A clip, or a list of clips, with relative paths joined to `root`."""
    if isinstance(value, str):
        return _resolve_path(value, root)
    if isinstance(value, dict) and value.get("bytes") is None and value.get("array") is None:
        return value | {key: _resolve_path(value[key], root) for key in ("path", "url") if value.get(key)}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [resolve_clips(clip, root) for clip in value]
    return value


def _resolve_path(path: str, root: str) -> str | None:
    if not path.strip():
        return None
    if "://" in path or path.startswith("data:"):
        return path
    if "\\" in path and not os.path.exists(os.path.join(root, path)):  # written on Windows
        path = path.replace("\\", "/")
    return os.path.join(root, os.path.expanduser(path) if path[0] == "~" else path.removeprefix("./"))


def _resolve_messages(value: Any, root: str) -> Any:
    if isinstance(value, list):
        return [_resolve_messages(item, root) for item in value]
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("content"), list):
        return value | {"content": _resolve_messages(value["content"], root)}
    if value.get("type") in ("audio", "audio_url", None):
        return value | {key: resolve_clips(value[key], root) for key in CLIP_KEYS if key in value}
    return value
