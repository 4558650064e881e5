"""One reply and what is known about it: a line of `replies.jsonl`."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class Key(NamedTuple):
    """Which prompt a reply answers."""

    row: int
    view: int
    scaffold: bool


@dataclass(frozen=True)
class Record:
    """A reply that failed has `reply=None` and an `error`. `cue` is "" on a control row and None in a set without cues.

    With several columns to group by, `groups` has a "column=value" for each, and `group` is all of them together.
    `marks` holds the verdicts from which every score is computed; docs/formats.md lists them.
    """

    row: int
    view: int = 0
    scaffold: bool = False
    view_name: str = ""
    id: str | None = None
    request: str = ""
    expected: str | None = None
    cue: str | None = None
    group: str | None = None
    groups: list[str] = field(default_factory=list)
    reply: str | None = None
    error: str | None = None
    truncated: bool = False
    heard: str | None = None
    latency_seconds: float | None = None
    batch_size: int = 1
    marks: dict[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> Key:
        return Key(self.row, self.view, self.scaffold)


def grouped(records: Iterable[T], by: Callable[[T], K]) -> dict[K, list[T]]:
    """The records for each value of `by`, in order of first appearance."""
    groups = defaultdict(list)
    for record in records:
        groups[by(record)].append(record)
    return dict(groups)
