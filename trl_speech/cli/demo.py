"""`trl-speech demo`: train and evaluate a small model from nothing, on a CPU."""

import time
from dataclasses import dataclass
from pathlib import Path

import datasets
import rich
import transformers
from rich.box import SIMPLE_HEAD
from rich.table import Column, Table

from ..demo.run import Budget, Outcome, run_demo
from ..options import option
from .parser import Parser


@dataclass
class DemoArguments:
    output_dir: str = option("demo", "A new or empty folder for the data, models and report.")
    seed: int = option(0, "Draws the speech, the noise and the training.")


def main(argv: list[str]) -> None:
    (args,) = Parser("demo", DemoArguments).parse_args_and_config(argv)
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    start = time.monotonic()

    def announce(stage: str) -> None:
        minutes, seconds = divmod(round(time.monotonic() - start), 60)
        print(f"[{minutes}:{seconds:02}] {stage}", flush=True)

    outcome = run_demo(Path(args.output_dir).expanduser(), args.seed, Budget(), announce)
    rich.print(_table(outcome))
    print("The gap was planted: a model this small has none of its own. It knows only the demo's ten questions.\n")
    announce(f"Open {outcome.report} to see the plots and hear the clips.")


def _table(outcome: Outcome) -> Table:
    table = Table("On the unseen voice", *(Column(name, justify="right") for name in outcome.views), box=SIMPLE_HEAD)
    views = next(iter(outcome.views.values())).by_view()
    about_views = {"Right answers": "accuracy", **{f"  {view}": f"accuracy/view/{view}" for view in views}}
    about_cues = {
        "Acts on an alarm": "awareness",
        "  when told to listen": "awareness_with_scaffold",
        "False alarms": "false_alarms",
        "  in noise": "false_alarms/view/disturbed",
        "  when told to listen ": "false_alarms_with_scaffold",
    }
    for runs, rows in ((outcome.views, about_views | {"Consistency": "consistency"}), (outcome.cues, about_cues)):
        for title, score in rows.items():
            table.add_row(title, *(f"{run[score].value:.0%}" for run in runs.values()))
        table.add_section()
    return table
