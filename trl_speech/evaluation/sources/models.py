"""Where replies come from: a speech model, a server or a function."""

import base64
import io
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import soundfile

from ...connection import MODEL_KEY
from ...data.clips import Clip, clip_seconds, load_audio
from ...data.rows import SpeechPrompt
from ...judge import Judge, JudgeError, Judgement, Messages
from ...judge.local import model_name
from .fingerprints import conceal_identity, hash_model


@dataclass(frozen=True)
class Decoding:
    max_completion_length: int = 256
    temperature: float = 0.0
    seed: int = 0


@dataclass(frozen=True)
class Outcome:
    """A reply, or why there is none. `heard` is a cascade's transcript."""

    reply: str | None = None
    error: str | None = None
    truncated: bool = False
    heard: str | None = None

    @classmethod
    def of(cls, reply: Judgement) -> "Outcome":
        return cls(error=reply.error) if reply.error else cls(reply.text, truncated=reply.truncated)


class Source(ABC):
    """Something that answers prompts. `name` is for people; `identity` decides whether a run may be resumed."""

    name: str

    def identity(self) -> Any:
        """Equal only for sources that would give the same replies. What cannot be identified equals nothing."""
        return f"{self.name}, which cannot be identified ({uuid.uuid4().hex[:8]})"

    def check(self, prompt: SpeechPrompt) -> None:
        """Raise now what this prompt's audio would raise later."""
        try:
            for clip in prompt.clips:
                clip_seconds(clip)
        except ValueError as error:
            raise ValueError(f"{prompt.label}: {error}") from error

    @abstractmethod
    def answer(self, prompts: Sequence[SpeechPrompt], decoding: Decoding) -> list[Outcome]: ...


class LocalModel(Source):
    """A checkpoint, an adapter or a loaded model, on the shared audio path. The arguments are `Responder`'s."""

    def __init__(self, model: Any, processor: Any = None, **options: Any) -> None:
        from ...engine.responder import Responder  # torch takes seconds to import, and the other sources need none

        self.responder = Responder(model, processor, **options)
        # The other options show in the weights.
        self._options = {name: options.get(name) or None for name in ("truncate_audio", "chat_template_kwargs")}
        self.name = model_name(model)

    def identity(self) -> Any:
        return {"weights": hash_model(self.responder.model, self.responder.family.processor), **self._options}

    def check(self, prompt: SpeechPrompt) -> None:
        self.responder.check(prompt)

    def answer(self, prompts: Sequence[SpeechPrompt], decoding: Decoding) -> list[Outcome]:
        with seeded(decoding):
            replies = self.responder.reply(prompts, decoding.max_completion_length, decoding.temperature)
        return [Outcome(reply.text, truncated=reply.truncated) for reply in replies]


@contextmanager
def seeded(decoding: Decoding) -> Iterator[None]:
    """Sample from the seed, and leave the caller's random state as it was: it may be in the middle of training."""
    import torch

    with torch.random.fork_rng(enabled=decoding.temperature > 0):
        if decoding.temperature > 0:
            torch.manual_seed(decoding.seed)
        yield


def _audio_part(clip: Clip) -> dict[str, Any]:
    samples, file = load_audio(clip, 16000), io.BytesIO()
    soundfile.write(file, samples / max(1.0, float(np.abs(samples).max())), 16000, format="WAV", subtype="PCM_16")
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(file.getvalue()).decode(), "format": "wav"}}


def openai_messages(prompt: SpeechPrompt) -> Messages:
    clips, messages = iter(prompt.clips), []
    for message in prompt.messages:
        parts = [_audio_part(next(clips)) if part["type"] == "audio" else part for part in message["content"]]
        plain = all(part["type"] == "text" for part in parts)  # some servers take a list only from the user
        messages.append({"role": message["role"], "content": "".join(p["text"] for p in parts) if plain else parts})
    return messages


class Endpoint(Source):
    """A model behind an OpenAI-compatible server. Each clip is sent whole, as a 16 kHz WAV `input_audio` part.

    The key is read from the variable `api_key_env`, so the judge's key never goes to this server. `options` are those
    of `Judge`, such as `timeout_s`, `max_concurrency` and `extra_body`.
    """

    def __init__(self, base_url: str, model: str, *, api_key_env: str = MODEL_KEY, **options: Any) -> None:
        if not model:
            raise ValueError("Name the model beside its server's URL: Endpoint(base_url, model).")
        self._client = Judge(base_url, model, api_key_env=api_key_env, **{"timeout_s": 300.0, **options})
        self.name = model

    def identity(self) -> Any:
        client = self._client
        return conceal_identity(
            {"server": client.name, "extra_body": client.extra_body, "max_tokens": client.max_tokens}
        )

    def answer(self, prompts: Sequence[SpeechPrompt], decoding: Decoding) -> list[Outcome]:
        try:
            replies = self._client.ask(
                [openai_messages(prompt) for prompt in prompts],
                max_tokens=decoding.max_completion_length,
                temperature=decoding.temperature,
                seed=decoding.seed if decoding.temperature > 0 else None,
            )
        except JudgeError as error:
            raise RuntimeError(str(error).replace("The judge", "The model", 1)) from None
        return [Outcome.of(reply) for reply in replies]


class Function(Source):
    """A function from a `SpeechPrompt` to its reply. Returning None counts as a failure."""

    def __init__(self, function: Callable[[SpeechPrompt], str | None]) -> None:
        self._function = function
        self.name = getattr(function, "__name__", type(function).__name__)

    def answer(self, prompts: Sequence[SpeechPrompt], decoding: Decoding) -> list[Outcome]:
        replies = [self._function(prompt) for prompt in prompts]
        if wrong := [reply for reply in replies if not isinstance(reply, str | None)]:
            raise TypeError(f"{self.name} must return its reply as a string, not {type(wrong[0]).__name__}.")
        return [Outcome(reply, "the function gave no reply" if reply is None else None) for reply in replies]


def as_source(model: Any, processor: Any = None) -> Source:
    """A checkpoint, a loaded model or a function as a source of replies."""
    if isinstance(model, Source):
        return model
    if isinstance(model, str | os.PathLike) and "://" in os.fspath(model):
        raise ValueError("To evaluate a server, pass Endpoint(base_url, model), or --model_base_url.")
    if isinstance(model, str | os.PathLike) or hasattr(model, "state_dict"):
        return LocalModel(model, processor)
    if not callable(model):
        raise TypeError(f"A {type(model).__name__} gives no replies. Give a checkpoint, a model or a function.")
    return Function(model)
