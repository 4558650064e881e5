"""Every family with random weights, in its released layout, and its stock processor as an oracle. No downloads."""

import base64
import copy
import functools
import io
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any

import pytest
import soundfile
import torch
import transformers
from peft import LoraConfig, get_peft_model

from tests import stock, tiny_generic
from tests.tiny import AUDIO, TEXT, byte_tokenizer, qwen2_audio

OMNI = ["qwen2_5_omni", "qwen3_omni"]
FAMILIES = ["qwen2_audio", *OMNI, "flamingo", "voxtral"]
# What the Omni releases keep in preprocessor_config.json beside the audio settings.
VISION_SETTINGS = {"image_processor_type": "Qwen2VLImageProcessor", "max_pixels": 12845056, "min_pixels": 3136}

_WHISPER = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_WHISPER |= {"initializer_range": 0.2}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
# vLLM's attention kernels take no heads as small as the other tests use.
WIDE = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
_SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SMALL |= {"num_key_value_heads": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_FOLDER = tempfile.TemporaryDirectory()  # Mistral's tokenizer saves itself by copying its file


@dataclass(frozen=True)
class Tiny:
    """A model, or an Omni thinker, with the stock processor. `inputs` is what `tests.stock` takes under that name."""

    model: Any
    processor: Any
    inputs: Callable = stock.inputs
    clips_per_turn: int = 2

    def prompt_ids(self, prompt):
        return self.inputs(self.processor, prompt.messages, prompt.clips)["input_ids"][0].tolist()

    def logits(self, prompt, reply, model=None):
        return stock.logits(model or self.model, self.processor, prompt.messages, prompt.clips, reply, self.inputs)

    def log_probs(self, prompt, reply):
        return stock.log_probs(self.model, self.processor, prompt.messages, prompt.clips, reply, inputs=self.inputs)

    def greedy(self, prompt, **options):
        return stock.greedy(self.model, self.processor, prompt.messages, prompt.clips, self.inputs, **options)


def build(name):
    """A fresh copy of the family's model."""
    made = _made(name)
    return replace(made, model=copy.deepcopy(getattr(made.model, "thinker", made.model)))


def checkpoint(name, folder, **text):
    """Write the family as it is released, talker included, and return the folder. `text` changes its decoder."""
    made, folder = _made(name, **text), Path(folder)
    copy.deepcopy(made.model).save_pretrained(folder, max_shard_size="200KB")
    if name not in OMNI:
        made.processor.save_pretrained(folder)
        return str(folder)
    made.processor.tokenizer.save_pretrained(folder)
    settings = made.processor.feature_extractor.to_dict() | VISION_SETTINGS
    settings["processor_class"] = type(made.processor).__base__.__name__
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": made.processor.chat_template}))
    if name == "qwen2_5_omni":
        torch.save({"Chelsie": {"bos_token": 1}}, folder / "spk_dict.pt")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"architectures": ["Qwen2_5OmniModel"]}))
    return str(folder)


def shipping_checkpoint(name, folder):
    """Write Granite Speech or Phi-4 with a speech LoRA where its release has it. Returns it with that LoRA on."""
    tiny, config = build(name), Path(checkpoint(name, folder), "config.json")
    torch.manual_seed(0)
    targets = r".*model\.layers\.\d+\.self_attn\.(q|v|qkv)_proj"
    adapted = get_peft_model(tiny.model, LoraConfig(r=2, lora_alpha=2, target_modules=targets, init_lora_weights=False))
    adapted.save_pretrained(config.parent / ("speech-lora" if name == "phi4_multimodal" else ""))
    if name == "granite_speech":
        config.write_text(json.dumps(json.loads(config.read_text()) | {"has_lora_adapter": True}))
    return tiny


