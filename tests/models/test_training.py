"""Every trainer on every family: train, save, resume, evaluate."""

import math

import pytest
import soundfile
import torch
from datasets import Dataset
from peft import LoraConfig

from tests import stock
from tests.tiny import noise
from tests.tiny_families import FAMILIES, OMNI, build
from tests.tiny_generic import GENERIC, SLOW
from trl_speech import evaluate, export_model
from trl_speech.data.rows import SpeechPrompt
from trl_speech.models.loading import base_of, load_model
from trl_speech.trainers.dpo import SpeechDPOTrainer
from trl_speech.trainers.grpo import CrossAcousticGRPOTrainer
from trl_speech.trainers.parabridge import ParaBridgeTrainer
from trl_speech.trainers.sft import SpeechSFTTrainer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("stand_ins")]


def token_reward(completion_ids, **kwargs):
    return [float(sum(ids) % 17) for ids in completion_ids]


# Each method also takes a different choice of what trains.
METHODS = {
    "sft": (SpeechSFTTrainer, {"train_audio_encoder": True, "train_projector": True}, {}),
    "grpo": (
        CrossAcousticGRPOTrainer,
        {"train_projector": True, "num_generations": 2, "max_completion_length": 3},
        {"reward_funcs": token_reward},
    ),
    "parabridge": (ParaBridgeTrainer, {"max_completion_length": 3, "scaffold": "Listen."}, {}),
    "dpo": (SpeechDPOTrainer, {}, {}),
}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    paths = [str(tmp_path_factory.mktemp("clips") / "clip.wav") for _ in range(4)]
    for seed, path in enumerate(paths):
        soundfile.write(path, noise(0.5 + 0.4 * seed, seed), 16000)
    texts = {"prompt": "What?", "solution": "a", "reference": "a", "chosen": "a", "rejected": "b"}
    return Dataset.from_list([{**texts, "views": paths[:2]}, {**texts, "views": paths[2:]}])


def make_trainer(method, model, lora, rows, folder):
    kind, options, arguments = METHODS[method]
    if any(name in model for name in ("vibevoice_asr", "gemma4_unified", "apertus")):
        options = {**options, "train_audio_encoder": False}
    if any(name in model for name in ("apertus", "muse_spark")):
        options = {**options, "train_projector": False}
    sizes = {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    args = kind.config_class(str(folder), learning_rate=0.01, use_cpu=True, bf16=False, **sizes, **options)
    peft_config = LoraConfig(r=2, target_modules="all-linear") if lora else None
    return kind(model=model, args=args, train_dataset=rows, peft_config=peft_config, **arguments)


def trainable(trainer):
    return {name: p.detach().clone() for name, p in trainer.model.named_parameters() if p.requires_grad}


RUNS = [(name, "lora", method) for name in FAMILIES for method in METHODS]
RUNS += [(name, "full", method) for name in OMNI for method in METHODS]
RUNS += [(name, "lora", method) for name in GENERIC + SLOW for method in ("grpo", "sft")]
RUNS += [(name, "full", "sft") for name in ("gemma3n", "granite_speech", "phi4_multimodal", "qwen3_asr")]
RUNS += [(name, "lora", method) for name in ("gemma4", "nemotron") for method in ("parabridge", "dpo")]


@pytest.mark.filterwarnings("error:.*could not be checked", "ignore:.*slow path")
@pytest.mark.parametrize(("name", "tuning", "method"), RUNS)
def test_a_run_trains_resumes_and_its_folder_is_a_model(name, tuning, method, released, rows, tmp_path):
    trainer = make_trainer(method, released(name), tuning == "lora", rows, tmp_path / "run")
    assert bool(trainer.family.slow_path) == (name in SLOW), trainer.family.slow_path
    before = trainable(trainer)
    trainer.train()
    trainer.save_model()
    after = trainable(trainer)

    def part(key):
        parts = {"projector": trainer.family.projector, "encoder": trainer.family.encoders}
        parts["vision"] = ["visual", "vision", "image"]
        return next((kind for kind, names in parts.items() if any(name in key for name in names)), "language")

    expected = {"language"}
    expected |= {"projector"} if trainer.args.train_projector else set()
    expected |= {"encoder"} if trainer.args.train_audio_encoder else set()
    assert {part(key) for key in after} == {part(key) for key in after if (after[key] != before[key]).any()} == expected

    resumed = make_trainer(method, released(name), tuning == "lora", rows, tmp_path / "resumed")
    resumed.train(resume_from_checkpoint=str(tmp_path / "run" / "checkpoint-1"))
    torch.testing.assert_close(trainable(resumed), after)
    assert math.isfinite(resumed.evaluate(rows)["eval_loss"])

    tiny, prompt = build(name), SpeechPrompt(stock.ask("What?"), (noise(1),))
    with torch.no_grad():
        saved, live = (
            tiny.logits(prompt, [55], base_of(m).eval()) for m in (load_model(tmp_path / "run"), trainer.model)
        )
    torch.testing.assert_close(saved, live)
    result = evaluate(str(tmp_path / "run"), rows, max_completion_length=2, resamples=10)
    assert len(result.records) == 4
    if name in GENERIC + SLOW and method == "sft":  # `test_export.py` has the others
        exported = type(tiny.model).from_pretrained(export_model(tmp_path / "run", tmp_path / "exported"))
        with torch.no_grad():
            torch.testing.assert_close(tiny.logits(prompt, [55], exported), live, rtol=1e-4, atol=1e-4)
