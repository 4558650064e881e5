"""The examples as the page shows them: each view's clips, with every run's reply beside them."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from ...rewards.awareness import AWARE
from ..records import Record, grouped
from ..store import EXAMPLES, read_json
from .comparison import Comparison, Entry
from .display import part_title
from .examples import MOST_CLIPS, MOST_VIEWS, AudioBudget, in_turn, verdict_of

_SECTIONS = {
    "drift": ("Answers that drift most", "One request in several renderings. The answer should not change."),
    "cue": ("Missed cues and false alarms", "Here the voice should change the reply, and on controls it should not."),
    "scaffold": ("Replies that the scaffold changes", "The model should say by itself what it says when prompted."),
    "wrong": ("Wrong however it is said", "In at least one run, no view of these instructions got a right answer."),
}
_WITH_SCAFFOLD = ("cue", "scaffold")


def badge(record: Record, kind: str = "") -> tuple[str, str]:
    """The verdict shown beside a reply in a section of this kind, and whether it is "better", "worse" or neither."""
    if record.reply is None:
        return "failed", "worse"
    words, good = [], []
    if (right := verdict_of(record)) is not None:
        words.append("right" if right else "no answer" if record.marks.get("unparsed") else "wrong")
        good.append(right)
    if label := record.marks.get("awareness"):
        aware = label in AWARE
        if record.cue or aware:
            words.append("false alarm" if not record.cue else "acts on cue" if aware else "misses cue")
            good.append(aware == bool(record.cue))
    agreement = record.marks.get({"drift": "clean_agreement", "scaffold": "scaffold_agreement"}.get(kind, ""))
    if not words and agreement is not None:
        words.append("agrees" if agreement == 1 else f"agrees {int(100 * agreement)}%" if agreement else "differs")
        good += [bool(agreement)] if agreement in (0, 1) else []
    return ", ".join(words), "" if not good else "better" if all(good) else "worse"


def clip_label(record: Record, views: int) -> str:
    """What a clip is: its cue, if the dataset has cues, and its view, unless that is a lone one with no name."""
    cue = None if record.cue is None else record.cue or "control"
    view = None if views == 1 and record.view_name == "view_0" else part_title(record.view_name)
    return " · ".join(filter(None, (cue, view))) or "recording"


def _example(comparison: Comparison, row: int, stored: dict[str, Any], kind: str, audio: AudioBudget) -> dict[str, Any]:
    by_view = [grouped(entry.by_row[row], lambda record: record.view) for entry in comparison.entries]
    views: list[dict[str, Any]] = []
    for view, clips in enumerate(stored["audio"][str(row)][:MOST_VIEWS]):
        replies = [[r for r in each[view] if kind in _WITH_SCAFFOLD or not r.scaffold] for each in by_view]
        views.append(
            {
                "label": clip_label(replies[0][0], len(by_view[0])),
                "clips": [audio.admit(clip) for clip in clips[:MOST_CLIPS]],
                "more": max(0, len(clips) - MOST_CLIPS),
                "replies": replies,
            }
        )
    about = stored.get("about", {}).get(str(row), {})
    return {
        "comparison": comparison,
        "first": by_view[0][0][0],
        "file": about.get("file"),
        "scaffold": about.get("scaffold") if kind in _WITH_SCAFFOLD else None,
        "views": views,
        "more": len(by_view[0]) - len(views),
        "longest": max(len(r.reply or "") for view in views for replies in view["replies"] for r in replies),
    }


def sections(comparisons: Sequence[Comparison], per_kind: int, audio: AudioBudget) -> list[dict[str, Any]]:
    """Datasets and runs take turns to choose examples, so that the page flatters none. Sections take turns at audio."""

    def read(entry: Entry) -> dict[str, Any]:
        return read_json(entry.folder / EXAMPLES)

    kept = cache(read)  # only the folders that an example comes from stay in memory
    chosen = {entry: read(entry)["rows"] for comparison in comparisons for entry in comparison.entries}

    def queue(kind: str, comparison: Comparison) -> list[tuple[str, Comparison, int]]:
        rows = in_turn([chosen[entry].get(kind, []) for entry in comparison.entries])
        return [(kind, comparison, row) for row in rows]

    examples: dict[str, list[dict[str, Any]]] = {kind: [] for kind in _SECTIONS}
    queues = [in_turn([queue(kind, comparison) for comparison in comparisons])[:per_kind] for kind in _SECTIONS]
    for kind, comparison, row in in_turn(queues):
        # The run that ranked this row highest is the likeliest to have had room for its audio.
        ranks = {entry: rows.index(row) for entry in comparison.entries if row in (rows := chosen[entry].get(kind, []))}
        examples[kind].append(_example(comparison, row, kept(min(ranks, key=ranks.__getitem__)), kind, audio))
    return [
        {"kind": kind, "title": title, "lead": lead, "examples": examples[kind]}
        for kind, (title, lead) in _SECTIONS.items()
        if examples[kind]
    ]
