"""Rollouts through TRL's real `VLLMGeneration`, around a stand-in for vLLM's engine built of stock transformers."""

import contextlib
import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from peft import get_peft_model
from trl.generation import vllm_generation
from trl.trainer import distillation_trainer, grpo_trainer

from tests import tiny_families
from tests.distributed.launching import settle
from tests.tiny import TEXT, noise, tiny_checkpoint
from tests.trainers.vllm_support import KINDS, NOT_HEARD, SERVED, Engine, build, check_replies
from tests.training import QUIET, At, Recorder, clip, dataset, lora, shake, sum_reward, trained_adapter, views_dataset
from trl_speech import CrossAcousticGRPOConfig, CrossAcousticGRPOTrainer
from trl_speech.data.rows import parse_row
from trl_speech.engine.vllm.agreement import Comparison
from trl_speech.models.loading import load_family, load_model

pytestmark = pytest.mark.slow


def install(patch):
    """Make TRL take the stand-in for vLLM 0.30."""
    for module in (vllm_generation, grpo_trainer, distillation_trainer):
        patch.setattr(module, "is_vllm_available", lambda min_version="0.0.0": min_version <= "0.30.0")
    patch.setattr(vllm_generation, "LLM", Engine, raising=False)
    patch.setattr(vllm_generation, "SamplingParams", SimpleNamespace, raising=False)
    patch.setattr(os, "environ", os.environ.copy())  # TRL sets the variables of a distributed launch


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    install(monkeypatch)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("vllm")
    return functools.cache(lambda name: tiny_families.checkpoint(name, root / name))


@pytest.fixture
def make(tmp_path):
    return functools.partial(build, tmp_path)


def engine_of(trainer):
    return trainer.vllm_generation.llm._llm


@pytest.fixture
def comparisons(monkeypatch):
    """Every comparison that the check judges."""
    seen, make = [], Comparison.of
    monkeypatch.setattr(Comparison, "of", lambda *args: seen.append(make(*args)) or seen[-1])
    return seen


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", SERVED)
def test_the_engine_expands_placeholders_once(name, kind, folder, make, comparisons):
    samples = 16_077  # a partial frame, which vLLM and transformers count differently for Qwen3-Omni
    trainer = make(
        kind, folder(name), dataset(*({"audio": clip(samples / 16000, i), "prompt": "Say."} for i in (0, 1)))
    )
    trainer.train()

    engine, tiny = engine_of(trainer), tiny_families.build(name)
    expected = tiny.prompt_ids(parse_row({"audio": noise(samples / 16000), "prompt": "Say."}, "row").prompt())
    assert [output.prompt_token_ids for output in engine.outputs[0]] == [expected] * 2
    assert [prompt.ids for prompt in trainer._buffered_inputs[0].prompts] == [expected] * 2
    for request, prompt in zip(engine.requests[0], trainer._buffered_inputs[0].prompts, strict=True):
        assert request["prompt_token_ids"].count(tiny.model.config.audio_token_id) == 1
        ((sent, _),) = request["multi_modal_data"]["audio"]
        assert np.array_equal(sent, prompt.sounds[0].samples[: 16_000 if name == "qwen3_omni" else None])
    assert len(comparisons) == 4
    assert max(comparison.own for comparison in comparisons) < 1e-3


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_expanded_twice_stops_the_run(kind, folder, make):
    trainer = make(kind, folder("qwen2_audio"), max_steps=2)
    engine, placeholder = engine_of(trainer), trainer.family.chat.placeholder_id
    answer = engine._answer

    def twice(request, params):
        output = answer(request, params)
        ids = output.prompt_token_ids
        if trainer.state.global_step == 1:  # the ids are compared at every rollout
            ids[ids.index(placeholder) : ids.index(placeholder)] = [placeholder] * (ids.count(placeholder) - 1)
        return output

    engine._answer = twice
    with pytest.raises(RuntimeError, match=r"Row \d.*vLLM's prompt .* differs from the trainer's"):
        trainer.train()


def by_ids():
    cache = {}
    return lambda ids, clips: cache.setdefault((tuple(ids), *map(len, clips)), clips)


