"""Which family reads a model."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .family import Family
from .generic import Generic


def find_family(config: Any) -> type[Family] | None:
    """The latest family defined that reads this config, or else the generic one. None for any other kind of model."""
    for family in reversed([*_descendants(Family)]):
        if family is not Generic and family.reads(config):
            return family
    return Generic if Generic.reads(config) else None


def family_of(config: Any) -> type[Family]:
    if family := find_family(config):
        return family
    named = sorted({kind for family in _descendants(Family) for kind in family.model_types})
    raise ValueError(
        f"{config.model_type!r} is not a supported speech model. Supported: {', '.join(named)}, and any other "
        "language model in which placeholder tokens stand for the audio. `compose_speech_model` gives a text model "
        "ears, and a subclass of `trl_speech.Family` adds a family."
    )


def import_family(name: str) -> None:
    """Import a user's family, from a .py file or by the dotted path of its module or its class."""
    if name.endswith(".py"):
        found: Any = _import_file(Path(name).expanduser())
    else:
        if "" not in sys.path:
            sys.path.append("")  # a console script does not look in the working directory
        module, _, attribute = name.replace(":", ".").rpartition(".")
        try:
            found = importlib.import_module(f"{module}.{attribute}".lstrip("."))
        except ModuleNotFoundError:
            found = getattr(importlib.import_module(module or attribute), attribute, None)
    defined = [found] if isinstance(found, type) else getattr(found, "__dict__", {}).values()
    families = [kind for kind in defined if isinstance(kind, type) and issubclass(kind, Family)]
    if all(kind.__module__.startswith("trl_speech.") for kind in families):
        raise ValueError(f"{name} defines no subclass of `trl_speech.Family`.")


def _import_file(path: Path) -> Any:
    name = f"family_{hashlib.sha256(bytes(path.resolve()) + path.read_bytes()).hexdigest()[:12]}"
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _descendants(parent: type[Family]) -> Iterator[type[Family]]:
    for child in parent.__subclasses__():
        yield child
        yield from _descendants(child)
