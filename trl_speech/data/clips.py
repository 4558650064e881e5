"""Turn any form of clip into mono float32 samples. This is the training hot path, so it imports little."""

import base64
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias
from urllib.parse import unquote, urlparse

import numpy as np
import soxr

from .decode import decode, encode_wav, header_seconds
from .decode.encoded import ByteRange, Encoded
from .decode.limits import BadAudio, check_size
from .decode.segment import SEGMENT_KEYS, WHOLE, Segment, read_count, read_number

if TYPE_CHECKING:
    from .recipes import Recipe

# A path or URL, encoded bytes, an array, {"array", "sampling_rate"}, {"bytes", "path"}, a `datasets.Audio` value,
# or one of those dictionaries with an "augment" recipe or any of `PART_KEYS`.
Clip: TypeAlias = Any

_COUNT_KEYS = ("channel", "byte_offset", "byte_length")
PART_KEYS = (*SEGMENT_KEYS, *_COUNT_KEYS)  # what makes a clip a part of a larger recording or file

_TIMEOUT_SECONDS = 60
_MAX_CHANNELS = 32
# Lossy codecs and mixing overshoot 1.0 a little. Far beyond it, the values are integer samples that nobody scaled.
_MAX_PEAK = 64.0


@dataclass(frozen=True)
class _Samples:
    values: np.ndarray  # (frames, channels)
    rate: float

    def cut(self, segment: Segment) -> np.ndarray:
        first, stop = segment.within(len(self.values), self.values.shape[1], self.rate)
        return segment.pick_channel(self.values[first:stop])


def load_audio(clip: Clip, sampling_rate: int = 16000) -> np.ndarray:
    """The whole clip as a mono float32 array at `sampling_rate` Hz. A bare array is taken to be at that rate already.

    Raises a `ValueError` that names the file and the remedy if the clip is missing, corrupt, cut short, empty,
    non-finite or longer than an hour, or is a segment that lies outside its recording.
    """
    with _naming(clip):
        samples, rate = _read(_source(clip, sampling_rate), Segment.of(clip))
        if rate != sampling_rate:
            samples = soxr.resample(samples, rate, sampling_rate)
        check_size(len(samples), 1, sampling_rate)
        recipe = _recipe(clip)
    return recipe.render(samples, sampling_rate, load_audio) if recipe else samples


def clip_seconds(clip: Clip, sampling_rate: int = 16000) -> float | None:
    """The clip's duration from its header alone, or None if only decoding can tell. Raises as `load_audio` does."""
    with _naming(clip):
        segment = Segment.of(clip)
        if _is_remote(_location(clip)):
            return None
        source = _source(clip, sampling_rate)
        if isinstance(source, _Samples):
            seconds: float | None = len(source.cut(segment)) / source.rate
        elif isinstance(source, str) and os.path.isfile(source):
            status = os.stat(source)
            seconds = _file_seconds(source, segment, (status.st_ino, status.st_size, status.st_mtime_ns))
        else:
            seconds = header_seconds(source, segment)
        recipe = _recipe(clip)
    return recipe.rendered_seconds(seconds, sampling_rate) if recipe and seconds else seconds


@lru_cache(maxsize=64)
def _file_seconds(path: str, segment: Segment, stamp: tuple[int, ...]) -> float | None:
    """A row's augmented views share one file. `stamp` keeps an edited file from being stale."""
    return header_seconds(path, segment)


def redraw(clip: Clip, epoch: int) -> Clip:
    """The draw of an augmented clip for this epoch. Epoch 0, and every other kind of clip, comes back unchanged."""
    with _naming(clip):
        recipe = _recipe(clip) if epoch else None
    return {**clip, "augment": replace(recipe, epoch=int(epoch)).to_json()} if recipe and recipe.fresh else clip


def with_segment(clip: Clip, **part: Any) -> dict[str, Any]:
    """Any form of clip as a dictionary with some of `PART_KEYS` added, such as `offset` and `duration`."""
    clip = getattr(clip, "_hf_encoded", clip)
    if not isinstance(clip, Mapping):
        clip = {"path": os.fsdecode(clip)} if isinstance(clip, str | os.PathLike) else pack_clip(clip)
    with _naming(clip):
        own, added = _part(clip), _part(part)
        own_times, times = ({key: keys[key] for key in SEGMENT_KEYS if key in keys} for keys in (own, added))
        if (own_times and times and own_times != times) or any(own.get(key, added[key]) != added[key] for key in added):
            raise BadAudio(f"is a segment already, and its row gives another: {added}. Keep one of the two.")
    return {**clip, **added}


