"""`trl-speech eval`: score a model by view and by cue, or set finished runs side by side."""

import gc
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import rich
from trl import TrlParser

from ..connection import MODEL_KEY
from ..data.datasets import load_test_split
from ..data.splits import split_name
from ..data.summary import Summary
from ..evaluation import (
    BENCHMARKS,
    Cascade,
    Endpoint,
    Evaluation,
    LocalModel,
    SavedReplies,
    build_report,
    evaluate,
    load_benchmark,
    load_evaluation,
    score_table,
)
from ..evaluation.prepared import PreparedSet
from ..evaluation.report.page import label_folders
from ..evaluation.results import notes_of
from ..evaluation.run import AUTO
from ..evaluation.scores.planning import JUDGED_METRICS
from ..evaluation.sources.cascade import TextModel
from ..evaluation.store import JUDGE_CACHE, REPORT, RUN
from ..judge import JudgeArguments
from ..options import as_mapping, option
from ..rewards.embedding import DEFAULT_MODEL
from ..views.augment import augment_views
from .reading import ReadingArguments


@dataclass
class SourceArguments:
    model_name_or_path: list[str] | None = option(
        None, "A checkpoint or adapter, or several to compare. With --model_base_url, the served names."
    )
    model_revision: str | None = option(None, "The checkpoint's branch, tag or commit.")
    dtype: str | None = option(None, "By default the checkpoint's on a GPU, and float32 on a CPU.")
    chat_template_kwargs: str | None = option(None, "A JSON object for the chat template.")
    truncate_audio: bool = option(False, "Cut clips at the model's limit, in place of refusing them.")
    model_base_url: str | None = option(None, "An OpenAI-compatible server that takes `input_audio`.")
    model_api_key_env: str = option(MODEL_KEY, "The name of the variable that holds that server's key.")
    model_extra_body: str | None = option(None, "A JSON object of further fields for each request to that server.")
    asr_model: str | None = option(None, "Make a cascade: this Whisper transcribes, and the model reads the words.")
    asr_language: str = option("en", "The language that the cascade hears.")
    replies: str | None = option(None, "Score this file of saved replies, or this output folder, in place of a model.")
    replies_column: str | None = option(None, "The column of that file that holds the replies.")

    def names(self) -> list[str]:
        """The models, or the file of replies. A YAML config may give one model as a plain string."""
        given = self.model_name_or_path
        if (self.replies is None) == (not given):
            raise ValueError("Give either --model_name_or_path or --replies.")
        return [given] if isinstance(given, str) else given or [str(self.replies)]

    def build(self, name: str, batch_size: int) -> Any:
        if self.replies:
            return SavedReplies(name, self.replies_column)
        loading = {key: value for key, value in [("dtype", self.dtype), ("revision", self.model_revision)] if value}
        if not (self.model_base_url or self.asr_model):
            template = as_mapping(self.chat_template_kwargs)
            return LocalModel(name, truncate_audio=self.truncate_audio, chat_template_kwargs=template, **loading)
        if self.chat_template_kwargs:
            raise ValueError("--chat_template_kwargs is for a local speech model. A server takes --model_extra_body.")
        if not self.model_base_url:
            return Cascade(TextModel(name, **loading), str(self.asr_model), self.asr_language)
        options: dict[str, Any] = {"extra_body": as_mapping(self.model_extra_body), "max_concurrency": batch_size}
        server = Endpoint(self.model_base_url, name, api_key_env=self.model_api_key_env, **options)
        return Cascade(server, self.asr_model, self.asr_language) if self.asr_model else server


@dataclass
class DataArguments(ReadingArguments):
    dataset_name: str | None = option(None, "A manifest, a folder or a Hub id; with --benchmark, your copy of it.")
    dataset_test_split: str | None = option(None, "By default `test`, else `validation`, else `train`.")
    benchmark: str | None = option(None, f"One of: {', '.join(BENCHMARKS)}.")
    benchmark_inputs: str | None = option(None, "For DOWIS, the dataset that its instructions are about.")
    augment_views: int | None = option(None, "Give each row this many views, by changing the sound of its recordings.")
    augment_conditions: list[str] | None = option(None, "What those views are, such as: noise voice+room telephone.")
    max_rows: int | None = option(None, "Evaluate only the first rows.")

    def build(self, seed: int) -> Any:
        rows: Any
        if self.augment_conditions and not self.augment_views:
            self.augment_views = 1 + len(self.augment_conditions)
        if self.benchmark:
            if self.prompt or self.system or self.augment_views:
                raise ValueError(
                    "A benchmark is scored as published: leave out --prompt, --system and --augment_views."
                )
            rows = load_benchmark(
                self.benchmark,
                self.dataset_name,
                config=self.dataset_config,
                split=self.dataset_test_split,
                audio_root=self.audio_root,
                inputs=self.benchmark_inputs,
                columns=self.reading()["columns"],
            )
        elif self.dataset_name:
            rows = load_test_split(self.dataset_name, self.dataset_test_split, **self.reading())
        else:
            raise ValueError("Give --dataset_name or --benchmark.")
        if self.max_rows is not None:
            rows = rows.select(range(min(self.max_rows, len(rows))))
        if not self.augment_views:
            return rows
        return augment_views(rows, self.augment_views, seed, conditions=self.augment_conditions)


