"""A recipe's file, as the command line of each of its stages."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from .training import TRAINING_COMMANDS

REQUIRED = "???"
_COMMANDS = ("compose", "views", *TRAINING_COMMANDS, "eval")

Flags = dict[str, list[str]]


@dataclass(frozen=True)
class Stage:
    """One command of a recipe. `folder` is its `--output_dir`."""

    name: str
    command: str
    folder: Path
    flags: Flags

    def argv(self) -> list[str]:
        words = [self.command]
        for name, values in (self.flags | {"output_dir": [str(self.folder)]}).items():
            looks_like_flag = len(values) == 1 and values[0].startswith("-")
            words += [f"--{name}={values[0]}"] if looks_like_flag else [f"--{name}", *values]
        return words


@dataclass(frozen=True)
class Recipe:
    """`settings` are what a user may give, with their defaults. Each of `stages` has a `command` and its options."""

    description: str
    settings: dict[str, Any]
    stages: dict[str, dict[str, Any]]

    @classmethod
    def read(cls, path: str) -> "Recipe":
        try:
            written = yaml.safe_load(Path(path).expanduser().read_bytes())
        except yaml.YAMLError as error:
            raise ValueError(f"{path} is not valid YAML: {error}") from error
        written = {"description": "", "settings": {}, **written} if isinstance(written, dict) else {}
        parts = [written.get(name) for name in ("settings", "stages")]
        if len(written) != 3 or not all(isinstance(part, dict) for part in parts):
            raise ValueError(
                f"{path} is not a recipe, which has `stages`, and may have `settings` and a `description`."
            )
        for name, stage in written["stages"].items():
            if not str(name).isidentifier() or name in written["settings"]:
                raise ValueError(f"The stage `{name}` needs a name of one word, which no setting has.")
            if not isinstance(stage, dict) or stage.get("command") not in _COMMANDS:
                raise ValueError(f"The stage `{name}` needs a `command`: one of {', '.join(_COMMANDS)}.")
        return cls(**written)

    def plan(self, settings: Mapping[str, Any], overrides: Mapping[str, Flags], root: Path) -> list[Stage]:
        """The stages, with `$name` replaced by that setting or by that earlier stage's folder."""
        if unknown := overrides.keys() - self.stages.keys():
            raise ValueError(f"The recipe has no stage `{min(unknown)}`. It has {', '.join(self.stages)}.")
        known, stages = dict(settings), []
        for name, options in self.stages.items():
            filled = {key: _words(value, known) for key, value in options.items() if key != "command"}
            flags = {key: words for key, words in filled.items() if words} | overrides.get(name, {})
            if "output_dir" in flags:
                raise ValueError(f"The stage `{name}` cannot choose its `output_dir`, which is {root / name}.")
            stages.append(Stage(name, options["command"], root / name, flags))
            known[name] = root / name
        return stages


def _words(value: Any, known: Mapping[str, Any]) -> list[str]:
    """A value as a flag takes it. What a setting holds is never read as a `$name` itself."""
    if isinstance(value, list):
        return [word for item in value for word in _words(item, known)]
    if isinstance(value, str) and value.startswith("$") and value[1:].isidentifier():
        if value[1:] not in known:
            raise ValueError(f"The recipe uses {value}, which is neither a setting nor an earlier stage.")
        value = known[value[1:]]
    values = [] if value is None else value if isinstance(value, list) else [value]
    return [json.dumps(each) if isinstance(each, bool | dict) else str(each) for each in values]


def split_overrides(argv: list[str]) -> tuple[list[str], dict[str, Flags]]:
    """The recipe's own flags, and for each stage those written as `--stage.flag`."""
    own: list[str] = []
    overrides: dict[str, Flags] = {}
    values = own
    for word in argv:
        name, equals, value = word.removeprefix("--").partition("=")
        stage, dot, flag = name.partition(".")
        if word.startswith("--") and dot and stage.isidentifier():
            values = overrides.setdefault(stage, {})[flag.replace("-", "_")] = [value] if equals else []
        else:
            values = own if word.startswith("--") else values
            values.append(word)
    return own, overrides
