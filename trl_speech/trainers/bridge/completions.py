"""The completions table: each reply beside what the model heard, for the terminal, a parquet file and the trackers."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from datasets import Dataset
from trl.trainer.utils import print_prompt_completions_sample, redact_secrets

from ...data.clips import describe_clip
from ...data.rows import AUDIO_TAG, Message
from ...engine.prompts import Prompt
from .examples import Example

_SECONDS_OF_A_CLIP = 30
_SECONDS_IN_A_TABLE = 120  # under 4 MB at 16 kHz, and a long run logs thousands of tables
_CLIPS_IN_A_TABLE = 16
_URL = re.compile(r"(\w+://)(?:[^/\s]*@)?([^?\s]*)(?:\?\S*)?")


@dataclass(frozen=True)
class Completion:
    """A sampled reply, and what it answers. `rewards` has each reward's value, and `extra` what they `log_extra`."""

    row: int
    file: str
    view: str
    transcript: str
    solution: str
    prompt: str
    completion: str
    rewards: Mapping[str, float] = field(default_factory=dict)
    extra: Mapping[str, Any] = field(default_factory=dict)
    advantage: float | None = None

    def columns(self) -> dict[str, Any]:
        own = {name.name: getattr(self, name.name) for name in fields(self) if name.name not in ("rewards", "extra")}
        advantage = own.pop("advantage")
        return {**own, **self.rewards, **self.extra, **({} if advantage is None else {"advantage": advantage})}

    def heard(self) -> str:
        """The row in a few lines, for a terminal, which has room neither for a column each nor for a whole path."""
        known = {"File": Path(self.file).name, "Transcript": self.transcript, "Solution": self.solution}
        lines = [f"{title}: {text}" for title, text in known.items() if text]
        return "\n".join([f"Row {self.row}" + (f", view {self.view}" if self.view else ""), *lines, self.prompt])


def completions_of(heard: Sequence[tuple[Example, int, Prompt]], replies: Sequence[str]) -> list[Completion]:
    """An entry for each (row, view, prompt) and its reply. Keys and tokens are left out, as TRL does in its table."""
    described = {key: _describe(*key) for key in dict.fromkeys(heard)}
    cells, replies = redact_secrets([list(described.values()), list(replies)])
    entries = {key: Completion(key[0].index, completion="", **own) for key, own in zip(described, cells, strict=True)}
    return [replace(entries[key], completion=reply) for key, reply in zip(heard, replies, strict=True)]


def _describe(example: Example, view: int, prompt: Prompt) -> dict[str, str]:
    files = ", ".join(map(describe_clip, prompt.source.clips))
    return {
        "file": _URL.sub(r"\1\2", files),  # a signed address holds its key in the query
        "view": str(example.row.view_name(view)) if prompt.sounds else "",
        "transcript": _cell(example.columns.get("transcript")),
        "solution": _cell(example.columns.get("solution")),
        "prompt": _conversation(prompt.source.messages),
    }


def _cell(value: Any) -> str:
    """A column has one type, and a solution may be a number in one row and a list in the next."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _conversation(messages: list[Message]) -> str:
    texts = ["".join(part.get("text", AUDIO_TAG) for part in message["content"]) for message in messages]
    if len(texts) == 1:
        return texts[0]
    return "\n".join(f"{message['role']}: {text}" for message, text in zip(messages, texts, strict=True))


def playable(heard: Iterable[tuple[Completion, Prompt]], sampling_rate: int) -> dict[tuple[int, str], np.ndarray]:
    """The 16-bit samples that the model heard of each (row, view), for as many as a table has room for."""
    clips: dict[tuple[int, str], np.ndarray] = {}
    room = _SECONDS_IN_A_TABLE * sampling_rate
    for key, prompt in {(entry.row, entry.view): prompt for entry, prompt in heard if prompt.sounds}.items():
        samples = np.concatenate([sound.samples[: _SECONDS_OF_A_CLIP * sampling_rate] for sound in prompt.sounds])
        if len(samples) <= room and len(clips) < _CLIPS_IN_A_TABLE:
            room -= len(samples)
            # Added noise can take a clip past full scale, where 16 bits would wrap round into loud clicks.
            clips[key] = (samples * (32767 / max(1.0, float(np.abs(samples).max())))).round().astype(np.int16)
    return clips


def print_completions(entries: Sequence[Completion], step: int, count: int | None = None) -> None:
    """Show `count` of the entries. They are evenly spaced, since drawing them would use the run's random numbers."""
    count = len(entries) if count is None else min(count, len(entries))
    if not (shown := [entries[index * len(entries) // count] for index in range(count)]):
        return
    print_prompt_completions_sample(
        [_printable(entry.heard()) for entry in shown],
        [_printable(entry.completion) for entry in shown],
        {name: [entry.rewards[name] for entry in shown] for name in shown[0].rewards},
        None if shown[0].advantage is None else [entry.advantage for entry in shown],
        step,
        extra={name: [_printable(str(entry.extra[name])) for entry in shown] for name in shown[0].extra},
    )


def _printable(text: str) -> str:
    """Text that cannot drive the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", text)


@dataclass(frozen=True)
class Table:
    """One batch's entries, from all the processes, and the `playable` audio of some."""

    entries: Sequence[Completion]
    audio: Mapping[tuple[int, str], np.ndarray]
    sampling_rate: int

    def log(self, name: str, step: int, args: Any) -> None:
        print_completions(self.entries, step, args.num_completions_to_print)
        rows = [{"step": step, **entry.columns()} for entry in self.entries]
        folder = Path(args.output_dir, "completions")
        folder.mkdir(parents=True, exist_ok=True)
        saved = Dataset.from_dict({name: [row[name] for row in rows] for name in rows[0]}, on_mixed_types="use_json")
        pq.write_table(saved.data.table, folder / f"{name}_{step:05d}.parquet")

        keyed = [((entry.row, entry.view), row) for entry, row in zip(self.entries, rows, strict=True)]
        if args.log_unique_prompts:  # spoken prompts differ in their audio, whatever their text
            keyed = list(dict(keyed).items())
        if "wandb" in args.report_to and (wandb := import_module("wandb")).run is not None:
            wandb.log({name: _tracked(wandb, keyed, self._players(wandb)), "train/global_step": step})
        if "trackio" in args.report_to:
            # Its dashboard plays no audio within a table, so each clip is logged beside the table, which names it.
            players = self._players(trackio := import_module("trackio"))
            names = {key: f"{name}/audio_{number}" for number, key in enumerate(players, 1)}
            beside = {names[key]: player for key, player in players.items()}
            trackio.log({name: _tracked(trackio, keyed, names), **beside, "train/global_step": step})

    def _players(self, tracker: Any) -> dict[tuple[int, str], Any]:
        return {
            (row, view): tracker.Audio(samples, sample_rate=self.sampling_rate, caption=f"Row {row}, view {view}")
            for (row, view), samples in self.audio.items()
        }


def _tracked(tracker: Any, rows: list[tuple[Any, dict[str, Any]]], audio: Mapping[Any, Any]) -> Any:
    cells = [{**row, "audio": audio.get(key)} for key, row in rows]
    return tracker.Table(columns=list(cells[0]), data=[list(row.values()) for row in cells])
