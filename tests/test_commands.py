"""The commands, the example scripts and every shipped config, on a small model."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import soundfile
import yaml
from peft import PeftConfig
from trl import TrlParser

import trl_speech
from tests.tiny import noise
from tests.training import load
from trl_speech import cli

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL = "--dataset_name rows.jsonl --max_steps 1 --gradient_accumulation_steps 1 --use_cpu --bf16 false".split()
REWARD = ["--reward_funcs", "tests.training.sum_reward"]


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(4):
        soundfile.write(f"{seed}.wav", noise(0.4, seed), 16000)
    lines = [json.dumps({"audio": f"{i}.wav", "solution": "ab"[i % 2], "reference": "ab"[i % 2]}) for i in range(4)]
    Path("rows.jsonl").write_text("\n".join(lines))


def history(folder):
    return json.loads(Path(folder, "trainer_state.json").read_text())["log_history"]


def test_the_example_scripts_train_one_after_another(rows, tiny_model, monkeypatch):
    def run(name, *flags):
        config = str(EXAMPLES / "configs" / f"{name}_qwen2_audio.yaml")
        monkeypatch.setattr(sys, "argv", [name, "--config", config, *SMALL, *flags])
        return runpy.run_path(str(EXAMPLES / f"{name}.py"))["trainer"].state.log_history[-1]["train_loss"]

    short = ("--max_completion_length", "3")
    assert run("sft", "--model_name_or_path", tiny_model) > 0
    assert run("grpo", *short, "--reward_funcs", "verifiable_reward", "invariance_reward") > 0
    assert run("parabridge", *short, "--model_name_or_path", "qwen2-audio-virba") > 0
    assert run("distill", *short, "--model_name_or_path", tiny_model) > 0
    assert PeftConfig.from_pretrained("qwen2-audio-parabridge").base_model_name_or_path == tiny_model


class Parsed(Exception):
    pass


@pytest.mark.parametrize("config", sorted((EXAMPLES / "configs").rglob("*.yaml")), ids=lambda path: path.stem)
def test_every_config_parses_under_its_command(config, tiny_model, monkeypatch):
    parse = TrlParser.parse_args_and_config

    def parse_and_stop(parser, argv):
        raise Parsed(*parse(parser, argv))

    monkeypatch.setattr(TrlParser, "parse_args_and_config", parse_and_stop)
    command = config.stem.split("_")[0]
    with pytest.raises(Parsed) as parsed:
        cli.main(
            [command, "--config", str(config), *([] if command == "views" else ["--model_name_or_path", tiny_model])]
        )
    assert yaml.safe_load(config.read_text())["output_dir"] in [
        getattr(p, "output_dir", None) for p in parsed.value.args
    ]
    assert f"{command} --config {config.relative_to(EXAMPLES.parent)}" in config.read_text()


@pytest.mark.parametrize("config", sorted((EXAMPLES / "accelerate").glob("*.yaml")), ids=lambda path: path.stem)
def test_accelerate_reads_every_launch_config(config):
    from accelerate.commands.config.config_args import load_config_from_file

    assert load_config_from_file(str(config)).num_processes == 8


def test_grpo_groups_recordings_evaluates_and_resumes(rows, tiny_model):
    flags = ["grpo", "--model_name_or_path", tiny_model, "--output_dir", "out", *SMALL, "--max_completion_length", "2"]
    flags += (
        "--group_views_by solution --augment_views 4 --eval_strategy steps --eval_steps 1 --logging_steps 1".split()
    )
    flags += ["--eval_dataset_name", "rows.jsonl", "--use_peft"]
    cli.main(flags)
    cli.main([*flags, "--max_steps", "2", "--resume_from_checkpoint", "true"])
    assert [entry["step"] for entry in history("out") if "eval_views/gap" in entry] == [1, 2]
    assert "question.wav" in Path("out/README.md").read_text()


@pytest.mark.parametrize("command", ["dpo", "rft"])
def test_the_sampling_baselines_sample_and_then_train(rows, tiny_model, command):
    model, processor = load(tiny_model)
    model.generation_config.eos_token_id = list(range(0, 256, 3))
    model.save_pretrained("model")
    processor.save_pretrained("model")
    flags = ["--model_name_or_path", "model", "--output_dir", "out", "--max_completion_length", "8", *REWARD]
    cli.main([command, *flags, *SMALL])
    assert len(trl_speech.load_speech_dataset("out/samples")) >= 4 and history("out")[-1]["train_loss"] > 0


def test_sampling_can_run_alone_and_training_later(rows, tiny_model):
    flags = ["--model_name_or_path", tiny_model, "--use_cpu", "--bf16", "false"]
    sampling = ["--dataset_name", "rows.jsonl", "--max_completion_length", "99", *REWARD]
    cli.main(["dpo", *flags, *sampling, "--output_dir", "first", "--num_train_epochs", "0"])
    cli.main(["dpo", *flags, "--dataset_name", "first/samples", "--output_dir", "second", "--max_steps", "1"])
    assert history("second")[-1]["step"] == 1


def test_the_public_names():
    names = """AcousticRanges Conversation CrossAcousticDistillationConfig CrossAcousticDistillationTrainer
        CrossAcousticGRPOConfig CrossAcousticGRPOTrainer Family Features ParaBridgeConfig ParaBridgeTrainer
        SpeechDPOConfig SpeechDPOTrainer SpeechSFTConfig SpeechSFTTrainer augment_views compose_speech_model
        dry_run_sampling estimate_memory evaluate export_model generate group_preferences group_views
        load_audio load_speech_dataset rejection_sample synthesize_views""".split()
    assert trl_speech.__all__ == names and all(callable(getattr(trl_speech, name)) for name in names)
