"""Models that run on the generic family, with random weights and their stock processors. No downloads.

The chat templates are stand-ins that keep each release's quirks: what they leave out, and which content they take.
"""

import contextlib
import importlib
from types import SimpleNamespace
from unittest import mock

import librosa
import torch
import transformers as t

from tests.tiny import AUDIO, byte_tokenizer
from trl_speech.data.clips import load_audio

WINDOW = 24
GENERIC = ["qwen3_asr", "glmasr", "musicflamingo", "vibevoice_asr", "moss", "omniasr", "granite_speech"]
GENERIC += ["granite_speech_plus", "phi4_multimodal", "gemma3n", "gemma4", "gemma4_unified", "apertus", "muse_spark"]
SLOW = ["nemotron", "nemotron_omni"]

_LAYERS = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_LAYERS |= {"initializer_range": 0.2}
_GENERATION = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def _template(audio):
    parts = f"{{% for p in m.content %}}{{{{ {audio!r} if p.type == 'audio' else p.text }}}}{{% endfor %}}"
    content = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    return "{% for m in messages %}<|im_start|>{{ m.role }}\n" + content + "<|im_end|>\n{% endfor %}" + _GENERATION


def _tokenizer(others=(), **roles):
    roles = {f"{role}_token": token for role, token in roles.items()}
    return byte_tokenizer([*roles.values(), *others], extra_special_tokens=roles)


def _blind(stock_class, *arguments, **options):
    """The stock processor, with settings in the place of the vision parts that need torchvision."""

    class Blind(stock_class):
        def check_argument_for_proper_class(self, name, argument):
            pass

    processor = Blind(*arguments, **options)
    processor.__class__ = stock_class
    return processor


class _Settings(t.utils.PushToHubMixin):
    model_input_names, _auto_class = (), None

    def __init__(self, **settings):
        self.to_dict = settings.copy


def _vision(kind):
    return _Settings(image_processor_type=f"{kind}ImageProcessor"), _Settings(
        video_processor_type=f"{kind}VideoProcessor"
    )


def _decoder(kind, tokenizer, text):
    return {"model_type": kind, "vocab_size": len(tokenizer), "head_dim": 8, **text}


def _whisper():
    return t.WhisperFeatureExtractor(feature_size=128)


def qwen3_asr(text):
    """Its template has a system turn and the audio, and leaves out the user's text and all replies."""
    tokenizer = _tokenizer(audio="<|audio_pad|>", audio_bos="<|audio_start|>", audio_eos="<|audio_end|>")
    tokenizer.add_tokens(["<asr_text>"])
    each = "{% for m in messages if m.content is not string %}{% for p in m.content %}"
    template = (
        f"<|im_start|>system\n{each}{{{{ p.text if m.role == 'system' }}}}{{% endfor %}}{{% endfor %}}<|im_end|>\n"
        f"<|im_start|>user\n{each}{{{{ '<|audio_start|><|audio_pad|><|audio_end|>' if p.type == 'audio' }}}}"
        "{% endfor %}{% endfor %}<|im_end|>\n" + _GENERATION
    )
    config = t.Qwen3ASRConfig(
        audio_config={
            **AUDIO,
            "output_dim": text["hidden_size"],
            "downsample_hidden_size": 4,
            "initializer_range": 0.2,
        },
        text_config=_decoder("qwen3", tokenizer, text),
        audio_token_id=tokenizer.audio_token_id,
        pad_token_id=tokenizer.pad_token_id,
        initializer_range=0.2,
    )
    return t.Qwen3ASRForConditionalGeneration(config), t.Qwen3ASRProcessor(
        t.Qwen3ASRFeatureExtractor(), tokenizer, template
    )


def glmasr(text):
    tokenizer = _tokenizer(["<|pad|>", "<|begin_of_audio|>", "<|end_of_audio|>"])
    template = _template("<|begin_of_audio|><|pad|><|end_of_audio|>")
    processor = t.GlmAsrProcessor(_whisper(), tokenizer, template, max_audio_len=65)
    config = t.GlmAsrConfig(
        audio_config={**_LAYERS, "num_attention_heads": 1, "num_key_value_heads": 1},
        text_config=_decoder("llama", tokenizer, {"num_key_value_heads": 2, **text}),
        audio_token_id=processor.audio_token_id,
    )
    return t.GlmAsrForConditionalGeneration(config), processor


