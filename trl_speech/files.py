"""Telling files apart by their contents, and writing them so that a reader never finds half of one."""

import hashlib
import uuid
from pathlib import Path

import xxhash


def file_hash(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def replace_text(path: Path, text: str) -> None:
    """Write `path` whole or not at all. Several processes may write it at once, and the last one wins."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        # A server may send half of a surrogate pair. Inside a JSON string, its backslash form reads back the same.
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
