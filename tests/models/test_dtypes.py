"""Frozen weights keep the checkpoint's dtype on a GPU, and whatever trains is held in float32."""

from types import SimpleNamespace

import pytest
import torch
from peft import get_peft_model

from tests.tiny import tiny_checkpoint
from tests.training import QUIET, lora
from trl_speech import SpeechSFTConfig
from trl_speech.models.loading import base_of, load_model
from trl_speech.trainers.bridge.policy import Policy


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    base = tiny_checkpoint(tmp_path_factory.mktemp("bf16"), dtype=torch.bfloat16)
    adapter = tmp_path_factory.mktemp("adapter")
    get_peft_model(load_model(base), lora(target_modules=["gate_proj"])).save_pretrained(adapter)
    return {"base": base, "adapter": str(adapter)}


@pytest.mark.parametrize(
    ("model", "new_adapter", "settings", "dtype"),
    [
        ("base", True, {}, torch.bfloat16),
        ("adapter", False, {}, torch.bfloat16),
        ("base", True, {"model_init_kwargs": {"dtype": None}}, torch.bfloat16),
        ("base", False, {}, torch.float32),
        ("base", True, {"bf16": False}, torch.float32),
        ("base", True, {"use_cpu": True}, torch.float32),
        ("base", True, {"model_init_kwargs": {"dtype": "float32"}}, torch.float32),
    ],
)
def test_the_dtype_on_a_machine_with_a_gpu(model, new_adapter, settings, dtype, folders, tmp_path, monkeypatch):
    args = SpeechSFTConfig(str(tmp_path), **QUIET)
    vars(args).update({"use_cpu": False, "bf16": True, **settings})
    monkeypatch.setattr(
        "trl_speech.models.dtypes.torch", SimpleNamespace(cuda=SimpleNamespace(is_available=lambda: True))
    )
    policy = Policy.load(folders[model], args, None, None, lora() if new_adapter else None)
    assert base_of(policy.model).get_input_embeddings().weight.dtype == dtype
