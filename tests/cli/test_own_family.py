"""`--model_family` brings in the manual's example family, saved as a user would save it."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.tiny_families import build, chatml
from trl_speech.models import family_of

pytestmark = pytest.mark.usefixtures("calls")


@pytest.fixture
def config(pytestconfig):
    """Saves a small GLM-ASR in `glm`, and its family in `glm_family.py`."""
    manual = (pytestconfig.rootpath / "docs" / "models.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    Path("glm_family.py").write_text(next(block for block in blocks if "class GlmAsr" in block))
    parts = build("flamingo").processor
    processor = transformers.GlmAsrProcessor(parts.feature_extractor, parts.tokenizer, chatml("<sound>"), "<sound>")
    small = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    config = transformers.GlmAsrConfig(
        audio_config={"hidden_size": 16, "intermediate_size": 64, **small},
        text_config={"hidden_size": 32, "intermediate_size": 32, "vocab_size": len(parts.tokenizer), **small},
        audio_token_id=processor.audio_token_id,
    )
    torch.manual_seed(0)
    for part in (transformers.GlmAsrForConditionalGeneration(config), processor):
        part.save_pretrained("glm")
    Path("rows.jsonl").write_text(json.dumps({"audio": "calls/0.wav", "solution": "a"}))
    yield config
    if (family := family_of(config)).__name__ == "GlmAsr":
        family.model_types = ()  # or other tests would get it
    sys.modules.pop("glm_family", None)


@pytest.mark.parametrize(
    "line",
    [
        "sft --dataset_name rows.jsonl --output_dir out --max_steps 1 --model_family glm_family.py",
        "eval --dataset_name rows.jsonl --output_dir out --max_completion_length 2 --config family.yaml",
        "generate calls/0.wav --max_completion_length 2 --model_family glm_family.GlmAsr",
    ],
    ids=["sft", "eval", "generate"],
)
def test_a_command_takes_the_family_by_file_or_import_path(shell, config, line):
    Path("family.yaml").write_text("model_family: glm_family.py")
    assert family_of(config).__name__ != "GlmAsr"
    status, _, errors = shell(f"{line} --model_name_or_path glm")
    assert status == 0, errors
    assert family_of(config).__name__ == "GlmAsr"


@pytest.mark.parametrize(("name", "cause"), [("lost.py", "lost.py: No such file"), ("json", "defines no subclass")])
def test_a_wrong_family_is_one_line(shell, name, cause):
    errors = shell(f"export --model_name_or_path model --output_dir out --model_family {name}")[2]
    assert cause in errors and errors.count("\n") == 1
