"""The thinkers of Qwen2.5-Omni and Qwen3-Omni: the part that hears and writes, without the talker."""

import json
import sys
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig

from ..data.rows import reply_text
from .chat import Chat
from .family import Family, Features, pooled_frames
from .modes import overriding

SPEAKING_PROMPT = (
    "You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of perceiving auditory and "
    "visual inputs, as well as generating text and speech."
)
"""The only system turn under which Qwen2.5-Omni's talker is made to speak."""


class _Qwen25OmniChat(Chat):
    """Prompts stay the stock template's, so that they match a server's. It says once that those do not suit speech."""

    _has_warned = False

    def _render_ids(self, messages_json: str) -> list[int]:
        if not self._has_warned and reply_text(json.loads(messages_json)[:1]) != SPEAKING_PROMPT:
            self._has_warned = True
            warnings.warn(
                "These prompts do not open with Qwen2.5-Omni's own system prompt, and it speaks only under that one. "
                "For text replies this does not matter. If the model will speak, train and evaluate it with "
                f'--system "{SPEAKING_PROMPT}", or give that to `load_speech_dataset` as `system`.',
                stacklevel=1,
            )
        return super()._render_ids(messages_json)


class _Thinker(Family):
    def vllm_obstacle(self) -> str | None:
        source = self.config.name_or_path
        if hasattr(AutoConfig.from_pretrained(source), "thinker_config"):
            return None
        return (
            f"`use_vllm` needs the full Omni checkpoint, and {source} holds only the thinker. Put it back with "
            "`trl-speech export`, or set `use_vllm=False`."
        )


class Qwen25Omni(_Thinker):
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_5_omni", "qwen2_5_omni_thinker")
    architecture = "Qwen2_5OmniThinkerForConditionalGeneration"
    projector = ("audio_tower.proj",)
    chat_class = _Qwen25OmniChat

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.max_seconds = self.extractor.n_samples / self.sampling_rate  # where the stock processor cuts

    @classmethod
    def load_processor(cls, path: str, **kwargs: Any) -> Any:
        from .omni_processors import Qwen2_5OmniProcessor

        return Qwen2_5OmniProcessor.from_pretrained(path, **kwargs)

    def num_tokens(self, num_samples: int) -> int:
        return pooled_frames(-(-num_samples // self.extractor.hop_length))

    def features(self, samples: np.ndarray) -> Features:
        return self.trimmed_features(samples)

    def encode(self, backbone: Any, clips: Sequence[Features]) -> Sequence[Tensor]:
        states = _tower_states(backbone.audio_tower, clips, proj=nn.Identity())
        return states.split([pooled_frames(clip.frames) for clip in clips])

    def project(self, backbone: Any, states: Tensor) -> Tensor:
        return backbone.audio_tower.proj(states)


class Qwen3Omni(_Thinker):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_omni_moe", "qwen3_omni_moe_thinker")
    architecture = "Qwen3OmniMoeThinkerForConditionalGeneration"
    projector = ("audio_tower.proj1", "audio_tower.proj2")
    max_seconds = 2400.0  # nothing cuts a clip: this is the length that the model's report gives
    min_samples = 201

    @classmethod
    def load_processor(cls, path: str, **kwargs: Any) -> Any:
        from .omni_processors import Qwen3OmniMoeProcessor

        return Qwen3OmniMoeProcessor.from_pretrained(path, **kwargs)

    def num_tokens(self, num_samples: int) -> int:
        return self._tokens(num_samples // self.extractor.hop_length)

    def features(self, samples: np.ndarray) -> Features:
        """Those of the clip alone. The stock processor pads to the longest in the batch, which can add a token."""
        values = self.log_mel(samples)
        return Features(values, values.shape[1])

    def encode(self, backbone: Any, clips: Sequence[Features]) -> Sequence[Tensor]:
        skipped = dict.fromkeys(("proj1", "act", "proj2"), nn.Identity())
        # The tower would call its convolutions once for every `conv_chunksize` chunks. `batches` bounds the memory.
        states = _tower_states(backbone.audio_tower, clips, conv_chunksize=sys.maxsize, **skipped)
        return states.split([self._tokens(clip.frames) for clip in clips])

    def project(self, backbone: Any, states: Tensor) -> Tensor:
        tower = backbone.audio_tower
        return tower.proj2(tower.act(tower.proj1(states)))

    def vllm_samples(self, samples: np.ndarray) -> np.ndarray:
        """transformers drops the last partial frame. vLLM would pad it, which can add a token."""
        hop = self.extractor.hop_length
        return samples[: len(samples) // hop * hop] if len(samples) >= 2 * hop else samples  # one frame is too short

    def batches(self, clips: Sequence[Features]) -> list[list[int]]:
        """The tower pads every chunk to the longest, unmasked. So a clip under one chunk goes only with its equals."""
        groups: dict[tuple[int, int], list[int]] = {}
        for number, batch in enumerate(super().batches(clips)):
            for index in batch:
                groups.setdefault((number, min(clips[index].frames, self._chunk_frames)), []).append(index)
        return list(groups.values())

    @property
    def _chunk_frames(self) -> int:
        return 2 * self.config.audio_config.n_window

    def _tokens(self, frames: int) -> int:
        """Three convolutions halve each chunk, rounding up."""
        chunks, rest = divmod(frames, self._chunk_frames)
        return chunks * -(-self._chunk_frames // 8) + -(-rest // 8)


def _tower_states(tower: Any, clips: Sequence[Features], **overrides: Any) -> Tensor:
    """The tower's own forward on the clips end to end, with some of its attributes replaced for the call."""
    device = next(tower.parameters()).device
    mels = torch.cat([clip.values[:, : clip.frames] for clip in clips], dim=1).to(device)
    lengths = torch.tensor([clip.frames for clip in clips], device=device)
    # An adapter that trains the tower whole puts a wrapper in its place, around a copy.
    inner = next(part for part in tower.modules() if dict(part.named_children()).get("ln_post") is tower.ln_post)
    with overriding(inner, **overrides):
        return tower(mels, feature_lens=lengths).last_hidden_state
