"""From unlabelled recordings, three commands give a more robust model, a report that shows it, and replies."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

from trl_speech.evaluation import compare, load_evaluation

PITCHES = {"l": 400, "m": 1000, "h": 2500}
DATA = "--dataset_name calls/ --test_share 0.3 --augment_views 4 --max_completion_length 2"
QUICK = "--activation_checkpointing false --save_strategy no"


def record(folder, count, seed):
    """Clean tones, and the letter for each one's pitch, which no file's name gives away."""
    rng, time, letters = np.random.default_rng(seed), np.arange(2400) / 16000, {}
    Path(folder).mkdir()
    for index in range(count):
        letter = letters[f"{folder}/{index}.wav"] = rng.choice(list(PITCHES))
        tone = np.sin(2 * np.pi * PITCHES[letter] * rng.uniform(0.95, 1.05) * time)
        soundfile.write(f"{folder}/{index}.wav", rng.uniform(0.2, 0.5) * tone, 16000)
    return letters


@pytest.mark.slow
def test_distill_eval_and_generate(shell, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lessons = [json.dumps({"audio": file, "reference": letter}) for file, letter in record("clean", 48, 0).items()]
    Path("lessons.jsonl").write_text("\n".join(lessons))
    warm_up = "--dataset_name lessons.jsonl --train_audio_encoder --learning_rate 5e-3 --max_steps 80"
    assert shell(f"sft --model_name_or_path {tiny_model} {warm_up} {QUICK} --output_dir base")[0] == 0
    truth = record("calls", 120, 1)

    small = f"--learning_rate 3e-3 --max_steps 60 --per_device_train_batch_size 4 {QUICK}"
    for line in (
        f"distill --model_name_or_path base {DATA} --use_peft --lora_target_modules all-linear --train_audio_encoder "
        f"--output_dir robust {small}",
        f"eval --model_name_or_path base robust {DATA} --embedding_model none --output_dir report",
        "generate calls/ --model_name_or_path robust --output_file replies.jsonl",
    ):
        status, _, errors = shell(line)
        assert status == 0, errors

    before, after = load_evaluation("report/base"), load_evaluation("report/robust")
    assert after.about["split"] == "test" and compare(before, after)["clean_agreement"].low > 0
    assert after["chance_agreement"].value < 0.5 and "robust" in Path("report/report.html").read_text()
    replies = map(json.loads, Path("replies.jsonl").read_text().splitlines())
    assert sum(truth[line["audio"]] == line["reply"] for line in replies) >= 0.95 * len(truth)
