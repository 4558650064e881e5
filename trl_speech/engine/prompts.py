"""Rows' prompts as token ids and features, checked against what the model can hear."""

from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..data.clips import Clip, clip_seconds, describe_clip, load_audio
from ..data.rows import SpeechPrompt
from ..models import Family, Features

_HEADERS_KEPT = 32


@dataclass(eq=False)
class Sound:
    """One clip as the model takes it. A frozen encoder leaves its output here, for as long as the batch lives."""

    samples: np.ndarray
    features: Features
    num_tokens: int
    encoded: Any = field(default=None, repr=False)

    @classmethod
    def of(cls, samples: np.ndarray, family: Family) -> "Sound":
        if family.slow_path:  # the stock processor takes the samples with their prompt
            return cls.unread(samples)
        with torch.autocast("cpu", enabled=False):
            return cls(samples, family.features(samples), family.num_tokens(len(samples)))

    @classmethod
    def unread(cls, samples: np.ndarray) -> "Sound":
        return cls(samples, Features(torch.empty(0), 0), 0)


@dataclass(frozen=True, eq=False)
class Prompt:
    """Token ids whose runs of placeholders take `sounds` in order. Work is shared between uses of one object.

    On the slow path, `stock_inputs` is what the model's own forward takes.
    """

    ids: list[int]
    sounds: tuple[Sound, ...]
    source: SpeechPrompt
    stock_inputs: Mapping[str, Any] = field(default_factory=dict, repr=False)


def stock_prompt(source: SpeechPrompt, sounds: tuple[Sound, ...], family: Family) -> Prompt:
    """The prompt as the stock processor makes it."""
    if sounds:
        inputs = family.stock_inputs(source, [sound.samples for sound in sounds])
    else:
        inputs = {"input_ids": torch.tensor([family.chat.prompt_ids(source)])}
    return Prompt(inputs["input_ids"][0].tolist(), sounds, source, inputs)


