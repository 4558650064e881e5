"""One self-contained page for one run or several. It loads nothing from the network, and its size is bounded."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import ceil
from pathlib import Path
from typing import Any

import jinja2

from ...files import replace_text
from ..results import notes_of, scaffolds_in
from ..scores.classes import NO_ANSWER
from ..scores.metrics import WITH_SCAFFOLD, count_problems
from .comparison import Comparison, Entry, Folder, Folders, arrange
from .display import PROBLEMS, counted, display_of, in_order, is_aside, listed, main_parts, part_title, title_of
from .examples import AUDIO_BYTES, PER_KIND, AudioBudget
from .findings import findings, headlines
from .gallery import badge, clip_label, sections

PAGE_BYTES = 10_000_000
_PAGE = Path(__file__).with_name("templates")
_TITLE = "Speech evaluation"
_AXES = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


@dataclass(frozen=True)
class _Limits:
    """How much of each kind a page shows. Whatever is past a limit, the page says that it left out."""

    audio_bytes: int
    examples: int
    plot_lines: int
    table_rows: int
    problems: int
    characters: int

    @classmethod
    def at(cls, detail: float, folders: int) -> "_Limits":
        """`detail` runs from 1, for all that a page ever shows, to 0, for the cards and the main tables alone."""
        full = (AUDIO_BYTES, PER_KIND, 24, min(300, 3000 // folders), 20)
        audio_bytes, examples, plot_lines, table_rows, problems = (ceil(detail * limit) for limit in full)
        return cls(audio_bytes, examples, plot_lines, table_rows, problems, max(300, ceil(detail * 2000)))


def _plots(comparison: Comparison, most: int) -> list[dict[str, Any]]:
    """Each plot has one line for each view, cue or group, and on it one bar for each run."""
    plots, results = [], comparison.results
    for split, metric in main_parts(results) if most else ():
        labels = list(dict.fromkeys(label for result in results for label in result.by(split, metric)))
        lines = [(part_title(label), metric, f"/{split}/{label}") for label in labels[:most]]
        if (split, metric) == ("cue", "awareness") and "false_alarms" in comparison.score_names:
            lines.append(("no cue (false alarms)", "false_alarms", ""))
        drawn = [
            (label, [(run.scores.get(name + part), run.scores.get(name + WITH_SCAFFOLD + part)) for run in results])
            for label, name, part in lines
        ]
        style = display_of(metric)
        # Error rates are often a few percent, and sometimes over a hundred.
        reach = max(score.high for _, bars in drawn for score, _ in bars if score)
        top = next((top for top in _AXES if top >= reach), _AXES[-1]) if style.better < 0 else style.top
        plots.append(
            {
                "title": f"{title_of(metric)} by {split}",
                "style": style,
                "top": top,
                "lines": drawn,
                "scaffold": split == "cue" and any(twin for _, bars in drawn for _, twin in bars),
                "more": max(0, len(labels) - most),
            }
        )
    return plots


def _tables(comparison: Comparison, most: int) -> list[dict[str, Any]]:
    """The main table, which has no heading and is always whole, and then one for each kind of breakdown."""
    titles: dict[str, dict[str, str]] = {"": {}}
    for name in in_order(comparison.score_names):
        metric, split, part = [*name.split("/", 2), "", ""][:3]
        heading = "Other scores with the scaffold" if is_aside(metric) else split and f"By {split}"
        titles.setdefault(heading, {})[name] = title_of(metric) + (f" · {part_title(part)}" if part else "")
    shown = {heading: list(names)[: most if heading else None] for heading, names in titles.items()}
    standings = comparison.standings(name for names in shown.values() for name in names)
    return [
        {
            "heading": heading,
            "rows": [(name, titles[heading][name], standings[name]) for name in names],
            "more": len(titles[heading]) - len(names),
        }
        for heading, names in shown.items()
    ]


def _confusions(comparison: Comparison, most: int) -> list[dict[str, Any]]:
    """Each run's confusion matrix, unless its rows' choices are too many to be classes."""
    shown = []
    for entry in comparison.entries:
        matrix = entry.result.confusion_matrix
        picked = {name for row in matrix.values() for name in row}
        columns = [*matrix, *sorted(picked - {*matrix, NO_ANSWER}), *(picked & {NO_ANSWER})]
        if matrix and len(columns) <= most:
            shown.append({"entry": entry, "columns": columns, "matrix": matrix})
    return shown


def _problems_in_words(counts: Mapping[str, int]) -> str:
    found = [f"{counts[name]:,} {text}" for name, text in PROBLEMS.items() if counts[name]]
    return f"{counts['replies']:,} replies, {listed(found)}" if found else ""


def _problems(entry: Entry, most: int) -> dict[str, Any]:
    flawed = [r for r in entry.result.records if r.reply is None or r.marks.get("unparsed") or r.marks.get("unjudged")]
    flawed.sort(key=lambda record: record.reply is not None)
    return {
        "entry": entry,
        "summary": _problems_in_words(entry.result.counts),
        "records": flawed[:most],
        "more": max(0, len(flawed) - most),
    }


def _scaffolds(comparison: Comparison) -> list[str] | None:
    """The texts that replies were given under, as far as they are known. None if no reply had a scaffold."""
    used = [run.about for run in comparison.results if any(record.scaffold for record in run.records)]
    return list(dict.fromkeys(text for about in used for text in scaffolds_in(about))) if used else None


def _dataset(comparison: Comparison, limits: _Limits) -> dict[str, Any]:
    return {
        "comparison": comparison,
        "tables": _tables(comparison, limits.table_rows),
        "cards": comparison.standings(headlines(comparison)),
        "findings": findings(comparison),
        "plots": _plots(comparison, limits.plot_lines),
        "scaffolds": _scaffolds(comparison),
        "confusions": _confusions(comparison, limits.plot_lines),
        "problems": [each for entry in comparison.entries if (each := _problems(entry, limits.problems))["summary"]],
    }


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = (_PAGE / "report.js").read_text(encoding="utf-8")
    environment.filters.update(counted=counted, listed=listed)
    environment.globals.update(display_of=display_of, badge=badge, clip_label=clip_label, script=script)
    environment.globals["script_hash"] = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.get_template("report.html.jinja")


def write_page(comparisons: Sequence[Comparison], path: Path, title: str = _TITLE) -> None:
    """Write the page in as much detail as fits in `PAGE_BYTES`."""
    entries = [entry for comparison in comparisons for entry in comparison.entries]
    runs = list({entry.place: entry for entry in sorted(entries, key=lambda entry: entry.place)}.values())
    notes = [note for comparison in comparisons for note in notes_of(comparison.results)]
    if any(len(comparison.entries) < len(runs) for comparison in comparisons):
        notes.insert(0, "These runs did not all answer the same instructions. Only those that did are compared.")
    problems = _problems_in_words(count_problems([record for entry in entries for record in entry.result.records]))
    for detail in (1, 1 / 4, 1 / 16, 0):
        limits = _Limits.at(detail, len(entries))
        shortened = f"To stay under {PAGE_BYTES / 1e6:g} MB, this page has fewer examples and breakdowns than usual."
        page = _template().render(
            title=title,
            runs=runs,
            datasets=[_dataset(comparison, limits) for comparison in comparisons],
            scores={name.partition("/")[0] for comparison in comparisons for name in comparison.score_names},
            sections=sections(comparisons, limits.examples, AudioBudget(limits.audio_bytes)),
            notes=list(dict.fromkeys(notes)) + [shortened] * (detail < 1),
            problems=problems,
            limits=limits,
        )
        if len(page.encode(errors="backslashreplace")) <= PAGE_BYTES:
            return replace_text(path, page)
    raise ValueError(
        f"The scores of {counted(len(entries), 'folder')} do not fit on a page of {PAGE_BYTES / 1e6:g} MB. "
        "Divide the runs or the datasets among several reports."
    )


def build_report(folders: Folders | Mapping[str, Folders], path: Folder, *, title: str = _TITLE) -> Path:
    """Write one page that shows these output folders side by side, and return its path.

    Give a mapping to name the runs yourself. A name may then have several folders, one for each dataset, in any order.
    On each dataset, every run is compared with the first and with the leader, by a paired interval.
    """
    write_page(arrange(folders), Path(path), title)
    return Path(path)
