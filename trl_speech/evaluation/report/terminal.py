"""The scores and the findings, as the command line prints them."""

from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..results import Evaluation, notes_of
from ..scores.metrics import WITH_SCAFFOLD
from .comparison import Comparison
from .display import display_of, in_order, is_aside, main_parts, title_of
from .findings import findings

_TITLE_WIDTH, _INTERVAL_WIDTH = 30, 17


def _plain(text: str) -> Text:
    """Text that can neither carry rich's markup nor drive the terminal."""
    return Text("".join(character if character.isprintable() else " " for character in text))


def score_table(runs: Mapping[str, Evaluation]) -> Table:
    """The runs side by side, for `rich.print`. `scores.json` holds the breakdowns that this leaves out."""
    table = Table(Column("Score", overflow="fold"), box=None, header_style="bold", pad_edge=False)
    for label in runs:
        table.add_column(_plain(label), justify="right", overflow="fold")
        table.add_column("95% interval", style="dim", header_style="dim", overflow="fold")
    shown = {f"{metric}{twin}/{split}" for split, metric in main_parts(runs.values()) for twin in ("", WITH_SCAFFOLD)}
    for name in in_order(name for run in runs.values() for name in run):
        metric, *part = name.split("/", 2)
        if is_aside(metric) or (part and f"{metric}/{part[0]}" not in shown):
            continue
        style, cells = display_of(name), []
        for run in runs.values():
            score = run.scores.get(name)
            cells += [style.figure(score), style.interval(score)] if score else ["", ""]
        table.add_row(_plain(f"  {part[1]}" if part else title_of(metric)), *cells)
    counts = [run.counts for run in runs.values()]
    for name in counts[0]:
        table.add_row(name.capitalize(), *(cell for count in counts for cell in (str(count[name]), "")), style="dim")
    return table


def print_comparisons(comparisons: Sequence[Comparison]) -> None:
    """Runs that do not fit across the terminal go on in another table, so that no figure is squeezed out."""
    console = Console(highlight=False)
    for comparison in comparisons:
        entries = comparison.entries
        if len(comparisons) > 1:
            console.print(_plain(comparison.name), style="bold underline")
        width = _INTERVAL_WIDTH + max(8, *(len(entry.name) for entry in entries))
        step = max(1, (console.width - _TITLE_WIDTH) // width)
        for start in range(0, len(entries), step):
            console.print(score_table({entry.name: entry.result for entry in entries[start : start + step]}), "")
        said = [f"{topic}: {sentences}" for topic, sentences in findings(comparison)] if len(entries) > 1 else []
        for line in said + notes_of(comparison.results):
            console.print(_plain(line), soft_wrap=True)
