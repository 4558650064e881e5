"""`trl-speech eval`: score a model by view and by cue, or set finished runs side by side."""

import gc
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..data.datasets import load_test_split
from ..data.splits import split_name
from ..data.summary import Summary
from ..evaluation import BENCHMARKS, Evaluation, SavedReplies, evaluate, load_benchmark
from ..evaluation.prepared import PreparedSet
from ..evaluation.report.comparison import arrange, label_folders
from ..evaluation.report.page import write_page
from ..evaluation.report.terminal import print_comparisons
from ..evaluation.run import AUTO
from ..evaluation.scores.planning import JUDGED_METRICS
from ..evaluation.store import JUDGE_CACHE, REPORT, RUN
from ..judge import JudgeArguments
from ..options import option
from ..rewards.embedding import DEFAULT_MODEL
from .models import ModelArguments
from .parser import Parser
from .reading import ReadingArguments


@dataclass
class SourceArguments(ModelArguments):
    model_name_or_path: list[str] | None = option(
        None, "A checkpoint or adapter, or several to compare. With --model_base_url, the served names."
    )
    replies: str | None = option(None, "Score this file of saved replies, or this output folder, in place of a model.")
    replies_column: str | None = option(None, "The column of that file that holds the replies.")

    def names(self) -> list[str]:
        """The models, or the file of replies."""
        if (self.replies is None) == (not self.model_name_or_path):
            raise ValueError("Give either --model_name_or_path or --replies.")
        return self.model_name_or_path or [str(self.replies)]

    @cached_property
    def saved(self) -> SavedReplies | None:
        return None if self.replies is None else SavedReplies(self.replies, self.replies_column)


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
            if self.prompt or self.system or self.augment_views or self.test_share:
                raise ValueError(
                    "A benchmark is scored as published: drop --prompt, --system, --augment_views and --test_share."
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
        from ..views.augment import augment_views  # its signal processing takes half a second to import

        return augment_views(rows, self.augment_views, seed, conditions=self.augment_conditions)


@dataclass
class EvalArguments:
    _argument_group_name = "the run and its scores"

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
    own_rows = not data.benchmark and data.dataset_name in (None, source.replies)
    rows = source.saved.as_dataset() if source.saved and own_rows else data.build(args.seed)
    summary = None if data.benchmark or source.replies else Summary()
    prepared = PreparedSet(rows, None if data.benchmark else data.dataset_name, args.group_by, summary)
    if summary is not None:
        print(summary.describe("evaluation", split_name(rows)))
    return prepared


def _evaluate(
    source: SourceArguments, name: str, dataset: PreparedSet, folder: Path, args: EvalArguments, judge: Any
) -> Evaluation:
    return evaluate(
        source.saved or source.load(name, args.per_device_eval_batch_size),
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
    parser = Parser("eval", EvalArguments, SourceArguments, DataArguments, JudgeArguments)
    args, source, data, judge = parser.parse_args_and_config(argv)
    folder = Path(args.output_dir).expanduser()
    results: dict[Path, Evaluation] = {}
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
            results[own] = _evaluate(source, name, dataset, own, args, client)
    comparisons = arrange(folders, results)
    if folder not in results:
        write_page(comparisons, folder / REPORT)
    print_comparisons(comparisons)
    print(f"Report: {folder / REPORT}")
