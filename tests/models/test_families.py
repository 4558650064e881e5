"""Faults that users of these families have reported."""

import re
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from tests import stock
from tests.tiny import noise
from tests.tiny_families import FAMILIES, OMNI, Tiny, build, chatml, checkpoint
from trl_speech.data.rows import SpeechPrompt
from trl_speech.engine import Responder
from trl_speech.engine.network import Network
from trl_speech.engine.prompts import PromptReader
from trl_speech.engine.scoring.log_probs import score
from trl_speech.models import family_of
from trl_speech.models.loading import load_family

REPLY = [55, 56, 57]


def about(*clips):
    return [SpeechPrompt(stock.ask("What?"), (clip,)) for clip in clips]


def scores(tiny, prompts, **reading):
    family = load_family(tiny.model, tiny.processor)
    read = PromptReader(family, **reading).read(prompts)
    with torch.no_grad():
        return score(Network(tiny.model, family), read, [REPLY] * len(read)).log_probs


@pytest.mark.parametrize("name", FAMILIES[1:])
def test_sound_after_30_seconds_is_heard(name):
    first = noise(35)
    second = np.concatenate([first[: 31 * 16000], noise(4, seed=1)])
    one, other = scores(build(name), about(first, second))
    assert (one - other).abs().max() > 1e-4


@pytest.mark.parametrize(("name", "limit_s"), [("qwen2_5_omni", 40), ("flamingo", 600), ("qwen3_omni", 2400)])
def test_a_clip_past_the_limit_is_refused(name, limit_s):
    tiny = build(name)
    with pytest.raises(ValueError, match=f"hears only {limit_s} s"):
        Responder(tiny.model, tiny.processor).check(*about(np.zeros(limit_s * 16000 + 160, dtype=np.float32)))


def test_a_clip_is_cut_only_on_request_and_where_the_processor_cuts():
    tiny, (prompt,) = build("qwen2_5_omni"), about(noise(41))
    torch.testing.assert_close(scores(tiny, [prompt], truncate_audio=True)[0], tiny.log_probs(prompt, REPLY))


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
@pytest.mark.parametrize("name", OMNI)
def test_embeddings_depend_on_neither_backend_nor_batch(name, backend):
    tiny = build(name)
    prompts = about(noise(12), noise(0.5, 1), noise(0.5, 2), noise(0.73, 3), noise(16001 / 16000, 4))
    with torch.no_grad():
        alone = torch.stack([tiny.log_probs(prompt, REPLY) for prompt in prompts])
    tiny.model.set_attn_implementation(backend)
    torch.testing.assert_close(scores(tiny, prompts), alone, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", OMNI)
def test_an_earlier_generate_leaves_no_trace(name):
    fresh, used = build(name), build(name)
    prompts = about(*(noise(1 + seed / 4, seed) for seed in range(8)))
    text = used.processor.apply_chat_template(prompts[0].messages, add_generation_prompt=True, tokenize=False)
    audio = [prompt.clips[0] for prompt in prompts]
    batch = used.processor(text=[text] * 8, audio=audio, text_kwargs={"padding": True}, return_tensors="pt")
    used.model.generate(**batch, max_new_tokens=2)
    assert len(used.model.model.rope_deltas) == 8
    for size in (2, 8):
        assert torch.equal(scores(used, prompts[:size]), scores(fresh, prompts[:size]))
    replies = [Responder(tiny.model, tiny.processor).reply(prompts[:2], 5) for tiny in (used, fresh)]
    assert replies[0] == replies[1]


@pytest.mark.parametrize("name", OMNI)
def test_positions_survive_a_cast_of_the_inputs_to_bfloat16(name):
    tiny, seen = build(name), []
    tiny.model.to(torch.bfloat16)
    decoder = tiny.model.model.language_model

    def cast(module, args, kwargs):  # as DeepSpeed and FSDP do
        floating = {k for k, v in kwargs.items() if torch.is_tensor(v) and v.is_floating_point()}
        return args, {k: v.bfloat16() if k in floating else v for k, v in kwargs.items()}

    responder = Responder(tiny.model, tiny.processor)
    responder.reply(about(noise(1)), 1)  # the proof at load comes first
    decoder.register_forward_pre_hook(cast, with_kwargs=True)
    decoder.rotary_emb.register_forward_pre_hook(lambda module, args: seen.append(args[1]))
    prompts = about(noise(25))
    length = len(tiny.prompt_ids(prompts[0]))
    scores(tiny, prompts)
    responder.reply(prompts, 3)
    assert length > 257
    assert {positions.dtype for positions in seen} == {torch.int64}
    expected = [range(length + 2), range(length), [length], [length + 1]]
    assert [positions[0, 0].tolist() for positions in seen] == list(map(list, expected))


@pytest.mark.parametrize("tokenizer_knows", [True, False])
@pytest.mark.parametrize("name", OMNI)
def test_a_thinker_with_no_eos_stops_at_the_end_of_its_turn(name, released, tokenizer_knows):
    responder = Responder(released(name))
    model, tokenizer = responder.model, responder.family.processor.tokenizer
    assert model.generation_config.eos_token_id is None
    if not tokenizer_knows:
        tokenizer.eos_token = "<|endoftext|>"
        responder = Responder(model, responder.family.processor)
    responder.reply(about(noise(1)), 1)  # the proof at load comes first
    script = iter(tokenizer("ok<|im_end|>and more")["input_ids"])
    model.lm_head.register_forward_hook(lambda m, args, logits: logits.index_fill(1, torch.tensor(next(script)), 99))
    (reply,) = responder.reply(about(noise(1)), max_new_tokens=8)
    assert (reply.text, reply.truncated) == ("ok", False)


@pytest.mark.parametrize("name", FAMILIES)
def test_one_call_to_encode_makes_the_same_module_calls_for_any_clips(name):
    tiny, calls = build(name), []
    family, backbone = load_family(tiny.model, tiny.processor), tiny.model.model
    backbone.audio_tower.conv_chunksize = 2
    for key, module in backbone.named_modules():
        module.register_forward_pre_hook(lambda module, args, key=key: calls[-1].append(key))
    for lengths in ([0.1], [5, 1, min(31, family.max_seconds)]):
        calls.append([])
        with torch.no_grad():
            family.encode(backbone, [family.features(noise(seconds)) for seconds in lengths])
    assert calls[0] == calls[1]
    assert max(Counter(calls[0]).values()) == 1
    assert not any(key.startswith(family.projector) for key in calls[0])
    assert backbone.audio_tower.conv_chunksize == 2


@pytest.mark.parametrize("name", OMNI)
def test_a_tower_that_an_adapter_trains_whole_is_projected_once(name):
    tiny, prompts = build(name), about(noise(2))
    before = scores(tiny, prompts)
    get_peft_model(tiny.model, LoraConfig(target_modules=["o_proj"], modules_to_save=["audio_tower"]))
    torch.testing.assert_close(scores(tiny, prompts), before)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen2_5_omni", "AUDIO IMAGE VIDEO audio_bos audio_eos vision_bos vision_eos"),
        ("qwen3_omni", "audio_pad image_pad video_pad audio_start audio_end vision_start vision_end"),
        ("flamingo", "sound"),
        ("voxtral", "AUDIO BEGIN_AUDIO"),
    ],
)
def test_every_media_token_is_banned_from_replies(name, expected):
    tiny = build(name)
    tokens = tiny.processor.tokenizer.convert_ids_to_tokens(load_family(tiny.model, tiny.processor).media_token_ids())
    assert {token.strip("<|>[]") for token in tokens} == set(expected.split())


