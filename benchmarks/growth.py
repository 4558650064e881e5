"""How time and memory grow with the job, on tiny models, where our own work is most of what there is.

python -m benchmarks.growth families    # each trainer's step on each family, through the Python API
python -m benchmarks.growth commands    # each command in a fresh process, start-up included. Needs GNU time
python -m benchmarks.growth refusals    # input past the stated limits
"""

import argparse
import gc
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import datasets
import soundfile
import transformers
from transformers import PrinterCallback

import trl_speech
from benchmarks.step import Clock
from benchmarks.workloads import reward
from tests import tiny, tiny_families
from tests.training import QUIET, lora
from trl_speech.cli import COMMANDS
from trl_speech.evaluation import LocalModel

SAMPLED = {"max_completion_length": 16, "generation_kwargs": {"min_new_tokens": 16}}
# name: the trainer, how many of its batch's items one clip is, its arguments and its options
TRAINERS = {
    "CA-GRPO": ("CrossAcousticGRPOTrainer", 4, {"reward_funcs": reward}, {"num_generations": 4, **SAMPLED}),
    "Distillation": ("CrossAcousticDistillationTrainer", 1, {}, SAMPLED),
    "ParaBridge": ("ParaBridgeTrainer", 1, {}, SAMPLED),
    "SFT": ("SpeechSFTTrainer", 1, {}, {}),
    "DPO": ("SpeechDPOTrainer", 1, {}, {}),
}


def manifest(folder, count, seconds=2):
    path = folder / f"{count}.jsonl"
    texts = {"solution": "seven", "reference": "It is seven.", "chosen": "It is seven.", "rejected": "It is eleven."}
    with path.open("w") as file:
        for index in range(count):
            soundfile.write(folder / f"{index}.wav", tiny.noise(seconds, index), 16000)
            print(json.dumps({"audio": f"{index}.wav", **texts}), file=file)
    return path


def families(folder):
    sizes = (4, 40)
    rows = trl_speech.load_speech_dataset(manifest(folder, max(sizes)))
    gc.freeze()

    def step_seconds(model, name, clips):
        kind, items, arguments, options = TRAINERS[name]
        kind, clock = getattr(trl_speech, kind), Clock()
        options = {**QUIET, **options, "max_steps": 6, "per_device_train_batch_size": clips * items}
        args = kind.config_class(str(folder / "out"), activation_checkpointing=False, log_level="error", **options)
        data = trl_speech.augment_views(rows, 4) if name == "Distillation" else rows
        trainer = kind(model, args=args, train_dataset=data, peft_config=lora(), callbacks=[clock], **arguments)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        return statistics.median(after - before for before, after in itertools.pairwise(clock.ticks[1:]))

    print(f"Milliseconds a step, for {sizes[0]} and {sizes[1]} clips of 2 s\n| | {' | '.join(TRAINERS)} |")
    for family in [*tiny_families.FAMILIES, "glmasr", "gemma4", "nemotron"]:
        model = tiny_families.checkpoint(family, folder / family)
        cells = [", ".join(f"{1000 * step_seconds(model, name, size):.0f}" for size in sizes) for name in TRAINERS]
        print(f"| {family} | {' | '.join(cells)} |", flush=True)


def run(*argv):
    """A command's seconds and peak memory. GNU time starts it, since a child of ours would inherit our own peak."""
    command = ["/usr/bin/time", "--format", "%e %M", sys.executable, "-m", "trl_speech", *map(str, argv)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    seconds, kilobytes = map(float, done.stderr.split()[-2:])
    return f"{seconds:.2f} s, {kilobytes / 1e6:.2f} GB"


def commands(folder):
    sizes = (100, 1000)
    model = ["--model_name_or_path", tiny.tiny_checkpoint(folder / "model")]
    training = [*model, *"--use_peft --use_cpu --bf16 false --num_train_epochs 1 --save_strategy no".split()]
    short = ["--max_completion_length", 8]
    flags = {
        "sft": training,
        "dpo": training,
        "grpo": [*training, *short, "--num_generations", 4, "--per_device_train_batch_size", 32],
        "distill": [*training, *short, "--augment_views", 4],
        "parabridge": [*training, *short],
        "rft": [*training, *short, "--num_generations", 2, "--reward_funcs", "verifiable_reward", "--threshold", 0],
        "eval": [*model, *short],
        "views": ["--recordings_only"],
    }
    print(f"trl-speech --help: {run('--help')}\n| | --help | {sizes[0]} rows | {sizes[1]} rows |")
    for name in filter(flags.get, COMMANDS):
        cells = [run(name, "--help")]
        for size in sizes:
            data = ["--dataset_name", manifest(folder, size), "--output_dir", folder / f"{name}-{size}"]
            cells.append(run(name, *data, *flags[name]))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print("export:", run("export", "--model_name_or_path", folder / "sft-100", "--output_dir", folder / "merged"))
    print("compose:", run("compose", "--output_dir", folder / "composed"))


def refusals(folder):
    model = LocalModel(tiny.tiny_checkpoint(folder / "model"))
    for name, seconds in {"hour.wav": 3000, "day.wav": 86_400}.items():
        with soundfile.SoundFile(folder / name, "w", 16000, 1) as file:
            file.truncate(16000 * seconds)
    (folder / "huge.jsonl").touch()
    os.truncate(folder / "huge.jsonl", 2**33)
    text = "a " * 30_000_000
    jobs = {
        "A clip of 24 hours": lambda: trl_speech.load_audio(folder / "day.wav"),
        "A clip of 50 minutes, for Qwen2-Audio": lambda: trl_speech.evaluate(model, [{"audio": folder / "hour.wav"}]),
        "A manifest of 8 GiB": lambda: trl_speech.load_speech_dataset(folder / "huge.jsonl"),
        "A reply of 60 million characters": lambda: trl_speech.evaluate(model, [{"prompt": "Hi", "reference": text}]),
        "A billion new tokens": lambda: trl_speech.evaluate(model, [{"prompt": "Hi"}], max_completion_length=10**9),
    }
    for name, job in jobs.items():
        tracemalloc.start()
        start = time.perf_counter()
        try:
            job()
        except ValueError as error:
            seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
            print(f"{name}: {1000 * seconds:.0f} ms, {peak / 1e6:.1f} MB. {error}")
        else:
            sys.exit(f"{name} was not refused.")
        tracemalloc.stop()


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (families, commands, refusals)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        measures[parser.parse_args().measure](Path(scratch))
