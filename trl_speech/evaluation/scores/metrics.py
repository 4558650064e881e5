"""From the marks of single replies to the statistics of a run. Nothing here looks at a model or a dataset."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np

from ...rewards.awareness import AWARE
from ..records import Record, grouped
from .classes import macro_f1
from .rubrics import RUBRICS
from .statistics import RATE, Difference, Extreme, Statistic, length_controlled, of_sums, ratio

WITH_SCAFFOLD = "_with_scaffold"
EDITS = ("substitutions", "deletions", "insertions")
ECHOMIND_RATINGS = ("context_fit", "naturalness", "colloquialism", "cue_use")
# A length-controlled rate on a small subgroup is mostly noise, and timing does not depend on the subgroup.
_WHOLE_RUN_ONLY = ("lc_win_rate", "latency", "throughput", "chance_consistency", "chance_agreement")
# Rarer names are pooled as "other". Else the worst view would be whichever had one reply, and got it wrong.
_FEWEST_IN_A_VIEW = 10
_SCALES = {each.name: (float(each.low), float(each.high)) for rubric in RUBRICS.values() for each in rubric.criteria}
WORST_VIEWS = {"worst_view_accuracy": "accuracy", "worst_view_wer": "wer", "worst_view_agreement": "clean_agreement"}
"""Each score of the hardest view, and the score that it picks that view by."""


def _marked(records: Sequence[Record], mark: str) -> tuple[list[int], list[Any]]:
    """The instruction and the value of each record that has this mark."""
    chosen = [record for record in records if record.marks.get(mark) is not None]
    return [record.row for record in chosen], [record.marks[mark] for record in chosen]


def _corpus_bleu(sums: np.ndarray) -> np.ndarray:
    """sacrebleu's BLEU, for all the columns at once. Each holds four n-gram matches, four totals and two lengths."""
    matches, totals, said, wanted = sums[:4], sums[4:8], sums[8], sums[9]
    smoothed = np.where(matches > 0, matches, 0.5 ** np.cumsum(matches == 0, axis=0))
    scores = 100 * np.exp(np.minimum(0, 1 - wanted / said) + np.log(smoothed / totals).mean(axis=0))
    return np.where(matches.any(axis=0) & totals.all(axis=0), scores, 0.0)


def _mean(name: str, rows: Sequence[int], values: Sequence[float]) -> Statistic:
    """Ratings have their scale. Any other mean is taken for a rate if all its values could be one."""
    is_rate = min(values) >= 0 and max(values) <= 1 + 1e-6
    return ratio(rows, values, bounds=_SCALES.get(name, RATE if is_rate else (-np.inf, np.inf)))


def _means(records: Sequence[Record]) -> dict[str, Statistic]:
    found: dict[str, Statistic] = {}
    for name, mark in [
        ("accuracy", "correct"),
        ("exact_match", "exact"),
        ("f1", "f1"),
        ("reference_f1", "reference_f1"),
        ("consistency", "similarity"),
        ("chance_consistency", "chance_similarity"),
        *((name, name) for name in ("clean_agreement", "chance_agreement", "scaffold_agreement")),
        ("comet", "comet"),
        ("win_rate", "win"),
    ]:
        rows, values = _marked(records, mark)
        if rows:
            found[name] = _mean(name, rows, values)
    for mark in ("custom", "ratings"):
        rows, ratings = _marked(records, mark)
        for name in dict.fromkeys(name for rating in ratings for name in rating):
            pairs = [(row, rating[name]) for row, rating in zip(rows, ratings, strict=True) if name in rating]
            found[name] = _mean(name, *zip(*pairs, strict=True))
    if found.keys() >= set(ECHOMIND_RATINGS):
        means = [sum(rating.values()) / len(rating) for rating in ratings]
        found["mean_rating"] = ratio(rows, means, bounds=_SCALES["cue_use"])
    return found


def _ifeval(records: Sequence[Record]) -> dict[str, Statistic]:
    found: dict[str, Statistic] = {}
    for mode in ("strict", "loose"):
        rows, verdicts = _marked(records, f"ifeval_{mode}")
        if rows:
            found[f"ifeval_prompt_{mode}"] = ratio(rows, list(map(all, verdicts)))
            found[f"ifeval_instruction_{mode}"] = ratio(rows, list(map(sum, verdicts)), list(map(len, verdicts)))
    return found


def _error_rates(records: Sequence[Record]) -> dict[str, Statistic]:
    """Corpus rates: all the errors over all the references' words or characters."""
    found: dict[str, Statistic] = {}
    for name, mark in (("wer", "word_errors"), ("cer", "character_errors")):
        rows, counts = _marked(records, mark)
        if rows:
            *edits, lengths = np.array(counts).T
            # Insertions have no limit. The worst case is to lose every word, and to insert as many as any reply did.
            most = (0.0, 1 + edits[2].max() / max(lengths.mean(), 1))
            found[name] = ratio(rows, sum(edits), lengths, most)
            for kind, each in zip(EDITS, edits, strict=True):
                found[f"{name}_{kind}"] = ratio(rows, each, lengths, most if kind == "insertions" else RATE)
    return found


