"""Scripts written for TRL, with nothing changed but the class's name and an audio column."""

import subprocess
import sys

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoTokenizer, BitsAndBytesConfig
from trl import DistillationConfig, GRPOConfig, SFTConfig

from tests import stock
from tests.tiny import TEXT, noise, tiny_checkpoint
from tests.training import QUIET, count_calls, lora, sum_reward, train, views_dataset
from trl_speech import CrossAcousticGRPOConfig, CrossAcousticGRPOTrainer, ParaBridgeTrainer, SpeechSFTTrainer
from trl_speech.models.loading import base_of, load_model

AUDIO = [{"array": noise(0.3, seed), "sampling_rate": 16000} for seed in range(8)]
QUESTIONS = [[{"role": "user", "content": f"Question {index}?"}] for index in range(8)]


def assert_trains_on_audio(trainer):
    heard = count_calls(base_of(trainer.model).model.audio_tower.conv1)
    assert any(gradient.any() for gradient in train(trainer)[0].values()) and heard
    assert not torch.is_autocast_enabled("cpu") and not trainer.family.slow_path


def test_a_grpo_script(tiny_model, tmp_path):
    def reward_unique_letters(completions, **kwargs):
        return [float(len(set(completion[0]["content"]))) for completion in completions]

    trainer = CrossAcousticGRPOTrainer(
        model=tiny_model,
        reward_funcs=reward_unique_letters,
        args=GRPOConfig(tmp_path, use_cpu=True, max_steps=1, max_completion_length=8, log_completions=True),
        train_dataset=Dataset.from_dict({"prompt": QUESTIONS, "audio": AUDIO}),
        processing_class=AutoTokenizer.from_pretrained(tiny_model, padding_side="left"),
        peft_config=LoraConfig(task_type="CAUSAL_LM"),
    )
    assert_trains_on_audio(trainer)


def test_a_distillation_script(tiny_model, tmp_path):
    trainer = ParaBridgeTrainer(
        model=tiny_model,
        teacher_model=tiny_checkpoint(tmp_path / "teacher", seed=1),
        args=DistillationConfig(tmp_path, use_cpu=True, max_steps=1, max_completion_length=8, log_completions=True),
        train_dataset=Dataset.from_dict({"prompt": QUESTIONS, "audio": AUDIO}),
    )
    assert_trains_on_audio(trainer)


def test_an_sft_script_and_then_grpo_on_the_model_in_memory(tiny_model, tmp_path):
    messages = [[*question, {"role": "assistant", "content": "An answer."}] for question in QUESTIONS]
    data = Dataset.from_dict({"messages": messages, "audio": AUDIO})
    trainer = SpeechSFTTrainer(
        tiny_model, SFTConfig(tmp_path, use_cpu=True, max_steps=1, learning_rate=0.01), train_dataset=data
    )
    assert_trains_on_audio(trainer)

    options = {**QUIET, "max_steps": 2, "max_completion_length": 3, "learning_rate": 0.01}
    args = CrossAcousticGRPOConfig(tmp_path / "grpo", **options)
    trainer = CrossAcousticGRPOTrainer(trainer.model, sum_reward, args, data)
    trainer.train()
    assert [entry["kl"] > 1e-5 for entry in trainer.state.log_history[:2]] == [False, True]


def test_qlora_trains_the_adapter_and_the_projector(tmp_path):
    pytest.importorskip("bitsandbytes")
    folder = tiny_checkpoint(tmp_path / "model", text={**TEXT, "hidden_size": 64})
    args = CrossAcousticGRPOConfig(tmp_path, **QUIET, max_completion_length=3, train_projector=True)
    quantised = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "peft_config": lora()}
    trainer = CrossAcousticGRPOTrainer(folder, sum_reward, args, views_dataset(), **quantised)
    (gradients,) = train(trainer)
    assert base_of(trainer.model).model.language_model.layers[0].mlp.up_proj.base_layer.weight.dtype == torch.uint8
    assert all(
        any(part in name and gradient.any() for name, gradient in gradients.items()) for part in ("lora_B", "projector")
    )


def test_a_quantised_model_that_has_generated_and_is_evaluated_still_trains(tmp_path):
    """Some CPUs repack 4-bit weights in eval mode, into a layout with no backward pass."""
    pytest.importorskip("bitsandbytes")
    folder = tiny_checkpoint(tmp_path / "model", text={**TEXT, "hidden_size": 64})
    options = {**QUIET, "max_completion_length": 3, "eval_on_start": True, "per_device_eval_batch_size": 16}
    model = load_model(folder, quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    ids = torch.tensor([[5, 6]])
    before = model(input_ids=ids).logits.detach()
    model.generate(input_ids=ids, max_new_tokens=1)
    args, data = CrossAcousticGRPOConfig(tmp_path, **options), views_dataset()
    trainer = CrossAcousticGRPOTrainer(model, sum_reward, args, data, data, peft_config=lora())
    (gradients,) = train(trainer)
    assert any(gradient.any() for gradient in gradients.values())
    with trainer.model.disable_adapter():  # the repacking rounds each block's scale to bf16
        torch.testing.assert_close(trainer.model(input_ids=ids).logits, before, atol=0.05, rtol=0)


def test_a_flash_attention_model_is_never_handed_a_mask_that_it_would_ignore(tiny_model, tmp_path):
    """FlashAttention is not installed, so any call to it would raise."""

    def gradients(backend):
        args = CrossAcousticGRPOConfig(tmp_path, **QUIET, max_completion_length=5)
        trainer = CrossAcousticGRPOTrainer(tiny_model, sum_reward, args, views_dataset(), peft_config=lora())
        trainer.model.config._attn_implementation = backend
        return train(trainer)[0]

    assert stock.relative_error(gradients("flash_attention_2"), gradients("sdpa")) == 0


KILLABLE = """
import os, signal, sys
from tests.training import *
from trl_speech import *

model, output, fate = sys.argv[1:]

def reward(trainer_state, **kwargs):
    if fate == "killed" and trainer_state.global_step == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return sum_reward(**kwargs)

options = {**QUIET, "max_steps": 5, "save_strategy": "steps", "save_steps": 2, "learning_rate": 0.01}
args = CrossAcousticGRPOConfig(output, **options, num_views=2, max_completion_length=4, train_projector=True)
data = augment_views(views_dataset(3), num_views=6)
trainer = CrossAcousticGRPOTrainer(model, reward, args, data, peft_config=lora(lora_dropout=0.1))
trainer.train(resume_from_checkpoint=fate == "resumed")
"""


@pytest.mark.slow
def test_a_run_killed_mid_step_resumes_to_the_same_weights(tiny_model, tmp_path, monkeypatch, pytestconfig):
    broken, unbroken = str(tmp_path / "broken"), str(tmp_path / "unbroken")
    killed = subprocess.run([sys.executable, "-c", KILLABLE, tiny_model, broken, "killed"], cwd=pytestconfig.rootpath)
    assert killed.returncode == -9
    for output, fate in ((broken, "resumed"), (unbroken, "left alone")):
        monkeypatch.setattr(sys, "argv", ["", tiny_model, output, fate])
        exec(KILLABLE, {})
    weights = [load_file(f"{output}/checkpoint-5/adapter_model.safetensors") for output in (broken, unbroken)]
    assert stock.relative_error(*weights) < 1e-6