def musicflamingo(text):
    tokenizer = _tokenizer(["<sound>", "<|sound_bos|>", "<|sound_eos|>"])
    processor = t.MusicFlamingoProcessor(_whisper(), tokenizer, _template("<sound>"))
    config = t.MusicFlamingoConfig(
        audio_config={"model_type": "audioflamingo3_encoder", **_LAYERS, "hidden_size": 20, "num_attention_heads": 1},
        text_config=_decoder("qwen2", tokenizer, text),
        audio_token_id=processor.audio_token_id,
    )
    return t.MusicFlamingoForConditionalGeneration(config), processor


def vibevoice_asr(text):
    """Its template writes the clip's length, reads only typed parts, and leaves the model to open its own turn."""
    tokenizer = _tokenizer(["<|box_start|>", "<|object_ref_start|>", "<|object_ref_end|>"])
    clip = "<|object_ref_start|><|box_start|><|object_ref_end|>\nIt lasts <|AUDIO_DURATION|> s. "
    template = (
        "{% for m in messages if m.role == 'user' %}<|im_start|>user\n{% for p in m.content %}"
        f"{{{{ {clip!r} if p.type == 'audio' else p.text }}}}{{% endfor %}}<|im_end|>\n{{% endfor %}}"
    )
    processor = t.VibeVoiceAsrProcessor(t.VibeVoiceAcousticTokenizerFeatureExtractor(), tokenizer, template)
    encoder = {"hidden_size": 8, "num_filters": 2, "downsampling_ratios": [40, 80], "depths": [1, 1, 1]}
    encoder |= {"initializer_range": 0.2, "layer_scale_init_value": 0.1}
    config = t.VibeVoiceAsrConfig(
        acoustic_tokenizer_encoder_config=dict(encoder),
        semantic_tokenizer_encoder_config=dict(encoder),
        text_config=_decoder("qwen2", tokenizer, text),
        audio_token_id=processor.audio_token_id,
    )
    return t.VibeVoiceAsrForConditionalGeneration(config), processor


def moss(text):
    """The processor writes the seconds between a clip's placeholders."""
    tokenizer = _tokenizer(["<|audio_pad|>", "<|audio_start|>", "<|audio_end|>"])
    template = _template("<|audio_start|><|audio_pad|><|audio_end|>")
    processor = t.MossTranscribeDiarizeProcessor(t.MossTranscribeDiarizeFeatureExtractor(), tokenizer, template)
    config = t.MossTranscribeDiarizeConfig(
        audio_config={**_LAYERS, "num_attention_heads": 1},
        text_config=_decoder("qwen3", tokenizer, text),
        audio_token_id=processor.audio_token_id,
    )
    return t.MossTranscribeDiarizeForConditionalGeneration(config), processor


