"""One build makes both splits with no leak, and writes only rows that a trainer can read."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.rewards.fake_server import chat, serving
from trl_speech import cli, load_speech_dataset, synthesize_views
from trl_speech.data.datasets import load_test_split
from trl_speech.views.synthesize import write_views

TEXTS = [f"Question {index}?" for index in range(40)]


class Hum:
    name = "hum"

    def __init__(self, patience=None):
        self.spoken, self.patience = [], patience

    def speak(self, text, delivery):
        if len(self.spoken) == self.patience:
            raise KeyboardInterrupt
        self.spoken.append(text)
        return np.sin(np.arange(1600) / 10), 16000


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build(rows, folder="views", voice=None, **options):
    return write_views(rows, folder, voices=[voice or Hum()], num_views=1, check=False, num_workers=1, **options)


def recordings(rows):
    soundfile.write("a.wav", np.sin(np.arange(1600) / 10), 16000)
    Path("rows.jsonl").write_text("\n".join(json.dumps({"audio": "a.wav", **row}) for row in rows))
    return "views --dataset_name rows.jsonl --output_dir views --recordings_only --num_views 1 --no_check".split()


def test_an_instruction_is_in_one_split_however_often_and_however_it_is_written():
    report = build(TEXTS + [text.upper().replace("?", " !") for text in TEXTS], test_share=0.25)
    train, test = (load("views")["transcript"][:] for load in (load_speech_dataset, load_test_split))
    numbers = [{text.split()[1].strip("?") for text in side} for side in (train, test)]
    assert len(train) + len(test) == 80 and not numbers[0] & numbers[1]
    assert 8 <= len(test) == report.test_rows <= 36


def test_a_stopped_build_of_two_splits_resumes_and_another_share_is_refused():
    build(TEXTS, "whole", test_share=0.25)
    with pytest.raises(KeyboardInterrupt):
        build(TEXTS, voice=Hum(patience=35), test_share=0.25)
    with pytest.raises(ValueError, match="unfinished"):
        load_test_split("views")
    for spoken in (TEXTS[32:], []):
        build(TEXTS, voice=(voice := Hum()), test_share=0.25)
        assert voice.spoken == spoken
    for name in ("train.jsonl", "test.jsonl"):
        assert Path("views", name).read_bytes() == Path("whole", name).read_bytes()
    for share in (0.5, None):
        with pytest.raises(FileExistsError, match="test_share"):
            build(TEXTS, test_share=share)


def test_the_sources_own_test_rows_stay_test_rows():
    rows = [{"transcript": text, "split": "dev" if index < 3 else "train"} for index, text in enumerate(TEXTS[:9])]
    cli.main([*recordings(rows), "--test_share", "0.9"])
    assert load_test_split("views")["transcript"] == TEXTS[:3]
    assert load_speech_dataset("views")["transcript"] == TEXTS[3:9]


def test_a_row_that_the_teacher_left_unanswered_is_not_written_and_sft_takes_the_rest(tiny_model):
    def respond(body):
        return chat("Yes.", finish_reason="length" if "1" in body["messages"][-1]["content"] else "stop")

    flags = [*recordings([{"transcript": text} for text in TEXTS[:4]]), "--fill_references", "--judge_model", "j"]
    with serving(respond) as server:
        cli.main([*flags, "--judge_base_url", server.url])
    assert load_speech_dataset("views")["transcript"] == [TEXTS[0], *TEXTS[2:4]]
    assert json.loads(Path("views/.build/rejections.jsonl").read_text())["text"] == TEXTS[1]
    cli.main(f"sft --model_name_or_path {tiny_model} --dataset_name views --output_dir out --max_steps 1".split())


def test_rows_with_no_reply_are_counted_and_a_row_that_no_trainer_could_read_is_refused():
    rows = [{"transcript": "Why?", "solution": "So"}, {"transcript": "When?"}]
    assert "and 1 here have none" in str(build(rows))
    options = {"voices": [Hum()], "num_views": 1, "check": False}
    assert synthesize_views(rows, "answered", require_reply=True, **options)["transcript"] == ["Why?"]
    with pytest.raises(ValueError, match="every row"):
        build(TEXTS, "none", require_reply=True)
    with pytest.raises(ValueError, match="Row 1: the prompt has 2 audio placeholder"):
        build([rows[0], rows[0] | {"prompt": "<audio> or <audio>?"}], "two", Hum(patience=0))
