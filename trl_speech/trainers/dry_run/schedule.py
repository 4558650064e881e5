"""The steps that a run will take, read from its own loader, and those of them that a dry run takes."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from accelerate.utils import gather_object
from datasets import Dataset

from ..bridge.checks import TOO_FEW_ROWS
from ..bridge.examples import Example, as_examples
from .batches import Typical, typical_batches

MicroBatch = list[Example]


@dataclass(frozen=True)
class Rounds:
    """A loader's batches, cut into rounds. A round is the fewest whole steps that use up what they sample.

    Attributes:
        rows: for each round, the numbers of the rows in each of its distinct batches.
        example: the row that has a number.
        tokens: each row's size.
        uses: how many times over the loader gives each batch.
        fetch_seconds: how long a stream took to give a round's rows.
    """

    rows: Sequence[Sequence[np.ndarray]]
    example: Callable[[int], Example]
    tokens: Sequence[float]
    uses: int
    fetch_seconds: float = 0.0

    def batches(self, index: int) -> list[MicroBatch]:
        distinct = [[self.example(row) for row in batch.tolist()] for batch in self.rows[index]]
        return [batch for batch in distinct for _ in range(self.uses)]

    def choose(self, count: int, pass_size: int) -> tuple[int, list[Typical], int]:
        """The smallest round, `count` typical ones and the largest. Every process makes the same choice.

        Time follows all of a round's rows, and memory its largest pass over `pass_size` of them. A step lasts as long
        as its slowest process takes.
        """

        def size(rows: np.ndarray) -> float:
            return sum(self.tokens[row] for row in set(rows.tolist()))

        def largest_pass(rows: np.ndarray) -> float:
            return max(size(rows[start : start + pass_size]) for start in range(0, len(rows), pass_size))

        own = [(sum(map(size, batches)), max(map(largest_pass, batches))) for batches in self.rows]
        totals, passes = np.max(gather_object([own]), axis=0).T
        return int(totals.argmin()), typical_batches(totals, count), int(np.lexsort((totals, passes))[-1])


def dataset_rounds(
    loader: Any, dataset: Dataset, name: str, tokens: Sequence[float], count: int, size: int = 1, uses: int = 1
) -> Rounds:
    """The first `count` rounds of `size` batches. The sampler gives the rows' numbers, so no row is read."""
    if len(tokens) != len(dataset):  # the trainer was given another dataset after it checked its own
        tokens = [1.0] * len(dataset)
    batches = islice(_epochs(loader, lambda: loader.batch_sampler), 0, count * size, uses)
    rows = _cut([np.array(batch, dtype=np.int32) for batch in batches], size // uses)
    return Rounds(rows, lambda row: Example(row, name, dataset), tokens, uses)


def stream_rounds(loader: Any, measure: Callable[[Example], float], count: int, size: int, uses: int) -> Rounds:
    """The first `count` rounds of a stream."""
    examples: list[Example] = []
    batches, arrivals = [], []
    for loaded in islice(_epochs(loader, lambda: loader), 0, count * size, uses):
        arrivals.append(time.perf_counter())
        batch = as_examples(loaded, "train")
        numbers = {example: number for number, example in enumerate(dict.fromkeys(batch), len(examples))}
        examples += numbers
        batches.append(np.array([numbers[example] for example in batch]))
    # The first batch is left out: it waits for the stream to open and for its shuffling buffer to fill.
    fetch_seconds = (arrivals[-1] - arrivals[0]) / max(1, len(arrivals) - 1) * (size // uses)
    tokens = list(map(measure, examples))
    return Rounds(_cut(batches, size // uses), lambda row: replace(examples[row]), tokens, uses, fetch_seconds)


def evaluations(args: Any, steps: int, steps_per_epoch: int) -> int:
    """How many times a run of `steps` evaluates, as `Trainer` decides it. Each strategy also evaluates at the end."""
    if args.eval_strategy == "steps":
        every, delay = args.eval_steps if args.eval_steps >= 1 else math.ceil(steps * args.eval_steps), args.eval_delay
    elif args.eval_strategy == "epoch":
        every, delay = steps_per_epoch, args.eval_delay * steps_per_epoch
    else:
        return int(args.eval_on_start)
    delayed = max(0, math.ceil(delay / every) - 1)
    return args.eval_on_start + (math.ceil(steps / every) - delayed if delay <= steps else 0)


def _epochs(loader: Any, batches: Callable[[], Any]) -> Iterator[Any]:
    epoch, found = 0, True
    while found:
        loader.set_epoch(epoch)
        epoch, found = epoch + 1, False
        for batch in batches():
            found = True
            yield batch
    raise ValueError(f"The dataset ended before it filled one batch. {TOO_FEW_ROWS}")


def _cut(batches: list[np.ndarray], size: int) -> list[list[np.ndarray]]:
    return [batches[start : start + size] for start in range(0, len(batches), size)]
