"""The estimate from configs, against the tensors of a real trainer that has taken a step."""

import json

import pytest
from transformers import BitsAndBytesConfig
from trl import SFTConfig

from tests.tiny import tiny_checkpoint
from tests.training import build_trainer, lora, trained_adapter
from trl_speech import SpeechSFTConfig, estimate_memory
from trl_speech.cli import main

BF16 = {"bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}}


def size(tensors):
    return sum(tensor.nbytes for tensor in tensors)


def assert_matches(estimate, trainer):
    trainer.train()
    own = {name: weight for name, weight in trainer.model.named_parameters() if ".ref." not in name}
    others = [getattr(trainer, "ref_model", None), *getattr(trainer, "teacher_models", {}).values()]
    reference = size(trainer.model.parameters()) - size(own.values())
    reference += sum(size(model.parameters()) for model in others if model is not None)
    state = [value for held in trainer.optimizer.state.values() for value in held.values() if value.ndim]
    assert (estimate.weights, estimate.optimizer, estimate.reference) == (size(own.values()), size(state), reference)
    assert estimate.gradients == size(weight for weight in own.values() if weight.requires_grad)


@pytest.mark.parametrize(
    ("method", "peft", "options"),
    [
        ("sft", None, {"optim": "sgd"}),
        ("grpo", None, BF16),
        ("grpo", None, {"beta": 0.0, "train_audio_encoder": True}),
        ("grpo", lora(), {**BF16, "train_projector": True}),
        ("dpo", None, {}),
        ("dpo", "trained", {}),
        ("parabridge", lora(bias="all"), {}),
        ("parabridge", None, {"teacher": "live"}),
        ("parabridge", lora(), {"teacher_model_name_or_path": "other"}),
    ],
)
def test_the_estimate_is_what_a_trainer_holds(tiny_model, tmp_path, method, peft, options):
    model = tiny_model
    if peft == "trained":
        trained_adapter(tiny_model).save_pretrained(model := tmp_path / "adapter")
        peft = None
    if "teacher_model_name_or_path" in options:
        options = {"teacher_model_name_or_path": str(tiny_checkpoint(tmp_path / "teacher", seed=1))}
    trainer = build_trainer(method, model, tmp_path / "out", peft=peft, **options)
    assert_matches(estimate_memory(model, trainer.args, peft, device="cpu"), trainer)


def test_four_bit_weights_are_counted_with_their_scales(tiny_model, tmp_path):
    pytest.importorskip("bitsandbytes")
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16")
    options = {"bf16": True, "model_init_kwargs": {"dtype": "bfloat16", "quantization_config": quantization}}
    trainer = build_trainer("sft", tiny_model, tmp_path, peft=lora(), **options)
    held = list(trainer.model.parameters())
    scales = [weight.quant_state.absmax for weight in held if hasattr(weight, "quant_state")]
    assert scales and estimate_memory(tiny_model, trainer.args, lora(), device="cpu").weights == size(held + scales)


def test_a_released_config_gives_the_size_of_its_checkpoint(real_data, tmp_path):
    folder = real_data / "checkpoints" / "Qwen2-Audio-7B-Instruct"
    stored = json.loads((folder / "model.safetensors.index.json").read_bytes())["metadata"]["total_size"]
    estimate = estimate_memory(folder, SpeechSFTConfig(tmp_path, use_cpu=True), lora())
    assert estimate.dtype == "bfloat16"
    assert estimate.weights - estimate.gradients == stored
    assert estimate_memory(folder, SFTConfig(tmp_path, use_cpu=True), lora()).dtype == "float32"


def test_the_command_needs_no_weights_data_or_judge(tmp_path, capsys):
    folder = tiny_checkpoint(tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").unlink()
    with pytest.raises(SystemExit) as stopped:
        main(f"grpo --model_name_or_path {folder} --reward_funcs virba --estimate_memory".split())
    assert stopped.value.code == 0 and "Optimizer" in capsys.readouterr().out
