"""What `evaluate` costs besides the model, on one core: `OMP_NUM_THREADS=1 python benchmarks/evaluation.py`.

With `--model PATH`, also a checkpoint's replies a second, against transformers' own batched `generate`.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from trl_speech.evaluation import LocalModel, evaluate
from trl_speech.evaluation.scores.intervals import bootstrap
from trl_speech.evaluation.scores.statistics import length_controlled

VIEWS = ["clean", "noise", "room", "telephone"]


def cpu_seconds(function, *args, **kwargs):
    start = time.process_time()
    function(*args, **kwargs)
    return time.process_time() - start


def questions(count, seconds=1):
    sounds = np.random.default_rng(0).normal(0, 0.1, (len(VIEWS), 16000 * seconds)).astype(np.float32)
    views = [{"array": sound, "sampling_rate": 16000} for sound in sounds]
    return [{"views": views, "view_names": VIEWS, "solution": index % 10} for index in range(count)]


def overhead():
    rng = np.random.default_rng(0)

    def guess(prompt):
        return str(rng.integers(10))

    print("| instructions, 4 views of 1 s each | scores | scores and output folder | LC win rate's interval |")
    print("|---|---|---|---|")
    for count in (100, 1000, 10000):
        rows, replies = questions(count), count * len(VIEWS)
        with tempfile.TemporaryDirectory() as folder:
            evaluate(guess, rows[:4], Path(folder) / "warm-up")
            plain, written = (cpu_seconds(evaluate, guess, rows, out) for out in (None, Path(folder) / "run"))
        fit = length_controlled(np.repeat(range(count), len(VIEWS)), rng.random(replies), rng.normal(0, 200, replies))
        print(f"| {count:,} | {plain:.2f} s | {written:.2f} s | {cpu_seconds(bootstrap, {'lc': fit}, count):.2f} s |")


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
    arguments = parser.parse_args()
    overhead()
    if arguments.model:
        against_stock(arguments.model)
