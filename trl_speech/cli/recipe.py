"""`trl-speech recipe`: run the commands of a recipe in turn, and take them up where they stopped."""

import gc
import json
import shlex
import subprocess
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import xxhash

from ..files import file_hash, replace_text
from ..options import option
from . import main as run_command
from .parser import CHECK_FLAGS, Parser
from .stages import REQUIRED, Recipe, Stage, split_overrides
from .training import TRAINING_COMMANDS

_USAGE = "FILE --output_dir DIR [--SETTING VALUE]... [--STAGE.FLAG VALUE]..."
_FINISHED = ".recipe_stage.json"
_STATE = "trainer_state.json"


@dataclass
class RecipeArguments:
    output_dir: str = field(metadata={"help": "Gets a folder for each stage. A second run resumes here."})
    launcher: str | None = option(None, 'Starts the training stages, such as "accelerate launch --num_processes 8".')


def main(argv: list[str]) -> None:
    if not argv or argv[0].startswith("-"):
        parser = Parser("recipe", RecipeArguments, usage=_USAGE, epilog="`FILE --help` lists that recipe's settings.")
        if "--help" in argv or "-h" in argv:
            parser.parse_args(["--help"])
        parser.error("Name the recipe's file first, such as examples/recipes/virba.yaml.")
    recipe = Recipe.read(argv[0])
    own, overrides = split_overrides(argv[1:])
    listed = ", ".join(f"{name} ({stage['command']})" for name, stage in recipe.stages.items())
    about = {"description": recipe.description, "epilog": f"The stages are {listed}."}
    parser = Parser("recipe", _settings_class(recipe), RecipeArguments, usage=_USAGE, **about)
    settings, args = parser.parse_args_and_config(own)
    stages = recipe.plan(vars(settings), overrides, Path(args.output_dir).expanduser().absolute())
    for stage in stages:  # a misspelt flag should not wait for the stages before its own
        try:
            run_command([*stage.argv(), CHECK_FLAGS])
        except SystemExit as checked:
            if checked.code:
                raise
    previous = None
    for number, stage in enumerate(stages, 1):
        print(f"\nStage {number} of {len(stages)}: {stage.name}", flush=True)
        previous = _take_up(stage, previous, args.launcher)


def _settings_class(recipe: Recipe) -> type:
    """The recipe's settings as flags."""

    def flag(name: str, default: Any) -> tuple[str, Any, Any]:
        kind: Any = bool if isinstance(default, bool) else list[str] | None if isinstance(default, list) else str | None
        users = [stage for stage, options in recipe.stages.items() if f"${name}" in json.dumps(options, default=str)]
        about = {"help": f"For {', '.join(users)}." + " Required." * (default == REQUIRED)}
        if isinstance(default, list | dict):
            return name, kind, field(default_factory=lambda: default, metadata=about)
        return name, kind, field(metadata=about) if default == REQUIRED else field(default=default, metadata=about)

    return make_dataclass("Settings", [flag(*setting) for setting in recipe.settings.items()], kw_only=True)


def _take_up(stage: Stage, previous: str | None, launcher: str | None) -> str:
    """Bring the stage to its end, and give the id of its result. `previous` is the id from the stage before."""
    record = stage.folder / _FINISHED
    finished = json.loads(record.read_bytes()) if record.exists() else {}
    inputs = {**stage.flags, "the stage before it": previous}
    if given := stage.flags.get("dataset_name"):
        inputs["dataset_name"] = _describe_data(given[0])
    if finished and stage.command not in ("views", "eval"):  # these two check and resume their own folders
        before = finished["inputs"]
        if changed := sorted(name for name in before.keys() | inputs.keys() if before.get(name) != inputs.get(name)):
            raise FileExistsError(
                f"The stage `{stage.name}` has already finished, and these have changed since: {', '.join(changed)}. "
                f"Choose another --output_dir, or remove {stage.folder} and the later stages' folders."
            )
        print(f"It has already finished, in {stage.folder}")
        return finished["id"]
    _run(stage, launcher)
    identity = finished.get("id") or uuid4().hex
    replace_text(record, json.dumps({"id": identity, "inputs": inputs}, indent=2))
    return identity


def _run(stage: Stage, launcher: str | None) -> None:
    import torch

    argv, trains = stage.argv(), stage.command in TRAINING_COMMANDS
    if trains and "resume_from_checkpoint" not in stage.flags and any(stage.folder.glob(f"checkpoint-*/{_STATE}")):
        argv += ["--resume_from_checkpoint", "true"]
    print(shlex.join(["trl-speech", *argv]), flush=True)
    if not (trains and launcher):
        run_command(argv)
    elif status := subprocess.run([*shlex.split(launcher), "-m", "trl_speech", *argv]).returncode:
        raise RuntimeError(f"The stage `{stage.name}` ended with the status {status}.")
    if trains and not (stage.folder / _STATE).exists():
        print(f"The stage `{stage.name}` saved no model, so the recipe ends here.")
        raise SystemExit
    gc.collect()  # the stage's models leave the GPU before the next ones load
    torch.cuda.empty_cache()


def _describe_data(name: str) -> str:
    """What changes when a manifest does, or when a folder gains or loses recordings."""
    from ..data.folders import audio_files

    path = Path(name).expanduser()
    if not path.is_dir():
        return file_hash(str(path)) if path.is_file() else name
    listing = [(str(file.relative_to(path)), file.stat().st_size) for file in audio_files(path)]
    return xxhash.xxh3_128_hexdigest(ascii(listing).encode())
