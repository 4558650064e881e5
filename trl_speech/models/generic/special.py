"""The models that need a little more than the generic family gives."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from ...data.rows import SpeechPrompt
from ..chat import Chat, is_per_token
from ..family import Family
from .family import Generic

_LANGUAGE_TAG = re.compile(r"\s*(language\b[^<\n]{0,60})?<asr_text>")


class _Qwen3AsrChat(Chat):
    """A reply opens with `language English<asr_text>`."""

    def reply_ids(self, prompt: SpeechPrompt, reply: str) -> list[int]:
        # "None" is the model's own word for a language that is not known.
        return super().reply_ids(prompt, reply if _LANGUAGE_TAG.match(reply) else f"language None<asr_text>{reply}")

    def said(self, reply: str) -> str:
        # The processor's own parser also removes repetitions, which a reward must see.
        return reply[tag.end() :] if (tag := _LANGUAGE_TAG.match(reply)) else reply


class Qwen3Asr(Generic):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_asr",)
    chat_class = _Qwen3AsrChat


class _VibeVoiceChat(Chat):
    """The template may leave the model to open its own turn. The reply is then a JSON list of speakers' turns."""

    _OPENING = "<|im_start|>assistant\n"

    def reply_ids(self, prompt: SpeechPrompt, reply: str) -> list[int]:
        opening = [] if self.quoted_text(prompt).endswith(self._OPENING) else self.tokenize(self._OPENING)
        return opening + self.tokenize(f"{self._controls.quote(reply)}<|im_end|>")

    def end_of_turn_ids(self) -> list[int]:
        return self.tokenize("<|im_end|>")

    def said(self, reply: str) -> str:
        text = reply.removeprefix("assistant\n")
        return self.processor.extract_transcription(text) if text.startswith("[{") else text


class VibeVoiceAsr(Generic):
    model_types: ClassVar[tuple[str, ...]] = ("vibevoice_asr",)
    encoders = ("acoustic_tokenizer_encoder", "semantic_tokenizer_encoder")
    encoder_trains = False
    chat_class = _VibeVoiceChat
    forward_options: ClassVar[dict[str, Any]] = {"sample": False}  # else every pass would hear other random noise

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.max_seconds_sharded = self.config.acoustic_tokenizer_chunk_size / self.sampling_rate

    def write_out(self, text: str, lengths: Sequence[int]) -> str:
        for length in lengths:
            text = text.replace(self.processor.audio_duration_token, f"{length / self.sampling_rate:.2f}", 1)
        return super().write_out(text, lengths)


class MusicFlamingo(Generic):
    model_types: ClassVar[tuple[str, ...]] = ("musicflamingo",)

    def process(self, text: str, clips: Sequence[np.ndarray], **options: Any) -> dict[str, Any]:
        """The model fails on a last window that is too short for a token, as in a clip of 30.01 s. Silence fills it."""
        rests = [len(clip) % self.extractor.n_samples or Family.min_samples for clip in clips]
        filled = [np.pad(clip, (0, max(Family.min_samples - rest, 0))) for clip, rest in zip(clips, rests, strict=True)]
        return super().process(text, filled, **options)


class GraniteSpeech(Generic):
    model_types: ClassVar[tuple[str, ...]] = ("granite_speech", "granite_speech_plus")
    shipped_adapter = ""


class Phi4Multimodal(Generic):
    """The backbone is itself the decoder, and the audio enters within its embedding layer."""

    model_types: ClassVar[tuple[str, ...]] = ("phi4_multimodal",)
    encoders = ("embed_tokens_extend.audio_embed.encoder",)
    projector = tuple(f"embed_tokens_extend.audio_embed.{way}_proj_for_speech" for way in ("up", "down"))
    decoder_parts: ClassVar[tuple[str, ...]] = ("embed_tokens", "layers", "norm")
    shipped_adapter = "speech-lora"

    def embed_clip(self, backbone: Any, inputs: dict[str, Any]) -> Tensor:
        ids, audio = inputs["input_ids"], {name: value for name, value in inputs.items() if not is_per_token(name)}
        return backbone.embed_tokens_extend(ids, backbone.embed_tokens(ids), **audio)

    def embed(self, backbone: Any, ids: Tensor) -> dict[str, Tensor]:
        return Family.embed(self, backbone, ids)
