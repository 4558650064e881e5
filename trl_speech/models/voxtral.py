"""Voxtral: a Whisper encoder on whole 30-second windows, and Mistral's own tokenizer."""

import base64
import io
import json
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise, repeat
from typing import Any, ClassVar

import numpy as np
import soundfile
import torch
import transformers
from torch import Tensor

from ..data.rows import Message, SpeechPrompt
from ..extras import require
from .chat import Chat
from .family import Family, Features


def _audio_part(samples: np.ndarray, sampling_rate: int) -> dict[str, str]:
    wav = io.BytesIO()
    soundfile.write(wav, samples, sampling_rate, format="WAV", subtype="FLOAT")
    return {"type": "audio", "base64": base64.b64encode(wav.getvalue()).decode()}


class MistralChat(Chat):
    """Prompts through mistral-common, which has no template and never reads a control token out of text."""

    def __init__(self, processor: Any, placeholder_id: int, template_kwargs: dict[str, Any] | None = None) -> None:
        if template_kwargs:
            raise ValueError("Voxtral has no chat template, so it takes no `chat_template_kwargs`. Remove them.")
        self.processor = processor
        self.tokenizer = processor.tokenizer
        self.placeholder_id = placeholder_id
        self._refusal = require("mistral_common.exceptions", "voxtral").MistralCommonException
        # mistral-common wants a recording for each audio part. This one stands in for them all.
        self._audio_part = _audio_part(np.zeros(160), processor.feature_extractor.sampling_rate)

    def reply_ids(self, prompt: SpeechPrompt, reply: str) -> list[int]:
        # mistral-common drops the spaces that end a finished turn.
        text = reply.rstrip(" ") if prompt.templated else reply.removesuffix(self.tokenizer.eos_token)
        return self.tokenizer.encode(text, add_special_tokens=False) + self.end_of_turn_ids()

    def end_of_turn_ids(self) -> list[int]:
        return [self.tokenizer.eos_token_id]

    def turns(self, messages: list[Message], audio_parts: Iterator[dict[str, str]]) -> list[Message]:
        return [{**message, "content": _content(message["content"], audio_parts)} for message in messages]

    def _render_ids(self, messages_json: str) -> list[int]:
        turns = self.turns(json.loads(messages_json), repeat(self._audio_part))
        try:
            ids = self.tokenizer.apply_chat_template(turns, return_dict=False)
        except self._refusal as error:
            raise ValueError(f"Voxtral's tokenizer refuses these messages: {error}") from error
        return [token for before, token in pairwise([-1, *ids]) if not before == token == self.placeholder_id]


def _content(parts: list[dict[str, Any]], audio_parts: Iterator[dict[str, str]]) -> str | list[dict[str, Any]]:
    """Adjacent texts as one, since mistral-common would put a blank line between them."""
    content: list[dict[str, Any]] = []
    for kind, run in groupby(parts, lambda part: part["type"]):
        if kind == "text":
            content.append({"type": "text", "text": "".join(part["text"] for part in run)})
        else:
            content += [next(audio_parts) for _ in run]
    return "".join(part["text"] for part in content) if all("text" in part for part in content) else content


class Voxtral(Family):
    model_types: ClassVar[tuple[str, ...]] = ("voxtral",)
    architecture = "VoxtralForConditionalGeneration"
    max_seconds = 2400.0  # nothing cuts a clip: this is the length that the model's report gives
    min_samples = 160
    chat_class = MistralChat
    chat: MistralChat

    @classmethod
    def load_processor(cls, path: str, **kwargs: Any) -> Any:
        require("mistral_common", "voxtral")
        # By name: in an adapter's folder, which has no config.json, `AutoTokenizer` would pick another kind.
        tokenizer = transformers.MistralCommonBackend.from_pretrained(path, **kwargs)
        return transformers.VoxtralProcessor(
            transformers.AutoFeatureExtractor.from_pretrained(path, **kwargs), tokenizer
        )

    def vllm_obstacle(self) -> str | None:
        return (
            "`use_vllm` cannot be used with Voxtral: vLLM loads it under Mistral's own weight names, and TRL sends "
            "those of transformers. Set `use_vllm=False`."
        )

    def stock_inputs(self, prompt: SpeechPrompt, clips: Sequence[np.ndarray]) -> dict[str, Any]:
        """The processor takes audio only as files within the messages."""
        turns = self.chat.turns(prompt.messages, (_audio_part(clip, self.sampling_rate) for clip in clips))
        with torch.autocast("cpu", enabled=False):
            return dict(self.processor.apply_chat_template(turns))

    def num_tokens(self, num_samples: int) -> int:
        return -(-num_samples // self.extractor.n_samples) * self._window_tokens

    def features(self, samples: np.ndarray) -> Features:
        """The padding stays: the encoder attends to it, and the decoder is given its tokens."""
        values = self.log_mel(np.pad(samples, (0, -len(samples) % self.extractor.n_samples)))
        return Features(values, values.shape[1])

    def encode(self, backbone: Any, clips: Sequence[Features]) -> Sequence[Tensor]:
        tower, size = backbone.audio_tower, self.extractor.nb_max_frames
        windows = torch.stack([window for clip in clips for window in clip.values.split(size, dim=1)])
        states = tower(windows.to(next(tower.parameters()).device)).last_hidden_state
        stacked = states.reshape(-1, self.config.audio_config.intermediate_size)
        return stacked.split([clip.frames // size * self._window_tokens for clip in clips])

    def media_token_ids(self) -> list[int]:
        return sorted({self.config.audio_token_id, self.processor.tokenizer.convert_tokens_to_ids("[BEGIN_AUDIO]")})

    @property
    def _window_tokens(self) -> int:
        """Neighbouring states are stacked into one token, up to the projector's width."""
        audio = self.config.audio_config
        return audio.max_source_positions * audio.hidden_size // audio.intermediate_size
