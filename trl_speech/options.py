"""Dataclass fields that are also flags."""

import json
from dataclasses import field
from typing import Any


def option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


def as_mapping(value: Any, flag: str = "The option") -> dict[str, Any]:
    """A flag gives JSON text, and a YAML config gives the mapping itself."""
    try:
        mapping = json.loads(value) if isinstance(value, str) else value or {}
    except ValueError:
        mapping = None
    if not isinstance(mapping, dict):  # the value is not repeated, since it may hold a key
        raise ValueError(
            f"{flag} must be a JSON object. In a shell, put single quotes around it and double quotes within it, as in "
            """'{"name": "value"}'."""
        )
    return mapping
