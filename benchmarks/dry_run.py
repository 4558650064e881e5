"""A dry run's time and memory against the real run's, on two workloads.

    python -m benchmarks.dry_run [--cpu_time] [--scale]

Each run has a process of its own. The real run's peak is the system's own figure, and not the dry run's meter. As the
libraries alone take much of that peak, the memory that training adds to the built trainer is compared too.
`--cpu_time` counts CPU seconds in place of the clock's, for a busy machine. `--scale` instead times the dry run and the
completions table at one size and at ten times it, through Python and the command line.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import soundfile
from peft import LoraConfig

from benchmarks.workloads import reward
from tests import tiny
from trl_speech import (
    CrossAcousticGRPOConfig,
    CrossAcousticGRPOTrainer,
    SpeechSFTConfig,
    SpeechSFTTrainer,
    augment_views,
    cli,
    load_speech_dataset,
)

TEXT = {**tiny.TEXT, "hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "initializer_range": 0.02}
AUDIO = {**tiny.AUDIO, "d_model": 128, "encoder_attention_heads": 4, "encoder_ffn_dim": 512}
QUIET = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True, "log_level": "error"}


def manifest(folder, count):
    """Most recordings last a few seconds and a few are far longer, as in a real corpus. A reply grows with its clip."""
    lines = []
    for index, seconds in enumerate(np.random.default_rng(0).lognormal(0.9, 0.9, count).clip(0.5, 28)):
        if index < 200:
            soundfile.write(folder / f"{index}.wav", tiny.noise(seconds, index), 16000)
        lines.append(
            {"audio": f"{index % 200}.wav", "prompt": "Transcribe.", "solution": "word " * int(2 * seconds + 1)}
        )
    path = folder / f"{count}.jsonl"
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def grpo(model, rows, output, **options):
    """CA-GRPO under LoRA on augmented views. A batch is sampled for two steps."""
    settings = {"num_generations": 8, "per_device_train_batch_size": 4, "steps_per_generation": 2}
    settings |= {"max_completion_length": 24, "num_train_epochs": 1, **QUIET, **options}
    data = augment_views(load_speech_dataset(rows), 4)
    peft = LoraConfig(r=16, target_modules="all-linear")
    return CrossAcousticGRPOTrainer(model, reward, CrossAcousticGRPOConfig(output, **settings), data, peft_config=peft)


def sft(model, rows, output):
    """Full tuning, with gradient accumulation and evaluation."""
    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    settings |= {"eval_strategy": "steps", "eval_steps": 10, "activation_checkpointing": False}
    data = load_speech_dataset(rows)
    return SpeechSFTTrainer(model, SpeechSFTConfig(output, **settings, **QUIET), None, data, data.select(range(40)))


def measure(build, dry, *arguments):
    """The run's seconds and peak bytes, the bytes held before it, and the seconds that it took to find that out."""
    trainer = build(*arguments)
    held, start = psutil.Process().memory_info().rss, time.perf_counter()
    result = trainer.dry_run() if dry else trainer.train()
    took = time.perf_counter() - start
    if dry:
        return result.run_seconds, result.peak_bytes, held, took
    return took, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, held, took


def silently(function, *arguments):
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(nowhere):
        return function(*arguments)


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(silently, function, *arguments).result()


def compare(folder):
    model = apart(save_model, folder / "model")
    for build, count in ((grpo, 32), (sft, 200)):
        arguments = model, manifest(folder, count), folder / build.__name__
        (seconds, peak, held, took), real = (apart(measure, build, dry, *arguments) for dry in (True, False))
        print(f"{build.__name__}: the dry run took {took:.0f} s")
        figures = {
            "time, s": (seconds, real[0]),
            "peak memory, MiB": (peak / 2**20, real[1] / 2**20),
            "added memory, MiB": ((peak - held) / 2**20, (real[1] - real[2]) / 2**20),
        }
        for name, (foretold, found) in figures.items():
            print(f"  {name:<20}dry {foretold:7.1f}   real {found:7.1f}   {foretold / found - 1:+.0%}")


def save_model(folder):
    return tiny.tiny_checkpoint(folder, text=TEXT, audio=AUDIO)


def seconds_of(function, *arguments):
    start = time.perf_counter()
    silently(function, *arguments)
    return time.perf_counter() - start


def scale(folder):
    """On the smallest model, so that nothing hides our own work."""
    model, output = silently(tiny.tiny_checkpoint, folder / "tiny"), folder / "out"
    command = f"grpo --model_name_or_path {model} --output_dir {output} --augment_views 4 --max_completion_length 24"
    command += " --reward_funcs benchmarks.workloads.reward --overwrite_output_dir --save_strategy no --logging_steps 1"
    silently(silently(grpo, model, manifest(folder, 32), output).dry_run, 1)
    for count in (500, 5000):
        rows, start = manifest(folder, count), time.perf_counter()
        trainer = silently(grpo, model, rows, output)
        built, python = time.perf_counter() - start, seconds_of(trainer.dry_run)
        shell = seconds_of(cli.main, f"{command} --dataset_name {rows} --dry_run".split())
        print(f"{count:,} rows: checks {built:.2f} s, dry_run() {python:.2f} s, --dry_run {shell:.2f} s in all")
    for replies in (16, 160):
        times = []
        for logged in (False, True):
            options = {"per_device_train_batch_size": replies, "steps_per_generation": 1, "max_steps": 2}
            options |= {"log_completions": logged, "logging_steps": 1, "overwrite_output_dir": True}
            flags = f"--per_device_train_batch_size {replies} --num_generations 8 --max_steps 2"
            flags += f" --log_completions {logged} --dataset_name {folder / '32.jsonl'}"
            trainer = silently(lambda options=options: grpo(model, folder / "32.jsonl", output, **options))
            times += [seconds_of(trainer.train) / 2, seconds_of(cli.main, f"{command} {flags}".split())]
        print(
            f"{replies} replies a step: a step takes {times[0]:.2f} s, and {times[2]:.2f} s with the table. "
            f"The command takes {times[1]:.2f} s, and {times[3]:.2f} s with it"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu_time", action="store_true")
    parser.add_argument("--scale", action="store_true")
    flags = parser.parse_args()
    if flags.cpu_time:
        time.perf_counter = time.process_time
    with tempfile.TemporaryDirectory() as temporary:
        (scale if flags.scale else compare)(Path(temporary))