MISHEARINGS = {
    "silence": lambda: lambda ids, clips: [np.zeros_like(one) for one in clips],
    "another clip": lambda: lambda ids, clips: [noise(len(one) / 16000, 77) for one in clips],
    "half the speed": lambda: lambda ids, clips: [one.repeat(2)[: len(one)] for one in clips],
    "a cache keyed on ids": by_ids,
}


@pytest.mark.parametrize("fault", MISHEARINGS)
@pytest.mark.parametrize("name", SERVED)
def test_other_audio_under_the_same_ids_stops_the_first_rollout(name, fault, folder, make):
    recorder = Recorder()
    # So cold that every sampled token has a log-probability of 0, whatever was heard.
    trainer = make("grpo", folder(name), reward=recorder, temperature=0.01, top_k=1)
    engine_of(trainer).hear = MISHEARINGS[fault]()
    with pytest.raises(RuntimeError, match=NOT_HEARD):
        trainer.train()
    assert not recorder.calls


@pytest.mark.parametrize("fault", ["no audio", "stale weights", "NaN"])
def test_an_engine_that_computes_something_else_stops_parabridge(fault, folder, make):
    trainer = make("parabridge", folder("qwen2_audio"))
    engine = engine_of(trainer)
    inputs, answer = engine._inputs, engine._answer

    def not_a_number(request, params):
        output = answer(request, params)
        for entry in (output.outputs[0].logprobs or [{}])[0].values():
            entry.logprob = float("nan")
        return output

    if fault == "no audio":
        engine._inputs = lambda request: {key: value for key, value in inputs(request).items() if "feature" not in key}
    elif fault == "stale weights":
        shake(trainer.model)
        engine.llm_engine.model_executor.driver_worker.model_runner.reload_weights = lambda **_: None
    else:
        engine._answer = not_a_number
    with pytest.raises(RuntimeError, match=NOT_HEARD):
        trainer.train()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", SERVED)
def test_a_bf16_engine_is_no_alarm(name, dtype, folder, make, comparisons, monkeypatch):
    """Also where two views are so alike that rounding matters more than which was heard."""
    monkeypatch.setattr(vllm_generation, "LLM", functools.partial(Engine, dtype=torch.bfloat16))
    views = [noise(0.5), noise(0.5) * 1.001]
    data = dataset({"views": [{"array": view.tolist(), "sampling_rate": 16000} for view in views], "prompt": "Say."})
    for rows in (data, views_dataset()):
        trainer = make("grpo", folder(name), rows, lora(), model_init_kwargs={"dtype": dtype})
        shake(trainer.model)
        trainer.train()
    assert len(comparisons) == 8
    assert min(comparison.own for comparison in comparisons) > 1e-4


@pytest.mark.parametrize(
    ("engine", "options", "distance", "stops"),
    [
        (torch.float32, {}, 0.04, True),
        (torch.float16, {}, 0.02, False),
        (torch.float16, {}, 0.08, True),
        (torch.bfloat16, {}, 0.08, False),
        (torch.float32, {"bf16": True}, 0.08, False),
        (torch.float32, {"model_init_kwargs": {"dtype": "bfloat16"}}, 0.08, False),
        (torch.bfloat16, {"bf16": True}, 0.2, True),
    ],
)
def test_the_limit_follows_the_coarsest_precision(engine, options, distance, stops, folder, make, monkeypatch):
    monkeypatch.setattr(vllm_generation, "LLM", functools.partial(Engine, dtype=engine))
    monkeypatch.setattr(Comparison, "of", lambda label, *_: Comparison(label, distance, 0.9, 0.0))
    trainer = make("grpo", folder("qwen2_audio"), **options)
    with pytest.raises(RuntimeError, match=NOT_HEARD) if stops else contextlib.nullcontext():
        assert trainer.train().global_step == 1


def test_a_sync_that_does_nothing_is_found_once_the_weights_have_moved(folder, make):
    trainer = make("grpo", folder("qwen2_audio"), max_steps=9, learning_rate=0.0)
    trainer.vllm_generation.sync_weights = lambda: None
    trainer.add_callback(At(2, lambda: shake(trainer.model)))
    with pytest.raises(RuntimeError, match=NOT_HEARD):
        trainer.train()
    assert trainer.state.global_step == 3


def test_a_second_run_does_not_sample_from_the_first_ones_weights(folder, make):
    trainer = make("grpo", folder("qwen2_audio"), learning_rate=0.0)
    for _ in range(2):
        check_replies(trainer, "qwen2_audio")


