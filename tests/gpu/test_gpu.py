"""The audio path on a GPU. Nothing is downloaded."""

import copy

import pytest
import torch
from transformers import BitsAndBytesConfig

import trl_speech
from benchmarks import step
from tests import stock
from tests.tiny import TEXT, noise, qwen2_audio, tiny_checkpoint
from tests.tiny_families import FAMILIES, build, checkpoint
from tests.tiny_generic import GENERIC, SLOW
from tests.training import QUIET, lora, shake, sum_reward, train, views_dataset
from trl_speech.data.rows import SpeechPrompt
from trl_speech.engine import Responder
from trl_speech.engine.decoding import graphs
from trl_speech.engine.decoding.drafts import Drafter
from trl_speech.engine.decoding.loop import sample
from trl_speech.engine.decoding.sampler import SamplingParams
from trl_speech.engine.network import Network
from trl_speech.engine.prompts import PromptReader
from trl_speech.engine.scoring.log_probs import score
from trl_speech.models.loading import load_family

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PROMPTS = [SpeechPrompt(stock.ask("What?"), (noise(seconds, seed),)) for seed, seconds in enumerate([1, 1, 3.3])]
WIDE = {**TEXT, "hidden_size": 128, "initializer_range": 0.1}


@pytest.fixture(autouse=True)
def offline_and_true_float32(monkeypatch, stand_ins):
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def on_gpu(**kwargs):
    model, processor = qwen2_audio(WIDE, **kwargs)
    return model.cuda(), processor, load_family(model, processor)


def test_log_probs_and_gradients_equal_the_stock_forward():
    model, processor, family = on_gpu()
    pairs = [(prompt, list(range(start, start + length))) for prompt in PROMPTS for start, length in ((1, 9), (5, 200))]
    pairs += [(prompt, [*reply[:4], 7, 7, 7]) for prompt, reply in pairs]
    prompts = PromptReader(family).read([prompt for prompt, _ in pairs])
    score(
        Network(model, family, reuse_encoder=False), prompts, [reply for _, reply in pairs]
    ).log_probs.sum().backward()
    ours = stock.gradients(model)
    for prompt, reply in pairs:
        stock.log_probs(model, processor, prompt.messages, prompt.clips, reply).sum().backward()
    assert stock.relative_error(ours, stock.gradients(model)) < 1e-4


@pytest.mark.parametrize("stops", [[0], list(range(0, 256, 41))])
def test_decoding_from_a_graph_or_with_drafts_equals_stock_generate(stops):
    model, processor, family = on_gpu()
    network, options = Network(model, family), {"max_new_tokens": 300, "eos_token_id": stops}
    assert graphs.can_capture(network)
    prompts = [PROMPTS[i] for i in (0, 1, 0, 2, 0, 1)]
    ours = sample(network, PromptReader(family).read(prompts), SamplingParams(do_sample=False, **options))
    banned = family.media_token_ids()
    theirs = {
        p: stock.greedy(model, processor, p.messages, p.clips, suppress_tokens=banned, **options) for p in PROMPTS
    }
    assert ours == [theirs[prompt] for prompt in prompts]

    read = PromptReader(family).read(prompts)
    drafters = {prompt: Drafter([theirs[prompt.source][:20] + theirs[prompt.source][22:]]) for prompt in read}
    drafting = SamplingParams(do_sample=False, prompt_lookup_num_tokens=16, **options)
    assert sample(network, read, drafting, None, drafters) == ours


def test_samples_from_a_graph_see_only_themselves_and_the_current_adapter():
    from peft import get_peft_model

    model, processor, family = on_gpu()
    model = get_peft_model(model, lora(target_modules=".*language_model.*_proj"))
    prompts = [prompt for prompt in PROMPTS for _ in range(5)]
    for seed in range(2):
        sampling = SamplingParams(150, list(range(0, 256, 61)), top_k=2, temperature=5.0)
        replies = sample(Network(shake(model, seed), family), PromptReader(family).read(prompts), sampling)
        for prompt, reply in zip(prompts, replies, strict=True):
            logits = stock.logits(model, processor, prompt.messages, prompt.clips, reply).detach()
            logits[:, family.media_token_ids()] = -torch.inf
            assert (logits.topk(2).indices.cpu() == torch.tensor(reply)[:, None]).any(1).all()


