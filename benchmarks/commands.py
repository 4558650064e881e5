"""Time generate, chat, the splits of views and a recipe through Python and the command line, at two sizes.

    OMP_NUM_THREADS=1 python -m benchmarks.commands

The figures are CPU seconds within one process, on a model with random weights that is so small that the work around it
shows. A command also takes its start-up, which is printed first.
"""

import argparse
import contextlib
import io
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import datasets
import soundfile
import transformers
from peft import LoraConfig

import trl_speech
from tests import tiny
from trl_speech import cli
from trl_speech.evaluation import build_report

ROOT = Path(__file__).parents[1]
TOKENS = 8
MODEL = f"--model_name_or_path model --max_completion_length {TOKENS}"


def seconds(work, *args):
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        work(*args)
    return time.process_time() - start


def command(line):
    cli.main(line.split())


def start_up(*words):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-m", "trl_speech", *words], check=True, capture_output=True, env=environment)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def record(count):
    """A folder of that many recordings, and a manifest that gives them words."""
    Path(f"clips{count}").mkdir()
    rows = [{"audio": f"clips{count}/{index}.wav", "text": f"tone {index}"} for index in range(count)]
    for index, row in enumerate(rows):
        soundfile.write(row["audio"], tiny.noise(0.5, index), 16000)
    Path(f"rows{count}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def generate_in_python(count):
    trl_speech.generate("model", f"clips{count}", "out/replies.jsonl", max_completion_length=TOKENS)


def generate_command(count):
    command(f"generate clips{count} {MODEL} --output_file out/replies.jsonl")


def chat_in_python(count):
    conversation = trl_speech.Conversation("model", max_completion_length=TOKENS)
    for index in range(count // 10):
        conversation.send(Path(f"clips{count}/{index}.wav"))


def chat_command(count):
    with patch("sys.stdin", io.StringIO("".join(f"clips{count}/{index}.wav\n" for index in range(count // 10)))):
        command(f"chat {MODEL}")


def views_in_python(count):
    trl_speech.synthesize_views(f"clips{count}", "out", voices=[], num_views=2, num_workers=1, test_share=0.1)


def views_command(count):
    flags = "--recordings_only --num_views 2 --num_workers 1 --test_share 0.1"
    command(f"views --dataset_name clips{count} --output_dir out {flags}")


def recipe_in_python(count):
    """The calls that the transcription recipe stands for."""

    def rows(split):
        dataset = trl_speech.load_speech_dataset(f"rows{count}.jsonl", split=split, test_share=0.1)
        return trl_speech.augment_views(dataset, 2)

    settings = {"num_train_epochs": 1, "per_device_train_batch_size": 4, "train_audio_encoder": True}
    trainer = trl_speech.SpeechSFTTrainer(
        model="model",
        args=trl_speech.SpeechSFTConfig("out/train", use_cpu=True, bf16=False, **settings),
        train_dataset=rows("train"),
        peft_config=LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear"),
    )
    trainer.train()
    trainer.save_model()
    for model, folder in (("model", "out/before"), ("out/train", "out/after")):
        trl_speech.evaluate(model, rows("test"), folder, max_completion_length=TOKENS)
    build_report(["out/before", "out/after"], "out/report.html")


def recipe_command(count):
    flags = f"""--dataset_name rows{count}.jsonl --model_name_or_path model --output_dir out --train.num_train_epochs 1
        --train.augment_views 2 --report.augment_views 2 --report.max_completion_length {TOKENS}"""
    cli.main(["recipe", str(ROOT / "examples/recipes/transcription.yaml"), *flags.split()])


# name: the work through each interface, and whether a second run finds it done
FEATURES = {
    "generate": (generate_in_python, generate_command, (True, True)),
    "chat, a turn for every ten clips": (chat_in_python, chat_command, (False, False)),
    "views, with both splits": (views_in_python, views_command, (True, True)),
    "the transcription recipe": (recipe_in_python, recipe_command, (False, True)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=40, help="The smaller size.")
    parser.add_argument("--only", default="", help="Time only the features whose names hold this.")
    args = parser.parse_args()
    sizes = (args.clips, 10 * args.clips)
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    tiny.tiny_checkpoint("model")
    for count in (10, *sizes):
        record(count)
    if not args.only:
        print(f"grpo --help: {start_up('grpo', '--help'):.2f} s")
        print(f"generate on one clip: {start_up('generate', 'clips10/0.wav', *MODEL.split()):.1f} s\n")
    print(f"| | Through | {sizes[0]} clips | {sizes[1]} clips | A second run on {sizes[1]} |\n|---|---|---|---|---|")
    for name, (*interfaces, resume) in FEATURES.items():
        for through, work, resumes in zip(("Python", "Command line"), interfaces, resume, strict=True):
            if args.only not in name:
                continue
            cells = []
            for count in (10, *sizes):  # the first pays for the imports
                shutil.rmtree("out", ignore_errors=True)
                cells.append(f"{seconds(work, count):.2f}")
            cells.append(f"{seconds(work, sizes[1]):.2f}" if resumes else "")
            print(f"| {name} | {through} | {' | '.join(cells[1:])} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        main()
