"""What may be done to a recording, and one seeded draw of it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

EFFECTS = ("speed", "pitch", "room", "noise", "babble", "telephone")
NOISE_SLOPES = {"white": 0.0, "pink": 1.0, "brown": 2.0}  # power falls as 1 / frequency**slope
BABBLE_TALKERS = 5
# Nothing is sped up to less than this. Every model family gives a token for well under it.
MIN_SECONDS = 0.1

# How often a draw that names no effects has each. Babble is drawn only where there is no other noise.
_CHANCES = {"speed": 0.5, "pitch": 0.5, "room": 0.5, "noise": 0.45, "babble": 0.3, "telephone": 0.15}
# Added sound buries a quiet background and can pass for a cue itself. A telephone removes the pitch's fundamental
# and the highs, where both kinds of cue live. A room changes neither who is speaking nor what is behind them.
_SPARED_BY_CUE = {"voice": {"room", "noise"}, "background": {"speed", "pitch", "room"}, None: {"room"}}
_BOUNDS = {
    "speed": (0.25, 4.0),
    "pitch_semitones": (-12.0, 12.0),
    "formant_ratio": (0.5, 2.0),
    "rt60_seconds": (0.05, 10.0),
    "direct_to_reverb_db": (-30.0, 60.0),
    "snr_db": (-30.0, 100.0),
    "babble_snr_db": (-30.0, 100.0),
}


@dataclass(frozen=True)
class AcousticRanges:
    """The (lowest, highest) value of each setting, drawn uniformly. The defaults leave speech easy to understand."""

    speed: tuple[float, float] = (0.8, 1.25)
    pitch_semitones: tuple[float, float] = (-3.0, 3.0)
    formant_ratio: tuple[float, float] = (0.9, 1.1)
    rt60_seconds: tuple[float, float] = (0.2, 0.8)
    direct_to_reverb_db: tuple[float, float] = (0.0, 10.0)
    snr_db: tuple[float, float] = (5.0, 20.0)
    babble_snr_db: tuple[float, float] = (10.0, 20.0)

    def __post_init__(self) -> None:
        for name, (least, most) in _BOUNDS.items():
            value = getattr(self, name)
            if not isinstance(value, tuple | list) or len(value) != 2 or not least <= value[0] <= value[1] <= most:
                raise ValueError(f"`{name}` must be (lowest, highest) within {least:g} to {most:g}, not {value!r}.")
            object.__setattr__(self, name, (float(value[0]), float(value[1])))

    @classmethod
    def hard(cls) -> "AcousticRanges":
        """Louder noise and more varied voices. A model soon masters the default views, and learns more from these."""
        voice = {"speed": (0.75, 1.45), "pitch_semitones": (-4.0, 4.0), "formant_ratio": (0.85, 1.18)}
        return cls(**voice, snr_db=(-5.0, 8.0), babble_snr_db=(3.0, 12.0))


@dataclass(frozen=True)
class AcousticParams:
    """One rendering. The defaults change nothing, and `AcousticParams(**json.loads(...))` reads back `asdict`.

    Attributes:
        speed: 1.25 says the same in 80% of the time, at the same pitch.
        pitch_semitones: moves the pitch and leaves the formants.
        formant_ratio: moves the formants and leaves the pitch; above 1, the speaker sounds smaller.
        rt60_seconds: the time a simulated room takes to fall by 60 dB.
        direct_to_reverb_db: the simulated room's direct sound over its reverberation; lower is further away.
        room_file: a recorded impulse response, in place of the simulated room.
        noise: `white`, `pink`, `brown`, `recorded` or `babble`.
        noise_files: the recorded noise, or babble's talkers. Without them, babble is made from the clip reversed.
        snr_db: the power of the speech over that of the noise, across the whole clip, as heard in the result.
        telephone: a 300 to 3,400 Hz channel with 8-bit mu-law samples.
        seed: for the room's reflections and the noise.
    """

    speed: float = 1.0
    pitch_semitones: float = 0.0
    formant_ratio: float = 1.0
    rt60_seconds: float | None = None
    direct_to_reverb_db: float = 5.0
    room_file: str | None = None
    noise: str | None = None
    noise_files: tuple[str, ...] = ()
    snr_db: float | None = None
    telephone: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "noise_files", tuple(self.noise_files or ()))
        for name, (least, most) in _BOUNDS.items():
            value = getattr(self, name, None)
            if value is not None and not least <= value <= most:
                raise ValueError(f"`{name}` must be within {least:g} to {most:g}, not {value!r}.")
        if self.noise not in (None, *NOISE_SLOPES, "recorded", "babble"):
            raise ValueError(f"`noise` must be one of {[*NOISE_SLOPES, 'recorded', 'babble']}, not {self.noise!r}.")
        if (self.noise is None) != (self.snr_db is None) or (self.noise == "recorded" and not self.noise_files):
            raise ValueError("Give `noise` and `snr_db` together, and `noise_files` for recorded noise.")


def parse_effects(condition: str) -> tuple[str, ...]:
    """The effects in a name such as `room+noise`, in the order of `EFFECTS`. `voice` stands for `speed+pitch`."""
    names = {name.strip() for name in condition.replace("voice", "speed+pitch").split("+")}
    if not names <= set(EFFECTS):
        raise ValueError(f"Unknown condition {condition!r}. Join any of {['voice', *EFFECTS]} with '+'.")
    if {"noise", "babble"} <= names:
        raise ValueError(f"The condition {condition!r} has both noise and babble. Give each a view of its own.")
    return tuple(effect for effect in EFFECTS if effect in names)


def spare_cue(effects: Collection[str], carrier: str | None = None) -> tuple[str, ...]:
    """The effects that leave a cue intact. It is carried by the `voice` or the `background`; None means either."""
    if carrier not in _SPARED_BY_CUE:
        raise ValueError(f"A cue is carried by the 'voice' or the 'background', not {carrier!r}.")
    return tuple(effect for effect in effects if effect in _SPARED_BY_CUE[carrier])


def draw_acoustics(
    rng: np.random.Generator,
    ranges: AcousticRanges | None = None,
    *,
    effects: Collection[str] | None = None,
    allowed: Collection[str] = EFFECTS,
    seconds: float | None = None,
    max_seconds: float | None = 30.0,
    noises: Sequence[str] = (),
    rooms: Sequence[str] = (),
    talkers: Sequence[str] = (),
) -> AcousticParams:
    """Draw one rendering.

    Args:
        effects: exactly which of `EFFECTS` to apply. By default, a random choice of at least one.
        allowed: no other effect is applied. For a row with a cue, pass `spare_cue(EFFECTS)`.
        seconds: the clip's duration. With it, the speed keeps the clip within `MIN_SECONDS` and `max_seconds`.
        noises, rooms, talkers: files of noise, impulse responses and speech, used in place of generated ones.
    """
    ranges = ranges or AcousticRanges()
    if unknown := {*(effects or ()), *allowed} - set(EFFECTS):
        raise ValueError(f"Unknown effects {sorted(unknown)}. Choose from {list(EFFECTS)}.")
    if effects is None:
        effects = []
        while allowed and not effects:
            effects = [effect for effect in EFFECTS if effect in allowed and rng.random() < _CHANCES[effect]]
    effects = set(effects) & set(allowed)

    def draw(name: str) -> float:
        low, high = getattr(ranges, name)
        return min(max(round(rng.uniform(low, high), 3), low), high)

    def pick(options: Sequence[str], count: int = 1) -> tuple[str, ...]:
        return tuple(options[i] for i in rng.choice(len(options), min(count, len(options)), replace=False))

    drawn: dict[str, Any] = {"seed": int(rng.integers(2**31)), "telephone": "telephone" in effects}
    if "speed" in effects:
        drawn["speed"] = _limit_speed(draw("speed"), seconds, max_seconds)
    if "pitch" in effects:
        drawn |= {name: draw(name) for name in ("pitch_semitones", "formant_ratio")}
    if "room" in effects and rooms:
        drawn["room_file"] = pick(rooms)[0]
    elif "room" in effects:
        drawn |= {name: draw(name) for name in ("rt60_seconds", "direct_to_reverb_db")}
    if "noise" in effects and noises:
        drawn |= {"noise": "recorded", "noise_files": pick(noises), "snr_db": draw("snr_db")}
    elif "noise" in effects:
        drawn |= {"noise": pick(list(NOISE_SLOPES))[0], "snr_db": draw("snr_db")}
    elif "babble" in effects:
        drawn |= {"noise": "babble", "noise_files": pick(talkers, BABBLE_TALKERS), "snr_db": draw("babble_snr_db")}
    return AcousticParams(**drawn)


def _limit_speed(speed: float, seconds: float | None, max_seconds: float | None) -> float:
    """A clip that is outside the limits already is not moved further out."""
    if seconds is None:
        return speed
    slowest = 0.0 if max_seconds is None else min(1.0, seconds / max_seconds)
    return min(max(speed, slowest), max(1.0, seconds / MIN_SECONDS))
