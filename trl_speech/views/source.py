"""Read a user's row: what is to be said, what has been recorded, and what goes on to the new manifest."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..data.clips import Clip
from ..data.columns import CLIP_COLUMNS, CLIP_KEYS, INSTRUCTION_COLUMNS
from ..data.holdout import Subject, clip_subject, text_subject
from ..data.layouts import standard_row
from ..data.rows import AUDIO_TAG, label_row, parse_row

TEXT_COLUMNS = ("transcript", "text", "instruction", "question")
_MESSAGE_COLUMNS = ("prompt", "messages")
_REPLACED = (*CLIP_COLUMNS, "view_names", "view_params", "format_version")


@dataclass(frozen=True)
class SourceRow:
    """`text` is None for a recording of unknown words. `columns` hold no audio, and no prompt that shows `text`."""

    index: int
    label: str
    text: str | None
    recordings: list[Clip]
    recording_names: list[str]
    cue: str | None  # empty on a control row
    columns: dict[str, Any]

    @cached_property
    def has_reply(self) -> bool:
        """Whether `sft` would find something to learn. Raises what any trainer would on reading the finished row."""
        return bool(parse_row({**self.columns, "views": ["a view"], "view_params": []}, self.label).target)

    @property
    def subject(self) -> Subject:
        """What a test row must not share with a training row."""
        return text_subject(self.text) if self.text else clip_subject(self.recordings[0])


def read_row(row: Mapping[str, Any] | str, index: int, text_column: str | None = None) -> SourceRow:
    row = {"transcript": row} if isinstance(row, str) else row
    label = label_row(row, index)
    row = standard_row(row, label)
    recordings = _recordings(row, label)
    text = _spoken_text(row, label, text_column, recorded=bool(recordings))
    columns = {name: value for name, value in row.items() if name not in _REPLACED}
    if text is not None:
        columns["transcript"] = text
        # A policy that can read the instruction has no need to listen to it.
        for name in _MESSAGE_COLUMNS:
            if _user_text(row.get(name)).replace(AUDIO_TAG, "").strip() == text:
                columns[name] = None if isinstance(row[name], str) else _with_user_text(row[name], AUDIO_TAG)
        columns = {name: value for name, value in columns.items() if value is not None or name not in _MESSAGE_COLUMNS}
    names = row.get("view_names") or []
    if len(names) != len(recordings) or not all(names):
        names = ["recording" if len(recordings) == 1 else f"recording {i}" for i in range(len(recordings))]
    cue = None if row.get("cue") is None else str(row["cue"] or "")
    return SourceRow(index, label, text, recordings, list(map(str, names)), cue, columns)


def without_derived(row: SourceRow, kept: Collection[str]) -> SourceRow:
    """The row without the columns that only repeat another tool's, such as `solution` from `answer`, unless `kept`."""
    given = {name: value for name, value in row.columns.items() if name in kept or name not in INSTRUCTION_COLUMNS}
    derived = standard_row({**given, "views": row.recordings, "transcript": None}, row.label)
    columns = {name: value for name, value in row.columns.items() if name in given or derived.get(name) != value}
    return replace(row, columns=columns)


def as_text_conversation(row: Mapping[str, Any], label: str, text_column: str | None = None) -> list[dict[str, Any]]:
    """The row's prompt for a model that only reads: the instruction's words stand where its audio would."""
    text = _spoken_text(row, label, text_column, recorded=bool(_recordings(row, label)))
    if text is None:
        raise ValueError(f"{label} has no `transcript`, so a teacher cannot read its instruction.")
    prompt = row.get("prompt") or row.get("messages") or ""
    written = _user_text(prompt)
    if written.replace(AUDIO_TAG, "").strip() not in ("", text):
        text = written.replace(AUDIO_TAG, f"\n{text}\n", 1).strip() if AUDIO_TAG in written else f"{text}\n{written}"
    turns = [{"role": "user", "content": text}] if isinstance(prompt, str) else _with_user_text(prompt, text)
    turns = [{"role": turn["role"], "content": _content_text(turn["content"])} for turn in turns]
    if row.get("choices"):
        turns[-1]["content"] += "".join(f"\n{chr(65 + i)}. {choice}" for i, choice in enumerate(row["choices"]))
    return turns


def _recordings(row: Mapping[str, Any], label: str) -> list[Clip]:
    parts = [
        part
        for name in _MESSAGE_COLUMNS
        if isinstance(row.get(name), list)
        for turn in row[name]
        if isinstance(turn, Mapping) and isinstance(turn.get("content"), list)
        for part in turn["content"]
    ]
    several = row.get("audios") or []
    if len(several) > 1 or any(part.get(key) is not None for part in parts for key in CLIP_KEYS):
        raise ValueError(f"{label}: views need one spoken instruction a row, with any recording in `audio` or `views`.")
    return list(row.get("views") or several or ([] if row.get("audio") is None else [row["audio"]]))


def _spoken_text(row: Mapping[str, Any], label: str, text_column: str | None, *, recorded: bool) -> str | None:
    if text_column and text_column not in row:
        raise ValueError(f"{label} has no column `{text_column}`. It has {list(row)}.")
    # Beside a recording, a prompt or a question is about the audio. Only a transcript says what is in it.
    names = [text_column] if text_column else ["transcript"]
    if not text_column and not recorded:
        names += [*_MESSAGE_COLUMNS, *TEXT_COLUMNS[1:]]
    filled = [name for name in names if row.get(name) not in (None, "")]
    # A prompt that marks a place for audio is the text around the instruction, so any other column comes first.
    name = min(filled, key=lambda name: AUDIO_TAG in _user_text(row[name]), default=None)
    if name is None:
        if recorded:
            return None
        raise ValueError(
            f"{label} has no text to speak and no recording. Fill one of the columns {names}, or set `text_column`."
        )
    text = _user_text(row[name]).strip()
    if name == "instruction" and row.get("input"):  # Alpaca's second half of the instruction
        text = f"{text}\n{row['input']}".strip()
    if AUDIO_TAG in text:
        raise ValueError(
            f"{label} marks a place for audio in `{name}`. Put the words to be spoken in `transcript`, or map their "
            "column to it with `columns`."
        )
    if not re.search(r"[^\W_]", text):
        raise ValueError(f"{label} has nothing to speak in `{name}`: {text[:40]!r}. Fill it in, or remove the row.")
    return text


def _last_user(turns: list[Any]) -> int | None:
    return max(
        (i for i, turn in enumerate(turns) if isinstance(turn, Mapping) and turn.get("role") == "user"), default=None
    )


def _content_text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(AUDIO_TAG if part["type"] == "audio" else part.get("text") or "" for part in content)
    return "" if content is None else str(content)


def _user_text(value: Any) -> str:
    """The text itself, or that of a conversation's last user turn."""
    if not isinstance(value, list):
        return _content_text(value)
    return "" if (last := _last_user(value)) is None else _content_text(value[last]["content"])


def _with_user_text(turns: list[Any], text: str) -> list[Any]:
    last = _last_user(turns)
    if last is None:
        return [*turns, {"role": "user", "content": text}]
    # Parts stay parts, since Arrow cannot hold both kinds of content in one column.
    part = {"type": "audio"} if text == AUDIO_TAG else {"type": "text", "text": text}
    content = [part] if isinstance(turns[last]["content"], list) else text
    return [*turns[:last], {**turns[last], "content": content}, *turns[last + 1 :]]
