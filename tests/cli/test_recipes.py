"""Every shipped recipe runs as one command on a small model, and a second run takes it up."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from trl_speech import ParaBridgeTrainer, SpeechSFTTrainer, load_speech_dataset
from trl_speech.data.recipes import effects_of
from trl_speech.evaluation import load_evaluation

pytestmark = pytest.mark.usefixtures("calls")
RECIPES = Path(__file__).parents[2] / "examples" / "recipes"
SMALL = "--model_name_or_path model --output_dir out --test_share 0.3 --train.max_steps 2 --report.resamples 2"
SHORT = "--max_completion_length 3"
TRANSCRIPTION = "--dataset_name rows.jsonl --report.max_completion_length 3 --train.per_device_train_batch_size 2"


def recipe(name, flags):
    return f"recipe {RECIPES / name}.yaml {SMALL} {flags}"


def manifest(**columns):
    Path("rows.jsonl").write_text("\n".join(json.dumps({"audio": f"calls/{i}.wav", **columns}) for i in range(6)))


def reports(*models):
    """The scores of each model in the report, which are of held-out rows."""
    runs = [load_evaluation(f"out/report/{model}") for model in models]
    assert all(run.about["split"] == "test" for run in runs) and Path("out/report/report.html").exists()
    return runs


def has_trained(stage):
    weights = load_file(f"out/{stage}/adapter_model.safetensors")
    return any(weight.any() for name, weight in weights.items() if "lora_B" in name)


@pytest.mark.slow
@pytest.mark.downloads
def test_virba_goes_from_a_text_file_to_a_report_with_a_local_judge(shell):
    Path("instructions.txt").write_text("\n".join(f"What is {number} plus two?" for number in range(1, 6)))
    judge = "HuggingFaceTB/SmolLM2-135M-Instruct"
    flags = f"""--dataset_name instructions.txt {SHORT} --judge_model {judge} --views.judge_max_tokens 32
        --views.voices en_US-john-medium --views.num_views 2 --views.no_check --warmup.max_steps 1
        --train.num_generations 2 --train.per_device_train_batch_size 2 --train.gradient_accumulation_steps 1
        --train.embedding_model sentence-transformers/all-MiniLM-L6-v2 --report.embedding_model none"""
    status, _, errors = shell(recipe("virba", flags))
    assert status == 0, errors
    log = json.loads(Path("out/train/trainer_state.json").read_text())["log_history"]
    logged = {name for entry in log for name in entry}
    assert {f"rewards/{n}_reward/mean" for n in ("preference", "verifiable", "invariance", "thinking")} <= logged
    assert has_trained("warmup") and all("win_rate" in run for run in reports("model", "warmup", "train"))
    assert all(load_speech_dataset("out/views")["reference"])
    assert shell(recipe("virba", flags))[1].count("It has already finished") == 2


def test_parabridge_takes_a_nested_folder_and_a_scaffold_of_ones_own(shell, monkeypatch):
    Path("calls/monday").mkdir()
    shutil.move("calls/0.wav", "calls/monday")
    scaffold = "- Mind the $voice, it's {important}."
    flags = f"--dataset_name calls/ {SHORT} --scaffold {shlex.quote(scaffold)}"
    assert shell(recipe("parabridge", flags))[0] == 0
    before, after = reports("model", "train")
    assert has_trained("train") and after.about["scaffold"] == scaffold
    assert "scaffold_agreement" in before and "accuracy" not in before


@pytest.mark.parametrize(("flag", "spared"), [("", "noise"), ("voice", "pitch"), ("background", "noise")])
def test_cue_carrier_says_which_effects_a_scaffold_of_ones_own_allows(shell, monkeypatch, flag, spared):
    seen, sample = set(), ParaBridgeTrainer._sample

    def listening(trainer, batch):
        seen.update(effect for prompt in batch.prompts for effect in effects_of(prompt.source.clips[0]))
        return sample(trainer, batch)

    monkeypatch.setattr(ParaBridgeTrainer, "_sample", listening)
    line = f"""parabridge --model_name_or_path model --dataset_name calls --output_dir out {SHORT} --max_steps 1
        --scaffold 'Listen well.' --teacher_hears clean --augment_views 4 --num_views 4
        --per_device_train_batch_size 1"""
    assert shell(line + f" --cue_carrier {flag}" * bool(flag))[0] == 0
    assert spared not in seen and (seen == {"room"}) == (not flag)


def test_audio_question_answering(shell):
    manifest(question="What is it?", choices=["a tone", "rain"], answer="a tone")
    flags = f"--dataset_name rows.jsonl {SHORT} --train.gradient_accumulation_steps 1"
    assert shell(recipe("audio_qa", flags))[0] == 0
    assert json.loads(Path("out/train/trainer_state.json").read_text())["global_step"] == 2
    assert all("accuracy" in run for run in reports("model", "train"))


@pytest.mark.slow
def test_a_stopped_transcription_recipe_ends_with_the_weights_of_an_unbroken_one(shell, monkeypatch):
    manifest(text="a tone")
    line, step = recipe("transcription", f"{TRANSCRIPTION} --train.save_steps 1"), SpeechSFTTrainer.training_step
    steps = []

    def stopping_once(trainer, *args, **kwargs):
        steps.append(trainer.state.global_step)
        if steps == [0, 1]:
            raise KeyboardInterrupt
        return step(trainer, *args, **kwargs)

    assert shell(f"{line} --output_dir whole")[0] == 0
    monkeypatch.setattr(SpeechSFTTrainer, "training_step", stopping_once)
    assert [shell(line)[0] for _ in range(3)] == [130, 0, 0] and steps == [0, 1, 1]
    whole, resumed = (load_file(f"{folder}/train/adapter_model.safetensors") for folder in ("whole", "out"))
    torch.testing.assert_close(resumed, whole)
    assert has_trained("train") and all("wer" in run for run in reports("model", "train"))

    assert "changed since: learning_rate" in shell(f"{line} --train.learning_rate 1")[2]
    manifest(text="other words")
    assert "changed since: dataset_name" in shell(line)[2]


def test_a_dry_run_ends_the_recipe_and_does_not_count_as_training(shell):
    manifest(text="a tone")
    status, printed, _ = shell(recipe("transcription", f"{TRANSCRIPTION} --train.dry_run --train.dry_run_steps 1"))
    assert status == 0 and "saved no model" in printed and not list(Path().glob("out/*/*"))


@pytest.mark.slow
def test_a_launcher_starts_the_training_stage(shell, monkeypatch):
    manifest(text="a tone")
    monkeypatch.setenv("PYTHONPATH", str(RECIPES.parents[1]))
    monkeypatch.setattr(SpeechSFTTrainer, "train", pytest.fail)
    assert shell(recipe("transcription", f"{TRANSCRIPTION} --launcher {sys.executable}"))[0] == 0
    assert has_trained("train")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "required: --dataset_name"),
        ("--dataset_name a.txt --judge_modl j", "Did you mean --judge_model?"),
        ("--dataset_name a.txt --model_name_or_path modle", "Did you mean model?"),
        ("--dataset_name a.txt --grpo.max_steps 1", "no stage `grpo`"),
        ("--dataset_name a.txt --train.max_stpes 1", "Did you mean --max_steps?"),
        ("--dataset_name a.txt --report.seed=x", "invalid int value"),
    ],
)
def test_a_mistake_in_any_stage_is_found_before_the_first_runs(shell, flags, cause):
    status, printed, errors = shell(recipe("virba", flags))
    assert status and cause in errors and errors.count("\n") == 1 and not printed


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("learning_rate: 1", "is not a recipe"),
        ("stages: {a: [", "not valid YAML"),
        ("stages: {a: {command: sfft}}", "needs a `command`"),
        ("stages: {../a: {command: sft}}", "a name of one word"),
        ("stages: {a: {command: sft, dataset_name: $b}}", "uses $b"),
    ],
)
def test_a_faulty_recipe_is_refused(shell, text, cause):
    Path("mine.yaml").write_text(text)
    assert cause in shell("recipe mine.yaml --output_dir out")[2]


@pytest.mark.parametrize("file", sorted(RECIPES.glob("*.yaml")), ids=lambda file: file.stem)
def test_each_recipe_opens_with_a_command_that_parses(shell, file):
    line = file.read_text().splitlines()[0].removeprefix("# trl-speech ").replace("examples/recipes", str(RECIPES))
    assert str(file) in line and shell(f"{line} --check_flags")[0] == 0
    assert "--model_name_or_path" in shell(f"recipe {file} --help")[1]
