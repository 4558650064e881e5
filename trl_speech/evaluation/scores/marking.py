"""Give each reply its marks, with the scorers that the rewards use. A reply that failed has an empty answer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU
from tqdm.auto import tqdm

from ...answers.checks import Checked, Said, check_answer, transcript_gist
from ...answers.choice import parse_choice
from ...answers.instruction import verdicts
from ...answers.qa import read_answer, text_f1
from ...answers.replies import extract_answer
from ...answers.targets import cell_text
from ...answers.transcripts import transcript_errors
from ...answers.translation import bleu_tokenizer
from ...judge import Judge
from ...rewards.awareness import awareness_labels
from ...rewards.comet import Comet
from ...rewards.embedding import Embedder
from ...rewards.invariance import Gist, answer_gists, gist_kind, gist_similarities
from ...rewards.preference import Comparison, preference_probabilities
from ..benchmarks.loading import Rule
from ..instructions import Instruction
from ..records import Key, Record, grouped
from .agreement import agreement_marks
from .custom import Metric, custom_marks
from .rubrics import RUBRICS, Rubric

_JUDGED_AT_ONCE = 256


@dataclass(frozen=True)
class Scorers:
    """What marks the replies. `metrics` are the judged ones, and `baseline` maps (row, view) to the answer to beat."""

    judge: Judge | None = None
    metrics: Sequence[str] = ()
    embedder: Embedder | None = None
    comet: Comet | None = None
    bleu_tokenizer: str | None = None
    baseline: Mapping[tuple[int, int], str] | None = None
    rule: Rule | None = None
    rated: Callable[[Mapping[str, Any]], bool] | None = None
    custom: Mapping[str, Metric] = field(default_factory=dict)


@dataclass
class _Item:
    """`gist` is what a checker read the answer to say. Every score that compares answers takes it from here."""

    record: Record
    instruction: Instruction
    answer: str
    gist: Said = None
    marks: dict[str, Any] = field(default_factory=dict)


def _check(item: _Item, rule: Rule | None, compared: bool) -> None:
    """Mark the answer against its row's solution or constraints. `compared` says whether its gist will be needed."""
    answer, target, marks = item.answer, item.instruction.target, item.marks
    readable, asked = bool(answer), item.instruction.asked
    if rule and target.answers:
        right = rule(answer, item.instruction.columns) if answer else None
        marks["correct"], readable = bool(right), right is not None
        if compared and not is_open(item.instruction):
            item.gist = check_answer(answer, target, asked).gist
    elif target.task == "qa":
        reading = read_answer(answer, target.answers, asked)
        marks.update(correct=reading.right, exact=reading.exact, f1=reading.f1)
        item.gist = reading.gist or None
    elif target.task == "choice":
        item.gist = picked = parse_choice(answer, target.choices, asked) if answer else None
        chosen, readable = picked in target.correct, picked is not None
        wanted = picked if picked is not None and chosen else min(target.correct)
        marks.update(correct=chosen, exact=chosen, wanted=target.choices[wanted].strip())
        marks["picked"] = None if picked is None else target.choices[picked].strip()
    elif target.task == "asr":
        marks["word_errors"], marks["character_errors"] = map(list, transcript_errors(answer, target.answers))
        item.gist = transcript_gist(answer, target.answers[0]) if compared else None
    elif target.task == "instruction":
        marks["ifeval_strict"] = verdicts(answer, target.constraints)
        marks["ifeval_loose"] = verdicts(answer, target.constraints, loose=True)
    elif target.task == "open" and item.instruction.reference:
        marks["reference_f1"] = text_f1(answer, item.instruction.reference)
    if not readable and item.record.reply is not None:
        marks["unparsed"] = True


def _translations(items: Sequence[_Item], scorers: Scorers) -> None:
    items = [item for item in items if item.instruction.target.task == "translation"]
    for members in grouped(items, lambda item: item.record.group).values():
        # A corpus is counted with one tokenizer, so the references decide together.
        tokenizer = scorers.bleu_tokenizer or bleu_tokenizer([item.instruction.target.answers[0] for item in members])
        bleu = BLEU(tokenize=tokenizer, effective_order=True)
        for item in members:
            counted = bleu.sentence_score(item.answer, item.instruction.target.answers)
            item.marks["bleu_counts"] = [*counted.counts, *counted.totals, counted.sys_len, counted.ref_len]
    if scorers.comet is None:
        return
    for item in items:
        item.marks["comet"] = 0.0  # COMET itself gives an empty translation a fair score
    for chunk in _chunks([item for item in items if item.answer], "COMET"):
        segments = [(i.instruction.target.source, i.answer, i.instruction.target.answers[0]) for i in chunk]
        for item, score in zip(chunk, scorers.comet.score(*zip(*segments, strict=True)), strict=True):
            item.marks["comet"] = score


def is_open(instruction: Instruction) -> bool:
    """Whether its answers are compared by embedding."""
    return gist_kind(instruction.target) == "open"


