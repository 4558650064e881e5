"""MiMo-Audio for the engine: the audio tokenizer is its encoder, and the patch encoder its projector."""

import json
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from ..chat import Chat
from ..family import Family, Features
from .audio import in_patches
from .config import MiMoAudioConfig
from .model import MiMoAudioForConditionalGeneration
from .processor import MiMoAudioFeatureExtractor, MiMoAudioProcessor, separate_turns


class _MiMoChat(Chat):
    def _render_ids(self, messages_json: str) -> list[int]:
        if self._is_plain(messages := json.loads(messages_json)):
            return super()._render_ids(messages_json)
        pieces = separate_turns(self._render(messages, add_generation_prompt=True))
        return [index for piece in pieces for index in self._controls.tokenize(piece)]


class MiMoAudio(Family):
    model_types: ClassVar[tuple[str, ...]] = (MiMoAudioConfig.model_type,)
    architecture = "MiMoAudioForConditionalGeneration"
    chat_class = _MiMoChat
    encoder_trains = False  # no gradient passes through codes

    def __init__(self, config: Any, processor: Any, template_kwargs: dict[str, Any] | None = None) -> None:
        # A release keeps these with its audio tokenizer, and only the model knows which one was loaded.
        processor.feature_extractor = MiMoAudioFeatureExtractor.of(config)
        processor.codec_path = config.audio_tokenizer
        super().__init__(config, processor, template_kwargs)
        self.max_seconds = config.audio_config.max_audio_seconds
        self.min_samples = self.extractor.n_fft // 2 + 1  # the spectrogram reflects half a window at each end

    @classmethod
    def reads(cls, config: Any) -> bool:
        """The release calls itself a `qwen2`."""
        return super().reads(config) or any(name.startswith("MiMoAudio") for name in config.architectures or ())

    @classmethod
    def model_class(cls, config: Any = None) -> Any:
        return MiMoAudioForConditionalGeneration

    @classmethod
    def load_processor(cls, path: str, **kwargs: Any) -> Any:
        return MiMoAudioProcessor.from_pretrained(path, feature_extractor=MiMoAudioFeatureExtractor(), **kwargs)

    def num_tokens(self, num_samples: int) -> int:
        return self.extractor.num_tokens(num_samples)

    def features(self, samples: np.ndarray) -> Features:
        values = self.extractor.log_mel(samples)
        return Features(values, values.shape[1])

    def batches(self, clips: Sequence[Features]) -> list[list[int]]:
        return [[index] for index in range(len(clips))]

    def encode(self, backbone: Any, clips: Sequence[Features]) -> Sequence[Tensor]:
        """Each clip's codes, as (patches, frames, codebooks)."""
        return [in_patches(backbone.audio_tower(clip.values), self.config.group_size) for clip in clips]

    def vllm_obstacle(self) -> str | None:
        return "`use_vllm` cannot be used with MiMo-Audio: vLLM would load it as a text model. Set `use_vllm=False`."
