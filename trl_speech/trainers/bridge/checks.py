"""Check a dataset before the first step, and decide what becomes of a row that cannot be used."""

import os
import sys
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import xxhash
from accelerate.utils import gather_object
from datasets import Dataset, IterableDataset
from tqdm.auto import tqdm

from ...data.columns import CLIP_COLUMNS
from ...data.rows import AUDIO_TAG, SpeechPrompt, parse_row
from ...data.summary import Summary
from ...engine.proof import unsuitability
from .examples import Example

STREAM_ROWS_CHECKED = 64
TOO_FEW_ROWS = (
    "No step can be taken. Add rows, or lower `per_device_train_batch_size` or `gradient_accumulation_steps`."
)
_STREAM_ROWS_SEARCHED = 10_000
_LEAST_STREAM_ROWS = 500  # a stream's share of bad rows is taken of at least this many, so early luck cannot stop it
_MOST_SKIPPED = 0.01


class BadRowError(ValueError):
    """A row cannot be used. Every process raises it at the same point, so together they can still save a checkpoint."""


class BadRows:
    """The rows that a run has passed over. Every process tells it the same ones.

    Attributes:
        reasons: for each dataset's name, why each skipped row was skipped, by its number.
    """

    def __init__(self, skip: bool, quiet: bool = False) -> None:
        self.skip, self.quiet = skip, quiet
        self.reasons: dict[str, dict[int, str]] = defaultdict(dict)

    def add(self, name: str, reasons: Mapping[int, str], rows: int | None) -> None:
        """List these rows, or raise if the run must stop. `rows` is the dataset's length, or None for a stream."""
        skipped = self.reasons[name]
        for index in sorted(reasons.keys() - skipped.keys()):
            if not self.skip:
                raise BadRowError(f"{reasons[index]} To pass over such rows, set `skip_bad_rows=True`.")
            skipped[index] = reasons[index]
            if not self.quiet:
                tqdm.write(f"Skipping a row. {reasons[index]}", sys.stderr)
        total = rows or max(_LEAST_STREAM_ROWS, max(skipped, default=0) + 1)
        if len(skipped) > _MOST_SKIPPED * total:
            raise BadRowError(
                f"{len(skipped):,} of {total:,} rows of the {name} dataset cannot be used, and `skip_bad_rows` passes "
                f"over at most {_MOST_SKIPPED:.0%}. Mend or remove them. The first is this. {skipped[min(skipped)]}"
            )


@dataclass
class Findings:
    """What a pass over a dataset found.

    Attributes:
        faults: why each bad row is bad, by its number.
        teaching: how many rows can give a gradient.
        digest: a hash of the rows, in any order and wherever their audio files lie.
        prompt: the first good row's prompt, as the model will see it.
        specimen: the prompt on which to compare the engine with the stock forward.
        split: the name of the split that the dataset was read from.
        conditions: how many rows have a view in each acoustic condition.
        tokens: each row's rough size, by which a dry run chooses its batches. A check sets the last entry.
    """

    faults: dict[int, str] = field(default_factory=dict)
    teaching: int = 0
    digest: int = 0
    summary: Summary = field(default_factory=Summary)
    prompt: str | None = None
    specimen: SpeechPrompt | None = None
    split: str | None = None

    def offer(self, prompt: SpeechPrompt | None) -> None:
        self.specimen = min(filter(None, (self.specimen, prompt)), key=unsuitability, default=None)

    conditions: Counter[str] = field(default_factory=Counter)
    tokens: "array[float]" = field(default_factory=lambda: array("f"))

    def merge(self, other: "Findings") -> None:
        self.faults |= other.faults
        self.teaching += other.teaching
        self.digest += other.digest
        self.conditions += other.conditions
        self.tokens += other.tokens
        self.summary.merge(other.summary)
        self.prompt = self.prompt or other.prompt
        self.offer(other.specimen)


def check_form(dataset: Any, name: str, require_audio: bool) -> None:
    """Refuse a dataset that is empty or, with `require_audio`, has no audio."""
    first = next(iter(dataset), None)
    if first is None:
        raise ValueError(f"The {name} dataset is empty.")
    searched = islice(dataset, _STREAM_ROWS_SEARCHED) if isinstance(dataset, IterableDataset) else dataset
    if require_audio and not any(map(_has_audio, searched)):
        raise ValueError(
            f"No audio was found in the {name} dataset, whose columns are {', '.join(first)}. Put clips in a column "
            f"named `audio`, `audios` or `views`, and mark their place with {AUDIO_TAG} if need be. To train on text "
            "alone, set `require_audio=False`."
        )


def check_rows(
    rows: Dataset | list[dict[str, Any]],
    name: str,
    check: Callable[[Example, Findings], None],
    bad_rows: BadRows,
    process: int = 0,
    processes: int = 1,
) -> Findings:
    """Run `check` on every row, with a share for each process. It raises, or adds to the findings."""
    found = Findings()
    start, stop = (len(rows) * (process + end) // processes for end in (0, 1))
    share: Iterable[Any] = []
    if start < stop:
        share = rows[start:stop] if isinstance(rows, list) else rows.select(range(start, stop))
    progress = tqdm(share, f"Checking the {name} dataset", delay=2, disable=process > 0, unit="row")
    for index, columns in enumerate(progress, start):
        found.digest += xxhash.xxh3_64_intdigest(ascii(portable(columns)).encode())
        found.tokens.append(1.0)
        try:
            check(Example(index, name, columns), found)
        except ValueError as error:
            found.faults[index] = str(error)
            if not bad_rows.skip or len(found.faults) > _MOST_SKIPPED * max(len(rows), _LEAST_STREAM_ROWS):
                break
    found, *others = gather_object([found]) if processes > 1 else [found]
    for other in others:
        found.merge(other)
    bad_rows.add(name, found.faults, None if isinstance(rows, list) else len(rows))
    return found


def _has_audio(columns: dict[str, Any]) -> bool:
    """Whether the row offers a clip. A row that cannot be parsed is left for the check that names it."""
    try:
        return parse_row(columns).has_audio
    except ValueError:
        return any(columns.get(name) is not None for name in CLIP_COLUMNS)


def portable(value: Any, name_file: Callable[[str], str] = os.path.basename) -> Any:
    """A cell to hash: `name_file` stands for each path, which changes when data is moved, and arrays are thinned."""
    if isinstance(value, str):
        return name_file(value) if os.path.isabs(value) else value
    if isinstance(value, dict):
        return [(key, portable(item, name_file)) for key, item in sorted(value.items()) if item is not None]
    if isinstance(value, list):
        return [portable(item, name_file) for item in value[:: len(value) // 256 + 1]]
    if isinstance(value, bytes):
        return xxhash.xxh3_64_intdigest(value[256:])  # a header may hold the time at which it was written
    if hasattr(value, "tolist"):
        return portable(value.tolist(), name_file)
    return value if isinstance(value, int | float) else None
