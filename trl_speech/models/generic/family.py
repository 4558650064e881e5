"""The family for a model that has no adapter of its own."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from torch import Tensor

from ...data.rows import SpeechPrompt, reply_text
from ..family import Family, Features, backbone_of, on_device, placeholder_id
from ..head import LogitScaling
from .interception import decoder_inputs, recording, replaying
from .limit import ProcessorLimit
from .processors import load_processor

_MAPPINGS = ("MULTIMODAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM")
_ENCODERS = ("audio_tower", "audio_encoder", "speech_encoder", "audio_tokenizer", "encoder")
_PROJECTORS = ("embed_audio", "audio_projector", "multi_modal_projector", "projector")
_REQUEST = "Listen."
_ONE_CLIP = SpeechPrompt([{"role": "user", "content": [{"type": "audio"}, {"type": "text", "text": _REQUEST}]}])
_REMEMBERED = 4096


@dataclass(frozen=True, eq=False)
class _Processed(Features):
    """`values` are the ids of a short prompt around the clip, and `frames` counts its placeholders."""

    inputs: dict[str, Any]


@dataclass(frozen=True, eq=False)
class _Encoded:
    """A clip, and the output of each call that the model's forward makes to its encoders."""

    clip: _Processed
    outputs: list[Any]

    def __len__(self) -> int:
        return self.clip.frames


