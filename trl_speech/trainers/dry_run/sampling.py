"""A dry run of the sampling that comes before Group-DPO and rejection-sampling fine-tuning."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from datasets import Dataset

from ...data.tables import undecoded
from ...engine import Responder
from ..bridge.completions import Completion
from ..bridge.examples import ROW_NUMBER
from ..bridge.stopping import RandomState
from ..offline import NothingKeptError
from .batches import typical_batches
from .meter import Cost, Meter
from .results import DryRun


class _Trial:
    """Lets a sampler draw only a few of its batches, and measures them."""

    def __init__(self, meter: Meter, count: int) -> None:
        self._meter, self._count = meter, count
        self.batches, self.seconds, self.peak_bytes = 0, 0.0, 0
        self.replies: list[Completion] = []
        self.copies: dict[int, float] = {}
        """For each row of a typical batch, how many of the dataset's rows it stands for."""

    def choose(self, batches: list[list[int]], tokens: Sequence[float]) -> Iterator[list[int]]:
        sizes = np.array([sum(tokens[row] for row in batch) for batch in batches])
        typical, self.batches = typical_batches(sizes, self._count), len(batches)
        self._meter.lap()
        costs: list[Cost] = []
        order = [int(sizes.argmax()), *(chosen.index for chosen in typical)]  # the largest is also the warm-up
        for index in order:
            yield batches[index]
            costs.append(self._meter.lap())
        self.seconds = sum(chosen.share * cost.seconds for chosen, cost in zip(typical, costs[1:], strict=True))
        self.peak_bytes = max(cost.peak_bytes for cost in costs)
        for chosen in typical:
            self.copies |= dict.fromkeys(batches[chosen.index], chosen.share * len(batches) / order.count(chosen.index))

    def record(self, replies: list[Completion]) -> None:
        self.replies += replies


def dry_run_sampling(
    sampler: Callable[..., Dataset], model: Any, dataset: Dataset, *args: Any, steps: int = 6, **kwargs: Any
) -> tuple[DryRun, Dataset | None]:
    """Try `group_preferences` or `rejection_sample` on `steps` typical batches and the largest. Every row is checked.

    The other arguments are the sampler's. With the result come the rows that were kept, repeated up to the number
    that all the batches would give, for a dry run of the training. They are None if no row was kept.
    """
    responder = model if isinstance(model, Responder) else Responder(model)
    device = responder.model.device
    if isinstance(dataset, Dataset):
        dataset = undecoded(dataset).add_column(ROW_NUMBER, np.arange(len(dataset)))
    with RandomState(device), Meter(device) as meter:
        trial = _Trial(meter, steps)
        try:
            kept = sampler(responder, dataset, *args, trial=trial, **kwargs)
        except NothingKeptError:
            kept = None
    rows = None if kept is None else _repeated(kept, trial.copies)
    if rows is None:
        note = f"None of {len(trial.copies):,} typical rows gave a row to train on, so the training cannot be tried."
    else:
        note = f"The {len(dataset):,} rows would give about {len(rows):,} to train on."
    total = trial.seconds * trial.batches
    result = DryRun(
        trial.batches, trial.seconds, total, trial.peak_bytes, device.type, replies=trial.replies, notes=[note]
    )
    result.show("Dry run of the sampling")
    return result, rows


def _repeated(kept: Dataset, copies: dict[int, float]) -> Dataset | None:
    wanted = np.cumsum([copies.get(row, 0.0) for row in kept[ROW_NUMBER]]).round().astype(int)
    repeats = np.repeat(np.arange(len(kept)), np.diff(wanted, prepend=0))
    return kept.remove_columns(ROW_NUMBER).select(repeats) if len(repeats) else None