def pack_clip(clip: Clip) -> dict[str, Any]:
    """The clip as `{"path", "bytes", "augment"}` and its `PART_KEYS`, which one Arrow column can hold.

    A bare array is taken as 16 kHz. A segment of audio in memory is cut out, so that the rest is not copied with it.
    """
    recipe = clip.get("augment") if isinstance(clip, Mapping) else None
    with _naming(clip):
        segment = Segment.of(clip)
        if location := _location(clip):
            is_url = "://" in location or location.startswith("data:")
            path = location if is_url else os.path.abspath(os.path.expanduser(location))
            return {"path": path, "bytes": None, "augment": recipe, **_part(clip)}
        source = _source(clip, 16000)
        if not isinstance(source, bytes) or segment != WHOLE:
            samples, rate = _read(source, segment)
            source = encode_wav(samples, round(rate))
    clip = getattr(clip, "_hf_encoded", clip)
    return {"path": clip.get("path") if isinstance(clip, Mapping) else None, "bytes": source, "augment": recipe}


def describe_clip(clip: Clip) -> str:
    """A short name for messages: the clip's path where it has one, and which part of it is meant."""
    details = []
    with suppress(BadAudio):  # the message that this name goes into says what is wrong with them
        if (offset := _part(clip).get("byte_offset")) is not None:
            details.append(f"at byte {offset:,}")
        if segment := str(Segment.of(clip)):
            details.append(segment)
    return _name(clip) + (f" ({', '.join(details)})" if details else "")


def _name(clip: Clip) -> str:
    clip = getattr(clip, "_hf_encoded", clip)
    if isinstance(clip, Mapping):
        key = next((key for key in ("path", "url", "bytes", "array") if clip.get(key) is not None), None)
        return _name(clip[key]) if key else f"<dictionary with keys {list(clip)}>"
    if isinstance(clip, str | os.PathLike):
        name = os.fsdecode(clip)
        return name if len(name) <= 1000 and not name.startswith("data:") else f"{name[:40]}..."
    if isinstance(clip, bytes | bytearray | memoryview):
        return f"<{len(clip):,} encoded bytes>"
    if hasattr(clip, "shape"):
        return f"<array of shape {tuple(clip.shape)}>"
    if isinstance(clip, list | tuple):
        return f"<list of {len(clip):,} values>"
    return f"<{type(clip).__name__}>"


@contextmanager
def _naming(clip: Clip) -> Iterator[None]:
    try:
        yield
    except BadAudio as error:
        raise ValueError(f"The clip {describe_clip(clip)} {error}") from error.__cause__


def _recipe(clip: Clip) -> "Recipe | None":
    if not isinstance(clip, Mapping) or not clip.get("augment"):
        return None
    from .recipes import Recipe  # it imports scipy, which plain clips do without

    return Recipe.from_json(clip["augment"])


def _location(clip: Clip) -> str | None:
    """The path or URL that the audio has to be read from, if it is not in the clip itself."""
    clip = getattr(clip, "_hf_encoded", clip)
    if isinstance(clip, Mapping) and clip.get("array") is None and clip.get("bytes") is None:
        clip = clip.get("path") or clip.get("url")
    return os.fsdecode(clip) if isinstance(clip, str | os.PathLike) else None


def _is_remote(location: str | None) -> bool:
    return location is not None and "://" in location and not location.startswith("file://")


def _part(clip: Clip) -> dict[str, Any]:
    """Those of `PART_KEYS` that the clip has, as numbers."""
    if not isinstance(clip, Mapping):
        return {}
    numbers = {key: (read_count if key in _COUNT_KEYS else read_number)(clip, key) for key in PART_KEYS}
    return {key: number for key, number in numbers.items() if number is not None}


def _read(source: Encoded | _Samples, segment: Segment) -> tuple[np.ndarray, float]:
    """The segment in mono, and the recording's own rate."""
    if not isinstance(source, _Samples):
        values, rate = decode(source, segment)
        return _mono(_as_float(values)), rate
    return _mono(_as_float(source.cut(segment), source.values)), source.rate


def _source(clip: Clip, default_rate: int) -> Encoded | _Samples:
    whole = _whole_source(clip, default_rate)
    if not isinstance(clip, Mapping) or isinstance(whole, _Samples):
        return whole
    offset, length = read_count(clip, "byte_offset"), read_count(clip, "byte_length")
    return whole if offset is None and length is None else ByteRange(whole, offset or 0, length)


