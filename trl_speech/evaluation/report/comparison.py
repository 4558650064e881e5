"""Sort output folders by the dataset that they answer, and set the runs on each dataset against one another."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from math import isclose
from pathlib import Path

from ..records import Record, grouped
from ..results import INTERVALS, RESCORED, SCORING, Evaluation, same_instructions, scored_differently, summarize
from ..scores.intervals import Bootstrap, Score
from ..scores.metrics import WITH_SCAFFOLD, WORST_VIEWS, statistics_of
from ..scores.statistics import Difference, Statistic
from ..store import load_evaluation
from .display import display_of, part_title

Folder = str | os.PathLike[str]
Folders = Folder | Sequence[Folder]

_LONGEST_NAME = 36
_WORD = re.compile(r"[^_/ ]+[_/ ]*|[_/ ]+")
_NO_FOLDER = "A report needs at least one output folder of `evaluate`."


@dataclass(frozen=True, eq=False)
class Entry:
    """One run on one dataset. `place` is the run's place on the page, and `name` its label made short enough."""

    place: int
    label: str
    name: str
    folder: Path
    result: Evaluation

    @cached_property
    def by_row(self) -> dict[int, list[Record]]:
        return grouped(self.result.records, lambda record: record.row)

    @cached_property
    def statistics(self) -> dict[str, Statistic]:
        return statistics_of(self.result.records)


@dataclass(frozen=True)
class Change:
    """A run's score less that of `against`, which is the "first" run, the "leader" or the "previous" one."""

    against: Entry
    role: str
    score: Score
    better: int

    @property
    def direction(self) -> int:
        """The one rule: a change is beyond noise if its paired interval leaves out zero. Otherwise this is 0."""
        return (self.score.low > 0) - (self.score.high < 0)

    @property
    def kind(self) -> str:
        words = ("same", "better", "worse") if self.better else ("same", "higher", "lower")
        return words[self.direction * (self.better or 1)]

    @property
    def verdict(self) -> str:
        return f"{self.kind}, beyond noise" if self.direction else "within noise"


@dataclass(frozen=True)
class Standing:
    """How one run did on one score. `views` names the hardest views, if the score is theirs."""

    entry: Entry
    score: Score | None
    leads: bool
    changes: list[Change]
    views: list[str]


@dataclass(eq=False)
class Comparison:
    """The runs that answered one dataset, in the order of the page."""

    entries: list[Entry]
    name: str = ""
    _standings: dict[str, list[Standing]] = field(default_factory=dict)

    @property
    def results(self) -> list[Evaluation]:
        return [entry.result for entry in self.entries]

    @cached_property
    def score_names(self) -> list[str]:
        return list(dict.fromkeys(name for result in self.results for name in result))

    @cached_property
    def views(self) -> int:
        return 1 + max(record.view for record in self.results[0].records)

    def standings(self, names: Iterable[str]) -> dict[str, list[Standing]]:
        """Every run's standing on each of these scores. Ask for many at once, since each call draws its weights."""
        names = list(names)
        new = [name for name in names if name not in self._standings]
        paired = self.entries if new and len(self.entries) > 1 else []
        statistics = [entry.statistics[name] for entry in paired for name in new if name in entry.statistics]
        drawn = Bootstrap(statistics, self.results[0].instructions) if statistics else None
        self._standings |= {name: self._rank(name, drawn) for name in new}
        return {name: self._standings[name] for name in names}

    def _rank(self, name: str, drawn: Bootstrap | None) -> list[Standing]:
        better, scored = display_of(name).better, [entry for entry in self.entries if name in entry.result]
        if name.partition("/")[0].removesuffix(WITH_SCAFFOLD) in RESCORED and self._rules_differ:
            # A figure that was counted by older rules is shown, but neither leads nor is compared.
            scored = [entry for entry in scored if entry.result.about.get("scoring") == SCORING]
        merits = {entry: better * entry.result[name].value for entry in scored}
        best = max(merits.values(), default=0.0)
        leaders = [entry for entry in scored if isclose(merits[entry], best, abs_tol=1e-9)]
        leaders = leaders if len(leaders) < len(scored) else []

        def changes(entry: Entry) -> list[Change]:
            if drawn is None or entry not in merits or entry is scored[0]:
                return []
            rivals = {scored[0]: "first"}
            if not better:
                rivals.setdefault(scored[scored.index(entry) - 1], "previous")
            elif leaders and entry not in leaders:
                rivals.setdefault(leaders[0], "leader")
            return [
                Change(rival, role, score, better)
                for rival, role in rivals.items()
                if name in entry.statistics
                and name in rival.statistics
                and (score := drawn.score(Difference(entry.statistics[name], rival.statistics[name])))
            ]

        return [
            Standing(entry, entry.result.scores.get(name), entry in leaders, changes(entry), _worst(entry.result, name))
            for entry in self.entries
        ]

    @cached_property
    def _rules_differ(self) -> bool:
        return scored_differently(self.results)


