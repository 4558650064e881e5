"""TRL's parser of flags and YAML files, with short help and one-line refusals."""

import argparse
import difflib
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

from trl import TrlParser

from .errors import TRACEBACK
from .models import check_models

CHECK_FLAGS = "--check_flags"


class _Formatter(argparse.HelpFormatter):
    """Shows one spelling of each flag, and the defaults that say something."""

    def _format_action_invocation(self, action: argparse.Action) -> str:
        if not action.option_strings:
            return super()._format_action_invocation(action)
        name = next(each for each in action.option_strings if each.startswith("--"))
        if action.choices:
            return f"{name} {{{','.join(map(str, action.choices))}}}"
        return name + {0: "", "?": "", "+": " VALUE..."}.get(action.nargs, " VALUE")

    def _get_help_string(self, action: argparse.Action) -> str:
        if action.nargs == 0 and action.const is False:
            return f"Turn off --{action.dest}."
        silent = action.default is False or action.default in (None, [], argparse.SUPPRESS)
        return (action.help or "") + ("" if silent else " (default: %(default)s)")


class Parser(TrlParser):
    """The parser of `trl-speech COMMAND`, whose flags are the fields of `dataclass_types`."""

    def __init__(self, command: str, *dataclass_types: type, usage: str = "[options]", **options: Any) -> None:
        options |= {"prog": f"trl-speech {command}", "usage": f"%(prog)s {usage}", "formatter_class": _Formatter}
        super().__init__(dataclass_types, **options)
        # TRL reads the first and `main` the second, so they are here to be listed and to be suggested.
        general = self.add_argument_group("every command")
        for flag, action, help in (
            ("--config", "store", "A YAML file of `option: value` lines. Flags win over it."),
            (TRACEBACK, "store_true", "Print an error's traceback."),
            (CHECK_FLAGS, "store_true", "Check that the flags are known and well formed, and run nothing."),
        ):
            general.add_argument(flag, action=action, default=argparse.SUPPRESS, help=help)

    def error(self, message: str) -> NoReturn:
        print(f"{self.prog}: error: {message}", file=sys.stderr)
        raise SystemExit(2)

    def parse_args_and_config(self, args: Iterable[str] | None = None, **options: Any) -> Any:
        import yaml

        given = sys.argv[1:] if args is None else args
        words = [part for word in given for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
        if words[-1:] == ["--config"] or words.count("--config") > 1:
            self.error("--config takes one YAML file.")
        try:
            return super().parse_args_and_config(words, **options)
        except (yaml.YAMLError, UnicodeDecodeError) as error:
            raise ValueError(f"The file given to --config is not valid YAML in UTF-8: {error}") from error

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuse unknown flags here, before any config is built and can fail for the lack of them."""
        parsed, unknown = super().parse_known_args(args, namespace)
        if flag := next((word for word in unknown if word.startswith("-")), None):
            name = flag.partition("=")[0]
            self.error(f"There is no flag {name}. {self._suggestion(name.lstrip('-'), '--')}")
        if unknown:
            self.error(f"{unknown[0]!r} belongs to no flag. Put quotes around a value that has spaces.")
        if general := [name for name in ("config", "traceback") if name in parsed]:
            self.error(f"Write --{general[0]} in full.")
        if "check_flags" in parsed:
            self.exit()
        check_models(vars(parsed))
        return parsed, unknown

    def set_defaults_with_config(self, **config: Any) -> list[str]:
        actions = {action.dest: action for action in reversed(self._actions)}
        for key, value in config.items():
            if key not in actions:
                raise ValueError(f"The config file has the unknown key `{key}`. {self._suggestion(key)}")
            if actions[key].nargs in ("+", "*") and not isinstance(value, list | None):
                config[key] = [value]  # or a lone name would be read letter by letter
            elif getattr(actions[key].type, "__name__", "") in ("int", "float") and actions[key].nargs is None:
                config[key] = None if value is None else str(value)  # argparse checks a default that is text
            elif (choices := actions[key].choices) and value is not None and value not in choices:
                if value is not False or "no" not in choices:
                    raise ValueError(f"The config file's `{key}` must be one of {list(choices)}, not {value!r}.")
                config[key] = "no"  # YAML reads a bare `no` as false
        return super().set_defaults_with_config(**config)

    def _suggestion(self, name: str, prefix: str = "") -> str:
        close = difflib.get_close_matches(name, [action.dest for action in self._actions], n=1)
        return f"Did you mean {prefix}{close[0]}?" if close else f"See `{self.prog} --help`."
