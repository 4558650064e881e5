"""A conversation in which any turn may have recordings."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..data.clips import Clip
from ..data.columns import AUDIO_SUFFIXES, SUFFIXES_IN_TEXT
from ..data.rows import Message, SpeechPrompt
from ..evaluation.sources.models import Decoding, LocalModel, Outcome, as_source, seeded
from .run import check_decoding

if TYPE_CHECKING:
    from ..engine.prompts import Prompt
    from ..engine.responder import Responder

# A word as a terminal writes a file that is dropped on it: within quotes, or with a backslash before each space.
_WORD = re.compile(r"""(?<!\w)@?(?:"[^"]+"|'(?:[^']|'\\'')+')(?!\w)|(?:\\.|[^\s。，；：！？（）])+""")
_OPENING, _CLOSING = "([", ".,;:!?)]"


class Conversation:
    """Keeps the turns so far, and has the model answer each new one.

    Args:
        model: As `generate` takes it.
        system: The system turn.
        temperature: 0 is greedy.
    """

    def __init__(
        self,
        model: Any,
        *,
        system: str | None = None,
        processor: Any = None,
        max_completion_length: int = 256,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> None:
        self._decoding = Decoding(max_completion_length, temperature, seed)
        check_decoding(self._decoding)
        self._source, self._system = as_source(model, processor), system
        self.clear()

    def clear(self) -> None:
        """Forget every turn but the system's."""
        self.messages: list[Message] = [_turn("system", self._system)] if self._system else []
        self._clips: tuple[Clip, ...] = ()
        self._read: Prompt | None = None

    def send(self, *parts: str | Clip) -> Outcome:
        """Add a turn, and give the model's `reply` to it. A string is text, and a `Path` or any other clip is audio.

        A turn that raises is not kept, so the conversation can go on without it.
        """
        if not parts:
            raise ValueError("A turn needs some text or a clip.")
        messages = [*self.messages, _turn("user", *parts)]
        added = [part for part in parts if not isinstance(part, str)]
        prompt = SpeechPrompt(messages, (*self._clips, *added), "This turn")
        decoding = replace(self._decoding, seed=self._decoding.seed + len(messages))
        if isinstance(self._source, LocalModel):
            outcome = self._answer_locally(self._source.responder, prompt, decoding)
        else:
            self._source.check(prompt)  # before a file of any size is read
            prompt = replace(prompt, clips=tuple(map(_in_memory, prompt.clips)))
            (outcome,) = self._source.answer([prompt], decoding)
        if outcome.reply is None:
            raise ValueError(f"{self._source.name} gave no reply: {outcome.error}")
        self.messages, self._clips = [*messages, _turn("assistant", outcome.reply)], prompt.clips
        return outcome

    def _answer_locally(self, responder: "Responder", prompt: SpeechPrompt, decoding: Decoding) -> Outcome:
        """Each clip is decoded and encoded only in the turn that brings it."""
        read = responder.read_turn(prompt, self._read, decoding.max_completion_length)
        with seeded(decoding):
            (reply,) = responder.sample([read], decoding.max_completion_length, decoding.temperature)
        self._read = read
        return Outcome(reply.text, truncated=reply.truncated)


def read_turn(line: str) -> list[str | Path]:
    """A typed line as its text and its recordings, in order.

    A word names a recording if it ends as an audio file does, or if it is `@` and the path of any file.
    """
    line = line.strip()
    if line.lower().endswith(AUDIO_SUFFIXES) and os.path.isfile(whole := os.path.expanduser(line)):
        return [Path(whole)]
    return [part for part in _parts(line) if part]


def _parts(line: str) -> Iterator[str | Path]:
    end = 0
    for match in _WORD.finditer(line):
        word = match[0].lstrip(_OPENING)
        start, word = match.end() - len(word), word.rstrip(_CLOSING)
        if (path := _recording(word)) is not None:
            yield line[end:start].strip()
            yield path
            end = start + len(word)
    yield line[end:].strip()


def _recording(word: str) -> Path | None:
    name = word.removeprefix("@")
    if len(name) > 2 and name[0] == name[-1] in "'\"":
        name = name[1:-1].replace("'\\''", "'")
    elif not os.path.isfile(name):  # on Windows, a backslash is part of the path
        name = re.sub(r"\\(.)", r"\1", name)
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path) and (word.startswith("@") or path.suffix.lower() in AUDIO_SUFFIXES):
        return path
    if path.suffix.lower() in SUFFIXES_IN_TEXT:  # as text, it would get a reply about a sound that was never heard
        raise FileNotFoundError(
            f"There is no file {name}. Put quotes around a name that has spaces, or `backticks` around one that is "
            "only text."
        )
    return None


def _turn(role: str, *parts: str | Clip) -> Message:
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "audio"} for part in parts]
    return {"role": role, "content": content}


def _in_memory(clip: Clip) -> Clip:
    """People record each turn over the same file, which must not change what the earlier turns said."""
    return {"path": os.fspath(clip), "bytes": Path(clip).expanduser().read_bytes()} if isinstance(clip, Path) else clip