def _worst(result: Evaluation, name: str) -> list[str]:
    metric = name.removesuffix(WITH_SCAFFOLD)
    if metric not in WORST_VIEWS or name not in result:
        return []
    by_view = result.by_view(name.replace(metric, WORST_VIEWS[metric]))
    worst = [view for view, score in by_view.items() if isclose(score.value, result[name].value, abs_tol=1e-9)]
    return ["every view"] if len(worst) == len(by_view) > 1 else list(map(part_title, worst))


def _paths(folders: Folders) -> list[Path]:
    listed = [folders] if isinstance(folders, str | os.PathLike) else folders
    if not listed:
        raise ValueError(_NO_FOLDER)
    return list(dict.fromkeys(Path(folder).expanduser().resolve() for folder in listed))


def label_folders(folders: Folders) -> dict[str, Path]:
    """Name each folder by the shortest ending of its path that tells them all apart."""
    paths, depth = _paths(folders), 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return {Path(*path.parts[-depth:]).as_posix(): path for path in paths}


def _distinct(names: Sequence[str]) -> list[str]:
    """Long names lose the words that they all have, and then their middle. Names that are still alike are numbered."""
    long = {name: _WORD.findall(name) for name in names if len(name) > _LONGEST_NAME}
    shared = set.intersection(*map(set, long.values())) if len(long) > 1 else set()

    def shorten(name: str) -> str:
        if name in long and set(long[name]) - shared:
            own = ("".join(words) for same, words in groupby(long[name], shared.__contains__) if not same)
            name = "…".join(part.strip("_/ ") for part in own)
        return name if len(name) <= _LONGEST_NAME else f"{name[:12]}…{name[13 - _LONGEST_NAME :]}"

    short = list(map(shorten, names))
    counts = Counter(short)
    return [name if counts[name] == 1 else f"{name} ({place})" for place, name in enumerate(short, 1)]


def _with_todays_intervals(result: Evaluation) -> Evaluation:
    """An earlier release's scores keep their values, and get intervals by the method that the page describes."""
    if result.about.get("intervals") == INTERVALS:
        return result
    fresh = summarize(result.records)
    same = {name: fresh[name] for name in result if name in fresh and isclose(fresh[name].value, result[name].value)}
    return replace(result, scores=result.scores | same)


def arrange(
    folders: Folders | Mapping[str, Folders], known: Mapping[Path, Evaluation] | None = None
) -> list[Comparison]:
    """A comparison for each dataset, in whatever order each run lists them. `known` folders are not read again."""
    named = folders if isinstance(folders, Mapping) else label_folders(folders)
    if not named:
        raise ValueError(_NO_FOLDER)
    at_hand = {folder.resolve(): result for folder, result in (known or {}).items()}
    labels = list(map(str, named))
    comparisons: list[Comparison] = []
    for place, (label, name, paths) in enumerate(zip(labels, _distinct(labels), named.values(), strict=True)):
        for folder in _paths(paths):
            result = at_hand[folder] if folder in at_hand else _with_todays_intervals(load_evaluation(folder))
            fitting = [
                each
                for each in comparisons
                if each.entries[-1].place != place and same_instructions(each.results[0], result)
            ]
            if not fitting:
                comparisons.append(Comparison([]))
            # A run may hold one dataset twice, say with and without a judge. Each joins the runs scored as it was.
            home = min(fitting, key=lambda each: len(each.results[0].keys() ^ result.keys()), default=comparisons[-1])
            home.entries.append(Entry(place, label, name, folder, result))
    given = [next(filter(None, (run.about.get("dataset") for run in each.results)), "Dataset") for each in comparisons]
    for comparison, name in zip(comparisons, _distinct(given), strict=True):
        comparison.name = name
    return comparisons
