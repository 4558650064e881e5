"""`evaluate`: from a model and a dataset to scores and an output folder."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any

from ..data.scaffolds import resolve_scaffold
from ..data.splits import is_training
from ..judge import JudgeLike, as_judge
from ..rewards.comet import Comet
from ..rewards.embedding import DEFAULT_MODEL, Embedder
from .benchmarks.loading import BenchmarkSet
from .benchmarks.official import write_official
from .instructions import Instruction, Rows, prompts_for
from .prepared import PreparedSet
from .records import Key
from .report.comparison import arrange
from .report.examples import gather_examples
from .report.page import write_page
from .results import INTERVALS, SCORING, Evaluation, summarize
from .scores.custom import Metrics, split_metrics
from .scores.marking import Scorers, mark
from .scores.planning import plan_scoring, read_baseline, require_something_to_score
from .sources.fingerprints import hash_prompts
from .sources.generation import generate
from .sources.models import Decoding, Source, as_source
from .sources.saved import SavedReplies
from .store import EXAMPLES, OFFICIAL, REPORT, load_evaluation, open_run, save_evaluation, write_json

AUTO = "auto"
_SCAFFOLDS_KEPT = 10  # every row may have its own


def evaluate(
    model: Any,
    dataset: Any,
    output_dir: str | os.PathLike[str] | None = None,
    *,
    processor: Any = None,
    dataset_name: str | None = None,
    max_completion_length: int = 256,
    temperature: float = 0.0,
    batch_size: int = 16,
    judge: JudgeLike | None = None,
    metrics: Metrics | None = None,
    scaffold: str | None = AUTO,
    baseline: Evaluation | str | os.PathLike[str] | None = None,
    group_by: str | Sequence[str] | None = None,
    embedding_model: Any = DEFAULT_MODEL,
    comet: Comet | str | os.PathLike[str] | None = None,
    bleu_tokenizer: str | None = None,
    resamples: int = 1000,
    seed: int = 0,
    overwrite: bool = False,
) -> Evaluation:
    """Answer every view of every row, and compute each score that the dataset's columns allow.

    Args:
        model: A checkpoint's or adapter's path or Hub id, a loaded model, a `LocalModel`, an `Endpoint`, a `Cascade`,
            `SavedReplies`, or a function from a `SpeechPrompt` to its reply.
        dataset: A dataset, a list of rows, the result of `load_benchmark`, or a path or Hub id, whose test split
            is used if it has one.
        output_dir: Gets `scores.json`, `replies.jsonl` and `report.html`. An interrupted run resumes from it. A folder
            with the replies of another model, dataset or settings is refused.
        processor: For a loaded model; by default the one saved with its checkpoint.
        dataset_name: What the report calls the dataset.
        temperature: 0 is greedy.
        judge: A `Judge`, a chat model's Hub id or folder, or a function from a list of messages to the reply.
        metrics: The judged scores to compute. By default `awareness` if there is a `cue` column, and `win_rate` if
            open rows have a `reference`. It also takes your own functions, which are called as TRL rewards are, or a
            mapping from names to them.
        scaffold: A built-in scaffold's name or any text, under which each prompt is answered again. A row's own
            `scaffold` wins. By default it is "voice", and that second pass is made only where awareness or EchoMind's
            ratings are judged. With a `cue` column and no judge, it takes `metrics=["scaffold_agreement"]`.
        baseline: Another run on this dataset, or its folder. The win rate is then against its replies.
        group_by: One column or several to break the scores down by. A column may have a value for each view.
        embedding_model: Compares open answers across views. None leaves them out of `consistency`.
        comet: A `Comet`, or its model's name, to score translations with.
        bleu_tokenizer: A sacrebleu tokenizer. By default the references' script decides.
        resamples: Bootstrap resamples for each interval.
        seed: For the bootstrap, and for sampling.
        overwrite: Discard the replies that `output_dir` holds.
    """
    if min(max_completion_length, batch_size, resamples) < 1 or temperature < 0 or seed < 0:
        raise ValueError(
            "max_completion_length, batch_size and resamples must be at least 1, and temperature and seed at least 0."
        )
    judged_metrics, custom = split_metrics(metrics)
    data = dataset if isinstance(dataset, PreparedSet) else PreparedSet(dataset, dataset_name, group_by)
    rows, benchmark, instructions, split = data.rows, data.benchmark, data.instructions, data.split
    folder = None if output_dir is None else Path(output_dir).expanduser()
    if folder and isinstance(model, SavedReplies) and folder.resolve() == model.path.parent.resolve():
        raise ValueError(f"Choose another output_dir: the run's files could replace the replies in {model.path}.")
    rival = baseline if isinstance(baseline, Evaluation | None) else load_evaluation(baseline)

    scorers = Scorers(
        judge=None if judge is None else as_judge(judge),
        embedder=None if embedding_model is None else Embedder(embedding_model),
        comet=comet if isinstance(comet, Comet | None) else Comet(comet),
        bleu_tokenizer=bleu_tokenizer,
        baseline=None if rival is None else read_baseline(rival, instructions),
        rule=benchmark.rule if benchmark else None,
        rated=benchmark.rated if benchmark else None,
        custom=custom,
    )
    scorers, notes = plan_scoring(instructions, scorers, judged_metrics, benchmark.metrics if benchmark else None)
    # With cues, a scaffold says only how the judged pass is to be made.
    has_cues = instructions[0].cue is not None
    asked_twice = "scaffold_agreement" in (judged_metrics or ()) or (scaffold not in (AUTO, None, "") and not has_cues)
    if judged_metrics is None and benchmark is None and not asked_twice:
        require_something_to_score(instructions, scorers)
    if is_training(split):
        notes.append(
            f"These are the rows of the split `{split}`. If the model was trained on them, its scores flatter it."
        )
    if scaffold == AUTO:
        scaffold = "voice" if has_cues or asked_twice else None
    scaffold = resolve_scaffold(scaffold) if scaffold else None
    source = model if isinstance(model, SavedReplies) else as_source(model, processor)
    answered = {
        "The baseline": None if rival is None else rival.about.get("dataset_hash"),
        "The saved replies": source.dataset_hash if isinstance(source, SavedReplies) else None,
    }
    # Saved replies can be scored without the recordings, unless they name the very dataset that they answered.
    needs_audio = not isinstance(source, SavedReplies) or any(answered.values())
    dataset_hash = None
    with nullcontext() if needs_audio else suppress(ValueError, FileNotFoundError):
        dataset_hash = data.hash if folder or any(answered.values()) else None
    for who, theirs in answered.items():
        if theirs not in (None, dataset_hash):
            raise ValueError(f"{who} answered another dataset: its text or its audio differs from this one's.")
    decoding = Decoding(max_completion_length, temperature, seed if temperature else 0)
    identity = _identity(source, rows, instructions, dataset_hash, decoding, scaffold) if folder else {}

    with ExitStack() as stack:
        done = stack.enter_context(open_run(folder, identity, overwrite)) if folder else {}
        if isinstance(source, SavedReplies):
            second_pass = source.has_scaffold
        else:  # replies that are already paid for are kept, even if this call has no judge for them
            judged = {"awareness", "echomind"} & set(scorers.metrics)
            second_pass = bool(scaffold and (judged or asked_twice or any(key.scaffold for key in done)))
        wanted = data.records + [record for each in instructions if second_pass for record in each.records(True)]
        scaffolds: dict[int, str] = {}
        if isinstance(source, SavedReplies):
            records, texts = source.fill(wanted, rows), source.scaffolds
            notes += source.notes
        else:
            scaffolds = {each.index: each.scaffold(scaffold) for each in instructions if scaffold and second_pass}
            texts = list(dict.fromkeys(scaffolds.values()))
            options: dict[str, Any] = {"scaffold": scaffold, "decoding": decoding, "batch_size": batch_size}
            records = generate(source, rows, wanted, done, folder=folder, **options)
        if all(record.reply is None for record in records):
            raise RuntimeError(f"{source.name} gave no reply at all. The first cause: {records[0].error}")
        records = mark(records, instructions, scorers)
        if unjudged := sum(bool(record.marks.get("unjudged")) for record in records):
            notes.append(f"{unjudged:,} replies got no verdict from the judge, and are left out of its scores.")
        about = {
            "model": source.name,
            "dataset": data.name,
            "split": split,
            "dataset_hash": dataset_hash,
            "judge": scorers.judge and (scorers.judge.model or scorers.judge.name),
            "scaffold": scaffold if second_pass else None,
            "scaffolds": texts[:_SCAFFOLDS_KEPT],
            "max_completion_length": max_completion_length,
            "temperature": temperature,
            "resamples": resamples,
            "seed": seed,
            "group_by": data.group_by,
            "scoring": SCORING,
            "intervals": INTERVALS,
        }
        result = Evaluation(summarize(records, resamples, seed), records, about, notes)
        if folder:
            _write(folder, result, rows, gather_examples(records, rows, bool(dataset_hash), scaffolds))
    return result


def _identity(
    source: Source | SavedReplies,
    rows: Rows,
    instructions: Sequence[Instruction],
    dataset_hash: str | None,
    decoding: Decoding,
    scaffold: str | None,
) -> dict[str, Any]:
    """All that a reply depends on, as it reads back from JSON."""
    scaffolded = prompts_for(rows, [Key(each.index, 0, True) for each in instructions], scaffold)
    scaffolds = hash_prompts(scaffolded, with_audio=False) if scaffold else None
    identity = {"model": source.identity(), "dataset": dataset_hash, "scaffold": scaffolds, **vars(decoding)}
    return json.loads(json.dumps(identity))


def _write(folder: Path, result: Evaluation, rows: Rows, examples: Mapping[str, Any]) -> None:
    write_json(folder / EXAMPLES, examples)
    save_evaluation(folder, result)
    if isinstance(rows, BenchmarkSet):
        write_official(folder / OFFICIAL, rows, result)
    write_page(arrange(folder, {folder: result}), folder / REPORT)