def _awareness(records: Sequence[Record]) -> dict[str, Statistic]:
    found: dict[str, Statistic] = {}
    rows, labels = _marked([record for record in records if record.cue], "awareness")
    if rows:
        found["awareness"] = ratio(rows, [label in AWARE for label in labels])
    if read := [(row, label in AWARE) for row, label in zip(rows, labels, strict=True) if label != "SKIP"]:
        found["awareness_without_skip"] = ratio(*zip(*read, strict=True))
    rows, labels = _marked([record for record in records if not record.cue], "awareness")
    if rows:
        found["false_alarms"] = ratio(rows, [label in AWARE for label in labels])
    return found


def _pooled(records: Sequence[Record]) -> dict[str, Statistic]:
    """Every statistic that pools replies, whichever view they answer."""
    found = _means(records) | _ifeval(records) | _error_rates(records) | _awareness(records)
    if by_class := macro_f1(records):
        found["macro_f1"] = by_class
    rows, counts = _marked(records, "bleu_counts")
    if rows:
        found["bleu"] = of_sums(rows, counts, _corpus_bleu, (0.0, 100.0))
    judged = [record for record in records if record.marks.get("win") is not None]
    if judged:
        extra = [record.marks.get("extra_characters", np.nan) for record in judged]
        found["lc_win_rate"] = length_controlled(*_marked(judged, "win"), extra)
    timed = [(r.row, r.latency_seconds, r.latency_seconds / r.batch_size) for r in records if r.latency_seconds]
    if timed:
        owners, waited, spent = zip(*timed, strict=True)
        # The replies of a batch were timed once, together, so they are weighted together.
        batches = dict(zip(waited, owners, strict=True))
        together = [batches[seconds] for seconds in waited]
        each = (1.0,) * len(timed)
        for name, top, bottom in (("latency", waited, each), ("throughput", each, spent)):
            by_batch = ratio(together, top, bottom)
            timing = ratio(owners, top, bottom, (0.0, np.inf))
            found[name] = replace(timing, compute=by_batch.compute, support=by_batch.n)
    return found


def _one_pass(records: Sequence[Record]) -> dict[str, Statistic]:
    """The statistics of the replies given with the scaffold, or of those given without it."""
    found = _pooled(records)
    several_views = len({record.view_name for record in records}) > 1 or any(record.view for record in records)
    heard_in = Counter(name for name, _ in {(record.view_name, record.row) for record in records})
    enough = min(_FEWEST_IN_A_VIEW, len({record.row for record in records}) // 4)
    views = {name: name if count >= enough else "other" for name, count in heard_in.items()}
    in_groups = [(label, record) for record in records for label in record.groups or [record.group or ""]]
    splits: dict[str, Mapping[Any, list[Record]]] = {
        "view": grouped(records, lambda record: views[record.view_name] if several_views else None),
        "cue": grouped(records, lambda record: record.cue),
        "group": {label: [record for _, record in pairs] for label, pairs in grouped(in_groups, itemgetter(0)).items()},
    }
    for split, parts in splits.items():
        for label, members in parts.items():
            for name, statistic in _pooled(members).items() if label else ():
                # VIRBA reports the length-controlled rate of disfluent speech, so that one is kept by view.
                if name not in _WHOLE_RUN_ONLY or (name, split) == ("lc_win_rate", "view"):
                    found[f"{name}/{split}/{label}"] = statistic
    for worst, metric in WORST_VIEWS.items():
        if by_view := [statistic for name, statistic in found.items() if name.startswith(f"{metric}/view/")]:
            found[worst] = Extreme(by_view, np.fmax if metric == "wer" else np.fmin, found[metric].n)
    if "worst_view_accuracy" in found:
        checked = grouped((record for record in records if "correct" in record.marks), lambda record: record.row)
        right = [all(record.marks["correct"] for record in views) for views in checked.values()]
        found["all_views_accuracy"] = ratio(list(checked), right)
    return found


def statistics_of(records: Sequence[Record]) -> dict[str, Statistic]:
    """Every statistic that the marks allow, by name: `metric`, or `metric/view/NAME` (likewise `cue` and `group`)."""
    found = _one_pass([record for record in records if not record.scaffold])
    for name, statistic in _one_pass([record for record in records if record.scaffold]).items():
        metric, slash, rest = name.partition("/")
        found[metric + WITH_SCAFFOLD + slash + rest] = statistic
        if metric == "awareness" and name in found:
            found["awareness_gap" + slash + rest] = Difference(statistic, found[name])
    return found


def count_problems(records: Sequence[Record]) -> dict[str, int]:
    """How many replies there are, and how many of them something went wrong with."""
    return {
        "replies": len(records),
        "failed": sum(record.reply is None for record in records),
        "unparsed": sum(bool(record.marks.get("unparsed")) for record in records),
        "truncated": sum(record.truncated for record in records),
        "unjudged": sum(bool(record.marks.get("unjudged")) for record in records),
    }
