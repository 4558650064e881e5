"""Choose the instructions worth listening to, and keep their audio so that a report needs no dataset."""

import base64
import io
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
import soundfile

from ...data.clips import Clip, clip_seconds, load_audio
from ...rewards.awareness import AWARE
from ..instructions import Rows, speech_row
from ..records import Record, grouped

PER_KIND = 6
MOST_VIEWS, MOST_CLIPS = 12, 4
"""Of an example, and of each of its views."""
LONGEST_SECONDS = 30
AUDIO_BYTES = 6_000_000
_RATE = 16000
_WAVEFORM_BARS = 34


def _disagreement(records: Sequence[Record], mark: str) -> float:
    values = [record.marks[mark] for record in records if not record.scaffold and mark in record.marks]
    return 1 - sum(values) / len(values) if values else 0.0


def _drift(records: Sequence[Record]) -> float:
    return _disagreement(records, "similarity" if "similarity" in records[0].marks else "clean_agreement")


def _scaffold_effect(records: Sequence[Record]) -> float:
    """Where a judge has read the replies, its verdicts say more than their words do."""
    return 0.0 if records[0].marks.get("awareness") else _disagreement(records, "scaffold_agreement")


def _cue_error(records: Sequence[Record]) -> float:
    """Missed cues and false alarms. A cue that the scaffold reveals counts double: the model could hear it."""
    labelled = [(r.scaffold, r.marks["awareness"] in AWARE) for r in records if r.marks.get("awareness")]
    plain = [aware != bool(records[0].cue) for scaffold, aware in labelled if not scaffold]
    revealed = bool(records[0].cue) and (True, True) in labelled
    return float(np.mean(plain)) * (1 + revealed) if plain else 0.0


def _wrong(records: Sequence[Record]) -> float:
    verdicts = [verdict_of(record) for record in records if not record.scaffold]
    return float(all(verdict is False for verdict in verdicts))


def verdict_of(record: Record) -> bool | None:
    """Whether a checker accepted the reply; None if there is no checker."""
    if errors := record.marks.get("word_errors"):
        return not any(errors[:3])
    strict = record.marks.get("ifeval_strict")
    return record.marks.get("correct") if strict is None else all(strict)


_KINDS: dict[str, Callable[[Sequence[Record]], float]] = {
    "drift": _drift,
    "cue": _cue_error,
    "scaffold": _scaffold_effect,
    "wrong": _wrong,
}


def in_turn(lists: Sequence[Sequence[Any]]) -> list[Any]:
    """The first of each list, then the second of each, and so on, without repeats."""
    return list(dict.fromkeys(item for rank in zip_longest(*lists) for item in rank if item is not None))


def choose_examples(records: Sequence[Record]) -> dict[str, list[int]]:
    """The worst rows of each kind, worst first. The cues take turns, so that one cue cannot fill the list."""
    by_row = grouped(records, lambda record: record.row)
    # Ties are many, and a sorted dataset would fill the list with one answer.
    shuffled = np.random.default_rng(0).permutation(list(by_row)).tolist()
    chosen = {}
    for kind, badness in _KINDS.items():
        bad = {row: badness(by_row[row]) for row in shuffled}
        queues: dict[str | None, list[int]] = {}
        for row in sorted(bad, key=bad.__getitem__, reverse=True):
            if bad[row] > 1e-4:
                queues.setdefault(by_row[row][0].cue if kind == "cue" else None, []).append(row)
        chosen[kind] = in_turn(list(queues.values()))[:PER_KIND]
    return chosen


def _playable(clip: Clip) -> dict[str, Any]:
    """The clip as MP3, which every browser plays, and its outline from 0 to 99. A long one is `cut_at` the limit."""
    whole = load_audio(clip, _RATE)
    samples, file = whole[: LONGEST_SECONDS * _RATE], io.BytesIO()
    soundfile.write(file, samples / max(1.0, float(np.abs(samples).max())), _RATE, format="MP3")
    loudness = np.array([np.sqrt(part @ part / max(1, len(part))) for part in np.array_split(samples, _WAVEFORM_BARS)])
    return {
        "mp3": base64.b64encode(file.getvalue()).decode(),
        "seconds": round(len(whole) / _RATE, 2),
        "cut_at": LONGEST_SECONDS if len(samples) < len(whole) else None,
        "outline": np.rint(99 * loudness / (loudness.max() or 1)).astype(int).tolist(),
    }


@dataclass
class AudioBudget:
    """The bytes of audio that a file may still take. Once a clip does not fit, the rest keep only their length."""

    left: int = AUDIO_BYTES

    def encode(self, clip: Clip) -> dict[str, Any]:
        return self.admit(_playable(clip)) if self.left > 0 else {"seconds": clip_seconds(clip)}

    def admit(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        if self.left > 0 and "mp3" in stored:
            if stored["seconds"] > LONGEST_SECONDS and "cut_at" not in stored:  # the first release kept clips whole
                stored = _playable(base64.b64decode(stored["mp3"])) | {"seconds": stored["seconds"]}
            self.left -= len(stored["mp3"])
            if self.left >= 0:
                return {"cut_at": None, **stored}
        return {"seconds": stored["seconds"]}


def _file_name(clip: Clip) -> str | None:
    """Without its folders, since a report gets shared."""
    path = clip.get("path") if isinstance(clip, Mapping) else clip
    is_file = isinstance(path, str | os.PathLike) and "://" not in str(path) and not str(path).startswith("data:")
    return os.path.basename(str(path)) if is_file else None


def gather_examples(
    records: Sequence[Record], rows: Rows, with_audio: bool, scaffolds: Mapping[int, str]
) -> dict[str, Any]:
    """What `examples.json` holds. `scaffolds` has the text that each row was answered under, where that is known."""
    chosen, budget, audio, about = choose_examples(records), AudioBudget(), {}, {}
    for row in in_turn(list(chosen.values())):
        views = speech_row(rows, row).views
        audio[row] = [
            [budget.encode(clip) if place < MOST_CLIPS else {} for place, clip in enumerate(clips) if with_audio]
            for clips in views[:MOST_VIEWS]
        ]
        about[row] = {"file": _file_name(views[0][-1]) if views[0] else None, "scaffold": scaffolds.get(row)}
    return {"rows": chosen, "audio": audio, "about": about}
