"""What is logged about a batch's rewards: how each acoustic condition scores, and which rewards tell nothing."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from statistics import fmean

from torch import Tensor

from ...acoustics import EFFECTS
from ...data.rows import SpeechRow

_OUR_CONDITIONS = frozenset((*EFFECTS, "voice", "disfluent", "clean", "original", "recording"))
_MOST_OTHER_NAMES = 8
_LEAST_SHARE_OF_ROWS = 0.1


def conditions_of(row: SpeechRow, view: int) -> list[str]:
    """`room+noise-2` is heard in `room` and in `noise`. A name of the user's own, such as a speaker's, stays whole."""
    name = str(row.view_name(view))
    parts = re.sub(r"[- ]\d+$", "", name).split("+")
    return parts if _OUR_CONDITIONS.issuperset(parts) else [name]


def common_conditions(counts: Counter[str], rows: int) -> set[str]:
    """The conditions that get a series of their own, given the number of rows that have each."""
    theirs = [name for name in counts if name not in _OUR_CONDITIONS and counts[name] >= _LEAST_SHARE_OF_ROWS * rows]
    return {*_OUR_CONDITIONS, *sorted(theirs, key=lambda name: (-counts[name], name))[:_MOST_OTHER_NAMES]}


def view_metrics(
    views: Sequence[tuple[int, int, list[str]]], rewards: Tensor, common: Collection[str]
) -> dict[str, float]:
    """Each condition's mean reward, and how far a group's best view is ahead of its worst.

    `views` has each completion's group, view and conditions. Those that are not `common` count as `other`.
    """
    by_condition: dict[str, list[float]] = defaultdict(list)
    by_group: dict[int, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for (group, view, conditions), reward in zip(views, rewards.tolist(), strict=True):
        if not math.isnan(reward):
            by_group[group][view].append(reward)
            for condition in conditions:
                by_condition[condition if condition in common else "other"].append(reward)
    metrics = {f"views/{condition}/reward": fmean(values) for condition, values in by_condition.items()}
    if means := [[fmean(values) for values in group.values()] for group in by_group.values()]:
        metrics["views/gap"] = fmean(max(group) - min(group) for group in means)
    return metrics


def flat_share(rewards: Tensor, group_size: int) -> float:
    """Of the groups that a reward scored, the share in which it gave every reply the same. NaN if it scored none."""
    groups = [{value for value in group if not math.isnan(value)} for group in rewards.view(-1, group_size).tolist()]
    flat = [len(values) == 1 for values in groups if values]
    return fmean(flat) if flat else math.nan