def test_two_clips_in_a_flamingo_turn_are_refused_since_its_template_writes_one():
    with pytest.raises(ValueError, match=r"1 audio placeholder\(s\) for 2 clip"):
        scores(build("flamingo"), [SpeechPrompt(stock.ask("Compare.", clips=2), (noise(1), noise(1, 1)))])


def test_an_unknown_family_is_refused_with_the_list():
    with pytest.raises(ValueError, match=r"'whisper' is not.*audioflamingo3.*qwen2_5_omni.*qwen3_omni_moe.*voxtral"):
        family_of(transformers.WhisperConfig())


def test_the_manuals_new_family_equals_its_stock_forward(pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "models.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", manual.partition("## Adding a family")[2], re.DOTALL)
    scope = {}
    exec(example, scope)

    parts = build("flamingo").processor
    processor = transformers.GlmAsrProcessor(parts.feature_extractor, parts.tokenizer, chatml("<sound>"), "<sound>")
    small = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    config = transformers.GlmAsrConfig(
        audio_config={"hidden_size": 16, "intermediate_size": 64, **small},
        text_config={"hidden_size": 32, "intermediate_size": 32, "vocab_size": len(parts.tokenizer), **small},
        audio_token_id=processor.audio_token_id,
    )
    torch.manual_seed(0)
    tiny = Tiny(transformers.GlmAsrForConditionalGeneration(config).eval(), processor)
    assert family_of(config) is scope["GlmAsr"]
    prompts = about(noise(scope["GlmAsr"].min_samples / 16000), noise(1.01, 1), noise(30, 2))
    theirs = torch.stack([tiny.log_probs(prompt, REPLY) for prompt in prompts])
    torch.testing.assert_close(scores(tiny, prompts), theirs)
    scope["GlmAsr"].model_types = ()  # or other tests would get it


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.filterwarnings("error:.*could not be checked", "error:.*slow path")
@pytest.mark.parametrize("options", [{"padding": True}, {"truncation": True, "max_length": 512}], ids=["pads", "cuts"])
@pytest.mark.parametrize("name", ["qwen2_audio", "flamingo", "qwen3_asr", "gemma4", "vibevoice_asr"])
def test_settings_that_another_script_left_in_the_tokenizer_do_not_reach_the_audio(name, options, tmp_path):
    tiny, folder, (prompt,) = build(name), checkpoint(name, tmp_path), about(noise(2))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer(["a", "text"], **options)
    tokenizer.save_pretrained(folder)
    (reply,) = Responder(folder).reply([prompt], 4)
    assert reply.ids == tiny.greedy(prompt, max_new_tokens=4)