class Generic(Family):
    """The stock processor writes out each clip, and the model's own forward embeds it, up to the decoder.

    Each clip goes through both alone, so it never depends on its batch.
    """

    encoders: tuple[str, ...] = _ENCODERS
    projector: tuple[str, ...] = _PROJECTORS
    projects_each_clip = True
    max_seconds = 3600.0  # our cap. Where a processor cuts sooner, `heard_samples` finds it
    forward_options: ClassVar[dict[str, Any]] = {}
    """Keywords that the model's forward is given with a clip."""

    def __init__(self, config: Any, processor: Any, template_kwargs: dict[str, Any] | None = None) -> None:
        if processor.chat_template is None:
            processor.chat_template = processor.tokenizer.chat_template
        if processor.chat_template is None:
            raise ValueError(f"This {config.model_type!r} model has no chat template. Use its instruction-tuned form.")
        super().__init__(config, processor, template_kwargs)
        self.logit_scaling = LogitScaling.of(config)
        self.min_samples = self.sampling_rate // 10
        self.placeholder: str = processor.tokenizer.convert_ids_to_tokens(self.chat.placeholder_id)
        self._limit = ProcessorLimit(self._process_clip, self.sampling_rate)
        self._written: dict[int, str] = {}
        self._ids: dict[str, list[int]] = {}

    @classmethod
    def reads(cls, config: Any) -> bool:
        if cls is not Generic:
            return super().reads(config)
        hears = placeholder_id(config) is not None and getattr(config, "audio_config", True) is not None
        return hears and not config.is_encoder_decoder and cls.model_class(config) is not None

    @classmethod
    def model_class(cls, config: Any = None) -> Any:
        mappings = (getattr(transformers, f"MODEL_FOR_{kind}_MAPPING") for kind in _MAPPINGS)
        return next((mapping[type(config)] for mapping in mappings if type(config) in mapping), None)

    @classmethod
    def load_processor(cls, path: str, **kwargs: Any) -> Any:
        return load_processor(path, **kwargs)

    @classmethod
    def for_model(cls, model: Any, processor: Any, template_kwargs: dict[str, Any] | None) -> Family:
        family = cls(model.config, processor, template_kwargs)
        family.architecture = type(model).__name__
        present = dict(backbone_of(model).named_modules())
        family.encoders = tuple(name for name in cls.encoders if name in present)
        family.projector = tuple(name for name in cls.projector if name in present)
        if cls.projector is _PROJECTORS:  # beside an audio one, a plain "projector" is for images
            family.projector = family.projector[:1]
        family.encoder_trains &= "audio_tokenizer" not in family.encoders  # it gives codes
        return family

    def decoder(self, backbone: Any) -> Any:
        return backbone.get_decoder()

    def heard_samples(self, num_samples: int) -> int:
        return self._limit.heard(super().heard_samples(num_samples))

    def checked_samples(self, num_samples: int) -> int:
        """Each new length costs a call to the processor, so lengths are rounded down to a few dozen."""
        unit = 1 << max(num_samples.bit_length() - 3, 0)
        return max(num_samples // unit * unit, self.min_samples)

    def num_tokens(self, num_samples: int) -> int:
        return self._clip_text(num_samples).count(self.placeholder)

    def expand(self, prompt: SpeechPrompt, ids: list[int], lengths: Sequence[int]) -> list[int]:
        """As text, since what the processor writes for a clip may join the tokens around it."""
        if not self._shows_text and reply_text([m for m in prompt.messages if m["role"] == "user"]):
            warnings.warn(
                f"This {self.config.model_type} model's chat template leaves out the user's text, so it gets only "
                "the audio. Give it any context with --system.",
                stacklevel=1,
            )
        text = self.write_out(self.chat.quoted_text(prompt), lengths)
        if text not in self._ids:
            bos = self.processor.tokenizer.bos_token
            _remember(self._ids, text, self.chat.tokenize(bos + text if self._adds_bos else text))
        return self._ids[text]

    def write_out(self, text: str, lengths: Sequence[int]) -> str:
        """The text, with each placeholder replaced as the processor would for a clip of so many samples."""
        first, *rest = text.split(self.placeholder)
        return first + "".join(self._clip_text(length) + after for length, after in zip(lengths, rest, strict=True))

    def features(self, samples: np.ndarray) -> Features:
        inputs = self._process_clip(samples, return_text_replacement_offsets=True)
        replaced, ids = inputs.pop("text_replacement_offsets", None), inputs["input_ids"]
        if not (count := int((ids == self.chat.placeholder_id).sum())):
            raise ValueError(f"the processor gives no token for a clip of {len(samples)} samples.")
        _remember(self._written, len(samples), replaced[0][0]["replacement"] if replaced else self.placeholder * count)
        return _Processed(ids, count, inputs)

    def process(self, text: str, clips: Sequence[np.ndarray], **options: Any) -> dict[str, Any]:
        return {**super().process(text, clips, **options), **self.forward_options}

    def batches(self, clips: Sequence[Features]) -> list[list[int]]:
        return [[index] for index in range(len(clips))]

    def encode(self, backbone: Any, clips: Sequence[Any]) -> Sequence[Any]:
        (clip,) = clips
        with recording(self.encoder_modules(backbone)) as outputs:
            self.embed_clip(backbone, on_device(clip.inputs, self, backbone))
        return [_Encoded(clip, outputs)]

    def embed_audio(self, backbone: Any, states: Sequence[Any]) -> Tensor:
        """The same forward again, in which the encoders repeat themselves and the projector runs."""
        embedded: dict[_Encoded, Tensor] = {}
        for state in dict.fromkeys(states):
            inputs = on_device(state.clip.inputs, self, backbone)
            with replaying(self.encoder_modules(backbone), state.outputs):
                embeddings = self.embed_clip(backbone, inputs)
            embedded[state] = embeddings[(inputs["input_ids"] == self.chat.placeholder_id).to(embeddings.device)]
        return torch.cat([embedded[state] for state in states])

    def embed_clip(self, backbone: Any, inputs: dict[str, Any]) -> Tensor:
        """The (1, tokens, width) embeddings of a prompt, from the processor's output."""
        return decoder_inputs(backbone, self.decoder(backbone), inputs)["inputs_embeds"]

    def embed(self, backbone: Any, ids: Tensor) -> dict[str, Tensor]:
        # Given any mask of four dimensions, transformers builds none.
        no_mask = torch.empty(0, 0, 0, 0, device=ids.device)
        return decoder_inputs(backbone, self.decoder(backbone), {"input_ids": ids, "attention_mask": no_mask})

    def media_token_ids(self) -> list[int]:
        tokenizer, size = self.processor.tokenizer, self.config.get_text_config().vocab_size
        kinds = ("boa", "eoa", "boi", "eoi", "audio_start", "audio_end", "image_start", "image_end")
        tokens = (getattr(owner, f"{kind}_token", None) for owner in (self.processor, tokenizer) for kind in kinds)
        brackets = map(tokenizer.get_added_vocab().get, tokens)
        ids = {*super().media_token_ids(), self.chat.placeholder_id, *brackets}
        return sorted(index for index in ids if index is not None and index < size)

    def vllm_obstacle(self) -> str | None:
        return (
            f"`use_vllm` cannot be used with {self.config.model_type!r}: how vLLM frames its audio has not been "
            "checked against transformers. Set `use_vllm=False`."
        )

    @cached_property
    def _clip_prompt(self) -> str:
        return self.chat.prompt_text(_ONE_CLIP)

    @property
    def _shows_text(self) -> bool:
        return _REQUEST in self._clip_prompt

    @cached_property
    def _adds_bos(self) -> bool:
        """Whether the processor opens a prompt with a token that the template does not write."""
        tokenizer, ids = self.processor.tokenizer, self._process_clip(_silence(self.sampling_rate))["input_ids"]
        return int(ids[0, 0]) == tokenizer.bos_token_id and not self._clip_prompt.startswith(tokenizer.bos_token)

    def _process_clip(self, samples: np.ndarray, **options: Any) -> dict[str, Any]:
        return self.process(self._clip_prompt, [samples], **options)

    def _clip_text(self, num_samples: int) -> str:
        if num_samples not in self._written:
            self.features(_silence(num_samples))
        return self._written[num_samples]


def _silence(num_samples: int) -> np.ndarray:
    return np.zeros(num_samples, dtype=np.float32)


def _remember(memory: dict[Any, Any], key: Hashable, value: Any) -> None:
    if len(memory) >= _REMEMBERED:
        del memory[next(iter(memory))]
    memory[key] = value
