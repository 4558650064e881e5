"""A dry run measures the run that would follow, and leaves no trace."""

import json
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from transformers import Trainer, TrainerCallback

from tests.tiny import noise
from tests.training import (
    METHODS,
    REPLIES,
    Recorder,
    build_trainer,
    clip,
    dataset,
    lora,
    sum_reward,
    views_dataset,
    weights,
)
from trl_speech import dry_run_sampling, rejection_sample
from trl_speech.cli import main
from trl_speech.engine import Reply, Responder
from trl_speech.trainers.dry_run.batches import typical_batches
from trl_speech.trainers.dry_run.meter import Meter
from trl_speech.trainers.dry_run.schedule import evaluations


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only when a test says so."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    return clock


def contents(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def history(trainer):
    timings = ("time", "per_second")
    return [{k: v for k, v in log.items() if not any(t in k for t in timings)} for log in trainer.state.log_history]


@pytest.mark.parametrize(
    ("method", "options"),
    [
        *((method, {"peft": lora(lora_dropout=0.1)}) for method in METHODS),
        ("grpo", {"steps_per_generation": 2, "num_iterations": 2, "weight_decay": 0.1, "sft_steps": 1}),
        ("sft", {"gradient_accumulation_steps": 3, "bf16": True, "warmup_steps": 1}),
        ("grpo", {"data": views_dataset(4).to_iterable_dataset(), "beta": 0.0}),
    ],
)
def test_training_after_a_dry_run_is_the_same_as_without_one(tiny_model, tmp_path, method, options):
    runs = []
    for dry in (False, True):
        evaluated = {"eval_data": views_dataset(2, **REPLIES), "eval_strategy": "steps", "eval_steps": 2}
        trainer = build_trainer(method, tiny_model, tmp_path / str(dry), max_steps=2, **evaluated, **options)
        if dry:
            assert trainer.dry_run(steps=1).steps == 2
        trainer.train()
        runs.append((weights(trainer.model), history(trainer), random.random()))
    torch.testing.assert_close(runs[0][0], runs[1][0], rtol=0, atol=0)
    assert runs[0][1:] == runs[1][1:]


def test_a_dry_run_between_two_runs_keeps_the_optimizers_state_and_the_history(tiny_model, tmp_path):
    runs = []
    for dry in (False, True):
        evaluated = {"eval_data": {"a": views_dataset(1), "b": views_dataset(2).to_iterable_dataset()}}
        options = {"eval_strategy": "epoch", "lr_scheduler_type": "constant", "max_steps": 2, **evaluated}
        trainer = build_trainer("parabridge", tiny_model, tmp_path / str(dry), **options)
        trainer.train()
        if dry:
            before = history(trainer)
            result = trainer.dry_run(steps=1)
            assert history(trainer) == before and result.eval_seconds > 0 and "b dataset is a stream" in str(result)
        trainer.train()
        runs.append(weights(trainer.model))
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_a_clip_that_cannot_be_decoded_is_named_and_leaves_no_checkpoint(tiny_model, tmp_path):
    soundfile.write(tmp_path / "bad.wav", np.r_[noise(2.0), np.nan], 16000, subtype="FLOAT")
    soundfile.write(tmp_path / "good.wav", noise(0.2), 16000)
    data = dataset(*({"audio": str(tmp_path / f"{name}.wav"), **REPLIES} for name in ["good"] * 7 + ["bad"]))
    with pytest.raises(ValueError, match=r"Row 7 .*bad\.wav"):
        build_trainer("sft", tiny_model, tmp_path / "out", data, max_steps=4).dry_run(steps=1)
    assert not (tmp_path / "out").exists()


def test_a_users_optimizer_and_weights_survive_gradients_that_are_not_finite(tiny_model, tmp_path):
    trainer = build_trainer("sft", tiny_model, tmp_path)
    trainer.optimizer = optimizer = torch.optim.AdamW(trainer.model.parameters(), lr=0.5)
    trainer.model.lm_head.weight.register_hook(lambda gradient: gradient * torch.nan)
    before = weights(trainer.model)
    trainer.dry_run(steps=1)
    torch.testing.assert_close(weights(trainer.model), before, rtol=0, atol=0)
    assert not optimizer.state and optimizer.param_groups[0]["lr"] == 0.5
    assert all(weight.grad is None for weight in trainer.model.parameters())


def test_nothing_is_saved_or_reported_and_the_hub_waits_for_training(tiny_model, tmp_path, monkeypatch):
    class Tracker(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            events.append("tracked")

        on_log = on_save = on_evaluate = on_train_begin

    events = []
    monkeypatch.setattr(Trainer, "init_hf_repo", lambda self: events.append("repository"))
    options = {"log_completions": True, "eval_data": views_dataset(), "eval_on_start": True, "push_to_hub": True}
    trainer = build_trainer("grpo", tiny_model, tmp_path / "new" / "out", **options)
    trainer.add_callback(Tracker())
    trainer.dry_run(steps=1)
    assert not events and not list(tmp_path.iterdir())
    trainer.train()
    assert events[:2] == ["repository", "tracked"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_earlier_runs_folder_is_left_alone_and_pointed_out(tiny_model, tmp_path, overwrite):
    build_trainer("sft", tiny_model, tmp_path, save_strategy="steps").train()
    before = contents(tmp_path)
    options = {"save_strategy": "steps", "save_total_limit": 1, "log_completions": True}
    result = build_trainer("grpo", tiny_model, tmp_path, overwrite_output_dir=overwrite, **options).dry_run(steps=1)
    assert contents(tmp_path) == before
    assert ("holds a run already" in str(result)) != overwrite


@pytest.mark.parametrize(
    "options",
    [
        {"max_steps": -1, "num_train_epochs": 1},
        {"max_steps": 14, "steps_per_generation": 2, "eval_strategy": "steps", "eval_steps": 4, "eval_on_start": True},
        {"max_steps": -1, "num_train_epochs": 2, "gradient_accumulation_steps": 2, "eval_strategy": "epoch"},
    ],
)
def test_the_time_is_the_real_runs_when_a_rare_long_row_takes_most_of_it(tiny_model, tmp_path, clock, options):
    """Here a step costs a second for each second of audio, and the first costs 5 more."""

    def reward(audio, completion_ids, **kwargs):
        clock.now += sum(map(len, audio)) / 16000 + 5 * (not clock.now)
        return sum_reward(completion_ids)

    data = dataset(*({"audio": clip(4.0 if index == 5 else 0.1, index)} for index in range(14)))
    options = {"reward": reward, "eval_data": data.select(range(4, 7)), "per_device_eval_batch_size": 4, **options}
    trainer = build_trainer("grpo", tiny_model, tmp_path, data, max_completion_length=1, **options)
    result = trainer.dry_run(steps=4)
    clock.now = 0.0
    trainer.train()
    assert result.steps == trainer.state.global_step
    assert result.run_seconds == pytest.approx(clock.now, rel=0.02)


def test_the_largest_batch_gets_its_pass_though_its_rewards_are_flat_and_then_runs_to_the_limit(tiny_model, tmp_path):
    data = dataset(*({"audio": clip(3.0 if row == 7 else 0.1, row), "solution": str(row)} for row in range(12)))
    reward = Recorder(lambda completions, **kwargs: [1.0] * len(completions))
    options = {"max_steps": 12, "beta": 0.0, "max_completion_length": 4, "gradient_accumulation_steps": 2}
    trainer = build_trainer(
        "grpo", tiny_model, tmp_path, data, reward=reward, activation_checkpointing=False, **options
    )
    trainer._sampling = type(trainer._sampling)(4, trainer._sampling.eos_token_id, sequence_bias=[[[258], 99.0]])
    trained = []
    trainer.model.model.language_model.norm.register_full_backward_hook(
        lambda module, inputs, outputs: trained.append((len(reward.calls), outputs[0].shape[-2]))
    )
    result = trainer.dry_run(steps=1)

    *_, largest, at_limit = reward.calls
    assert "7" in largest["solution"] and largest["solution"] == at_limit["solution"]
    assert [set(map(len, call["completion_ids"])) for call in (largest, at_limit)] == [{1}, {4}]
    assert {call for call, tokens in trained if tokens > 75} == {3, 4}
    assert result.at_token_limit is not None and "100% of the groups" in str(result)
    assert {(reply.rewards["recorder"], reply.solution == str(reply.row)) for reply in result.replies} == {(1.0, True)}


def test_running_out_of_memory_only_at_the_token_limit_is_a_note(tiny_model, tmp_path):
    def reward(completion_ids, **kwargs):
        if next(calls) == failing:
            raise torch.OutOfMemoryError
        return sum_reward(completion_ids)

    trainer = build_trainer("grpo", tiny_model, tmp_path, reward=reward)
    calls, failing = iter(range(4)), 3
    result = trainer.dry_run(steps=1)
    assert result.at_token_limit is None and "Memory ran out" in str(result)
    calls, failing = iter(range(4)), 2
    with pytest.raises(torch.OutOfMemoryError, match="largest"):
        trainer.dry_run(steps=1)


def test_typical_batches_give_the_mean_of_any_skewed_sizes():
    for seed in range(50):
        rng = np.random.default_rng(seed)
        sizes = rng.lognormal(5, rng.uniform(0.1, 1.5), rng.integers(100, 2000))
        chosen = typical_batches(sizes, 6)
        assert len(chosen) <= 6 and sum(one.share for one in chosen) == pytest.approx(1)
        assert sum(one.share * sizes[one.index] for one in chosen) == pytest.approx(sizes.mean(), rel=0.06)


@pytest.mark.parametrize(
    ("strategy", "every", "delay", "expected"),
    [("no", 1, 0, 0), ("steps", 4, 0, 3), ("steps", 0.5, 0, 2), ("steps", 2, 5, 3), ("epoch", 1, 2, 3)],
)
def test_evaluations_are_counted_for_ten_steps_in_epochs_of_three(strategy, every, delay, expected):
    args = SimpleNamespace(eval_strategy=strategy, eval_steps=every, eval_delay=delay, eval_on_start=False)
    assert evaluations(args, 10, 3) == expected


def test_the_meter_sees_a_peak_that_has_passed_and_forgets_it_after_the_lap():
    with Meter(torch.device("cpu")) as meter:
        before = meter.lap().peak_bytes
        block = np.ones(2**27, np.uint8)
        while meter._resident < before + 0.9 * block.nbytes:
            time.sleep(0.01)
        del block
        assert meter.lap().peak_bytes - meter.lap().peak_bytes == pytest.approx(2**27, rel=0.1)


def test_a_dry_run_of_sampling_draws_few_batches_and_scales_what_they_keep(tiny_model, clock):
    def reward(completions, **kwargs):
        clock.now += 1
        return [1.0] * len(completions)

    class Terse(Responder):
        def sample(self, read, *args):
            return [Reply("Yes.", truncated=False)] * len(read)

    data = views_dataset(40)
    result, rows = dry_run_sampling(rejection_sample, Terse(tiny_model), data, [reward], steps=2, num_generations=2)
    assert (clock.now, result.steps, result.run_seconds) == (3, 10, pytest.approx(10))
    assert len(rows) == 40 and rows.column_names == [*data.column_names, "reference"]
    assert dry_run_sampling(rejection_sample, Terse(tiny_model), data, [reward], threshold=2, steps=1)[1] is None


SAMPLING = "--max_completion_length 3 --num_generations 4 --reward_funcs tests.training.sum_reward"


@pytest.mark.parametrize(
    "command",
    [
        "sft",
        "dpo",
        f"grpo {SAMPLING} --log_completions --log_completions_hub_repo nobody/nothing",
        "distill --augment_views 2 --max_completion_length 3",
        "parabridge --max_completion_length 3",
        f"dpo {SAMPLING}",
        f"rft {SAMPLING}",
    ],
)
def test_every_training_command_has_a_dry_run(tiny_model, tmp_path, capsys, monkeypatch, command):
    soundfile.write(tmp_path / "a.wav", noise(0.3), 16000)
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps({'audio': 'a.wav', **REPLIES})}\n" * 4)
    monkeypatch.setattr(
        Responder, "sample", lambda _, read, *args: [Reply(f"{i}.", False, [i]) for i in range(len(read))]
    )
    before = contents(tmp_path).keys()
    flags = f"--model_name_or_path {tiny_model} --dataset_name {tmp_path}/rows.jsonl --output_dir {tmp_path}/out"
    main(f"{command} {flags} --per_device_train_batch_size 4 --dry_run --dry_run_steps 1".split())
    printed = capsys.readouterr().out
    assert printed.count("Peak memory") == 1 + (command.endswith("sum_reward")) and "Time for the run" in printed
    assert ("Completion" in printed) == ("max_completion_length" in command)
    assert contents(tmp_path).keys() == before