def _consistency(items: Sequence[_Item], embedder: Embedder | None) -> None:
    """Each answer's similarity to those of its other views, and to those of another instruction of its kind."""
    items = [i for i in items if len(i.instruction.view_names) > 1 and (embedder or not is_open(i.instruction))]
    checked = [Checked(None, gist=item.gist) for item in items]
    answers, targets = [item.answer for item in items], [item.instruction.target for item in items]
    gists = answer_gists(answers, targets, checked, embedder or Embedder())
    kinds: dict[tuple[bool, str], dict[int, list[tuple[_Item, Gist]]]] = {}
    for item, gist in zip(items, gists, strict=True):
        kind = (item.record.scaffold, gist_kind(item.instruction.target))
        kinds.setdefault(kind, {}).setdefault(item.record.row, []).append((item, gist))
    for by_row in kinds.values():
        # In a set sorted by answer, the next row would be no stranger.
        groups = list(by_row.values())
        groups = [groups[index] for index in np.random.default_rng(0).permutation(len(groups))]
        for group, stranger in zip(groups, groups[1:] + groups[:1], strict=True):
            similarities = gist_similarities([gist for _, gist in group], [gist for _, gist in group + stranger])
            for view, ((item, _), row) in enumerate(zip(group, similarities.tolist(), strict=True)):
                others = row[:view] + row[view + 1 : len(group)]
                item.marks["similarity"] = sum(others) / len(others)
                if stranger is not group:
                    item.marks["chance_similarity"] = sum(row[len(group) :]) / len(stranger)


def _chunks(items: Sequence[_Item], what: str) -> Iterator[Sequence[_Item]]:
    with tqdm(total=len(items), desc=what, unit="reply", disable=None, leave=False) as progress:
        for start in range(0, len(items), _JUDGED_AT_ONCE):
            yield (chunk := items[start : start + _JUDGED_AT_ONCE])
            progress.update(len(chunk))


def _awareness(items: Sequence[_Item], judge: Judge) -> None:
    for chunk in _chunks(items, "Awareness"):
        asked = [(item.instruction.request, item.instruction.cue or "", item.answer) for item in chunk]
        for item, label in zip(chunk, awareness_labels(judge, *zip(*asked, strict=True)), strict=True):
            item.marks.update({"awareness": label} if label else {"unjudged": True})


def _win_rate(items: Sequence[_Item], judge: Judge, baseline: Mapping[tuple[int, int], str] | None) -> None:
    def rival(item: _Item) -> str:
        return item.instruction.reference if baseline is None else baseline[item.record.row, item.record.view]

    for item in items:
        if baseline is not None and not rival(item):
            item.marks["unjudged"] = True
    for chunk in _chunks([item for item in items if rival(item)], "Win rate"):
        pairs = [Comparison(i.instruction.request, i.answer, rival(i), i.instruction.cue or "") for i in chunk]
        for item, probability in zip(chunk, preference_probabilities(judge, pairs), strict=True):
            item.marks.update({"unjudged": True} if probability is None else {"win": probability})
            if probability is not None and item.answer:
                item.marks["extra_characters"] = len(rival(item)) - len(item.answer)


def _facts(instruction: Instruction) -> dict[str, str | None]:
    return {
        "Topic": cell_text(instruction.columns.get("topic")),
        "Request": instruction.request,
        "Cue in the audio": instruction.cue,
        "Reference": instruction.reference or instruction.expected,
    }


def _ratings(items: Sequence[_Item], judge: Judge, rubric: Rubric) -> None:
    for chunk in _chunks(items, "Ratings"):
        asked = [rubric.messages(_facts(item.instruction), item.answer) for item in chunk if item.answer]
        judgements = iter(judge.ask(asked, max_tokens=128, parse=rubric.parse))
        for item in chunk:
            if ratings := next(judgements).value if item.answer else rubric.lowest():
                item.marks.setdefault("ratings", {}).update(ratings)
            else:
                item.marks["unjudged"] = True


def mark(records: Sequence[Record], instructions: Sequence[Instruction], scorers: Scorers) -> list[Record]:
    """The records with fresh marks."""
    items = [_Item(record, instructions[record.row], extract_answer(record.reply or "")) for record in records]
    scaffolded = any(record.scaffold for record in records)
    gists: dict[Key, Gist] = {}
    # The views of a row mostly get the same reply, and one reading serves them all.
    for first, *same in grouped(items, lambda item: (item.record.row, item.record.reply)).values():
        compared = scaffolded or len(first.instruction.view_names) > 1
        _check(first, scorers.rule, compared)
        for item in same:
            item.gist, item.marks = first.gist, dict(first.marks)
        if compared:
            # Open answers agree word by word. An embedding would call "seven" and "nine" nearly the same reply.
            gist = transcript_gist(first.answer, first.answer) if is_open(first.instruction) else first.gist
            gists |= {item.record.key: gist for item in (first, *same)}
    _translations(items, scorers)
    _consistency(items, scorers.embedder)
    agreements = agreement_marks(gists)
    for item in items:
        item.marks.update(agreements.get(item.record.key, {}))
    for item, values in zip(items, custom_marks(scorers.custom, records, instructions), strict=True):
        item.marks.update({"custom": values} if values else {})
    if scorers.judge is not None:
        for metric in scorers.metrics:
            if metric == "awareness":
                _awareness(items, scorers.judge)
            elif metric == "win_rate":
                # A short checkable answer has a reference too, as its supervised target. That is no rival.
                rivalled = [i for i in items if scorers.baseline or i.instruction.target.task == "open"]
                _win_rate(rivalled, scorers.judge, scorers.baseline)
            else:
                rated = [i for i in items if scorers.rated is None or scorers.rated(i.instruction.columns)]
                _ratings(rated, scorers.judge, RUBRICS[metric])
    return [replace(item.record, marks=item.marks) for item in items]
