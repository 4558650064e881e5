"""MiMo-Audio's settings, under the authors' names. The defaults are the released sizes."""

from typing import Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig, Qwen2Config

MEL_FRAMES_PER_CODE = 4
PLACEHOLDER = "<|empty|>"


class MiMoAudioTokenizerConfig(PreTrainedConfig):
    """The half of the audio tokenizer that turns sound into codes."""

    model_type = "mimo_audio_tokenizer"

    sampling_rate: int = 24000
    nfft: int = 960
    window_size: int = 960
    hop_length: int = 240
    n_mels: int = 128
    fmin: float = 0
    fmax: float | None = None
    max_audio_seconds: int = 1800
    d_model: int = 1280
    encoder_layers: int = 32
    encoder_attention_heads: int = 20
    encoder_ffn_dim: int = 5120
    encoder_skip_layer_id: int | None = 3
    rope_theta: float = 10000
    codebook_size: list[int] | tuple[int, ...] = (1024, 1024, *[128] * 18)


class MiMoAudioConfig(PreTrainedConfig):
    """The audio tokenizer, the patch encoder and the Qwen2 decoder.

    Attributes:
        speech_vocab_sizes: the size of the embedding table for each codebook that the model hears.
        audio_tokenizer, full_checkpoint: where the two released checkpoints were, for export.
    """

    model_type = "mimo_audio"
    sub_configs: ClassVar[dict[str, Any]] = {"text_config": Qwen2Config, "audio_config": MiMoAudioTokenizerConfig}

    text_config: Any = None
    audio_config: Any = None
    audio_token_id: int = 151667
    speech_vocab_sizes: list[int] | tuple[int, ...] = (1025, 1025, *[129] * 6)
    group_size: int = 4
    input_local_dim: int = 1024
    input_local_layers: int = 6
    local_attn_heads: int = 64
    input_full_attention: bool = True
    audio_tokenizer: str | None = None
    full_checkpoint: str | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        for name, kind in self.sub_configs.items():
            if not isinstance(given := getattr(self, name), PreTrainedConfig):
                setattr(self, name, kind(**(given or {})))
        super().__post_init__(**kwargs)

    def patch_config(self) -> Qwen2Config:
        """The patch encoder's layers. They take no dropout, so that a clip always sounds the same to the decoder."""
        return Qwen2Config(
            hidden_size=self.input_local_dim,
            intermediate_size=4 * self.input_local_dim,
            num_hidden_layers=self.input_local_layers,
            num_attention_heads=self.local_attn_heads,
            num_key_value_heads=self.local_attn_heads,
            hidden_act=self.text_config.hidden_act,
            rms_norm_eps=self.text_config.rms_norm_eps,
            attn_implementation="eager",  # a patch is four frames long
        )


AutoConfig.register(MiMoAudioConfig.model_type, MiMoAudioConfig)
