"""What `evaluate` returns, and the paired comparison of two runs."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .records import Record
from .scores.classes import confusion_matrix
from .scores.intervals import Score, bootstrap
from .scores.metrics import count_problems, statistics_of
from .scores.statistics import Difference

SCORING = 2
"""Goes up whenever the same replies would get other scores. Version 1 took only an exact match for a right answer."""
INTERVALS = 2
"""Goes up whenever the same marks would get other intervals. Version 1 was the percentile bootstrap."""
RESCORED = ("accuracy", "worst_view_accuracy", "all_views_accuracy", "consistency", "chance_consistency")
OLDER_SCORING = (
    "One run was scored by an earlier release, whose accuracy was today's exact_match and which read choices more "
    "strictly. The report therefore shows no change in its accuracy, and `compare` gives that of the exact match. "
    "To score its replies by today's rules, evaluate SavedReplies(its folder) (--replies FOLDER) into a new folder."
)


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Mapping[str, Score]):
    """The scores of one run by name, such as `result["accuracy"].value`, and the replies behind them.

    `about` names the model, the dataset and the settings. `notes` say what was not scored, and why.
    """

    scores: dict[str, Score]
    records: list[Record]
    about: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __getitem__(self, name: str) -> Score:
        if name not in self.scores:
            raise KeyError(" ".join([f"No score is named {name!r}. This run has: {', '.join(self)}.", *self.notes]))
        return self.scores[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.scores)

    def __len__(self) -> int:
        return len(self.scores)

    def __repr__(self) -> str:
        whole = ", ".join(f"{name}={score:.4g}" for name, score in self.items() if "/" not in name)
        return f"Evaluation({whole})"

    def by_view(self, metric: str = "accuracy") -> dict[str, Score]:
        return self.by("view", metric)

    def by_cue(self, metric: str = "awareness") -> dict[str, Score]:
        return self.by("cue", metric)

    def by(self, split: str, metric: str) -> dict[str, Score]:
        """The scores of `metric` for each "view", "cue" or "group", or for each value of a `group_by` column."""
        columns = self.about.get("group_by", [])
        part = (
            f"{split}/"
            if split in ("view", "cue", "group") or split not in columns
            else "group/" + f"{split}=" * (len(columns) > 1)
        )
        prefix = f"{metric}/{part}"
        return {name.removeprefix(prefix): score for name, score in self.items() if name.startswith(prefix)}

    @property
    def confusion_matrix(self) -> dict[str, dict[str, int]]:
        """For the right choice of each `choice` row, how often each choice was picked: `matrix[right][picked]`."""
        return confusion_matrix(self.records)

    @property
    def counts(self) -> dict[str, int]:
        """The number of `replies`, and of those that `failed` or were `unparsed`, `truncated` or `unjudged`."""
        return count_problems(self.records)

    @property
    def instructions(self) -> int:
        return _instructions(self.records)


def _instructions(records: Sequence[Record]) -> int:
    return 1 + max(record.row for record in records)


def summarize(records: Sequence[Record], resamples: int = 1000, seed: int = 0) -> dict[str, Score]:
    """Every score of these marked replies, with its interval."""
    return bootstrap(statistics_of(records), _instructions(records), resamples, seed)


def same_instructions(first: Evaluation, second: Evaluation) -> bool:
    """Whether two runs answered the same prompts. Saved runs are compared by a hash of their text and audio."""
    hashes = {run.about.get("dataset_hash") for run in (first, second)} - {None}
    layouts = [
        [(r.row, r.view, r.view_name, r.id, r.request, r.expected, r.cue) for r in run.records if not r.scaffold]
        for run in (first, second)
    ]
    return len(hashes) <= 1 and layouts[0] == layouts[1]


def scored_differently(runs: Sequence[Evaluation]) -> bool:
    """Whether these runs' right answers were counted by different rules."""
    checked = [run for run in runs if any("correct" in record.marks for record in run.records)]
    return len({run.about.get("scoring", 1) for run in checked}) > 1


def scaffolds_in(about: Mapping[str, Any]) -> list[str]:
    """The texts that a run's second pass was made under. The first release recorded only the default one."""
    return list(filter(None, about.get("scaffolds", [about.get("scaffold")])))


def notes_of(runs: Sequence[Evaluation]) -> list[str]:
    """What a reader of these runs side by side should know."""
    return list(dict.fromkeys(note for run in runs for note in run.notes)) + [OLDER_SCORING] * scored_differently(runs)


def _by_exact_match(run: Evaluation) -> list[Record]:
    verdicts = [record.marks.get("exact", record.marks.get("correct")) for record in run.records]
    return [
        record if exact is None else replace(record, marks=record.marks | {"correct": exact, "exact": exact})
        for record, exact in zip(run.records, verdicts, strict=True)
    ]


def compare(before: Evaluation, after: Evaluation, resamples: int = 1000, seed: int = 0) -> dict[str, Score]:
    """`after - before` for each score they share. The interval is paired, so far tighter than the two runs' own."""
    if not same_instructions(before, after):
        raise ValueError("These runs answered different instructions, so their scores cannot be paired.")
    alike = not scored_differently([before, after])
    if not alike:
        warnings.warn(OLDER_SCORING, stacklevel=2)
    old, new = (statistics_of(run.records if alike else _by_exact_match(run)) for run in (before, after))
    changes = {name: Difference(new[name], old[name]) for name in new if name in old}
    return bootstrap(changes, after.instructions, resamples, seed)
