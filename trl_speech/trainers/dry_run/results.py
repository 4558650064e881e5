"""What a dry run finds, and how it is put into words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..bridge.completions import Completion, print_completions
from .meter import Cost

_REPLIES_SHOWN = 4


@dataclass(frozen=True)
class DryRun:
    """What a run would cost on this machine, with the model as it is now.

    Attributes:
        steps: how many the run takes. For sampling ahead of training, a step is a batch.
        step_seconds: the mean time of one.
        run_seconds: all the steps, the first one's warm-up, and `eval_seconds`.
        peak_bytes: the most memory that one process needs, for the run's largest batch.
        device: where that memory is, such as `cuda` or `cpu`.
        eval_seconds: all the run's evaluations.
        phases: the mean seconds that a step spends in each phase.
        at_token_limit: a step of the largest batch in which every reply runs to `max_completion_length`.
        replies: what was sampled in the typical steps, with its rewards.
        notes: what the figures leave out, and what would stop the run or waste it.
    """

    steps: int
    step_seconds: float
    run_seconds: float
    peak_bytes: int
    device: str
    eval_seconds: float = 0.0
    phases: Mapping[str, float] = field(default_factory=dict)
    at_token_limit: Cost | None = None
    replies: Sequence[Completion] = field(default=(), repr=False)
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        phases = ", ".join(f"{name} {duration(seconds)}" for name, seconds in self.phases.items())
        evaluation = f", with {duration(self.eval_seconds)} of evaluation" if self.eval_seconds else ""
        lines = {
            "Peak memory": f"{gibibytes(self.peak_bytes)} on {self.device}",
            "Time a step": duration(self.step_seconds) + (f" ({phases})" if phases else ""),
            "Time for the run": f"{duration(self.run_seconds)} for {self.steps:,} steps{evaluation}",
        }
        if worst := self.at_token_limit:
            lines["At worst"] = (
                f"{gibibytes(worst.peak_bytes)} and {duration(worst.seconds)} a step, for the largest batch with "
                "every reply at the token limit"
            )
        return described([*lines.items(), *(("Note", note) for note in self.notes)])

    def show(self, title: str) -> None:
        print_completions(self.replies, 0, _REPLIES_SHOWN)
        print(f"{title}. Nothing was saved.\n{self}")


def described(lines: Sequence[tuple[str, str]]) -> str:
    return "\n".join(f"  {title:<18}{text}" for title, text in lines)


def gibibytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.2f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} hours"
