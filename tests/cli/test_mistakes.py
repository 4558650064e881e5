"""A mistake is one line that names its cause, and help comes before anything heavy is imported."""

import json
import re
import socket
import subprocess
import sys
import tempfile
from dataclasses import fields
from pathlib import Path

import pytest

from trl_speech import ParaBridgeConfig, cli
from trl_speech.trainers.options import ParaBridgeOptions

DATA = "--model_name_or_path model --dataset_name rows.jsonl --output_dir out --max_steps 3"
GRPO, SFT = f"grpo {DATA} --max_completion_length 2", f"sft {DATA}"
CONFIGS = {
    "key": "num_veiws: 2",
    "broken": "a: [1\nb: 2",
    "list": "num_views: [2]",
    "fraction": "lora_r: 2.5",
    "choice": "dtype: bf16",
    "scalar": "reward_funcs: verifiable\neval_strategy: no",
}


@pytest.fixture(autouse=True)
def files(calls):
    rows = [{"audio": f"calls/{index}.wav", "reference": "a", "transcript": "Hi"} for index in range(4)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, text in CONFIGS.items():
        Path(f"{name}.yaml").write_text(text)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("grop", "no command 'grop'. Did you mean grpo?"),
        ("grpo", "--model_name_or_path and --dataset_name are required"),
        (f"{GRPO} --num_veiws=2", "no flag --num_veiws. Did you mean --num_views?"),
        (f"{GRPO} --prompt what is it", "Put quotes around"),
        (f"{GRPO} --num_views four", "invalid int value: 'four'"),
        (f"{GRPO} --config", "takes one YAML file"),
        (f"{GRPO} --config lost.yaml", "lost.yaml: No such file"),
        (f"{GRPO} --config=key.yaml", "unknown key `num_veiws`. Did you mean num_views?"),
        (f"{GRPO} --config broken.yaml", "not valid YAML"),
        (f"{GRPO} --config list.yaml", "num_views"),
        (f"{GRPO} --config fraction.yaml", "lora_r"),
        (f"{GRPO} --config choice.yaml", "`dtype` must be one of"),
        (f"{GRPO} --config scalar.yaml", "Unknown reward 'verifiable'"),
        (f"{GRPO} --reward_funcs lost.reward", "No module named 'lost'"),
        (f"{GRPO} --reward_funcs virba", "give --judge_model"),
        (f"{GRPO} --num_generations 5", "must be divisible"),
        (f"{SFT} --model_init_kwargs x", "--model_init_kwargs must be a JSON object"),
        (f"{SFT} --columns {{a:b}}", "--columns must be a JSON object"),
        (f"{SFT} --model_name_or_path modle", "Did you mean model?"),
        (f"{SFT} --model_name_or_path calls", "holds no model"),
        (f"{SFT} --model_name_or_path .", "Try model"),
        (f"{SFT} --model_name_or_path model/config.json", "Give the folder"),
        (f"{SFT} --dataset_name cals/", "cals does not exist"),
        (f"{SFT} --dataset_name calls", "no reply to learn"),
        (f"{SFT} --test_share 10", "between 0 and 1"),
        (f"distill {DATA} --teacher_model_name_or_path ./lost", "--teacher_model_name_or_path is ./lost"),
        ("export --model_name_or_path /lost/a --output_dir out", "neither a folder nor a Hub id"),
        ("compose --encoder ./lost --output_dir out", "--encoder is ./lost"),
        ("views --dataset_name calls --output_dir out --conditions nois", "Unknown condition 'nois'"),
    ],
)
def test_a_mistake_is_one_line_that_names_its_cause(shell, line, cause):
    status, _, errors = shell(line)
    (message,) = [each for each in errors.splitlines() if each and "it/s" not in each]
    assert status and cause in message and "unexpected" not in message


def test_a_missing_extra_gives_its_install_command(shell, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    _, _, errors = shell(
        f"{GRPO} --reward_funcs preference_reward --judge_model j --judge_base_url http://localhost/v1"
    )
    assert errors.endswith("Run: pip install openai\n")


def test_a_judge_that_is_not_running_is_named(shell):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unanswered.getsockname()[1]}/v1"
        judge = f"--judge_model j --judge_base_url {url} --judge_max_retries 0"
        status, _, errors = shell(f"{GRPO} --reward_funcs preference_reward {judge}")
    assert status == 1 and errors.splitlines()[-1].startswith(f"trl-speech grpo: error: The judge j at {url}")


def failing_reward(completions, **_):
    return [{}["score"]]


def test_a_bug_keeps_its_traceback_and_can_print_it(shell, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    line = f"{GRPO} --reward_funcs {__name__}.failing_reward"
    message = shell(line)[2].splitlines()[-1]
    assert f"unexpected KeyError in {__file__}" in message and "--traceback" in message
    assert "in failing_reward" in Path(re.search(r"is in (\S+),", message)[1]).read_text()
    with pytest.raises(KeyError):
        shell(f"{line} --traceback")


def test_training_needs_no_flag_for_the_cpu_and_takes_false_for_not_resuming(shell):
    assert shell(f"{SFT} --max_steps 1 --resume_from_checkpoint false")[0] == 0
    assert json.loads(Path("out/trainer_state.json").read_text())["global_step"] == 1


def test_help_imports_nothing_heavy():
    light = [name for name in cli.COMMANDS if name not in ("demo", "views", "eval")]
    program = f"""if True:
        import contextlib, sys
        from trl_speech import cli
        for words in [["--help"], *([name, "--help"] for name in {light})]:
            with contextlib.suppress(SystemExit):
                cli.main(words)
        assert not {{"torch", "transformers", "datasets", "scipy"}} & sys.modules.keys()"""
    root = Path(cli.__file__).parents[2]
    printed = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True, cwd=root)
    assert all(f"usage: trl-speech {name} " in printed.stdout for name in light)


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_each_command_has_help(shell, command):
    status, text, _ = shell(f"{command} --help")
    assert status == 0 and f"trl-speech {command}" in text


def test_help_opens_with_our_options_and_help_all_adds_trls(shell):
    short, whole = (re.findall(r"^  --(\w+)", shell(f"parabridge {flag}")[1], re.M) for flag in ("-h", "--help_all"))
    ours = [field.name for field in fields(ParaBridgeOptions)]
    assert [name for name in short if not name.startswith("no_")][1 : len(ours) + 1] == ours
    assert "adam_beta1" not in short
    assert {*short, *(field.name for field in fields(ParaBridgeConfig) if field.init)} <= set(whole)
