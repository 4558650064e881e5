"""Import an optional dependency, or say how to install it."""

import shlex
from importlib import import_module
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, which the extra `extra` provides."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This feature needs `{module}`, from trl_speech's `{extra}` extra. Run: {_install_command(extra)}",
            name=error.name,
        ) from error


def _install_command(extra: str) -> str:
    """It names the extra's own packages, so it works however trl_speech was installed."""
    from importlib.metadata import requires

    entries = (entry.partition(";") for entry in requires("trl-speech") or ())
    return shlex.join(["pip", "install", *(name.strip() for name, _, marker in entries if f'"{extra}"' in marker)])