def chatml(audio, system="", audio_first=False):
    """A template that writes `audio` for each audio part, or like Flamingo's once, at the front of the turn."""
    is_audio = "'audio' in part or part.type == 'audio'"
    front = "{% if 'audio' in message.content | map(attribute='type') %}" + audio + "{% endif %}"
    return (
        (
            f"{{% if messages[0].role != 'system' %}}<|im_start|>system\n{system}<|im_end|>\n{{% endif %}}"
            if system
            else ""
        )
        + "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        + "{% if message.content is string %}{{ message.content }}{% else %}"
        + (front if audio_first else "")
        + f"{{% for part in message.content %}}{{% if {is_audio} %}}{'' if audio_first else audio}"
        + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


@functools.cache
def _made(name, **text):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        made = {
            "qwen2_audio": lambda text: Tiny(*qwen2_audio(text)),
            "qwen2_5_omni": _qwen2_5_omni,
            "qwen3_omni": _qwen3_omni,
            "flamingo": _flamingo,
            "voxtral": _voxtral,
        }.get(name, functools.partial(_generic, name))(TEXT | text)
        if name != "qwen2_audio":
            # Biases start at zero, which would hide a convolution that reads padding. And transformers leaves a
            # talker's experts as uninitialised memory, which may hold NaN.
            for key, parameter in made.model.named_parameters():
                if key.endswith("bias") or (key.startswith("talker.") and ".experts." in key):
                    torch.nn.init.normal_(parameter, std=0.1)
    made.model.eval()
    return made


def _generic(name, text):
    """Most of these processors take one clip, and the others pad a clip to its neighbour."""
    with tiny_generic.stand_ins():
        return Tiny(*getattr(tiny_generic, name)(text), tiny_generic.inputs, clips_per_turn=1)


def _rope(text=TEXT):
    eighth = text["hidden_size"] // text["num_attention_heads"] // 8
    return {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2 * eighth, eighth, eighth]}


def _omni_processor(stock_class, extractor, system, **tokens):
    """The stock class, less only its check that the vision parts are there. And the ids that the thinker needs."""

    class Blind(stock_class):
        def check_argument_for_proper_class(self, name, argument):
            pass

    tokens = {f"{kind}_token": token for kind, token in tokens.items()}
    tokenizer = byte_tokenizer(list(tokens.values()), extra_special_tokens=tokens)
    template = chatml(tokens["audio_bos_token"] + tokens["audio_token"] + tokens["audio_eos_token"], system)
    names = {"audio": "audio", "image": "image", "video": "video", "audio_start": "audio_bos"}
    names |= {"audio_end": "audio_eos", "vision_start": "vision_bos"}
    ids = {f"{ours}_token_id": getattr(tokenizer, f"{theirs}_token_id") for ours, theirs in names.items()}
    return Blind(None, None, extractor, tokenizer, chat_template=template), ids


def _qwen2_5_omni(text):
    width = text["hidden_size"]
    processor, ids = _omni_processor(
        transformers.Qwen2_5OmniProcessor,
        transformers.WhisperFeatureExtractor(feature_size=128, chunk_length=40),  # the release pads to 300 s
        "Be helpful.",
        **{kind: f"<|{kind.upper()}|>" for kind in ("audio", "image", "video")},
        **{kind: f"<|{kind}|>" for kind in ("audio_bos", "audio_eos", "vision_bos", "vision_eos")},
    )
    dit = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8, "emb_dim": 8}
    dit |= {"num_embeds": 8, "enc_channels": [4, 4, 4, 4, 12], "enc_dim": 4, "enc_emb_dim": 4}
    vocoder = {"upsample_initial_channel": 4, "upsample_rates": [2], "upsample_kernel_sizes": [4]}
    config = transformers.Qwen2_5OmniConfig(
        thinker_config={
            "audio_config": {**AUDIO, "output_dim": width, "initializer_range": 0.2},
            "vision_config": {**_VISION, "out_hidden_size": width, "fullatt_block_indexes": [0]},
            "text_config": {**text, "vocab_size": len(processor.tokenizer), "rope_parameters": _rope(text)},
            "initializer_range": 0.2,
            **{key.replace("_id", "_index") if key.count("_") == 2 else key: value for key, value in ids.items()},
        },
        talker_config={**_SMALL, "head_dim": 8, "embedding_size": width, "vocab_size": 8, "rope_parameters": _rope()},
        token2wav_config={"dit_config": dit, "bigvgan_config": vocoder},
    )
    return Tiny(transformers.Qwen2_5OmniForConditionalGeneration(config), processor)


