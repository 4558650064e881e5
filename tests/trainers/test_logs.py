"""The completions table and the rewards' metrics."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from datasets import Dataset

from tests.tiny import noise
from tests.training import Recorder, build_trainer, clip, dataset, sum_reward, views_dataset
from trl_speech import augment_views, load_audio
from trl_speech.data.rows import parse_row
from trl_speech.trainers.bridge.completions import Completion, completions_of, playable
from trl_speech.trainers.bridge.examples import Example
from trl_speech.trainers.bridge.metrics import conditions_of, flat_share


@pytest.fixture
def recordings(tmp_path):
    rows = []
    for index, solution in enumerate(["one", "two", "three"]):
        soundfile.write(path := str(tmp_path / f"{solution}.wav"), noise(0.4, index), 16000)
        rows.append({"audio": path, "prompt": "Which?", "transcript": f"\x1b[2J[red]{solution}", "solution": solution})
    return augment_views(Dataset.from_list(rows), 2, conditions=["room+noise"])


def test_the_table_gives_each_reply_its_own_row_view_and_scores(tiny_model, tmp_path, recordings, capsys):
    def reward(completion_ids, solution, log_extra, **kwargs):
        log_extra("letters", [len(word) for word in solution])
        return sum_reward(completion_ids)

    recorder = Recorder(reward)
    options = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 4, "eval_strategy": "steps"}
    options |= {"log_completions": True, "reward": recorder, "eval_data": recordings.select([2])}
    build_trainer("grpo", tiny_model, tmp_path, recordings, **options).train()

    assert [len(call["completions"]) for call in recorder.calls] == [8, 4]
    for name, given in zip(("completions", "eval_completions"), recorder.calls, strict=True):
        table = pd.read_parquet(tmp_path / "completions" / f"{name}_00001.parquet")
        assert list(table["completion"]) == given["completions"]
        assert list(table["solution"]) == given["solution"] and list(table["transcript"]) == given["transcript"]
        assert list(table["file"]) == [str(tmp_path / f"{word}.wav") for word in given["solution"]]
        assert list(table["view"]) == [["original", "room+noise"][view] for view in given["view_id"]]
        assert list(table["recorder"]) == sum_reward(given["completion_ids"])
        assert list(table["letters"]) == list(map(len, given["solution"]))
        assert set(table["prompt"]) == {"<audio>Which?"}
    assert set(table["row"]) == {0}
    printed = capsys.readouterr().out
    assert "Solution: three" in printed and "[red]" in printed and "\x1b[2J" not in printed


def test_distillation_logs_the_table_and_draws_no_random_numbers_for_it(tiny_model, tmp_path, recordings):
    options = {"log_completions": True, "num_completions_to_print": 1, "shuffle_dataset": False}
    trainer = build_trainer("parabridge", tiny_model, tmp_path, recordings, **options)
    before = random.getstate()
    trainer.train()
    assert random.getstate() == before
    table = pd.read_parquet(tmp_path / "completions" / "completions_00001.parquet")
    assert list(table) == ["step", "row", "file", "view", "transcript", "solution", "prompt", "completion"]
    assert list(zip(table["row"], table["solution"], strict=True)) == [(0, "one"), (1, "two")]


def test_the_table_holds_no_key_from_an_address_and_any_kind_of_solution():
    columns = {"audio": "https://me:secret@example.com/a.wav?signature=secret", "solution": ["七", 7]}
    example = Example(3, "train", columns)

    class Read:
        source, sounds = example.row.prompt(), [None]

    (entry,) = completions_of([(example, 0, Read)], ["seven"])
    assert (entry.row, entry.file, json.loads(entry.solution)) == (3, "https://example.com/a.wav", ["七", 7])


def heard_views(recordings):
    return {
        f"Row {index}, view {name}": load_audio(view)
        for index, row in enumerate(recordings)
        for name, view in zip(row["view_names"], row["views"], strict=True)
    }


@pytest.mark.slow
def test_trackio_gets_each_view_as_it_was_heard(tiny_model, tmp_path, recordings, monkeypatch):
    trackio = pytest.importorskip("trackio")
    from trackio import sqlite_storage, utils
    from trackio.media import media
    from trackio.media import utils as media_utils

    for module in (sqlite_storage, utils, media, media_utils, trackio.run):
        for name, folder in {"TRACKIO_DIR": tmp_path / "db", "MEDIA_DIR": tmp_path / "db" / "media"}.items():
            monkeypatch.setattr(module, name, folder, raising=False)
    options = {"report_to": "trackio", "project": "heard", "run_name": "run", "trackio_static_space_id": False}
    build_trainer("grpo", tiny_model, tmp_path / "out", recordings, log_completions=True, **options).train()

    (log,) = [log for log in sqlite_storage.SQLiteStorage.get_logs("heard", "run") if "completions" in log]
    rows = log["completions"]["_value"]
    assert len(rows) == 4 and len({row["audio"] for row in rows}) == 2
    for row in rows:
        samples, rate = soundfile.read(tmp_path / "db" / "media" / log[row["audio"]]["file_path"])
        expected = heard_views(recordings)[f"Row {row['row']}, view {row['view']}"]
        assert rate == 16000 and np.allclose(samples, expected, atol=1e-4)


@pytest.mark.slow
def test_wandb_gets_each_view_as_it_was_heard(tiny_model, tmp_path, recordings, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("DIR", "DATA_DIR", "CACHE_DIR", "CONFIG_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    options = {"report_to": "wandb", "log_completions": True, "log_unique_prompts": True}
    with wandb.init(mode="offline"):
        build_trainer("grpo", tiny_model, tmp_path / "out", recordings, **options).train()
    wandb.teardown()

    staged = list(tmp_path.glob("artifacts/staging/*"))
    clips = [soundfile.read(path)[0] for path in staged if path.read_bytes().startswith(b"RIFF")]
    table = next(json.loads(path.read_bytes()) for path in staged if path.read_bytes().startswith(b"{"))
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert [row["view"] for row in rows] == ["original", "room+noise"]
    for row in rows:
        assert row["audio"]["_type"] == "audio-file"
        expected = heard_views(recordings)[f"Row {row['row']}, view {row['view']}"]
        assert any(len(samples) == len(expected) and np.allclose(samples, expected, atol=1e-4) for samples in clips)


@pytest.mark.parametrize(("seconds", "clips", "kept_seconds"), [(1, 16, 1), (25, 4, 25), (300, 4, 30)])
def test_a_tables_audio_is_bounded_in_length_and_in_level(seconds, clips, kept_seconds):
    prompt = SimpleNamespace(sounds=[SimpleNamespace(samples=np.resize(np.float32([4, -2]), 100 * seconds))])
    audio = playable([(Completion(row, *[""] * 6), prompt) for row in range(40)], sampling_rate=100)
    assert [len(samples) for samples in audio.values()] == [100 * kept_seconds] * clips
    assert audio[0, ""][:2].tolist() == [32767, -16384]


@pytest.mark.parametrize(
    ("name", "conditions"),
    [
        ("disfluent+room+noise", ["disfluent", "room", "noise"]),
        ("telephone-3", ["telephone"]),
        ("recording 2", ["recording"]),
        ("speaker-2", ["speaker-2"]),
        ("ann+room", ["ann+room"]),
        (None, ["view_0"]),
    ],
)
def test_a_views_name_gives_its_conditions(name, conditions):
    assert conditions_of(parse_row({"views": ["a.wav"], "view_names": [name]}), 0) == conditions


def test_mixed_effects_and_many_speakers_make_few_series(tiny_model, tmp_path):
    def reward(view_id, **kwargs):
        return [[8.0, 4.0, 2.0, 1.0][view] for view in view_id]

    views = [clip(0.2, seed) for seed in range(4)]
    rows = [{"views": views, "view_names": ["studio", "room+noise", "noise-2", f"speaker {i}"]} for i in range(12)]
    trainer = build_trainer("grpo", tiny_model, tmp_path, dataset(*rows), reward=reward, per_device_train_batch_size=16)
    trainer.train()
    logged = {name: value for name, value in trainer.state.log_history[0].items() if name.startswith("views/")}
    expected = {"studio/reward": 8, "room/reward": 4, "noise/reward": 3, "other/reward": 1, "gap": 7}
    assert logged == {f"views/{name}": value for name, value in expected.items()}


def test_each_reward_has_its_own_share_of_flat_groups(tiny_model, tmp_path):
    def varied(view_id, **kwargs):
        return list(map(float, view_id))

    def half(view_id, group_id, **kwargs):
        return [float(view * (group % 2)) for view, group in zip(view_id, group_id, strict=True)]

    def seldom(group_id, **kwargs):
        return [None if group else 1.0 for group in group_id]

    options = {"reward": [varied, half, seldom], "per_device_train_batch_size": 16}
    trainer = build_trainer("grpo", tiny_model, tmp_path, views_dataset(4), **options)
    trainer.train()
    logged = trainer.state.log_history[0]
    assert [logged[f"rewards/{name}/frac_zero_std"] for name in ("varied", "half", "seldom")] == [0, 0.5, 1]
    assert np.isnan(flat_share(torch.full((4,), torch.nan), 2))