def _whole_source(clip: Clip, default_rate: int) -> str | bytes | _Samples:
    if location := _location(clip):
        return _locate(location)
    clip = getattr(clip, "_hf_encoded", clip)  # `datasets` keeps the file beside its torchcodec decoder
    if isinstance(clip, bytes | bytearray | memoryview):
        return bytes(clip)
    if isinstance(clip, Mapping):
        if clip.get("array") is not None:
            return _from_array(clip["array"], clip.get("sampling_rate"))
        if isinstance(clip.get("bytes"), bytes | bytearray | memoryview):
            return bytes(clip["bytes"])
    elif hasattr(clip, "get_all_samples"):
        decoded = clip.get_all_samples()
        return _from_array(decoded.data, decoded.sample_rate)
    elif isinstance(clip, list | tuple) or hasattr(clip, "__array__"):
        return _from_array(clip, default_rate)
    raise BadAudio(
        'holds no audio. Give a path, encoded bytes, an array, {"array", "sampling_rate"} or {"bytes", "path"}.'
    )


def _locate(location: str) -> str | bytes:
    if location.startswith("file://"):
        return unquote(urlparse(location).path)
    try:
        if location.startswith("data:") and ";base64," in location[:100]:
            return base64.b64decode(location.partition(",")[2])
        if _is_remote(location):
            return _fetch(location)
    except (OSError, ValueError, ImportError) as error:
        raise BadAudio(f"could not be fetched ({error!r}). Fix the address, or use a local copy.") from error
    return os.path.expanduser(location)


def _fetch(url: str) -> bytes:
    if url.startswith(("http://", "https://")):  # `datasets` would need aiohttp for these
        from urllib.request import urlopen

        with urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            return response.read()
    # Streamed datasets point at the Hub and into archives; this is the opener that wrote those addresses.
    from datasets.utils.file_utils import xopen

    with xopen(url, "rb") as file:
        return file.read()


def _from_array(array: Any, rate: Any) -> _Samples:
    if hasattr(rate, "item"):
        rate = rate.item()
    if not isinstance(rate, int | float) or not 1000 <= rate <= 1_000_000:
        raise BadAudio(
            f'has the sampling rate {rate!r}. Give it in Hz, as in {{"array": ..., "sampling_rate": 16000}}.'
        )
    if hasattr(array, "detach"):  # a torch tensor: numpy has no bfloat16
        array = (array.float() if array.is_floating_point() else array).detach().cpu()
    try:
        values = np.asarray(array)
    except ValueError:
        values = np.asarray(None)
    if values.dtype.kind not in "fiu" or values.ndim == 0:
        raise BadAudio("is not an array of samples. Put several clips under `audios` or `views`.")
    values = values.reshape(-1, 1) if values.size <= 1 or values.size in values.shape else values.squeeze()
    if values.ndim != 2 or min(values.shape) > _MAX_CHANNELS:
        raise BadAudio("is not a waveform. Give the shape (samples,), (channels, samples) or (samples, channels).")
    if values.shape[1] > values.shape[0] > 0:  # torchaudio puts channels first, and soundfile last
        values = values.T
    return _Samples(values, rate)


def _peak(values: np.ndarray) -> float:
    return max(float(values.max()), -float(values.min()))


def _as_float(values: np.ndarray, whole: np.ndarray | None = None) -> np.ndarray:
    """`whole` is the recording that the values were cut from."""
    if values.dtype.kind == "f":
        peak = _peak(values)
        if not np.isfinite(peak):
            raise BadAudio("has samples that are not finite (NaN or infinity). Export it again, or remove the row.")
        if peak > _MAX_PEAK:
            raise BadAudio(
                f"has float samples as large as {peak:g}. Scale them to [-1, 1] (16-bit values: divide by 32768)."
            )
        return values.astype(np.float32, copy=False)
    bits = 8 * values.itemsize
    if bits > 16 and values.dtype.kind == "i":  # Python lists and Arrow widen 16-bit samples, so the values decide
        bits = 16 if _peak(values if whole is None else whole) <= 2**15 else 32
    scaled = values.astype(np.float32) / np.float32(2 ** (bits - 1))
    return scaled - 1 if values.dtype.kind == "u" else scaled


def _mono(values: np.ndarray) -> np.ndarray:
    channels = values.shape[1]
    if channels == 1:
        return np.require(values[:, 0], requirements=["C", "W"])
    mix = values @ np.full(channels, 1 / channels, dtype=np.float32)
    # A channel wired in opposite phase would cancel the speech.
    energies = np.einsum("tc,tc->c", values, values)
    if mix @ mix < 0.1 * energies.max() / channels**2:
        return np.ascontiguousarray(values[:, energies.argmax()])
    return mix
