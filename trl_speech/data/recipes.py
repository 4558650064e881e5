"""The recipe that an augmented clip carries: enough to draw and render its acoustics in any process, in any epoch."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import soundfile

from ..acoustics import AcousticParams, AcousticRanges, apply_acoustics, draw_acoustics
from ..acoustics.chain import Loader
from .decode.limits import BadAudio

FORMAT_VERSION = 1
# Shorter recordings of noise and rooms are kept decoded, 80 MB at most at 16 kHz. Longer ones are read in part.
_CACHED_SECONDS = 10
_CACHED_FILES = 128


@dataclass(frozen=True)
class Recipe:
    """Which effects a view has, and what their settings are drawn from. `docs/formats.md` gives the format."""

    seed: int
    effects: Sequence[str]
    ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)
    max_seconds: float | None = None
    noises: Sequence[str] = ()
    rooms: Sequence[str] = ()
    talkers: Sequence[str] = ()
    fresh: bool = False
    epoch: int = 0

    def to_json(self) -> str:
        fields = {name: value for name, value in vars(self).items() if value or name == "seed"}
        return json.dumps({"format_version": FORMAT_VERSION, **fields}, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "Recipe":
        try:
            fields = json.loads(text)
            version = fields.pop("format_version")
            if version == FORMAT_VERSION:
                return cls(**fields)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise BadAudio("has an `augment` recipe that cannot be read. Run `augment_views` again.") from error
        raise BadAudio(f"has an `augment` recipe in format {version}, which is newer than ours. Upgrade trl_speech.")

    def draw(self, seconds: float | None = None) -> AcousticParams:
        """The settings for this epoch. Given the recording's duration, the speed keeps to the limits."""
        return draw_acoustics(
            np.random.default_rng([self.seed, self.epoch]),
            AcousticRanges(**self.ranges),  # type: ignore[arg-type]
            effects=self.effects,
            seconds=seconds,
            max_seconds=self.max_seconds,
            noises=self.noises,
            rooms=self.rooms,
            talkers=self.talkers,
        )

    def rendered_seconds(self, seconds: float, sampling_rate: int) -> float:
        """How long a recording of `seconds` is once rendered."""
        if "speed" not in self.effects:
            return seconds
        length = max(1, int(seconds * sampling_rate + 0.5))
        return round(length / self.draw(length / sampling_rate).speed) / sampling_rate

    def render(self, samples: np.ndarray, sampling_rate: int, load: Loader) -> np.ndarray:
        """The view of these samples. `load` reads any clip, and is used for recorded noises and rooms."""
        seconds = len(samples) / sampling_rate
        params = self.draw(seconds)
        rng = np.random.default_rng([params.seed, 1])

        def load_recording(file: str, rate: int) -> np.ndarray:
            path = pooled_clip(file)["path"]
            stamp = os.stat(path).st_mtime_ns if os.path.isfile(path) else None
            whole = _load_if_short(load, file, rate, stamp)
            if whole is None and file != params.room_file:
                part = load(_read_part(file, seconds / params.speed + 1, rng), rate)
                if part.any():
                    return part
            return load(file, rate) if whole is None else whole

        return apply_acoustics(samples, sampling_rate, params, load_recording)


def pool_name(clip: Mapping[str, Any]) -> str:
    """How a packed clip is listed among noises, rooms or talkers: by its path, or as JSON if it is part of a file."""
    keys = {key: value for key, value in clip.items() if value is not None}
    return clip["path"] if len(keys) == 1 else json.dumps(keys)


def pooled_clip(name: str) -> dict[str, Any]:
    """The clip that `pool_name` named."""
    return json.loads(name) if name.startswith('{"') else {"path": name}


@lru_cache(maxsize=_CACHED_FILES)
def _load_if_short(load: Loader, file: str, sampling_rate: int, stamp: int | None) -> np.ndarray | None:
    """The decoded file, or None if it is long and we can seek in it. `stamp` keeps an edited file from being stale."""
    try:
        info = soundfile.info(file)
        if info.duration > _CACHED_SECONDS and info.format in ("WAV", "WAVEX", "FLAC", "OGG"):
            return None
    except soundfile.LibsndfileError:
        pass  # `load` reads segments and the other formats, or says what is wrong
    return load(pooled_clip(file), sampling_rate)


def _read_part(path: str, seconds: float, rng: np.random.Generator) -> dict[str, object]:
    with soundfile.SoundFile(path) as file:
        frames = min(round(seconds * file.samplerate), file.frames)
        file.seek(int(rng.integers(file.frames - frames + 1)))
        return {"array": file.read(frames, dtype="float32"), "sampling_rate": file.samplerate}


def effects_of(clip: Any) -> Sequence[str]:
    """The effects of the clip's recipe. A plain recording has none."""
    recipe = clip.get("augment") if isinstance(clip, Mapping) else None
    return Recipe.from_json(recipe).effects if recipe else ()
