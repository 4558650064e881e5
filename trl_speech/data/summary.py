"""What was understood of a dataset, gathered row by row and printed before any time is spent on it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..answers.targets import read_target
from .clips import Clip, clip_seconds
from .columns import KNOWN_COLUMNS, clips_in, plain_name
from .layouts import THEIR_COLUMNS
from .rows import SpeechRow

_OURS = KNOWN_COLUMNS - {"file_name"} | {"id", "view_id", "list_choices"}
_BOOKKEEPING = ("view_params", "format_version")
_LONGEST_PROMPT = 2000
_LONGER_BY_SECONDS = 1.0


@dataclass
class Summary:
    """Counts over the rows that were added. `columns` tells of each column that has a value whether we read it."""

    rows: int = 0
    seconds: float = 0.0
    unmeasured: int = 0
    segments: int = 0
    longer_than_stated: int = 0
    views: Counter[int] = field(default_factory=Counter)
    tasks: Counter[str] = field(default_factory=Counter)
    splits: Counter[str] = field(default_factory=Counter)
    columns: dict[str, bool] = field(default_factory=dict)

    def add(
        self, columns: Mapping[str, Any], row: SpeechRow, measure: Callable[[Clip], float | None] = clip_seconds
    ) -> None:
        """Count a row. `measure` gives a clip's seconds, or None if only decoding can tell."""
        try:
            lengths = [measure(clip) for clip in {id(clip): clip for view in row.views for clip in view}.values()]
        except ValueError as error:
            raise ValueError(f"{row.label}: {error}") from error
        seconds = None if None in lengths else sum(filter(None, lengths))
        self.rows += 1
        self.seconds += seconds or 0.0
        self.unmeasured += seconds is None and row.has_audio
        self.views[row.num_views if row.has_audio else 0] += 1
        self.tasks[_task(columns)] += 1
        is_segment = any(_is_segment(clip) for clip in row.views[0])
        self.segments += is_segment
        stated = columns.get("duration")
        if isinstance(stated, float | int) and seconds and not is_segment and row.num_views == 1:
            self.longer_than_stated += seconds > stated + _LONGER_BY_SECONDS
        if columns.get("split") is not None:
            self.splits[str(columns["split"])] += 1
        for name, value in columns.items():
            if name not in self.columns and value is not None and name not in _BOOKKEEPING:
                self.columns[name] = name in _OURS or _was_read(name, columns, row, is_segment)

    def merge(self, other: "Summary") -> None:
        """Add the counts of another share of the rows."""
        for name, value in vars(other).items():
            mine = getattr(self, name)
            setattr(self, name, mine | value if name == "columns" else mine + value)

    def describe(self, name: str = "train", split: str | None = None, prompt: str | None = None) -> str:
        """The summary as lines to print. `prompt` is one prompt as the model will see it."""
        audio = _length(self.seconds) + (f", and {_rows(self.unmeasured)} of unknown length" if self.unmeasured else "")
        views = Counter(
            {f"{count} a row" if count else "text only": rows for count, rows in sorted(self.views.items())}
        )
        used, ignored = ([column for column, read in self.columns.items() if read is kind] for kind in (True, False))
        lines = {
            "Split": split or "not named, so every row",
            "Rows": f"{self.rows:,}",
            "Audio": audio + (f", cut as segments in {_rows(self.segments)}" if self.segments else ""),
            "Views": _counts(views),
            "Tasks": _counts(self.tasks),
            "Columns used": ", ".join(used),
            "Columns ignored": ", ".join(ignored) + " (your own rewards still get them)" if ignored else "none",
        }
        if self.longer_than_stated:
            lines["Note"] = (
                f"{self.longer_than_stated:,} recordings are longer than their `duration`, and are heard whole. "
                "Give those rows an `offset` to cut them."
            )
        if prompt is not None:
            cut = prompt if len(prompt) <= _LONGEST_PROMPT else f"{prompt[:_LONGEST_PROMPT]}..."
            lines["One prompt"] = cut.strip().replace("\n", "\n" + " " * 19)
        return "\n".join([f"The {name} dataset", *(f"  {title:<17}{text}" for title, text in lines.items())])


def _task(columns: Mapping[str, Any]) -> str:
    try:
        return read_target(columns).task
    except ValueError:  # refusing it is for whoever needs its target
        return "unreadable"


def _is_segment(clip: Any) -> bool:
    return isinstance(clip, Mapping) and any(
        clip.get(key) is not None for key in ("offset", "duration", "start", "end")
    )


def _was_read(name: str, columns: Mapping[str, Any], row: SpeechRow, is_segment: bool) -> bool:
    """Whether a column's value has found its way into one of ours, through an adapter or a prompt template."""
    plain, texts = plain_name(name), [text.strip() for text in _texts(columns[name])]
    if plain == "duration":
        return is_segment
    shown = "\n".join(part.get("text", "<audio>") for message in row.messages for part in message["content"])
    if plain not in THEIR_COLUMNS and plain != "label":
        return bool(texts) and all(len(text) > 2 and text in shown for text in texts)
    if plain in ("question_text", "answer") and "multi_choice" in columns:  # R1-AQA's are reworded and looked up
        return True
    if plain == "label":
        return bool(row.choices) and (type(columns[name]) is int or columns[name] == row.solution)
    answers = [columns.get(ours) for ours in ("solution", "reference", "choices", "rejected")]
    paths = [clip.get("path") if isinstance(clip, Mapping) else clip for clip in clips_in(columns)]
    taken = {text.strip() for text in _texts(answers)}
    return any(
        text in taken
        or (len(text) > 2 and text in shown)
        or any(str(path).endswith(text.lstrip(".")) for path in paths)
        for text in texts
        if text
    )


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
    elif isinstance(value, str | int | float):
        yield str(value)


def _counts(counts: Counter[str]) -> str:
    return ", ".join(f"{name} ({_rows(count)})" if len(counts) > 1 else name for name, count in counts.items())


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


def _length(seconds: float) -> str:
    hours = f"{seconds / 3600:,.2f} hours"
    return hours if seconds >= 360 else f"{hours} ({seconds:.1f} s)"