def omniasr(text):
    tokenizer = _tokenizer(["<extra_id_1>"])
    processor = t.OmniASRProcessor(t.OmniASRFeatureExtractor(), tokenizer, _template("<extra_id_1>"))
    audio = {**_LAYERS, "conv_dim": [4] * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    config = t.OmniASRConfig(
        audio_config={**audio, "hidden_dropout": 0.0, "layerdrop": 0.0, "activation_dropout": 0.0},
        text_config=_decoder("llama", tokenizer, text),
        audio_token_id=processor.audio_token_id,
        initializer_range=0.2,
    )
    return t.OmniASRForConditionalGeneration(config), processor


class _MelSpectrogram(torch.nn.Module):
    def __init__(self, sample_rate, n_mels, **stft):
        super().__init__()
        self.stft = {**stft, "window": torch.hann_window(stft["win_length"]), "return_complex": True}
        self.filters = torch.tensor(librosa.filters.mel(sr=sample_rate, n_fft=stft["n_fft"], n_mels=n_mels, htk=True))

    def forward(self, audio):
        return self.filters @ torch.stft(audio, **self.stft).abs() ** 2


@contextlib.contextmanager
def stand_ins():
    """For two parts whose libraries have no wheels beside a CPU's torch.

    Granite's extractor takes its spectrogram from torchaudio, and Gemma 3n builds its vision tower with timm.
    """
    granite = importlib.import_module("transformers.models.granite_speech.feature_extraction_granite_speech")
    torchaudio = SimpleNamespace(transforms=SimpleNamespace(MelSpectrogram=_MelSpectrogram))
    gemma = importlib.import_module("transformers.models.gemma3n.modeling_gemma3n")

    def part(config):
        return torch.nn.Linear(2, 2) if config.model_type == "gemma3n_vision" else t.AutoModel.from_config(config)

    with (
        mock.patch.multiple(granite, create=True, torchaudio=torchaudio, requires_backends=lambda *_: None),
        mock.patch.object(gemma, "AutoModel", SimpleNamespace(from_config=part)),
    ):
        yield


def granite_speech(text, kind="GraniteSpeech"):
    """Its template, which is the tokenizer's, takes only strings. The model divides its logits."""
    tokenizer = _tokenizer(["<|audio|>"])
    turn = "{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
    tokenizer.chat_template = "{% for m in messages %}" + turn + "{% endfor %}" + _GENERATION
    processor = t.GraniteSpeechProcessor(t.GraniteSpeechFeatureExtractor(), tokenizer)
    multipliers = {"logits_scaling": 0.5, "embedding_multiplier": 3.0, "residual_multiplier": 0.7}
    encoder = {"num_layers": 2, "hidden_dim": 16, "num_heads": 2, "dim_head": 8, "context_size": 20, "dropout": 0.0}
    projector = {**_LAYERS, "encoder_hidden_size": 16, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = getattr(t, f"{kind}Config")(
        encoder_config={**encoder, "max_pos_emb": 32},
        projector_config={"model_type": "blip_2_qformer", **projector},
        text_config=_decoder("granite", tokenizer, {**multipliers, "attention_multiplier": 0.3, **text}),
        audio_token_index=tokenizer.convert_tokens_to_ids("<|audio|>"),
        has_lora_adapter=False,
        tie_word_embeddings=False,
        initializer_range=0.2,
    )
    return getattr(t, f"{kind}ForConditionalGeneration")(config), processor


def granite_speech_plus(text):
    return granite_speech(text, "GraniteSpeechPlus")


def phi4_multimodal(text):
    tokenizer = _tokenizer(audio="<|audio|>", image="<|image|>")
    vision = _Settings(image_processor_type="Phi4MultimodalImageProcessor", size={"height": 28, "width": 28})
    parts = vision, t.Phi4MultimodalFeatureExtractor(), tokenizer
    audio = {"hidden_size": 16, "intermediate_size": 16, "num_blocks": 1, "num_attention_heads": 2}
    audio |= dict.fromkeys(("ext_pw_out_channel", "depthwise_separable_out_channel", "nemo_conv_channels"), 16)
    config = t.Phi4MultimodalConfig(
        **{"sliding_window": WINDOW, **text},
        vocab_size=len(tokenizer),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.pad_token_id),
        audio_config={**audio, "audio_token_id": tokenizer.audio_token_id, "initializer_range": 0.2},
        vision_config={**_LAYERS, "image_size": 28, "crop_size": 28, "image_token_id": tokenizer.image_token_id},
    )
    processor = _blind(t.Phi4MultimodalProcessor, *parts, chat_template=_template("<|audio|>"))
    return t.Phi4MultimodalForCausalLM(config), processor


def _gemma_tokenizer():
    """As in Gemma 3n, the last ids are those of the vision and audio embedders. Line breaks join into one token."""
    roles = {
        "boi": "<boi>",
        "boa": "<boa>",
        "eoi": "<eoi>",
        "image": "<image>",
        "eoa": "<eoa>",
        "audio": "<audio_soft>",
    }
    tokenizer = byte_tokenizer(["<bos>", "<|video|>"], bos_token="<bos>")
    tokenizer.add_tokens(["\n\n\n"])
    tokenizer.add_special_tokens({"extra_special_tokens": list(roles.values())})
    tokenizer._set_model_specific_special_tokens({f"{role}_token": token for role, token in roles.items()})
    ids = {
        f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("audio", "image", "boa", "boi", "eoi")
    }
    return tokenizer, "{{ bos_token }}" + _template("<audio_soft>"), ids


def _gemma_decoder(tokenizer, text):
    return {
        **text,
        "vocab_size": len(tokenizer),
        "head_dim": 8,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": WINDOW,
        "final_logit_softcapping": 3.0,
        "pad_token_id": tokenizer.pad_token_id,
    }


def gemma3n(text):
    tokenizer, template, ids = _gemma_tokenizer()
    parts = t.Gemma3nAudioFeatureExtractor(), t.SiglipImageProcessorPil(), tokenizer
    per_layer = {"vocab_size_per_layer_input": tokenizer.eoi_token_id, "hidden_size_per_layer_input": 4}
    per_layer |= {"laurel_rank": 4, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0], "altup_num_inputs": 2}
    audio = {"hidden_size": 16, "conf_num_attention_heads": 2, "conf_num_hidden_layers": 1}
    vision = t.Gemma3nVisionConfig(hidden_size=16, vocab_size=2, vocab_offset=tokenizer.eoi_token_id)
    config = t.Gemma3nConfig(
        text_config={**_gemma_decoder(tokenizer, text), **per_layer},
        audio_config={
            **audio,
            "sscp_conv_channel_size": [4, 4],
            "vocab_size": 2,
            "vocab_offset": tokenizer.eoa_token_id,
        },
        vision_config=vision,
        initializer_range=0.2,
        **ids,
    )
    return t.Gemma3nForConditionalGeneration(config), t.Gemma3nProcessor(*parts, template)


