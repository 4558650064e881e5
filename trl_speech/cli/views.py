"""`trl-speech views`: several spoken views of each instruction, from text, recordings or a teacher's topics."""

from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from typing import Any

from datasets import Dataset, IterableDataset

from ..acoustics import AcousticRanges
from ..connection import TTS_KEY
from ..data.columns import AUDIO_TAG
from ..data.datasets import load_speech_dataset
from ..data.splits import is_held_out, split_name
from ..data.tables import from_rows
from ..data.templates import Template
from ..judge import JudgeArguments, as_judge
from ..options import as_mapping, option
from ..views.seed import fill_references, write_instructions
from ..views.server import ServerVoice
from ..views.settings import ViewSettings
from ..views.store import build_folder
from ..views.synthesize import write_views
from .parser import Parser
from .reading import RowArguments


@dataclass(kw_only=True)
class ViewsArguments(RowArguments):
    output_dir: str = field(metadata={"help": "A new or empty folder, or one with a build to resume."})
    dataset_name: str | None = option(None, "A manifest, a folder, a Hub id, or a .txt of one instruction a line.")
    dataset_train_split: str | None = option(None, "The split to read. By default train, or the only one.")
    dataset_streaming: bool = option(False, "Read the rows as they are needed.")
    topics: list[str] | None = option(None, "In place of a dataset, have the judge model write instructions on these.")
    per_topic: int = option(10, "Instructions to write on each topic.")
    fill_references: bool = option(False, "Have the judge model answer rows with no reference. --topics implies it.")
    voices: list[str] | None = option(None, "Piper voices (model, model:speaker or model:all), or a server's voices.")
    recordings_only: bool = option(False, "Speak nothing: make acoustic views of the recordings.")
    tts_base_url: str | None = option(None, "An OpenAI-compatible speech server, such as http://localhost:8091/v1.")
    tts_model: str | None = option(None, "The model's name on that server.")
    tts_styles: list[str] | None = option(None, "Instructions for the server's voices, from flattest to liveliest.")
    tts_extra_body: str | None = option(None, "A JSON object of further fields for every speech request.")
    tts_send_seed: bool = option(False, "Send each view's seed, for a server that takes one.")
    tts_api_key_env: str = option(TTS_KEY, "The name of the environment variable that holds its key.")
    noises: list[str] | None = option(None, "Files or folders of recorded noise.")
    rooms: list[str] | None = option(None, "Files or folders of impulse responses.")
    talkers: list[str] | None = option(None, "Files or folders of speech, for babble.")
    ranges: str | None = option(None, 'A JSON object of acoustic ranges, such as {"snr_db": [0, 15]}.')
    num_workers: int | None = option(None, "Threads that speak and render. By default one a core.")
    check_device: str | None = option(None, "Where Whisper runs. By default a GPU if there is one.")


def main(argv: list[str]) -> None:
    parser = Parser("views", ViewsArguments, ViewSettings, JudgeArguments)
    args, settings, judge_args = parser.parse_args_and_config(argv)
    if bool(args.dataset_name) == bool(args.topics):
        parser.error("give either --dataset_name or --topics")
    if bool(args.tts_base_url) != bool(args.tts_model):
        parser.error("give --tts_base_url and --tts_model together")
    if args.topics and (args.columns or args.prompt or args.system):
        parser.error("--columns, --prompt and --system are for --dataset_name. With --topics, give them when you train")
    ranges = as_mapping(args.ranges, "--ranges")
    if unknown := set(ranges) - {setting.name for setting in fields(AcousticRanges)}:
        parser.error(f"--ranges has no setting {sorted(unknown)}; choose from {list(asdict(AcousticRanges()))}")

    if settings.require_reply is None:
        settings = replace(settings, require_reply=bool(args.topics or args.fill_references))

    # With its replies kept, a teacher gives a resumed build the same rows, and is not paid twice.
    private = build_folder(args.output_dir)
    judge_args.judge_cache_dir = judge_args.judge_cache_dir or str(private / "teacher")
    report = write_views(
        _rows(args, settings, judge_args),
        args.output_dir,
        voices=_voices(args),
        ranges=AcousticRanges(**ranges),
        noises=args.noises,
        rooms=args.rooms,
        talkers=args.talkers,
        num_workers=args.num_workers,
        check_device=args.check_device,
        **asdict(settings),
    )
    print(report)


def _rows(args: ViewsArguments, settings: ViewSettings, judge_args: JudgeArguments) -> Dataset | IterableDataset:
    """The rows to speak. A teacher that runs in this process is let go on return, before Whisper is loaded."""
    if not (args.topics or args.fill_references):
        return _load(args, settings)
    teacher = as_judge(judge_args.build())
    if args.topics:
        language = settings.language or "en"
        dataset = write_instructions(
            args.topics, teacher, per_topic=args.per_topic, language=language, seed=settings.seed
        )
    else:
        dataset = _load(args, settings)
    return fill_references(dataset, teacher, text_column=settings.text_column, strict=True)


def _load(args: ViewsArguments, settings: ViewSettings) -> Dataset | IterableDataset:
    reading = args.reading()
    # A prompt that is the same in every row is meant to stand beside the audio. The tag keeps it from being spoken.
    if args.prompt and AUDIO_TAG not in args.prompt and not Template(args.prompt).columns:
        reading["prompt"] = AUDIO_TAG + args.prompt
    load = partial(load_speech_dataset, args.dataset_name or "", streaming=args.dataset_streaming, **reading)
    rows = load(split=args.dataset_train_split)
    if not settings.test_share or args.dataset_train_split or is_held_out(split_name(rows)):
        return rows
    if not is_held_out(split_name(own := load(held_out=True))):
        return rows
    return from_rows({**row, "split": name} for name, part in (("train", rows), ("test", own)) for row in part)


def _voices(args: ViewsArguments) -> list[Any] | None:
    if args.recordings_only:
        return []
    if not args.tts_base_url or not args.tts_model:
        return args.voices
    names: list[str | None] = [*args.voices] if args.voices else [None]
    options: dict[str, Any] = {
        "styles": args.tts_styles or (),
        "extra_body": as_mapping(args.tts_extra_body, "--tts_extra_body"),
        "send_seed": args.tts_send_seed,
        "api_key_env": args.tts_api_key_env,
    }
    return [ServerVoice(args.tts_base_url, args.tts_model, name, **options) for name in names]
