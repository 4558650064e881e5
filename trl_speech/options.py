"""Dataclass fields that are also flags."""

import json
from dataclasses import field
from typing import Any


def option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


def as_mapping(value: Any) -> dict[str, Any]:
    """A flag gives JSON text, and a YAML config gives the mapping itself."""
    return json.loads(value) if isinstance(value, str) else value or {}