def test_a_dry_run_samples_with_the_engine_and_leaves_its_check_to_the_real_run(folder, make, comparisons):
    trainer = make("grpo", folder("qwen2_audio"))
    result = trainer.dry_run(steps=1)
    assert len(result.replies) == 2 and result.at_token_limit is None
    checked = len(comparisons)
    check_replies(trainer, "qwen2_audio")
    assert len(comparisons) > checked


def test_the_runs_seed_outlives_the_engines_own(folder, make):
    def replies(seed):
        recorder = Recorder()
        make("grpo", folder("qwen2_audio"), views_dataset(1), reward=recorder, seed=seed, num_views=1).train()
        return recorder.calls[0]["completion_ids"], torch.initial_seed()

    assert replies(1) == replies(1) != replies(2)
    assert replies(3)[1] == 3


def test_an_expert_switched_at_two_tokens_is_no_alarm():
    theirs = torch.tensor([0.5, 0.5]).repeat(16, 1)
    rounded = theirs + torch.tensor([0.004, -0.004])
    switched = torch.cat([torch.tensor([[0.7, 0.3]] * 2), rounded[2:]])
    assert not Comparison.of("row", theirs, switched, rounded[None]).heard_rival
    assert Comparison.of("row", theirs, theirs + torch.tensor([0.02, -0.02]), rounded[None]).heard_rival


def test_a_deaf_model_is_reported_as_unconfirmed(folder, make):
    model = load_model(folder("qwen2_audio"))
    model.model.multi_modal_projector.linear.weight.data.zero_()
    with pytest.warns(UserWarning, match="could not confirm that vLLM hears"):
        make("grpo", model).train()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", SERVED)
def test_the_engine_gets_the_trained_adapter_and_projector_and_not_the_frozen_copy(name, kind, folder, make):
    projector = list(load_family(load_model(folder(name))).projector)
    model = trained_adapter(folder(name), modules_to_save=projector)
    trainer = make(kind, model, train_projector=True)
    assert "ref" in trainer.model.peft_config
    shake(trainer.model, seed=1)
    trainer.args.learning_rate = 0.0
    trainer.train()

    merged = dict(trainer.model.merge_and_unload().named_parameters())
    for key, parameter in engine_of(trainer).model.named_parameters():
        torch.testing.assert_close(parameter, merged[key])


def test_each_step_syncs_and_the_check_runs_ever_more_rarely_and_leaves_the_settings(folder, make):
    recorder = Recorder()
    options = {"temperature": 0.7, "top_k": 5, "vllm_enable_sleep_mode": True, "learning_rate": 1e-2}
    trainer = make("grpo", folder("qwen2_audio"), reward=recorder, max_steps=3, **options)
    trainer.train()

    engine = engine_of(trainer)
    assert [params.max_tokens for params in engine.params] == [3, 16, 16, 3, 16, 16, 3]
    assert engine.params[0] == engine.params[-1]
    assert len(engine.synced) == 3
    assert engine.asleep
    assert recorder.calls[2]["completion_ids"] == [output.outputs[0].token_ids for output in engine.outputs[-1]]
    gaps = [log["sampling/sampling_logp_difference/max"] for log in trainer.state.log_history[:2]]
    assert max(gaps) < 0.3  # the trainer still gives the banned tokens their share of this small vocabulary


def test_a_reply_never_holds_a_placeholder(folder, make):
    recorder, placeholder = Recorder(), tiny_families.build("qwen2_audio").model.config.audio_token_id
    biases = {str(placeholder): 100, "7": 50}  # as a config file gives them
    make("grpo", folder("qwen2_audio"), reward=recorder, generation_kwargs={"logit_bias": biases}).train()
    assert recorder.calls[0]["completion_ids"] == [[7, 7, 7]] * 2