class PromptReader:
    """Reads prompts for one model, and refuses any whose audio would not reach it whole.

    A prompt must leave room in the model's context for `reply_tokens`.
    """

    def __init__(self, family: Family, truncate_audio: bool = False, reply_tokens: int = 1) -> None:
        self.family = family
        self.truncate_audio = truncate_audio
        self.reply_tokens = reply_tokens
        self.context_tokens = family.context_tokens
        self._headers: dict[int, tuple[Clip, float | None]] = {}
        self._ahead: deque[dict[Hashable, Future[np.ndarray]]] = deque(maxlen=2)

    def seconds(self, clip: Clip) -> float | None:
        """The clip's length by its header. The last few are remembered, since one row is checked in several ways."""
        known = self._headers.get(id(clip)) or (clip, clip_seconds(clip, self.family.sampling_rate))
        if len(self._headers) >= _HEADERS_KEPT:
            self._headers = {}
        self._headers[id(clip)] = known  # holding the clip keeps its id from being reused
        return known[1]

    def check(self, prompt: SpeechPrompt) -> int:
        """Raise what file headers can reveal, and return the prompt's length in tokens as far as they tell."""
        with _naming(prompt):
            lengths = [self._heard_samples(clip, self._declared_samples(clip)) for clip in prompt.clips]
            return self._check_context(self._expand(prompt, [*map(self.family.checked_samples, lengths)]))

    def read(self, prompts: Sequence[SpeechPrompt]) -> list[Prompt]:
        """Decode each prompt's audio. Prompts that are one object give one object."""
        distinct = list(dict.fromkeys(prompts))
        with _decoders() as pool:
            decoded = list(pool.map(self._decode, distinct))
        read = {p: self.with_sounds(p, self._sounds(p, clips)) for p, clips in zip(distinct, decoded, strict=True)}
        return [read[prompt] for prompt in prompts]

    def read_ahead(self, prompts: Sequence[SpeechPrompt]) -> None:
        """Start decoding these prompts' clips in the background, for `read` to find. The last two calls' are kept.

        Nothing else of a prompt is done there, since a tokenizer is not safe for threads.
        """
        clips = {key: clip for prompt in prompts for clip in prompt.clips if (key := _description(clip))}
        pool = _decoders()
        self._ahead.append({key: pool.submit(self._samples, clip) for key, clip in clips.items()})
        pool.shutdown(wait=False)

    def forget_ahead(self) -> None:
        while self._ahead:
            for future in self._ahead.pop().values():
                future.cancel()

    def with_sounds(self, prompt: SpeechPrompt, sounds: tuple[Sound, ...]) -> Prompt:
        """A prompt around clips that are already read."""
        with _naming(prompt):
            ids = self._expand(prompt, [len(sound.samples) for sound in sounds])
            read = stock_prompt(prompt, sounds, self.family) if self.family.slow_path else Prompt(ids, sounds, prompt)
            self._check_context(read.ids)
            return read

    def sound(self, samples: np.ndarray) -> Sound:
        return Sound.of(samples, self.family)

    def _sounds(self, prompt: SpeechPrompt, decoded: list[np.ndarray]) -> tuple[Sound, ...]:
        with _naming(prompt):
            pairs = zip(prompt.clips, decoded, strict=True)
            return tuple(self.sound(samples[: self._heard_samples(clip, len(samples))]) for clip, samples in pairs)

    def _decode(self, prompt: SpeechPrompt) -> list[np.ndarray]:
        clips = []
        with _naming(prompt):
            for clip in prompt.clips:
                key = _description(clip)
                begun = next((futures[key] for futures in self._ahead if key in futures), None)
                clips.append(begun.result() if begun else self._samples(clip))
        return clips

    def _samples(self, clip: Clip) -> np.ndarray:
        """It runs in other threads, so it asks the family nothing that may need the processor."""
        rate, seconds = self.family.sampling_rate, self.family.max_seconds
        self._check_whole(clip, self._declared_samples(clip), int(seconds * rate))  # before an hour is decoded
        return load_audio(clip, rate)

    def _declared_samples(self, clip: Clip) -> int:
        seconds = self.seconds(clip)
        return self.family.min_samples if seconds is None else round(seconds * self.family.sampling_rate)

    def _heard_samples(self, clip: Clip, length: int) -> int:
        rate = self.family.sampling_rate
        if length < self.family.min_samples:
            raise ValueError(
                f"{describe_clip(clip)} lasts {1000 * length / rate:.1f} ms, too short to give the model a token "
                f"(the least is {1000 * self.family.min_samples / rate:.1f} ms). Replace the clip or remove the row."
            )
        self._check_whole(clip, length, heard := self.family.heard_samples(length))
        return heard

    def _check_whole(self, clip: Clip, length: int, limit: int) -> None:
        if length > limit and not self.truncate_audio:
            rate = self.family.sampling_rate
            raise ValueError(
                f"{describe_clip(clip)} lasts {length / rate:.2f} s, and this model hears only {limit / rate:g} s. "
                "Split the clip, or set `truncate_audio=True` to cut it there."
            )

    def _expand(self, prompt: SpeechPrompt, lengths: list[int]) -> list[int]:
        ids, placeholder = self.family.chat.prompt_ids(prompt), self.family.chat.placeholder_id
        if ids.count(placeholder) != len(lengths):
            raise ValueError(
                f"the rendered prompt has {ids.count(placeholder)} audio placeholder(s) for {len(lengths)} clip(s)"
                f"{''.join(' ' + describe_clip(clip) for clip in prompt.clips)}. Mark audio with <audio>, not with the "
                "model's own token, and check that the chat template writes one placeholder for each audio part."
            )
        return self.family.expand(prompt, ids, lengths)

    def _check_context(self, ids: list[int]) -> int:
        if len(ids) + self.reply_tokens > self.context_tokens:
            raise ValueError(
                f"the prompt takes {len(ids)} tokens and its reply up to {self.reply_tokens}, and the model's "
                f"context holds {self.context_tokens}. Shorten the text or the audio, or lower `max_completion_length`."
            )
        return len(ids)


def _decoders() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(8, torch.get_num_threads()))


def _description(clip: Clip) -> Hashable:
    """A key that equal clips share. None for a clip that holds an array."""
    items = tuple(clip.items()) if isinstance(clip, Mapping) else (("", clip),)
    return items if all(isinstance(value, str | bytes | int | float | None) for _, value in items) else None


@contextmanager
def _naming(prompt: SpeechPrompt) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{prompt.label}: {error}") from error
