"""A dataset that has been read once, however many models are then to answer it."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tqdm.auto import tqdm

from ..answers.targets import cell_text
from ..data.splits import check_one_split, split_name
from ..data.summary import Summary
from ..judge.local import short_name
from .benchmarks.loading import BenchmarkSet
from .instructions import as_rows, prompts_for, read_instructions
from .sources.fingerprints import hash_prompts


class PreparedSet:
    """The rows, their instructions, and a record for each reply that they call for without the scaffold.

    Args:
        dataset: Anything that `evaluate` takes.
        name: What the report calls it.
        group_by: The columns to break the scores down by.
        summary: Is told of each row as it is read.
    """

    def __init__(
        self,
        dataset: Any,
        name: str | None = None,
        group_by: str | Sequence[str] | None = None,
        summary: Summary | None = None,
    ) -> None:
        self.rows = as_rows(dataset)
        self.name = _name_of(name or dataset)
        self.benchmark = self.rows.benchmark if isinstance(self.rows, BenchmarkSet) else None
        self.group_by = [group_by] if isinstance(group_by, str) else list(group_by or ["group"] * bool(self.benchmark))
        self.instructions = read_instructions(self.rows, self.group_by, summary)
        self.split = None if self.benchmark else self._split()
        self.records = [record for each in self.instructions for record in each.records(scaffold=False)]

    def _split(self) -> str | None:
        """The split that the rows were read from, or that their column names. A mix with training rows is refused."""
        listed = Counter(filter(None, (cell_text(each.columns.get("split")) for each in self.instructions)))
        check_one_split(listed, split_name(self.rows))
        return next(iter(listed)) if len(listed) == 1 else split_name(self.rows)

    @cached_property
    def hash(self) -> str:
        """Of the text and the sound of every prompt."""
        prompts = prompts_for(self.rows, [record.key for record in self.records], None)
        return hash_prompts(
            tqdm(prompts, "Reading audio", len(self.records), leave=False, unit="prompt", disable=None, delay=2)
        )


def _name_of(dataset: Any) -> str | None:
    if isinstance(dataset, BenchmarkSet):
        return dataset.name
    return short_name(dataset) if isinstance(dataset, str | os.PathLike) else None
