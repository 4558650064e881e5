"""Decide what will be scored, and refuse now whatever would fail after the replies are paid for."""

import os
from collections.abc import Sequence
from dataclasses import replace

from sacrebleu.metrics import BLEU

from ...answers.replies import extract_answer
from ...extras import require
from ...rewards.embedding import DEFAULT_MODEL, Embedder
from ..instructions import Instruction
from ..results import Evaluation
from .marking import Scorers, is_open
from .rubrics import RUBRICS

JUDGED_METRICS = ("awareness", "win_rate", *RUBRICS)
_UNJUDGED = ("latency", "clean_agreement", "scaffold_agreement")
_NO_JUDGE = "Pass judge=, or --judge_model."


def read_baseline(run: Evaluation, instructions: Sequence[Instruction]) -> dict[tuple[int, int], str]:
    """The answer to beat for each (row, view)."""
    theirs = [record for record in run.records if not record.scaffold]
    ours = [(each.index, view, each.request) for each in instructions for view in range(len(each.view_names))]
    if [(record.row, record.view, record.request) for record in theirs] != ours:
        raise ValueError("The baseline answered another dataset. Evaluate it on this one first.")
    return {(record.row, record.view): extract_answer(record.reply or "") for record in theirs}


def _supported(instructions: Sequence[Instruction], scorers: Scorers) -> dict[str, str | None]:
    """For the judged metrics that depend on a column: None if the dataset has it, else what is missing."""
    rivalled = scorers.baseline or any(each.reference and each.target.task == "open" for each in instructions)
    return {
        "awareness": None if instructions[0].cue is not None else "a `cue` column",
        "win_rate": None if rivalled else "a `baseline` run, or open rows with a `reference`",
    }


def _missing_embedder(instructions: Sequence[Instruction], embedder: Embedder | None) -> str | None:
    """A note, if open answers cannot be embedded. Only a model that the user chose is worth stopping the run for."""
    compared = any(is_open(each) and len(each.view_names) > 1 for each in instructions)
    if compared and embedder and isinstance(embedder.source, str | os.PathLike):
        try:
            require("sentence_transformers", "invariance")
        except ModuleNotFoundError as error:
            if embedder.source != DEFAULT_MODEL:
                raise
            return f"Open answers are left out of `consistency`. {error}"
    return None


def _check_scorers(instructions: Sequence[Instruction], scorers: Scorers) -> None:
    if scorers.bleu_tokenizer:
        BLEU(tokenize=scorers.bleu_tokenizer)
    for each in instructions:
        if scorers.comet and each.target.task == "translation" and not each.target.source:
            raise ValueError(f"{each.label} has no `transcript`, which COMET needs as the source text.")
        if scorers.judge and "echomind" in scorers.metrics and not each.columns.get("transcript"):
            raise ValueError(
                f"{each.label} has no `transcript`, and the judge must know what was said. For a benchmark, name the "
                "column that holds the words: columns={'transcript': NAME} (--columns)."
            )


def require_something_to_score(instructions: Sequence[Instruction], scorers: Scorers) -> None:
    """Refuse a run that would give nothing but its latency. Replies to cues are kept for a judge that comes later."""
    compared = any(len(each.view_names) > 1 for each in instructions)
    checked = any(each.target.task != "open" or each.reference or each.cue is not None for each in instructions)
    if not (checked or compared or scorers.metrics or scorers.custom):
        columns = ", ".join(dict.fromkeys(name for each in instructions for name in each.columns)) or "none"
        raise ValueError(
            "The dataset gives nothing to score: no row has a `solution`, a `reference`, constraints, a `cue` or "
            f"several views. Its other columns are: {columns}. If one is the answer, "
            "map it: columns={'NAME': 'solution'} (--columns). With no labels, measure agreement under --augment_views "
            "or --scaffold. For the replies alone, pass metrics=['latency'] (--metrics latency)."
        )


def plan_scoring(
    instructions: Sequence[Instruction], scorers: Scorers, asked: Sequence[str] | None, default: Sequence[str] | None
) -> tuple[Scorers, list[str]]:
    """`scorers` with the judged metrics chosen, and notes on what will go unscored.

    `asked` are the user's metrics and `default` a benchmark's. With neither, the dataset's columns decide.
    """
    missing = _supported(instructions, scorers)
    metrics: Sequence[str] | None = asked and [metric for metric in asked if metric not in _UNJUDGED]
    for metric in metrics or ():
        if metric not in JUDGED_METRICS:
            raise ValueError(
                f"`metrics` chooses among the judged scores {', '.join(JUDGED_METRICS)}; got {metric!r}. It also takes "
                "your own functions. Scores that need no judge, such as accuracy and wer, follow from the dataset."
            )
        if missing.get(metric):
            raise ValueError(f"The metric {metric} needs {missing[metric]}.")
    if scorers.judge is None and (metrics or scorers.baseline):
        raise ValueError(f"{', '.join(metrics or ['A baseline'])} needs a judge. {_NO_JUDGE}")
    if metrics is None:
        metrics = [metric for metric, lacking in missing.items() if not lacking] if default is None else default
        metrics = [*metrics, *(["win_rate"] if scorers.baseline else [])]
    metrics = list(dict.fromkeys(metrics))
    notes = []
    if scorers.judge is None and metrics:
        notes.append(f"Not scored, for lack of a judge: {', '.join(metrics)}. {_NO_JUDGE}")
    elif "win_rate" in metrics and not all(each.request for each in instructions):
        notes.append("Some rows have no `transcript`, so the judge compared replies without knowing the request.")
    if note := _missing_embedder(instructions, scorers.embedder):
        notes.append(note)
        scorers = replace(scorers, embedder=None)
    scorers = replace(scorers, metrics=metrics if scorers.judge else ())
    _check_scorers(instructions, scorers)
    return scorers, notes