def _gemma4(kind, extractor, text, audio, **decoder):
    tokenizer, template, ids = _gemma_tokenizer()
    image, video = _vision(kind)
    processor = _blind(getattr(t, f"{kind}Processor"), extractor, image, tokenizer, video, template)
    wide = {index: {"head_dim": 16, "num_key_value_heads": 1} for index in (1, 3)}  # as the released global layers
    config = getattr(t, f"{kind}Config")(
        text_config={**_gemma_decoder(tokenizer, text), "per_layer_config": wide, **decoder},
        audio_config={**audio, "initializer_range": 0.2},
        video_token_id=processor.video_token_id,
        initializer_range=0.2,
        **ids,
    )
    return getattr(t, f"{kind}ForConditionalGeneration")(config), processor


def gemma4(text):
    audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
    audio |= {"subsampling_conv_channels": [128, 4]}
    per_layer = {"vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 4}
    return _gemma4("Gemma4", t.Gemma4AudioFeatureExtractor(), text, audio, **per_layer)


def gemma4_unified(text):
    return _gemma4("Gemma4Unified", t.Gemma4UnifiedAudioFeatureExtractor(), text, {})


def _mamba(tokenizer, text):
    mamba = {"layers_block_type": ["linear_attention", "full_attention", "mlp"], "chunk_size": 16}
    mamba |= {"ssm_state_size": 4, "mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 1}
    return _decoder("nemotron_h", tokenizer, {k: v for k, v in text.items() if k != "num_hidden_layers"} | mamba)


def nemotron(text):
    """Nemotron 3.5 Transcribe, whose decoder has Mamba layers."""
    tokenizer = _tokenizer(["<|audio|>"])
    extractor = t.NemotronAsrStreamingFeatureExtractor(feature_size=128)
    processor = t.Nemotron3_5TranscribeProcessor(extractor, tokenizer, byte_tokenizer(), _template("<|audio|>"))
    layers = {**_LAYERS, "num_key_value_heads": 2}
    diarization = {"audio_config": dict(layers), "head_config": {"hidden_size": 8, "audio_hidden_size": 16}}
    config = t.Nemotron3_5TranscribeConfig(
        audio_config={"asr_config": dict(layers), "diarization_config": diarization},
        text_config=_mamba(tokenizer, text),
        word_timestamp_config={**layers, "vocab_size": 8, "blank_token_id": 7},
        audio_token_id=processor.audio_token_id,
    )
    return t.Nemotron3_5TranscribeForConditionalGeneration(config), processor


def nemotron_omni(text):
    """It has no `.model`, its decoder holds the head, and its plain projector is the one for images."""
    tokenizer = _tokenizer(["<so_embedding>", "<so_start>", "<so_end>", "<image>", "<video>"])
    image, video = _vision("NemotronH_Omni_Reasoning_V3")
    parts = image, video, tokenizer, t.ParakeetFeatureExtractor()
    processor = _blind(t.NemotronH_Omni_Reasoning_V3Processor, *parts, _template("<so_embedding>"))
    audio = {**_LAYERS, "subsampling_conv_channels": 4, "projection_hidden_size": 16, "projection_bias": False}
    audio |= dict.fromkeys(("dropout", "layerdrop", "activation_dropout", "attention_dropout"), 0.0)
    config = t.NemotronH_Omni_Reasoning_V3_Config(
        audio_config={"model_type": "parakeet_encoder", **audio},
        text_config=_mamba(tokenizer, text),
        vision_config={
            "hidden_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "max_img_size": 32,
            "video_temporal_patch_size": 2,
        },
        **{"projector_hidden_size": 8, "vision_hidden_size": 8},
        **{f"{kind}_token_id": getattr(processor, f"{kind}_token_id") for kind in ("audio", "image", "video")},
    )
    return t.NemotronH_Omni_Reasoning_V3(config), processor


def apertus(text):
    """A codec's ids go through the decoder's own table, and the head is narrower than that table."""
    roles = ("image_wrapper", "eol", "boi", "eoi", "boa", "eoa", "image", "audio")
    tokenizer = _tokenizer(**{role: f"<|{role}|>" for role in roles})
    parts = _vision("Apertus1p5")[0], t.WavTokenizerFeatureExtractor(), tokenizer
    size = len(tokenizer)
    vision = {"codebook_size": 4, "embed_dim": 4, "latent_channels": 32, "base_channels": 32, "num_res_blocks": 1}
    config = t.Apertus1p5Config(
        text_config={**text, "vocab_size": size + 68, "output_vocab_size": size - 2},
        vision_config={**vision, "channel_multiplier": [1], "attn_resolutions": []},
        audio_config={"num_filters": 2, "hidden_size": 8, "codebook_size": 64, "codebook_dim": 8, "num_lstm_layers": 1},
        **{"image_token_id": tokenizer.image_token_id, "audio_token_id": tokenizer.audio_token_id},
        **{"image_token_offset": size, "audio_token_offset": size + 4},
    )
    return t.Apertus1p5ForConditionalGeneration(config), _blind(t.Apertus1p5Processor, *parts, _template("<|audio|>"))


def muse_spark(text):
    """A mixture of experts with a window, a logit scale and a cap. Its encoder holds its projector."""
    tokenizer = _tokenizer(["<|audio|>", "<|soft_audio_start|>", "<|soft_audio_end|>", "<|patch|>", "<|video|>"])
    parts = *_vision("MuseSpark"), tokenizer, t.MuseSparkFeatureExtractor()
    processor = _blind(t.MuseSparkProcessor, *parts, _template("<|audio|>"))
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "moe_hidden_size": 8}
    config = t.MuseSparkConfig(
        text_config={
            **text,
            **experts,
            "vocab_size": len(tokenizer),
            "head_dim": 8,
            "sliding_window": WINDOW,
            "output_multiplier": 0.8,
            "final_logit_softcapping": 5.0,
        },
        vision_config={**_LAYERS, "pos_emb_height": 2, "pos_emb_width": 2},
        audio_config={
            "hidden_sizes": [4] * 4,
            "depths": [1] * 4,
            "out_hidden_size": text["hidden_size"],
            "initializer_range": 0.2,
        },
        **{"out_hidden_size": 64, "projector_hidden_size": 8},
        **{f"{kind}_token_id": getattr(processor, f"{kind}_token_id") for kind in ("audio", "image", "video")},
    )
    return t.MuseSparkForConditionalGeneration(config), processor


def inputs(processor, messages, clips):
    """What `tests.stock` takes under this name. A template that takes only strings has the placeholder in them."""
    if isinstance(processor, t.GraniteSpeechProcessor):
        messages = [{**m, "content": "".join(p.get("text", "<|audio|>") for p in m["content"])} for m in messages]
    template = processor.chat_template or processor.tokenizer.chat_template
    text = processor.apply_chat_template(messages, template, add_generation_prompt=True, tokenize=False)
    if not len(clips):
        return dict(processor.tokenizer([text], return_tensors="pt"))
    rate = (getattr(processor, "feature_extractor", None) or processor.audio_processor).sampling_rate
    clips = [load_audio(clip, rate) for clip in clips]
    made = dict(processor(text=[text], audio=clips, sampling_rate=rate, return_tensors="pt"))
    return made | ({"sample": False} if isinstance(processor, t.VibeVoiceAsrProcessor) else {})