def _qwen3_omni(text):
    width = text["hidden_size"]
    processor, ids = _omni_processor(
        transformers.Qwen3OmniMoeProcessor,
        transformers.WhisperFeatureExtractor(feature_size=128),
        "",
        **{kind: f"<|{kind}_pad|>" for kind in ("audio", "image", "video")},
        **{f"{kind}_bos": f"<|{kind}_start|>" for kind in ("audio", "vision")},
        **{f"{kind}_eos": f"<|{kind}_end|>" for kind in ("audio", "vision")},
    )
    # transformers has no use for the image's size, its position flag or the tying flag here, but vLLM reads them.
    vision = {**_VISION, "out_hidden_size": width, "image_size": 32, "apply_vit_abs_pos_embed": True}
    text = {**text, **_EXPERTS, "moe_intermediate_size": width // 2, "tie_word_embeddings": False}
    talker = {**_SMALL, **_EXPERTS, "vocab_size": 8, "shared_expert_intermediate_size": 16}
    config = transformers.Qwen3OmniMoeConfig(
        thinker_config={
            "audio_config": {**AUDIO, "output_dim": width, "downsample_hidden_size": 4, "initializer_range": 0.2},
            "vision_config": {**vision, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]},
            "text_config": {**text, "vocab_size": len(processor.tokenizer), "rope_parameters": _rope(text)},
            "initializer_range": 0.2,
            **ids,
        },
        talker_config={
            "text_config": talker,
            "code_predictor_config": {**_SMALL, "head_dim": 8, "vocab_size": 8, "num_code_groups": 2},
            "thinker_hidden_size": width,
            "spatial_merge_size": 2,
        },
        code2wav_config={**_SMALL, "codebook_size": 4, "num_quantizers": 2, "decoder_dim": 16},
    )
    return Tiny(transformers.Qwen3OmniMoeForConditionalGeneration(config), processor)


def _flamingo(text):
    tokenizer = byte_tokenizer(["<sound>"])
    template = chatml("<sound>", "Be helpful.", audio_first=True)
    extractor = transformers.WhisperFeatureExtractor(feature_size=128)
    processor = transformers.AudioFlamingo3Processor(extractor, tokenizer, chat_template=template)
    config = transformers.AudioFlamingo3Config(
        audio_config=dict(_WHISPER),
        text_config={"model_type": "qwen2", "vocab_size": len(tokenizer), **text},
        audio_token_id=processor.audio_token_id,
    )
    return Tiny(transformers.AudioFlamingo3ForConditionalGeneration(config), processor, clips_per_turn=1)


def _voxtral(text):
    """The tokenizer is mistral-common's own: a Tekken vocabulary cut to its bytes, with Voxtral's control tokens."""
    tekken = pytest.importorskip("mistral_common.tokens.tokenizers.tekken")
    released = json.loads(resources.files("mistral_common").joinpath("data/tekken_240718.json").read_bytes())
    controls = {token["rank"]: str(token["token_str"].value) for token in tekken.Tekkenizer.DEPRECATED_SPECIAL_TOKENS}
    controls |= {24: "[AUDIO]", 25: "[BEGIN_AUDIO]", 34: "[TRANSCRIBE]"}
    sizes = {"version": "v7", "num_vocab_tokens": 256, "default_vocab_size": 296, "default_num_special_tokens": 40}
    mel = {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}
    file = Path(_FOLDER.name, "tekken.json")
    content = {
        "config": released["config"] | sizes,
        "vocab": released["vocab"][:256],
        "special_tokens": [
            {"rank": rank, "token_str": controls.get(rank, f"<SPECIAL_{rank}>"), "is_control": True}
            for rank in range(40)
        ],
        "audio": {"sampling_rate": 16000, "frame_rate": 12.5, "audio_encoding_config": mel, "chunk_length_s": 30.0},
    }
    file.write_text(json.dumps(content))
    processor = transformers.VoxtralProcessor(
        transformers.WhisperFeatureExtractor(feature_size=128), transformers.MistralCommonBackend(file)
    )
    config = transformers.VoxtralConfig(
        audio_config={**_WHISPER, "num_hidden_layers": 1, "num_attention_heads": 1},  # it attends over all 30 s
        text_config={"model_type": "llama", "vocab_size": 296, "head_dim": 8, **text},
        audio_token_id=24,
    )
    return Tiny(transformers.VoxtralForConditionalGeneration(config), processor, _voxtral_inputs)


def _voxtral_inputs(processor, messages, clips):
    """Voxtral's processor takes audio only as files inside the messages."""
    remaining = iter(clips)

    def filled(part):
        if part["type"] != "audio":
            return part
        wav = io.BytesIO()
        soundfile.write(wav, next(remaining), 16000, format="WAV", subtype="FLOAT")
        return {"type": "audio", "base64": base64.b64encode(wav.getvalue()).decode()}

    return dict(processor.apply_chat_template([{**m, "content": list(map(filled, m["content"]))} for m in messages]))