@dataclass
class EvalArguments:
    output_dir: str = field(metadata={"help": "Gets scores.json, replies.jsonl and report.html. A run resumes here."})
    compare: list[str] | None = option(None, "Run nothing: put these output folders side by side in one report.")
    overwrite: bool = option(False, "Discard the replies that --output_dir holds.")
    max_completion_length: int = option(256, "The most tokens in a reply.")
    temperature: float = option(0.0, "0 is greedy.")
    per_device_eval_batch_size: int = option(16, "Prompts answered at once. Use 1 to measure a lone request's latency.")
    metrics: list[str] | None = option(
        None, f"Judged scores, among {', '.join(JUDGED_METRICS)}, and dotted paths of your own metrics."
    )
    scaffold: str = option(
        AUTO, "Answer again under this built-in scaffold or text. By default only where cues are judged. `none`: never."
    )
    baseline: str | None = option(None, "Another run's output folder: the replies to beat in the win rate.")
    group_by: list[str] | None = option(None, "The columns to break the scores down by.")
    embedding_model: str = option(DEFAULT_MODEL, "Compares open answers across views. `none` leaves them out.")
    comet_model: str | None = option(None, "Score translations with this COMET model too.")
    bleu_tokenizer: str | None = option(None, "A sacrebleu tokenizer. By default the references' script decides.")
    resamples: int = option(1000, "Bootstrap resamples for each interval.")
    seed: int = option(0, "For the bootstrap, for sampling, and for --augment_views.")


def _unless_none(value: str | None) -> str | None:
    return None if str(value).lower() == "none" else value


def _folders(names: list[str], folder: Path) -> list[Path]:
    """A lone model's run takes the output folder, and several each take one within it."""
    if len(names) == 1:
        return [folder]
    if (folder / RUN).exists():
        raise ValueError(f"{folder} holds the run of a single model. Give the comparison another --output_dir.")
    labels = label_folders(names)
    if len(labels) < len(names):
        raise ValueError("--model_name_or_path names one model twice.")
    return [folder / label.lstrip("/") for label in labels]


def _prepare(source: SourceArguments, data: DataArguments, args: EvalArguments) -> PreparedSet:
    # A file of replies that keeps each solution beside its reply needs no other dataset.
    own_rows = source.replies and not data.benchmark and data.dataset_name in (None, source.replies)
    rows = SavedReplies(str(source.replies), source.replies_column).as_dataset() if own_rows else data.build(args.seed)
    summary = None if data.benchmark or source.replies else Summary()
    prepared = PreparedSet(rows, None if data.benchmark else data.dataset_name, args.group_by, summary)
    if summary is not None:
        print(summary.describe("evaluation", split_name(rows)))
    return prepared


def _evaluate(model: Any, dataset: PreparedSet, folder: Path, args: EvalArguments, judge: Any) -> Evaluation:
    return evaluate(
        model,
        dataset,
        folder,
        max_completion_length=args.max_completion_length,
        temperature=args.temperature,
        batch_size=args.per_device_eval_batch_size,
        judge=judge,
        metrics=args.metrics,
        scaffold=_unless_none(args.scaffold),
        baseline=args.baseline,
        embedding_model=_unless_none(args.embedding_model),
        comet=args.comet_model,
        bleu_tokenizer=args.bleu_tokenizer,
        resamples=args.resamples,
        seed=args.seed,
        overwrite=args.overwrite,
    )


def main(argv: list[str]) -> None:
    parser = TrlParser((SourceArguments, DataArguments, EvalArguments, JudgeArguments), prog="trl-speech eval")
    source, data, args, judge = parser.parse_args_and_config(argv)
    folder = Path(args.output_dir).expanduser()
    if folders := args.compare:
        if source.model_name_or_path or source.replies or (folder / RUN).exists():
            parser.error("--compare takes finished runs and no model, and needs an --output_dir that is not a run's.")
    else:
        names = source.names()
        folders, dataset = _folders(names, folder), _prepare(source, data, args)
        for name, own in zip(names, folders, strict=True):
            if len(names) > 1:
                print(f"Evaluating {name}")
                gc.collect()  # the last model leaves the GPU before the next one loads
            # The verdicts are kept, so that judging resumes too.
            client = replace(judge, judge_cache_dir=judge.judge_cache_dir or str(own / JUDGE_CACHE)).build()
            _evaluate(source.build(name, args.per_device_eval_batch_size), dataset, own, args, client)
    if folders != [folder]:
        build_report(folders, folder / REPORT)
    runs = {label: load_evaluation(path) for label, path in label_folders(folders).items()}
    rich.print(score_table(runs))
    for note in notes_of(list(runs.values())):
        print(note)
    print(f"Report: {folder / REPORT}")
