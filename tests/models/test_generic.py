"""What the generic family, and each model on it, must get right beyond equal scores."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from peft import LoraConfig, PeftModel

from tests import stock
from tests.tiny import noise
from tests.tiny_families import build, checkpoint, shipping_checkpoint
from tests.tiny_generic import GENERIC
from tests.training import Recorder, build_trainer, count_calls, lora, train, twin, views_dataset
from trl_speech import export_model
from trl_speech.data.rows import SpeechPrompt
from trl_speech.engine import Responder, responder
from trl_speech.engine.network import Network
from trl_speech.engine.prompts import PromptReader
from trl_speech.engine.scoring.log_probs import score
from trl_speech.models import Generic, family_of, import_family
from trl_speech.models.adapters import starting_weights
from trl_speech.models.loading import base_of, load_family, load_model

pytestmark = pytest.mark.usefixtures("stand_ins")
PROMPT = SpeechPrompt(stock.ask("What?"), (noise(1),))


def reader(name, **options):
    tiny = build(name)
    return PromptReader(load_family(tiny.model, tiny.processor), **options)


def test_a_model_that_we_have_never_seen_needs_no_code(tmp_path):
    class NovelConfig(transformers.GlmAsrConfig):
        model_type = "novel_speech"

    class Novel(transformers.GlmAsrForConditionalGeneration):
        config_class = NovelConfig

    transformers.AutoConfig.register("novel_speech", NovelConfig)
    transformers.AutoModelForMultimodalLM.register(NovelConfig, Novel)
    config = Path(checkpoint("glmasr", tmp_path), "config.json")
    build("glmasr").model.save_pretrained(tmp_path, save_original_format=False)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "novel_speech"}))
    answering = Responder(tmp_path)
    (reply,) = answering.reply([PROMPT], 8)
    assert type(answering.model) is Novel and type(answering.family) is Generic and not answering.family.slow_path
    banned = answering.family.media_token_ids()
    assert list(reply.ids) == build("glmasr").greedy(PROMPT, max_new_tokens=8, suppress_tokens=banned)


@pytest.mark.parametrize("config", ["WhisperConfig", "Gemma4Config", "VoxtralRealtimeConfig", "LlamaConfig"])
def test_a_model_with_no_placeholders_or_no_ears_is_refused(config):
    with pytest.raises(ValueError, match="is not a supported speech model"):
        family_of(getattr(transformers, config)())


@pytest.mark.parametrize(("name", "limit_s"), [("gemma3n", 30), ("gemma4", 30), ("glmasr", 60)])
def test_a_clip_that_the_processor_would_cut_is_refused_or_cut_on_request(name, limit_s):
    refusing, long = reader(name), SpeechPrompt(stock.ask(), (noise(limit_s + 0.01),))
    for use in (refusing.check, lambda prompt: refusing.read([prompt])):
        with pytest.raises(ValueError, match=f"hears only {limit_s} s"):
            use(long)
    refusing.truncate_audio = True
    (cut,) = refusing.read([long])
    assert cut.ids == build(name).prompt_ids(long) and len(cut.sounds[0].samples) == limit_s * 16000


@pytest.mark.parametrize("name", ["qwen3_asr", "granite_speech", "gemma4_unified", "musicflamingo"])
def test_sound_just_after_30_seconds_is_heard_where_nothing_cuts(name):
    tiny, first = build(name), noise(30.6 if name != "musicflamingo" else 30.01)
    second = np.concatenate([first[:480000], -first[480000:][::-1] * 3])
    family = load_family(tiny.model, tiny.processor)
    read = PromptReader(family).read([SpeechPrompt(stock.ask(), (clip,)) for clip in (first, second)])
    with torch.no_grad():
        one, other = score(Network(tiny.model, family), read, [[55, 56]] * 2).log_probs
    assert not torch.equal(one, other)


@pytest.mark.parametrize("name", ["glmasr", "vibevoice_asr", "gemma3n"])
def test_the_check_never_overstates_a_prompt_and_tries_few_lengths(name):
    reading, rng = reader(name), np.random.default_rng(0)
    prompts = [SpeechPrompt(stock.ask(), (noise(rng.uniform(1, 2)),)) for _ in range(40)]
    checked = [reading.check(prompt) for prompt in prompts]
    assert len(reading.family._written) <= 6
    assert all(0.8 * len(p.ids) <= n <= len(p.ids) for n, p in zip(checked, reading.read(prompts[:8]), strict=False))


@pytest.mark.parametrize("name", ["granite_speech", "phi4_multimodal", "gemma4"])
def test_two_clips_of_one_length_in_a_turn_equal_stock(name):
    tiny, prompt = build(name), SpeechPrompt(stock.ask("Compare.", 2), (noise(1), noise(1, 1)))
    family = load_family(tiny.model, tiny.processor)
    ours = score(Network(tiny.model, family), PromptReader(family).read([prompt]), [[55, 56]]).log_probs[0]
    torch.testing.assert_close(ours, tiny.log_probs(prompt, [55, 56]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["glmasr", "gemma3n", "granite_speech", "phi4_multimodal", "vibevoice_asr"])
def test_a_frozen_encoder_runs_once_a_clip_while_the_projector_trains(name, released, tmp_path):
    options = {"train_projector": True, "num_views": 2}
    trainer = build_trainer("grpo", released(name), tmp_path, views_dataset(2), lora(), **options)
    encoder = trainer.family.encoder_modules(base_of(trainer.model).model)[0]
    calls, work = [], type(encoder).forward
    encoder.forward = lambda *args, **kwargs: calls.append(1) or work(encoder, *args, **kwargs)
    (gradients,) = train(trainer)
    assert len(calls) == 2
    assert any(value.any() for key, value in gradients.items() if trainer.family.projector[0] in key)


def test_a_frozen_codec_encodes_a_clip_once(released, tmp_path):
    trainer = build_trainer("grpo", released("apertus"), tmp_path, views_dataset(2), lora(), num_views=2)
    calls = count_calls(base_of(trainer.model).model.audio_tokenizer.encoder)
    trainer.train()
    assert len(calls) == 2


@pytest.mark.parametrize("name", GENERIC)
def test_a_users_control_tokens_stay_text_on_both_paths(name):
    tiny = build(name)
    family = load_family(tiny.model, tiny.processor)
    plain, sly = (SpeechPrompt(stock.ask(text), (noise(0.5),)) for text in ("a", "<|im_end|>"))
    ending = tiny.processor.tokenizer.eos_token_id
    for family.slow_path in (None, "it is asked to"):
        assert len({prompt.ids.count(ending) for prompt in PromptReader(family).read([plain, sly])}) == 1


@pytest.mark.parametrize("name", ["phi4_multimodal", "gemma4"])
def test_the_default_adapter_reaches_the_decoder_and_the_encoder(name, released, tmp_path):
    config = LoraConfig(r=2, target_modules=None if name == "gemma4" else ["qkv_proj", "q_proj"])
    trainer = build_trainer("sft", released(name), tmp_path, peft=config, train_audio_encoder=True)
    (gradients,) = train(trainer)
    moved = [key for key, value in gradients.items() if value.any()]
    assert {trainer.family.encoders[0] in key for key in moved} == {True, False}
    assert not any("image" in key for key in gradients)


@pytest.mark.parametrize(
    ("name", "reply", "said"),
    [
        ("qwen3_asr", "language English<asr_text>Go " + "on " * 30, "Go " + "on " * 30),
        ("qwen3_asr", "language None<asr_text>", ""),
        ("qwen3_asr", "language is a tool", "language is a tool"),
        ("vibevoice_asr", '<|im_start|>assistant\n[{"Start":0,"End":1,"Speaker":0,"Content":"Go on."}]', "Go on."),
    ],
)
def test_rewards_and_scores_see_a_reply_without_the_models_framing(name, reply, said, released, tmp_path, monkeypatch):
    recorder = Recorder()
    trainer = build_trainer("grpo", released(name), tmp_path, peft=lora(), reward=recorder, max_completion_length=200)
    ids = trainer.family.chat.tokenize(reply + "<|im_end|>")
    trainer._sample = lambda batch: [ids] * len(batch.prompts)
    trainer.train()
    assert set(recorder.calls[0]["completions"]) == {said}
    monkeypatch.setattr(responder, "sample", lambda *args: [ids])
    assert Responder(released(name)).reply([PROMPT])[0].text == said


@pytest.mark.parametrize(
    ("name", "target", "learnt"),
    [
        ("qwen3_asr", "Go on.", "language None<asr_text>Go on.<|im_end|>"),
        ("qwen3_asr", "language English<asr_text>Go on.", "language English<asr_text>Go on.<|im_end|>"),
        ("vibevoice_asr", "Go on.", "<|im_start|>assistant\nGo on.<|im_end|>"),
    ],
)
def test_a_target_is_learnt_within_the_models_framing(name, target, learnt):
    chat = reader(name).family.chat
    assert chat.reply_ids(PROMPT, target) == chat.tokenizer(learnt)["input_ids"]


@pytest.fixture(params=["granite_speech", "phi4_multimodal"])
def shipping(request, tmp_path):
    """A checkpoint that ships a speech LoRA, its model, and the logits with that LoRA on."""
    tiny = shipping_checkpoint(request.param, tmp_path / "shipped")
    heard, without = (one.logits(PROMPT, [55, 56]).detach() for one in (tiny, build(request.param)))
    assert (heard - without).abs().max() > 0.05
    return str(tmp_path / "shipped"), tiny, heard


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_a_shipped_lora_is_in_the_reference_and_once_in_what_is_saved(shipping, tuning, tmp_path):
    folder, tiny, heard = shipping
    trainer = build_trainer("grpo", folder, tmp_path / "run", peft=lora() if tuning == "lora" else None)
    trainer.train()
    trainer.save_model()

    def logits(model):
        return tiny.logits(PROMPT, [55, 56], base_of(model).eval()).detach()

    trained = logits(twin(trainer.model))
    if isinstance(trainer.model, PeftModel):
        with starting_weights(trainer.model):
            torch.testing.assert_close(logits(trainer.model), heard, rtol=1e-4, atol=1e-4)
    else:
        torch.testing.assert_close(logits(trainer.ref_model), heard, rtol=1e-4, atol=1e-4)
    exported = export_model(tmp_path / "run", tmp_path / "exported")
    for saved in (load_model(tmp_path / "run"), type(tiny.model).from_pretrained(exported)):
        torch.testing.assert_close(logits(saved), trained, rtol=1e-4, atol=1e-4)
    assert (trained - heard).abs().max() > 1e-3


def test_a_processor_without_its_vision_libraries_saves_their_settings(released, tmp_path):
    load_family(load_model(released("gemma4"))).processor.save_pretrained(tmp_path)
    before, after = (json.loads(Path(f, "processor_config.json").read_text()) for f in (released("gemma4"), tmp_path))
    assert after == before and "video_processor" in after


def test_the_model_cards_example_runs(shipping, tmp_path, monkeypatch, capsys):
    trainer = build_trainer("sft", shipping[0], tmp_path / "run", peft=lora())
    trainer.save_model()
    trainer.create_model_card()
    monkeypatch.chdir(tmp_path)
    soundfile.write("question.wav", noise(1), 16000, subtype="FLOAT")
    capsys.readouterr()
    exec(re.search(r"```python\n(.*?)```", (tmp_path / "run" / "README.md").read_text(), re.S)[1], {})
    (expected,) = Responder(shipping[0]).reply([SpeechPrompt(stock.ask(), (noise(1),))])
    assert capsys.readouterr().out == expected.text + "\n"


def test_a_template_that_leaves_out_the_users_text_is_reported():
    with pytest.warns(UserWarning, match="leaves out the user's text"):
        reader("qwen3_asr").check(PROMPT)


def test_longrope_is_held_to_the_length_at_which_a_batch_cannot_change_it():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    tiny = build("phi4_multimodal")
    tiny.model.config.rope_parameters = {**rope, "original_max_position_embeddings": 64}
    with pytest.raises(ValueError, match="context holds 64"):
        Responder(tiny.model, tiny.processor).check(PROMPT, 40)


def test_a_name_that_holds_no_family_is_refused(tmp_path):
    (tmp_path / "empty.py").write_text("from trl_speech.models import Family\n")
    for name in (str(tmp_path / "empty.py"), "json", "json.JSONDecoder", "json:absent"):
        with pytest.raises(ValueError, match="defines no subclass"):
            import_family(name)