def test_text_rows_and_two_clips_and_a_check_that_waits_for_audio(folder, make):
    rows = dataset({"prompt": "Write."}, {"prompt": "<audio> or <audio>?", "audio": [clip(0.5, 0), clip(0.3, 1)]})
    trainer = make("grpo", folder("qwen2_audio"), rows, max_steps=2, shuffle_dataset=False)
    trainer.train()
    text, spoken, *probes = engine_of(trainer).requests
    assert list(text[0]) == ["prompt_token_ids"]
    assert [len(samples) for samples, _ in spoken[0]["multi_modal_data"]["audio"]] == [8000, 4800]
    assert len(probes) == 2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen2_audio", {"generation_kwargs": {"seed": 1}}, "cannot set `seed`"),
        ("qwen2_audio", {"vllm_model_impl": "transformers"}, "vllm_model_impl"),
        ("qwen2_audio", {"generation_kwargs": {"n": 2}}, "cannot set `n`"),
        ("voxtral", {}, "cannot be used with Voxtral"),
    ],
)
def test_what_cannot_work_is_refused_before_the_engine_is_built(
    kind, name, options, message, folder, make, monkeypatch
):
    monkeypatch.delattr(vllm_generation, "LLM")
    with pytest.raises(ValueError, match=message):
        make(kind, folder(name), **options)


def test_models_that_vllm_would_build_wrongly_are_refused(folder, make, tmp_path):
    with pytest.raises(ValueError, match="'llama' language model"):
        make("grpo", tiny_checkpoint(tmp_path / "llama", text={**TEXT, "model_type": "llama"}))

    thinker = load_model(folder("qwen2_5_omni"))
    thinker.save_pretrained(tmp_path / "thinker")
    processor = load_family(thinker).processor
    processor.save_pretrained(tmp_path / "thinker")
    with pytest.raises(ValueError, match="holds only the thinker"):
        make("grpo", str(tmp_path / "thinker"))

    # Taken out of the full model, a thinker would send its weights without the prefix that vLLM looks for.
    full = transformers.Qwen3OmniMoeForConditionalGeneration.from_pretrained(folder("qwen3_omni"))
    args = CrossAcousticGRPOConfig(str(tmp_path), **QUIET, use_vllm=True)
    processor = tiny_families.build("qwen3_omni").processor
    with pytest.raises(ValueError, match="Pass `model` as a path"):
        CrossAcousticGRPOTrainer(full.thinker, sum_reward, args, views_dataset(), processing_class=processor)

    config = lora(target_modules=".*language_model.*q_proj", modules_to_save=["multi_modal_projector"])
    with pytest.raises(ValueError, match="under the name 'default'"):
        make("grpo", get_peft_model(load_model(folder("qwen2_audio")), config, "mine"), beta=0.0, train_projector=True)


def test_flamingo_takes_one_clip_a_prompt(folder, make):
    turns = [
        {"role": role, "content": "<audio>" if role == "user" else "Yes."} for role in ("user", "assistant", "user")
    ]
    with pytest.raises(ValueError, match=r"Row 0.*2 clips, and vLLM takes 1"):
        make("grpo", folder("flamingo"), dataset({"prompt": turns, "audio": [clip(0.5, 0), clip(0.5, 1)]})).train()


def test_two_processes_share_an_engine_though_one_has_no_audio(folder, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", "2"]
    port = str(vllm_generation.ensure_master_addr_port() or os.environ["MASTER_PORT"])
    command = [*launch, "--master-port", port, "-m", "tests.trainers.test_vllm", folder("qwen2_audio"), str(tmp_path)]
    subprocess.run(command, check=True, timeout=400, cwd=Path(__file__).parents[2])
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second
    assert first["clips"] == [[1, 1, 0, 0]] * 3
    assert NOT_HEARD in first["error"]


def two_processes(model, output):
    install(SimpleNamespace(setattr=lambda target, name, value, **_: target is os or setattr(target, name, value)))
    rows = dataset({"prompt": "Say.", "audio": clip(0.5, 0)}, {"prompt": "Write."})
    options = {"vllm_tensor_parallel_size": 2, "shuffle_dataset": False, "ddp_backend": "gloo"}
    trainer = build(output, "grpo", model, rows, **options)
    trainer.train()
    clips = [[int("multi_modal_data" in request) for request in call] for call in engine_of(trainer).requests]
    trainer = build(output, "grpo", model, rows, **options)
    engine_of(trainer).hear = MISHEARINGS["silence"]()
    with pytest.raises(RuntimeError) as error:
        trainer.train()
    Path(output, f"{trainer.args.process_index}.json").write_text(
        json.dumps({"clips": clips, "error": str(error.value)})
    )


if __name__ == "__main__":
    two_processes(*sys.argv[1:])
    settle()
