"""The proof at load catches a wrong engine and passes an honest one, and the slow path then gives stock's results."""

import warnings
from dataclasses import replace

import pytest
import torch
from transformers import BitsAndBytesConfig

from tests import stock
from tests.planted import FAULTS, crash, dropped_clip, wrong_scale
from tests.tiny import TEXT, noise, qwen2_audio
from tests.tiny_families import FAMILIES, Tiny, build, checkpoint
from tests.tiny_generic import GENERIC
from tests.training import METHODS, QUIET, build_trainer, lora, train, views_dataset
from trl_speech import CrossAcousticDistillationConfig, CrossAcousticDistillationTrainer
from trl_speech.data.rows import SpeechPrompt
from trl_speech.engine import Responder
from trl_speech.engine.decoding.loop import sample
from trl_speech.engine.decoding.sampler import SamplingParams
from trl_speech.engine.network import Network
from trl_speech.engine.prompts import PromptReader
from trl_speech.engine.proof import find_fault
from trl_speech.models import Generic, Qwen2Audio
from trl_speech.models.loading import load_family, load_model
from trl_speech.trainers.bridge import base

pytestmark = pytest.mark.usefixtures("stand_ins")
PROMPT = SpeechPrompt(stock.ask("What?"), (noise(1.3),))


def fault_of(tiny, dtype=torch.float32, prompt=PROMPT):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The engine could not be checked")
        return find_fault(Network(tiny.model.to(dtype), load_family(tiny.model, tiny.processor)), prompt)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", FAMILIES + GENERIC)
def test_an_honest_model_passes(name, dtype):
    tiny, state = build(name), torch.get_rng_state()
    others = [SpeechPrompt(stock.ask("Hi <|im_end|>", n), (noise(0.11),) * n) for n in (0, 1, 2)]
    for prompt in [PROMPT, *others * (dtype == torch.float32)]:
        assert fault_of(tiny, dtype, prompt) is None
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("plant", FAULTS)
@pytest.mark.parametrize(("name", "kind"), [("qwen2_audio", Qwen2Audio), ("gemma4", Generic)])
def test_a_planted_fault_is_named(name, kind, plant, dtype, monkeypatch):
    named = plant(monkeypatch, kind)
    assert named in fault_of(build(name), dtype)


@pytest.mark.parametrize("seed", range(3))
def test_a_deep_model_that_amplifies_rounding_passes_and_its_faults_do_not(seed, monkeypatch):
    text = {**TEXT, "num_hidden_layers": 30, "hidden_size": 128, "intermediate_size": 256}
    tiny, prompt = Tiny(*qwen2_audio(text)), SpeechPrompt(stock.ask("What?"), (noise(2, seed),))
    assert fault_of(tiny, torch.bfloat16, prompt) is None
    named = FAULTS[seed](monkeypatch, Qwen2Audio)
    assert named in fault_of(tiny, torch.bfloat16, prompt)


def test_a_layer_that_mixes_neighbouring_tokens_is_caught():
    tiny = build("glmasr")
    mlp = tiny.model.model.language_model.layers[0].mlp
    mlp.register_forward_hook(lambda _, args, output: output + torch.nn.functional.pad(output, (0, 0, 3, -3)))
    assert "log-probabilities" in fault_of(tiny)


