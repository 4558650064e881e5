"""`trl-speech generate`: a model's replies to recordings."""

import re
import sys
from dataclasses import dataclass, field
from functools import partial
from textwrap import shorten
from typing import TYPE_CHECKING

from ..options import option
from .models import ModelArguments
from .parser import Parser
from .reading import RowArguments

if TYPE_CHECKING:
    from ..generation import Generation

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass
class ReplyArguments:
    """The flags that `generate` and `chat` share."""

    model_name_or_path: str = field(
        metadata={"help": "A checkpoint or adapter; with --model_base_url, the served name."}
    )
    max_completion_length: int = option(256, "The most tokens in a reply.")
    temperature: float = option(0.0, "0 is greedy.")
    seed: int = option(0, "For sampling.")


@dataclass
class GenerateArguments(ReplyArguments):
    output_file: str | None = option(
        None, "A .jsonl file for the replies, where a second run resumes. By default, print."
    )
    overwrite: bool = option(False, "Discard the replies that --output_file holds.")
    batch_size: int = option(16, "Prompts answered at once.")


@dataclass
class InputArguments(RowArguments):
    dataset_name: str | None = option(None, "One more input, named as in the other commands.")
    dataset_test_split: str | None = option(None, "The split to answer, of a dataset that has several.")


def main(argv: list[str]) -> None:
    usage = "INPUT... --model_name_or_path MODEL [options]"
    parser = Parser("generate", GenerateArguments, InputArguments, ModelArguments, usage=usage)
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help="Recordings, folders, manifests or a Hub id.")
    args, data, model, given = parser.parse_args_and_config(argv)
    if not (inputs := [*given.inputs, *filter(None, [data.dataset_name])]):
        parser.error("Name a recording, a folder or a manifest to answer.")
    from tqdm.auto import tqdm

    from ..evaluation.sources.models import Decoding
    from ..generation.inputs import Requests
    from ..generation.run import replies

    requests = Requests(inputs, data.dataset_test_split, **data.reading())
    load = partial(model.load, args.model_name_or_path, args.batch_size)
    decoding = Decoding(args.max_completion_length, args.temperature, args.seed)
    failed = cut = 0
    for each in replies(load, requests, args.output_file, decoding, args.batch_size, args.overwrite):
        failed, cut = failed + (each.reply is None), cut + each.truncated
        if each.reply is None:
            tqdm.write(printable(f"No reply to {_title(each, requests.share_names)}: {each.error}"), sys.stderr)
        elif not args.output_file:
            tqdm.write(printable(f"{_title(each, requests.share_names)}: {each.reply}").replace("\n", "\n    "))
            sys.stdout.flush()
    total = len(requests)
    if cut:
        print(f"{cut:,} of {total:,} replies were cut at --max_completion_length.", file=sys.stderr)
    if args.output_file:
        print(f"{total - failed:,} of {total:,} replies are in {args.output_file}")
    if failed:
        raise ValueError(f"{failed:,} of {total:,} prompts got no reply, for the reasons above.")


def printable(text: str) -> str:
    """The text with escapes for what a terminal would obey or could not encode."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _title(generation: "Generation", shared: bool) -> str:
    """`shared` says that some recordings have several prompts, which their names alone would not tell apart."""
    details = ", ".join(filter(None, [generation.id, generation.view])) or shorten(generation.prompt * shared, 80)
    return generation.audio + (f" ({details})" if details else "")
