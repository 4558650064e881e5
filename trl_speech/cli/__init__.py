"""The `trl-speech` command. Each subcommand is a module with a `main(argv)`, imported only when it is called."""

import argparse
import difflib
import sys
from contextlib import nullcontext
from importlib import import_module

from .errors import TRACEBACK, reporting

COMMANDS = {
    "demo": "train and evaluate a small model from nothing, on a CPU",
    "recipe": "run a whole method, from its data to a report",
    "compose": "join a Whisper encoder and a chat model into a speech model",
    "views": "synthesise several spoken views of each instruction",
    "sft": "supervised tuning: the multi-view warm-up",
    "grpo": "cross-acoustic GRPO",
    "distill": "teach a model to ignore noise, with no labels",
    "parabridge": "teach a model to act on what it hears in the voice",
    "dpo": "DPO and Group-DPO",
    "rft": "rejection-sampling fine-tuning",
    "eval": "score a model by view and by cue, and write a report",
    "generate": "answer a recording, a folder or a manifest",
    "chat": "talk to a model, with recordings in any turn",
    "export": "merge an adapter, or put a thinker back in its Omni checkpoint",
}


def main(argv: list[str] | None = None) -> None:
    """With no `argv`, this is the program, which reports an error in one line. Given `argv`, it raises the error."""
    words = sys.argv[1:] if argv is None else argv
    as_program = argv is None and TRACEBACK not in words
    words = [word for word in words if word != TRACEBACK]
    command = _command(words)
    with reporting(f"trl-speech {command}") if as_program else nullcontext():
        import_module(f".{command}", __name__).main(words[1:])


def _command(words: list[str]) -> str:
    """The command that the first word names. Without one, this prints the help or a refusal, and exits."""
    parser = argparse.ArgumentParser(prog="trl-speech", description="Post-train speech language models with TRL.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    if words and words[0] not in (*COMMANDS, "-h", "--help"):
        close = difflib.get_close_matches(words[0], COMMANDS, n=1)
        advice = f"Did you mean {close[0]}?" if close else f"Begin with one of: {', '.join(COMMANDS)}."
        parser.exit(2, f"trl-speech: error: There is no command {words[0]!r}. {advice}\n")
    return parser.parse_args(words[:1] or ["--help"]).command
