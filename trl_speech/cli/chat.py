"""`trl-speech chat`: a conversation in which a turn may name recordings."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module

from ..options import option
from .generate import ReplyArguments, printable
from .models import ModelArguments
from .parser import Parser

_GUIDE = (
    "Type a message. Name a recording anywhere in it, as in: What does she want? call.wav\n"
    "/clear starts again, and /exit or Ctrl-D ends."
)


@dataclass
class ChatArguments(ReplyArguments):
    system: str | None = option(None, "The system turn.")


def main(argv: list[str]) -> None:
    parser = Parser("chat", ChatArguments, ModelArguments, usage="--model_name_or_path MODEL [options]")
    args, model = parser.parse_args_and_config(argv)
    from ..generation.chat import Conversation, read_turn

    settings = {name: getattr(args, name) for name in ("system", "max_completion_length", "temperature", "seed")}
    conversation = Conversation(model.load(args.model_name_or_path, 1), **settings)
    if typed := sys.stdin.isatty():
        with suppress(ImportError):  # it gives `input` the arrow keys and a history, where the system has it
            import_module("readline")
        print(_GUIDE)
    while (line := _next_line("\n> " if typed else "")) not in ("/exit", "/quit"):
        try:
            if line == "/clear":
                conversation.clear()
            elif line == "/help":
                print(_GUIDE)
            elif line:
                outcome = conversation.send(*read_turn(line))
                print(printable(outcome.reply or ""), flush=True)
                if outcome.truncated:
                    print("(Cut at --max_completion_length.)", file=sys.stderr)
        except (ValueError, OSError, KeyboardInterrupt) as error:
            if not typed:  # a script's later turns would build on one that was never heard
                raise
            print(printable(f"That turn was left out. {error}"), file=sys.stderr)


def _next_line(prompt: str) -> str:
    try:
        return input(prompt).strip().removeprefix("\ufeff")
    except EOFError:
        return "/exit"
