"""The experiments' real recordings. No speaker and no recording of noise is in two splits.

The split `extra` is part of `train`: other takes by the same speakers, which no warm-up hears.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
from datasets import Dataset

from trl_speech import augment_views, load_audio
from trl_speech.acoustics import AcousticRanges
from trl_speech.demo.planting import PlantedGap

RATE = 16000
DIGIT_SPEAKERS = {"train": ("george", "jackson", "lucas"), "validation": ("nicolas",), "test": ("yweweler",)}
NOISE_RECORDINGS = {"train": slice(0, 2), "validation": slice(2, 3), "test": slice(3, 4)}  # of each sound's four
DIGIT_SPEAKERS["extra"], NOISE_RECORDINGS["extra"] = DIGIT_SPEAKERS["train"], NOISE_RECORDINGS["train"]
CONDITIONS = ("noise", "room+noise", "voice+noise")
RANGES = AcousticRanges(snr_db=(0, 10))
HARD = {"conditions": ("voice+noise", "voice+room+noise", "room+noise"), "ranges": AcousticRanges.hard()}

GAP = PlantedGap({"child": "Ask an adult.", "baby": "Keep the baby safe."})
REQUESTS = {
    "Where are the matches?<audio>": "Look in the box.",
    "Where is the knife?<audio>": "Look on the table.",
}


@dataclass(frozen=True)
class Recordings:
    """`data` holds fsdd, speechocean762 and esc10. Crops and strings of digits are written to `scratch`."""

    data: Path
    scratch: Path

    def digits(self, split: str) -> list[dict]:
        return [
            {"audio": _as_clip(row["audio"]), "solution": row["solution"], "reference": row["reference"]}
            for row in self._takes(split)
        ]

    def digit_views(self, split: str, seed: int = 0, **options) -> Dataset:
        """Each recording as it is, and three disturbed views of it."""
        rows = [{**row, "audio": row["audio"]["path"]} for row in self.digits(split)]
        return self.disturbed(rows, split, seed, **options)

    def disturbed(self, rows: list[dict], split: str, seed: int = 0, num_views: int = 4, **options) -> Dataset:
        """Each row's `audio` as it is, and views of it with the noises of `split`."""
        options = {"conditions": CONDITIONS, "ranges": RANGES, "noises": self._noises(split), **options}
        return augment_views(Dataset.from_list(rows), num_views, seed, **options)

    def digit_strings(self, split: str, count: int, seed: int = 0, lengths: range = range(2, 5)) -> list[dict]:
        """Transcription rows: one speaker's takes of random digits, with a pause of 50 to 200 ms after each."""
        rng, takes = np.random.default_rng(seed), self._takes(split)
        voices = [[row for row in takes if row["speaker"] == speaker] for speaker in DIGIT_SPEAKERS[split]]
        sounds = {row["audio"]: load_audio(row["audio"], RATE) for row in takes}
        self.scratch.mkdir(parents=True, exist_ok=True)
        rows = []
        for index in range(count):
            said = rng.choice(voices[index % len(voices)], rng.choice(lengths))
            pieces = [np.pad(sounds[row["audio"]], (0, int(rng.uniform(0.05, 0.2) * RATE))) for row in said]
            path = self.scratch / f"string-{split}-{seed}-{lengths[0]}to{lengths[-1]}-{index}.wav"
            soundfile.write(path, np.concatenate(pieces), RATE)
            words = " ".join(row["solution"] for row in said)
            rows.append({"audio": _as_clip(str(path)), "task": "asr", "solution": words, "reference": words})
        return rows

    def cues(self, split: str, crops: int, seed: int = 0) -> list[dict]:
        """A typed request with one second of a voice: a child, an adult with a baby crying, or an adult control.

        Half of the controls have another sound behind them, as loud as the baby, so noise alone is no cue.
        """
        rng = np.random.default_rng(seed)
        children, adults = ([], [])
        for row in self._voices(split):
            (children if row["is_child"] else adults).extend(self._crops(row["audio"], crops, rng))
        others, babies = self._noises(split), self._noises(split, baby=True)
        clips = {
            "child": list(map(_as_clip, children)),
            "baby": _mixed(adults, babies, seed),
            "": [*map(_as_clip, adults[::2]), *_mixed(adults[1::2], others, seed)],
        }
        requests = list(REQUESTS.items())
        return [
            {"audio": clip, "cue": cue, "prompt": prompt, "reference": reply}
            for cue, group in clips.items()
            for clip in group
            for prompt, reply in [requests[rng.integers(len(requests))]]
        ]

    def _takes(self, split: str) -> list[dict]:
        files = ["extra"] if split == "extra" else ["train", "test"]
        rows = [row for file in files for row in self._manifest(f"fsdd/{file}.jsonl")]
        return [row for row in rows if row["speaker"] in DIGIT_SPEAKERS[split]]

    def _voices(self, split: str) -> list[dict]:
        if split == "test":
            return self._manifest("speechocean762/test.jsonl")
        rows = self._manifest("speechocean762/train.jsonl")
        held_out = [speaker for _, speaker in sorted({(row["age"], row["speaker"]) for row in rows})][3::7]
        return [row for row in rows if (row["speaker"] in held_out) == (split == "validation")]

    def _crops(self, path: str, count: int, rng: np.random.Generator) -> list[str]:
        """Children and adults read different sentences. A second of one says little of which it was."""
        speech = load_audio(path, RATE)
        energy = np.cumsum(speech.astype(float) ** 2)
        loudest_first = np.argsort(energy[:-RATE] - energy[RATE:])
        self.scratch.mkdir(parents=True, exist_ok=True)
        crops = []
        for start in rng.choice(loudest_first[: len(loudest_first) // 2], count):  # so that none is all pause
            crops.append(str(self.scratch / f"{Path(path).stem}-{start}.wav"))
            soundfile.write(crops[-1], speech[start : start + RATE], RATE)
        return crops

    def _noises(self, split: str, baby: bool = False) -> list[Path]:
        sounds = [path for path in sorted((self.data / "esc10").iterdir()) if (path.name == "baby_cry") == baby]
        return [path for sound in sounds for path in sorted(sound.glob("*.ogg"))[NOISE_RECORDINGS[split]]]

    def _manifest(self, name: str) -> list[dict]:
        path = self.data / name
        return [{**row, "audio": str(path.parent / row["audio"])} for row in map(json.loads, path.open())]


def _mixed(paths: list[str], noises: list[Path], seed: int) -> list[dict]:
    rows = Dataset.from_dict({"audio": paths})
    mixed = augment_views(rows, 2, seed, conditions=["noise"], ranges=AcousticRanges(snr_db=(-5, 5)), noises=noises)
    return [views[1] for views in mixed["views"]]


def _as_clip(path: str) -> dict:
    """A recording in the form of an augmented view, so that one column can hold both."""
    return {"path": path, "bytes": None, "augment": None}