@pytest.mark.parametrize("name", FAMILIES + GENERIC + SLOW)
def test_every_family_scores_and_decodes_as_stock(name):
    tiny = build(name)
    family = load_family(tiny.model.cuda(), tiny.processor)
    network, prompts = Network(tiny.model, family), PromptReader(family).read(PROMPTS)
    replies = sample(network, prompts, SamplingParams(40, [0], do_sample=False, min_new_tokens=40))
    options = {"max_new_tokens": 40, "min_new_tokens": 40, "eos_token_id": [0]}
    assert replies == [tiny.greedy(p, suppress_tokens=family.media_token_ids(), **options) for p in PROMPTS]
    expected = torch.stack([tiny.log_probs(prompt, reply) for prompt, reply in zip(PROMPTS, replies, strict=True)])
    torch.testing.assert_close(score(network, prompts, replies).log_probs, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", FAMILIES + GENERIC + SLOW)
def test_every_family_trains_and_answers_in_bf16(tmp_path, name):
    options = {**QUIET, "use_cpu": False, "bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}}
    options |= {"max_completion_length": 24, "train_projector": name not in ("apertus", "muse_spark")}
    args = trl_speech.CrossAcousticGRPOConfig(tmp_path / "out", **options)
    folder = checkpoint(name, tmp_path / "model")
    trainer = trl_speech.CrossAcousticGRPOTrainer(folder, sum_reward, args, views_dataset(), peft_config=lora())
    assert any("lora_B" in key and gradient.any() for key, gradient in train(trainer)[0].items())
    trainer.save_model()
    responder = Responder(tmp_path / "out")
    assert responder.model.device.type == "cuda" and all(reply.ids for reply in responder.reply(PROMPTS, 24))
    assert bool(trainer.family.slow_path) == bool(responder.family.slow_path) == (name in SLOW)


@pytest.mark.parametrize("tuning", ["lora", "full", "qlora"])
@pytest.mark.parametrize("name", ["CrossAcousticGRPO", "ParaBridge", "SpeechSFT", "SpeechDPO"])
def test_every_trainer_trains_in_bf16(tmp_path, name, tuning):
    options = {**QUIET, "use_cpu": False, "bf16": True, "max_steps": 2, "train_projector": True}
    arguments = {} if tuning == "full" else {"peft_config": lora()}
    if name in ("CrossAcousticGRPO", "ParaBridge"):
        options |= {"max_completion_length": 40, "per_device_train_batch_size": 16 if "GRPO" in name else 2}
    if "GRPO" in name:
        arguments["reward_funcs"] = sum_reward
    if tuning == "qlora":
        pytest.importorskip("bitsandbytes")
        arguments["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype="bfloat16")
    args = getattr(trl_speech, f"{name}Config")(tmp_path, **options)
    data = views_dataset(reference="yes", chosen="yes", rejected="no")
    folder = tiny_checkpoint(tmp_path / "model", text=WIDE)
    gradients = train(getattr(trl_speech, f"{name}Trainer")(folder, args=args, train_dataset=data, **arguments))[1]
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    assert any("projector" in key and gradient.any() for key, gradient in gradients.items())


def test_a_step_with_no_advantage_gives_gradients_of_zero(tmp_path):
    options = {**QUIET, "use_cpu": False, "bf16": True, "train_projector": True, "max_completion_length": 4}
    args, folder = trl_speech.CrossAcousticGRPOConfig(tmp_path, beta=0, **options), tiny_checkpoint(tmp_path / "model")
    trainer = trl_speech.CrossAcousticGRPOTrainer(folder, lambda prompts, **_: [1.0] * 16, args, views_dataset())
    (gradients,) = train(trainer)
    assert any("projector" in key for key in gradients) and not any(each.any() for each in gradients.values())


@pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.mem_get_info()[1] < 70e9, reason="needs 80 GB")
def test_at_7b_in_bf16_we_are_as_close_to_float32_as_the_stock_forward_is():
    model, processor, *_ = step.build("7b")
    family = load_family(model, processor)
    prompts = [SpeechPrompt(stock.ask(), (noise(10, seed),)) for seed in range(4) for _ in range(4)]
    prompts = [prompts[i // 4 * 4] for i in range(16)]
    read = PromptReader(family).read(prompts)
    with torch.no_grad():
        replies = sample(Network(model, family), read, SamplingParams(128, []))
        ours = score(Network(model, family), read, replies).log_probs

        def stock_scores(model):
            return torch.stack(
                [
                    stock.log_probs(model, processor, p.messages, p.clips, r)
                    for p, r in zip(prompts, replies, strict=True)
                ]
            )

        theirs, exact = stock_scores(model), stock_scores(copy.deepcopy(model).float())
    assert (ours - exact).abs().mean() < 1.25 * (theirs - exact).abs().mean()
