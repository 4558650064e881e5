"""MiMo-Audio's log-mel features and prompts."""

import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, BatchFeature, ProcessorMixin, SequenceFeatureExtractor
from transformers.audio_utils import mel_filter_bank
from transformers.utils import cached_file

from ..loading import hub_options
from .config import MEL_FRAMES_PER_CODE, PLACEHOLDER, MiMoAudioConfig
from .released import Release

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'audio' %}<|sosp|><|empty|><|eosp|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{% if not enable_thinking %}{{ '\\n</think>\\n' }}{% endif %}{% endif %}"
)
_OPTIONS = ("sampling_rate", "return_tensors", "padding", "padding_side", "add_special_tokens")  # it adds none
_TURN_OPENING = re.compile(r"(<\|im_start\|>\w+\n)")


class MiMoAudioFeatureExtractor(SequenceFeatureExtractor):
    """The natural logarithm of a magnitude spectrogram's mel bands, not normalised."""

    def __init__(
        self,
        feature_size: int = 128,
        sampling_rate: int = 24000,
        n_fft: int = 960,
        win_length: int = 960,
        hop_length: int = 240,
        fmin: float = 0,
        fmax: float | None = None,
        frames_per_token: int = 16,
        padding_value: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(feature_size, sampling_rate, padding_value, **kwargs)
        self.n_fft, self.win_length, self.hop_length = n_fft, win_length, hop_length
        self.fmin, self.fmax, self.frames_per_token = fmin, fmax, frames_per_token
        self.mel_filters = mel_filter_bank(n_fft // 2 + 1, feature_size, fmin, fmax or sampling_rate / 2, sampling_rate)

    @classmethod
    def of(cls, config: MiMoAudioConfig) -> "MiMoAudioFeatureExtractor":
        audio = config.audio_config
        sizes = audio.n_mels, audio.sampling_rate, audio.nfft, audio.window_size, audio.hop_length
        return cls(*sizes, audio.fmin, audio.fmax, MEL_FRAMES_PER_CODE * config.group_size)

    def num_tokens(self, num_samples: int) -> int:
        return -(-(num_samples // self.hop_length + 1) // self.frames_per_token)

    def log_mel(self, samples: np.ndarray) -> Tensor:
        """One clip's (mel bins, frames)."""
        waveform, window = torch.tensor(np.asarray(samples, dtype=np.float32)), torch.hann_window(self.win_length)
        spectrum = torch.stft(waveform, self.n_fft, self.hop_length, self.win_length, window, return_complex=True)
        with torch.autocast("cpu", enabled=False):
            return (torch.from_numpy(self.mel_filters).float().T @ spectrum.abs()).clamp(min=1e-7).log()

    def __call__(self, audio: Sequence[np.ndarray], sampling_rate: int | None = None) -> dict[str, Tensor]:
        """Each clip's own features, padded to the longest."""
        if sampling_rate not in (None, self.sampling_rate):
            raise ValueError(f"MiMo-Audio hears {self.sampling_rate} Hz, not {sampling_rate}. Resample the audio.")
        clips = [self.log_mel(samples).T for samples in audio]
        masks = [torch.ones(len(clip), dtype=torch.long) for clip in clips]
        return {
            "input_features": pad_sequence(clips, batch_first=True).mT,
            "input_features_mask": pad_sequence(masks, batch_first=True),
        }


class MiMoAudioProcessor(ProcessorMixin):
    """Text and 24 kHz audio as the model's inputs. `enable_thinking=True` has the chat template open `<think>`."""

    def __init__(
        self,
        feature_extractor: Any = None,
        tokenizer: Any = None,
        chat_template: str | None = None,
        codec_path: str | None = None,
    ) -> None:
        self.audio_token, self.audio_bos_token, self.audio_eos_token = PLACEHOLDER, "<|sosp|>", "<|eosp|>"
        self.speech_bos_token, self.speech_eos_token, self.text_eos_token = "<|sostm|>", "<|eostm|>", "<|eot|>"
        self.audio_token_id = tokenizer.convert_tokens_to_ids(PLACEHOLDER)
        # Where the audio tokenizer is. It is saved beside an adapter, which has no config to hold it. transformers
        # would take a name with `tokenizer` in it for a part of the processor.
        self.codec_path = codec_path
        super().__init__(feature_extractor, tokenizer, chat_template=chat_template or CHAT_TEMPLATE)

    @classmethod
    def from_pretrained(
        cls,
        path: str | os.PathLike[str],
        *,
        audio_tokenizer: str | os.PathLike[str] | None = None,
        feature_extractor: Any = None,
        **kwargs: Any,
    ) -> "MiMoAudioProcessor":
        """One that was saved, or a release's. That needs its `audio_tokenizer`, unless given a `feature_extractor`."""
        hub, tokenizer = hub_options(kwargs), AutoTokenizer.from_pretrained(path, **kwargs)
        if cached_file(path, "processor_config.json", _raise_exceptions_for_missing_entries=False, **hub):
            saved, _ = cls.get_processor_dict(path, **hub)
            extractor = feature_extractor or MiMoAudioFeatureExtractor(**saved["feature_extractor"])
            return cls(extractor, tokenizer, saved.get("chat_template"), saved.get("codec_path"))
        if feature_extractor is None:
            feature_extractor = MiMoAudioFeatureExtractor.of(Release.find(path, audio_tokenizer, hub).configs()[0])
        return cls(feature_extractor, tokenizer)

    def __call__(self, text: str | Sequence[str], audio: Any = None, **kwargs: Any) -> BatchFeature:
        """`audio` has a clip for each placeholder in `text`.

        The options are `sampling_rate`, `return_tensors`, `padding` and `padding_side`. As in a stock processor, they
        may also stand in `text_kwargs` and `audio_kwargs`.
        """
        options = {**kwargs.pop("text_kwargs", {}), **kwargs.pop("audio_kwargs", {}), **kwargs}
        if unknown := sorted(name for name, value in options.items() if value and name not in _OPTIONS):
            raise TypeError(f"MiMo-Audio's processor takes no `{unknown[0]}`.")
        texts = [text] if isinstance(text, str) else list(text)
        clips = [] if audio is None else audio if isinstance(audio, list | tuple) else [audio]
        if (wanted := sum(one.count(PLACEHOLDER) for one in texts)) != len(clips):
            raise ValueError(f"The text has {wanted} audio placeholder(s) for {len(clips)} clip(s).")
        counts = (self.feature_extractor.num_tokens(len(clip)) for clip in clips)
        expanded = [re.sub(re.escape(PLACEHOLDER), lambda _: PLACEHOLDER * next(counts), one) for one in texts]
        ids = [
            [index for piece in separate_turns(one) for index in self.tokenizer.encode(piece, add_special_tokens=False)]
            for one in expanded
        ]
        padding = {"padding": options.get("padding", True), "padding_side": options.get("padding_side", "left")}
        inputs = dict(self.tokenizer.pad({"input_ids": ids}, verbose=False, **padding))
        inputs |= self.feature_extractor(clips, options.get("sampling_rate")) if clips else {}
        return BatchFeature(inputs, options.get("return_tensors"))


def separate_turns(prompt: str) -> list[str]:
    """The pieces that the authors tokenise apart, so that no token joins a turn's opening to its text."""
    return _TURN_OPENING.split(prompt)