def test_a_quantised_model_passes_and_a_fault_in_it_is_caught(tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    folder = checkpoint("qwen3_asr", tmp_path, hidden_size=64)
    model = load_model(folder, quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"))
    Responder(model)
    assert find_fault(Network(model, load_family(model)), PROMPT) is None
    assert wrong_scale(monkeypatch, Generic) in find_fault(Network(model, load_family(model)), PROMPT)


def first_gradients(method, folder, output, **options):
    trainer = build_trainer(method, folder, output, peft=lora(init_lora_weights=False), train_projector=True, **options)
    trainer._sample = lambda batch: [[60 + i, 61, 70 + i][: 1 + i % 3] for i in range(len(batch.prompts))]
    return trainer.family.slow_path, train(trainer)[0], trainer.state.log_history[0]


@pytest.mark.parametrize(("method", "plant"), [*zip(METHODS, FAULTS, strict=False), ("grpo", crash)])
def test_a_trainer_that_finds_a_fault_says_so_and_learns_what_an_honest_one_does(
    method, plant, tiny_model, tmp_path, monkeypatch
):
    reason, honest, logs = first_gradients(method, tiny_model, tmp_path / "honest")
    named = plant(monkeypatch, Qwen2Audio)
    with pytest.warns(UserWarning, match=f"slow path, because .*{named}.* slower"):
        slow_reason, slow, slow_logs = first_gradients(method, tiny_model, tmp_path / "slow")
    assert reason is None and named in slow_reason
    assert stock.relative_error(slow, honest) < 1e-4
    for name in {"loss", "entropy", "mean_token_accuracy", "logits/chosen"} & set(logs):
        assert slow_logs[name] == pytest.approx(logs[name], abs=1e-4)


def test_the_reference_of_a_model_that_has_trained_before_keeps_its_own_weights(tiny_model, tmp_path, monkeypatch):
    model = build_trainer("sft", tiny_model, tmp_path / "sft").model
    crash(monkeypatch, Qwen2Audio)
    with pytest.warns(UserWarning, match="slow path"):
        trainer = build_trainer("grpo", model, tmp_path / "grpo", max_steps=2, bf16=True)
    trainer.train()
    assert trainer.state.log_history[1]["kl"] > 1e-3 and not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("name", [*FAMILIES, "gemma3n", "glmasr", "vibevoice_asr"])
def test_the_slow_path_replies_as_the_engine_does_whatever_the_checkpoint_prefers(name, tmp_path):
    prompts = [PROMPT, SpeechPrompt(stock.ask("Hm?", 0)), PROMPT]
    fast = Responder(checkpoint(name, tmp_path))
    expected = fast.reply(prompts, 12)
    assert fast.family.slow_path is None
    fast.family.slow_path = "it is asked to"
    fast.model.generation_config.update(repetition_penalty=5.0, min_new_tokens=12)
    assert fast.reply(prompts, 12) == expected


def test_evaluation_proves_the_model_on_its_first_audio(tiny_model, monkeypatch):
    expected = Responder(tiny_model).reply([PROMPT], 6)
    dropped_clip(monkeypatch, Qwen2Audio)
    responder = Responder(tiny_model)
    responder.reply([replace(PROMPT, messages=stock.ask("Hm?", 0), clips=())], 2)
    with pytest.warns(UserWarning, match="slow path"):
        assert responder.reply([PROMPT], 6) == expected


def test_the_slow_path_samples_from_the_whole_tempered_distribution():
    tiny = build("qwen3_asr")
    family = load_family(tiny.model, tiny.processor)
    family.slow_path = "it is asked to"
    prompt = SpeechPrompt(stock.ask("", 0))
    torch.manual_seed(0)
    drawn = sample(
        Network(tiny.model, family), PromptReader(family).read([prompt] * 2000), SamplingParams(1, [], True, 0.6)
    )
    logits = tiny.logits(prompt, [0])[0].detach()
    logits[family.media_token_ids()] = -torch.inf
    seen = torch.bincount(torch.tensor(drawn)[:, 0], minlength=len(logits)) / len(drawn)
    assert (seen - (logits / 0.6).softmax(-1)).abs().max() < 0.03 and (seen > 0).sum() > 50


@pytest.mark.parametrize("head_trains", [False, True])
@pytest.mark.parametrize("name", ["gemma4", "granite_speech"])
def test_distillation_keeps_a_models_logit_scale_and_cap(name, head_trains, tmp_path, monkeypatch):
    folder, found = checkpoint(name, tmp_path / "model"), []
    for reason in (None, "it is asked to"):
        monkeypatch.setattr(base, "find_fault", lambda network, prompt, reason=reason: reason)
        args = CrossAcousticDistillationConfig(str(tmp_path / str(len(found))), **QUIET, num_views=2, beta=0.5)
        with warnings.catch_warnings(action="ignore"):
            trainer = CrossAcousticDistillationTrainer(
                folder, args=args, train_dataset=views_dataset(8), peft_config=None if head_trains else lora()
            )
        trainer._sample = lambda batch: [[60, 61, 62]] * len(batch.prompts)
        found += train(trainer)
    assert stock.relative_error(*found) < 1e-3


def test_attention_that_the_plan_cannot_give_takes_the_slow_path():
    model, processor = qwen2_audio({**TEXT, "model_type": "gemma2", "head_dim": 8})
    with pytest.warns(UserWarning, match="slow path, because .*caps its scores"):
        (reply,) = Responder(model, processor).reply([PROMPT], 4)
    banned = load_family(model, processor).media_token_ids()
    options = {"max_new_tokens": 4, "suppress_tokens": banned}
    assert list(reply.ids) == stock.greedy(model, processor, PROMPT.messages, PROMPT.clips, **options)
