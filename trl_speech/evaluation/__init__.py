"""Score a speech model by view and by cue, with bootstrap intervals and a report."""

from .benchmarks.disfluent import disfluent_version
from .benchmarks.entries import BENCHMARKS, load_benchmark
from .report.page import build_report
from .report.terminal import score_table
from .results import Evaluation, compare
from .run import evaluate
from .scores.intervals import Score
from .sources.cascade import Cascade
from .sources.models import Endpoint, LocalModel
from .sources.saved import SavedReplies
from .store import load_evaluation

__all__ = [
    "BENCHMARKS",
    "Cascade",
    "Endpoint",
    "Evaluation",
    "LocalModel",
    "SavedReplies",
    "Score",
    "build_report",
    "compare",
    "disfluent_version",
    "evaluate",
    "load_benchmark",
    "load_evaluation",
    "score_table",
]
