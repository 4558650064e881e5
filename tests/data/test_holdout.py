"""`test_share` divides a dataset with no leak, and `unlabelled` reads a folder as its recordings alone."""

import json
import random
import shutil
from pathlib import Path

import pytest

from trl_speech import load_speech_dataset
from trl_speech.data.splits import split_name


def folder_of(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def manifest(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def sides(source, share=0.2, **options):
    return [load_speech_dataset(source, test_share=share, held_out=held, **options) for held in (False, True)]


def names(dataset):
    return {Path(path).name for path in dataset["audio"]}


def test_a_recording_keeps_its_side_when_the_folder_moves_and_grows(tmp_path):
    train, test = sides(folder_of(tmp_path / "a", [f"{index}.wav" for index in range(500)]))
    assert (split_name(train), split_name(test)) == ("train", "test")
    assert len(train) + len(test) == 500 and not names(train) & names(test) and 70 < len(test) < 130
    moved = folder_of(Path(shutil.move(tmp_path / "a", tmp_path / "b")), [f"new {index}.wav" for index in range(99)])
    later_train, later_test = sides(moved)
    assert names(train) < names(later_train) and names(test) < names(later_test)
    assert names(load_speech_dataset(moved, split="test", test_share=0.2)) == names(later_test)


@pytest.mark.parametrize("seed", range(5))
def test_questions_and_segments_of_one_recording_stay_together_and_neither_side_is_empty(tmp_path, seed):
    rng = random.Random(seed)
    files = [f"{rng.random()}.wav" for _ in range(rng.randint(2, 6))]
    rows = [{"audio": file, "offset": part, "duration": 1, "prompt": f"{part}?"} for file in files for part in range(3)]
    found = sides(manifest(tmp_path / "rows.jsonl", rows), rng.choice([0.01, 0.5, 0.99]))
    train, test = ({clip["path"] for clip in side["audio"]} for side in found)
    assert train and test and not train & test and sum(map(len, found)) == len(rows)


def test_files_that_all_have_one_name_are_told_apart_by_their_folders(tmp_path):
    calls = folder_of(tmp_path, [f"call {index}/audio.wav" for index in range(100)])
    assert 8 < len(sides(calls, unlabelled=True)[1]) < 35


def test_a_datasets_own_test_split_wins(tmp_path):
    train, test = sides(folder_of(tmp_path, ["train/a.wav", "train/b.wav", "test/c.wav"]))
    assert (names(train), names(test)) == ({"a.wav", "b.wav"}, {"c.wav"})


def test_what_cannot_be_divided_is_refused(tmp_path):
    with pytest.raises(ValueError, match="at least two"):
        sides(folder_of(tmp_path, ["a.wav"]))
    with pytest.raises(ValueError, match="cannot divide a stream"):
        sides(folder_of(tmp_path, ["b.wav"]), streaming=True)


def test_an_unlabelled_folder_has_no_classes_words_or_manifest(tmp_path):
    folder_of(tmp_path, ["monday/a.wav", "monday/a.txt", "tuesday/b.wav", "metadata.csv"])
    assert list(load_speech_dataset(tmp_path, unlabelled=True, prompt="Why?")) == [
        {"audio": str(tmp_path / name), "prompt": "Why?"} for name in ("monday/a.wav", "tuesday/b.wav")
    ]


def test_a_table_that_names_no_recording_is_not_the_folders_manifest(tmp_path):
    (folder_of(tmp_path, ["a.wav", "b.wav"]) / "costs.csv").write_text("month,euros\nMay,3\n")
    assert names(load_speech_dataset(tmp_path)) == {"a.wav", "b.wav"}
    (tmp_path / "list.csv").write_text("wav,words\na.wav,hi\n")
    assert names(load_speech_dataset(tmp_path, columns={"wav": "audio"})) == {"a.wav"}
