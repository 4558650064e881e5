"""What the engine needs to know about a family of speech models."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers import AutoProcessor

from ..data.rows import SpeechPrompt
from .chat import Chat
from .head import LogitScaling


@dataclass(frozen=True, eq=False)
class Features:
    """One clip, ready for the encoder."""

    values: Tensor  # (mel bins, frames), perhaps with some of the extractor's padding
    frames: int  # how many of them are sound


class Family:
    """The adapter for one family. Defining a subclass is all it takes to add one.

    `backbone`, below, is the model's `.model`: it holds the audio encoder, the projector and the decoder.

    Attributes:
        slow_path: why this model runs on the stock forward and `generate`. None while the engine runs it.
    """

    model_types: ClassVar[tuple[str, ...]] = ()
    """The values of `config.model_type` that this family reads."""
    architecture: str
    """The transformers class that holds the backbone and the LM head."""
    encoders: tuple[str, ...] = ("audio_tower",)
    projector: tuple[str, ...] = ("multi_modal_projector",)
    decoder_parts: ClassVar[tuple[str, ...]] = ("language_model",)
    """These three name modules under the backbone."""
    max_seconds: float
    """The longest clip that the model hears whole."""
    max_seconds_sharded = math.inf
    """The same under ZeRO-3 and FSDP, where a longer clip would call the encoder more often than other processes do."""
    min_samples: int = 321
    """The shortest clip that gives a token."""
    encoder_trains = True
    """False where no gradient reaches the encoder."""
    projects_each_clip: ClassVar[bool] = False
    """Whether `embed_audio` calls the projector once for each clip, and not once for all."""
    shipped_adapter: ClassVar[str | None] = None
    """The subfolder, perhaps "", in which a checkpoint may ship a LoRA without which it does not hear."""
    chat_class: ClassVar[type[Chat]] = Chat
    logit_scaling = LogitScaling()
    vllm_max_clips: ClassVar[int] = 999
    """The most clips that vLLM takes in one prompt."""

    def __init__(self, config: Any, processor: Any, template_kwargs: dict[str, Any] | None = None) -> None:
        self.config = config
        self.processor = processor
        # A saved tokenizer keeps how its last text was padded and cut, and a processor would do the same to the audio.
        for setting in ("max_length", "pad_to_multiple_of", "padding", "truncation"):
            processor.tokenizer.init_kwargs.pop(setting, None)
        self.extractor = getattr(processor, "feature_extractor", None) or processor.audio_processor
        self.sampling_rate: int = self.extractor.sampling_rate
        self.chat = self.chat_class(processor, placeholder_id(config), template_kwargs)
        self.slow_path: str | None = None

    @classmethod
    def reads(cls, config: Any) -> bool:
        return config.model_type in cls.model_types

    @classmethod
    def model_class(cls, config: Any = None) -> Any:
        return getattr(transformers, cls.architecture)

    @classmethod
    def load_processor(cls, path: str, **kwargs: Any) -> Any:
        return AutoProcessor.from_pretrained(path, **kwargs)

    @classmethod
    def for_model(cls, model: Any, processor: Any, template_kwargs: dict[str, Any] | None) -> "Family":
        return cls(model.config, processor, template_kwargs)

    @property
    def context_tokens(self) -> int:
        """The longest sequence. Past its first length, LongRoPE would score a reply by the longest in its batch."""
        text = self.config.get_text_config()
        rope = getattr(text, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return rope["original_max_position_embeddings"]
        return getattr(text, "max_position_embeddings", None) or 2**31

    def heard_samples(self, num_samples: int) -> int:
        """How much of a clip of this length the model would hear."""
        return min(num_samples, int(self.max_seconds * self.sampling_rate))

    def checked_samples(self, num_samples: int) -> int:
        """The length, no longer than this one, by which to check quickly that a clip fits the context."""
        return num_samples

    def expand(self, prompt: SpeechPrompt, ids: list[int], lengths: Sequence[int]) -> list[int]:
        """The prompt's `ids`, with each placeholder written out for a clip of so many samples."""
        counts, expanded = map(self.num_tokens, lengths), list[int]()
        for token in ids:
            expanded += [token] * (next(counts) if token == self.chat.placeholder_id else 1)
        return expanded

    def stock_inputs(self, prompt: SpeechPrompt, clips: Sequence[np.ndarray]) -> dict[str, Any]:
        """What the stock forward takes for a prompt with audio, as a batch of one."""
        return self.chat.through_processor(prompt, lambda text: self.process(text, clips))

    def process(self, text: str, clips: Sequence[np.ndarray], **options: Any) -> dict[str, Any]:
        """The stock processor's output, as its `apply_chat_template` would call it."""
        bos = self.processor.tokenizer.bos_token
        options |= {"add_special_tokens": False} if bos and text.startswith(bos) else {}
        # With no padding, the tokenizer that we save has none for stock code to apply to the audio.
        options |= {"sampling_rate": self.sampling_rate, "return_tensors": "pt", "text_kwargs": {"padding": False}}
        with torch.autocast("cpu", enabled=False):
            return dict(self.processor(text=[text], audio=list(clips), **options))

    def num_tokens(self, num_samples: int) -> int:
        """How many placeholders a clip of this length takes."""
        raise NotImplementedError

    def features(self, samples: np.ndarray) -> Features:
        """The encoder's input for one clip. It must not depend on any other clip."""
        raise NotImplementedError

    def encode(self, backbone: Any, clips: Sequence[Features]) -> Sequence[Tensor]:
        """Each clip's (tokens, width) states before the projector.

        Sharded training needs the same module calls on every process, so they must not depend on the clips.
        """
        raise NotImplementedError

    def project(self, backbone: Any, states: Tensor) -> Tensor:
        """Encoder states as embeddings of the language model."""
        return backbone.multi_modal_projector(states)

    def embed_audio(self, backbone: Any, states: Sequence[Any]) -> Tensor:
        """The embeddings, end to end, of what `encode` gave for some clips."""
        return self.project(backbone, torch.cat(list(states)))

    def embed(self, backbone: Any, ids: Tensor) -> dict[str, Tensor]:
        """The decoder's inputs for (1, tokens) ids: `inputs_embeds`, and any others that depend on the ids."""
        return {"inputs_embeds": self.decoder(backbone).get_input_embeddings()(ids)}

    def decoder(self, backbone: Any) -> Any:
        return backbone.language_model

    def batches(self, clips: Sequence[Features]) -> list[list[int]]:
        """The indices of the clips that may share a call to `encode`, with ten minutes of sound at most in each."""
        batches: list[list[int]] = []
        for index in sorted(range(len(clips)), key=lambda i: -clips[i].frames):
            if not batches or (len(batches[-1]) + 1) * clips[batches[-1][0]].frames > 60_000:
                batches.append([])
            batches[-1].append(index)
        return batches

    def media_token_ids(self) -> list[int]:
        """Placeholders and their brackets. A reply never has one, since nothing would stand behind it."""
        kinds = ("audio", "audio_bos", "audio_eos", "image", "video", "vision_bos", "vision_eos")
        vocabulary = self.processor.tokenizer.get_added_vocab()
        ids = [vocabulary.get(getattr(self.processor, f"{kind}_token", None)) for kind in kinds]
        ids += [getattr(self.config, f"{kind}_token_id", None) for kind in ("audio", "audio_start", "image", "video")]
        return sorted({i for i in ids if i is not None and i < self.config.get_text_config().vocab_size})

    def vllm_obstacle(self) -> str | None:
        """Why vLLM could not sample for this model, and the remedy. None if it can."""
        return None

    def vllm_samples(self, samples: np.ndarray) -> np.ndarray:
        """What to send vLLM, so that it hears what `features` does."""
        return samples

    def projector_modules(self, backbone: nn.Module) -> list[nn.Module]:
        return [backbone.get_submodule(name) for name in self.projector]

    def encoder_modules(self, backbone: nn.Module) -> list[nn.Module]:
        return [backbone.get_submodule(name) for name in self.encoders]

    def encoder_parameters(self, backbone: Any) -> dict[str, nn.Parameter]:
        """The encoder's parameters by name, less the projector's where it sits inside the encoder."""
        projector = tuple(f"{name}." for name in self.projector)
        named = (pair for name in self.encoders for pair in backbone.get_submodule(name).named_parameters(name))
        return {name: parameter for name, parameter in named if not name.startswith(projector)}

    def trimmed_features(self, samples: np.ndarray) -> Features:
        """A Whisper extractor's features with three frames of its padding, in place of 30 seconds or more.

        The frames that hold sound, and the two after them, are the same as with all the padding.
        """
        hop = self.extractor.hop_length
        frames = -(-len(samples) // hop)
        padded = np.zeros(min((frames + 3) * hop, self.extractor.n_samples), dtype=np.float32)
        padded[: len(samples)] = samples
        return Features(self.log_mel(padded), frames)

    def log_mel(self, samples: np.ndarray) -> Tensor:
        """The extractor's (mel bins, frames) for exactly these samples."""
        options = {"padding": False, "truncation": False, "return_attention_mask": False, "return_tensors": "pt"}
        return self.extractor(samples, sampling_rate=self.sampling_rate, **options)["input_features"][0]


def pooled_frames(frames: int) -> int:
    """What a Whisper encoder's strided convolution, and then pooling by two, leave of these mel frames."""
    return (frames + 1) // 2 // 2


def placeholder_id(config: Any) -> Any:
    """The token that stands for audio. None if the config names none."""
    found = getattr(config, "audio_token_id", None)
    return getattr(getattr(config, "audio_config", None), "audio_token_id", None) if found is None else found


def on_device(inputs: dict[str, Any], family: Family, backbone: Any) -> dict[str, Any]:
    """A processor's output on the backbone's device, with its features in the dtype of the part that takes them."""
    parts = [*family.encoder_modules(backbone), *family.projector_modules(backbone), backbone]
    dtype = next(weight.dtype for part in parts for weight in part.parameters() if weight.is_floating_point())
    device = next(backbone.get_input_embeddings().parameters()).device
    return {
        name: value.to(device, dtype if value.is_floating_point() else None) if isinstance(value, Tensor) else value
        for name, value in inputs.items()
    }


def backbone_of(model: Any) -> Any:
    """The module that holds the parts of a model that has no PEFT wrapper."""
    return getattr(model, "model", model)
