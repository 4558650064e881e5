"""What evaluation costs besides the model, on one core: `OMP_NUM_THREADS=1 python benchmarks/evaluation.py`.

With `--model PATH`, also a checkpoint's replies a second, against transformers' own batched `generate`.
"""

import argparse
import io
import json
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import soundfile

from trl_speech.cli import main
from trl_speech.evaluation import LocalModel, SavedReplies, build_report, evaluate

VIEWS = ["clean", "noise", "room", "telephone"]


def cpu_seconds(function, *args, **kwargs):
    start = time.process_time()
    function(*args, **kwargs)
    return time.process_time() - start


def questions(count, seconds=1):
    sounds = np.random.default_rng(0).normal(0, 0.1, (len(VIEWS), 16000 * seconds)).astype(np.float32)
    views = [{"array": sound, "sampling_rate": 16000} for sound in sounds]
    return [{"views": views, "view_names": VIEWS, "solution": index % 10} for index in range(count)]


def write_inputs(folder, count):
    """A manifest of `count` questions, and the replies of two models to it."""
    rng = np.random.default_rng(0)
    for view in VIEWS:
        soundfile.write(folder / f"{view}.wav", rng.normal(0, 0.1, 16000), 16000)
    views = [f"{view}.wav" for view in VIEWS]
    files = {"test": [{"views": views, "view_names": VIEWS, "solution": row % 10} for row in range(count)]}
    for name, right in (("before", 0.6), ("after", 0.7)):
        files[name] = [
            {"row": row, "view": view, "reply": f"I heard {row % 10 if rng.random() < right else rng.integers(99)}."}
            for row in range(count)
            for view in range(len(VIEWS))
        ]
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def timings(folder, count):
    write_inputs(folder, count)
    data, runs = folder / "test.jsonl", [folder / "before", folder / "after"]

    def python(name, output_dir=None):
        evaluate(SavedReplies(folder / f"{name}.jsonl"), data, output_dir)

    def command(*flags):
        with redirect_stdout(io.StringIO()):
            main(["eval", *map(str, flags)])

    saved = ["--replies", folder / "after.jsonl", "--dataset_name", data]
    return {
        "Scores alone, in Python": cpu_seconds(python, "before"),
        "Scores, folder and report, in Python": cpu_seconds(python, "before", runs[0]),
        "The same on the command line": cpu_seconds(command, *saved, "--output_dir", runs[1]),
        "A report of two runs, in Python": cpu_seconds(build_report, runs, folder / "both.html"),
        "The same with `--compare`": cpu_seconds(command, "--compare", *runs, "--output_dir", folder / "both"),
    }


def overhead(sizes):
    measured = []
    for count in (10, *sizes):  # the first pays for the imports
        with tempfile.TemporaryDirectory() as folder:
            measured.append(timings(Path(folder), count))
    print("| Instructions, each in 4 views of 1 s |", " | ".join(f"{count:,}" for count in sizes), "|")
    print("|---" * (1 + len(sizes)) + "|")
    for name in measured[0]:
        print(f"| {name} |", " | ".join(f"{each[name]:.1f} s" for each in measured[1:]), "|")


def against_stock(path, count=8, tokens=16):
    from transformers import AutoProcessor, Qwen2AudioForConditionalGeneration

    rows, replies = questions(count, seconds=3), count * len(VIEWS)
    ours = cpu_seconds(evaluate, LocalModel(path), rows, max_completion_length=tokens)
    model = Qwen2AudioForConditionalGeneration.from_pretrained(path, dtype="float32")
    processor = AutoProcessor.from_pretrained(path)
    turn = [{"role": "user", "content": [{"type": "audio", "audio": ""}]}]
    text = processor.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    clips = [view["array"] for row in rows for view in row["views"]]

    def stock():
        for start in range(0, replies, 16):
            batch = clips[start : start + 16]
            inputs = processor(text=[text] * len(batch), audio=batch, sampling_rate=16000, return_tensors="pt")
            model.generate(**inputs, max_new_tokens=tokens, do_sample=False)

    print(f"\nReplies a second, to 3 s clips, up to {tokens} tokens, in batches of 16:")
    print(f"evaluate {replies / ours:.1f}, stock generate {replies / cpu_seconds(stock):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="A Qwen2-Audio checkpoint, such as `trl-speech compose` writes.")
    parser.add_argument("--sizes", type=int, nargs="+", default=[500, 5000], help="Numbers of instructions.")
    arguments = parser.parse_args()
    overhead(arguments.sizes)
    if arguments.model:
        against_stock(arguments.model)
