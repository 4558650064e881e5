"""MiMo-Audio as a transformers model that hears and writes."""

import os
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel, Qwen2Model
from transformers.modeling_outputs import BaseModelOutputWithPooling, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from ..loading import absolute, hub_options
from .audio import MiMoAudioEncoder, MiMoAudioPatchEncoder, in_patches
from .config import MiMoAudioConfig
from .released import Release, is_released


class MiMoAudioPreTrainedModel(PreTrainedModel):
    config: MiMoAudioConfig
    base_model_prefix = "model"
    input_modalities = ("audio", "text")
    supports_gradient_checkpointing = True
    _no_split_modules: ClassVar[list[str]] = ["MiMoAudioEncoderLayer", "MiMoAudioPatchEncoder"]
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True


class MiMoAudioModel(MiMoAudioPreTrainedModel):
    def __init__(self, config: MiMoAudioConfig) -> None:
        super().__init__(config)
        self.audio_tower = MiMoAudioEncoder(config.audio_config, len(config.speech_vocab_sizes))
        self.multi_modal_projector = MiMoAudioPatchEncoder(config)
        self.language_model = Qwen2Model(config.text_config)
        self.post_init()

    def get_audio_features(self, input_features: Tensor, input_features_mask: Tensor) -> Any:
        """`pooler_output` has an embedding for each placeholder of each (mel bins, frames) clip."""
        clips = [clip[:, mask.bool()] for clip, mask in zip(input_features, input_features_mask, strict=True)]
        patches = torch.cat([in_patches(self.audio_tower(clip), self.config.group_size) for clip in clips])
        return BaseModelOutputWithPooling(last_hidden_state=patches, pooler_output=self.multi_modal_projector(patches))

    def forward(
        self,
        input_ids: Tensor,
        input_features: Tensor | None = None,
        input_features_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        embeddings = self.language_model.get_input_embeddings()(input_ids)
        if input_features is not None and input_features_mask is not None:
            audio = self.get_audio_features(input_features, input_features_mask).pooler_output
            slots = (input_ids == self.config.audio_token_id).to(embeddings.device)
            if slots.sum() != len(audio):
                raise ValueError(f"The audio takes {len(audio)} placeholders, and the text has {int(slots.sum())}.")
            embeddings = embeddings.masked_scatter(slots[..., None], audio.to(embeddings))
        elif input_features is not None:
            raise ValueError("`input_features` needs the `input_features_mask` that the processor gave with it.")
        return self.language_model(inputs_embeds=embeddings, **kwargs)


class MiMoAudioForConditionalGeneration(MiMoAudioPreTrainedModel, GenerationMixin):
    """The audio tokenizer's encoder, the patch encoder and the decoder. What only speaks is not loaded.

    `save_pretrained` writes all three as one checkpoint of this class. `export_model` writes the released layout.
    """

    def __init__(self, config: MiMoAudioConfig) -> None:
        super().__init__(config)
        self.model = MiMoAudioModel(config)
        self.lm_head = nn.Linear(config.text_config.hidden_size, config.text_config.vocab_size, bias=False)
        self.post_init()

    @classmethod
    def from_pretrained(
        cls, path: str | os.PathLike[str], *, audio_tokenizer: str | os.PathLike[str] | None = None, **kwargs: Any
    ) -> Any:
        """A checkpoint in the released layout or in this class's own.

        `audio_tokenizer` is the folder or Hub id of the second checkpoint that the released layout needs. By default
        it is the one in the model's folder, or beside it, or else on the Hub. This class's own layout holds the encoder
        that it was trained with, and there `audio_tokenizer` only says where export will find the rest.
        """
        hub = hub_options(kwargs)
        if not is_released(path, hub):
            moved = {} if audio_tokenizer is None else {"audio_tokenizer": absolute(audio_tokenizer)}
            return super().from_pretrained(path, **moved, **kwargs)
        release = Release.find(path, audio_tokenizer, hub)
        config, generation = release.configs()
        options = {"config": config, "generation_config": generation, **kwargs}
        loaded = super().from_pretrained(None, state_dict=release.weights(len(config.speech_vocab_sizes)), **options)
        model = loaded[0] if kwargs.get("output_loading_info") else loaded
        model.name_or_path = model.config.name_or_path = os.fspath(path)
        return loaded

    def get_audio_features(self, input_features: Tensor, input_features_mask: Tensor) -> Any:
        return self.model.get_audio_features(input_features, input_features_mask)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        input_features: Tensor | None = None,
        input_features_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> Any:
        decoding = {
            "attention_mask": attention_mask,
            "position_ids": position_ids,
            "cache": cache,
            "use_cache": use_cache,
        }
        output = self.model(input_ids, input_features, input_features_mask, **decoding, **kwargs)
        logits = self.lm_head(output.last_hidden_state[:, -logits_to_keep:])
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1], **kwargs)
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            cache=output.cache,
            hidden_states=output.hidden_states,
            attentions=output.attentions,
        )
