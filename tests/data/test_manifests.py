"""Manifests as people save them give the same rows as clean ones, or an error that names the cause."""

import csv
import gzip
import json
import os

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trl_speech.data import manifests
from trl_speech.data.datasets import load_speech_dataset

CLEAN = 'audio,solution,speaker,age\nclips/a b.wav,007,0001,6\n声音/é;1.wav,NA,0002,31\nc.wav,"1,5",12,\n'


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def load(request, tmp_path):
    def load(name, content, **options):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(load_speech_dataset(tmp_path / name, streaming=request.param, **options))

    return load


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.replace("audio,solution", " AUDIO , Solution"),
        CLEAN.replace("audio", "file_name"),
        CLEAN.replace("clips/", ".\\clips\\"),
        CLEAN.replace("\n", ",,\n"),
        "Spoken questions, May\n\n" + CLEAN,
        CLEAN + CLEAN.partition("\n")[0],
        'sep=;\naudio;solution;speaker;age\nclips/a b.wav;007;0001;6\n"声音/é;1.wav";NA;0002;31\nc.wav;1,5;12\n',
        "\taudio\tsolution\tspeaker\tage\n0\tclips/a b.wav\t007\t0001\t6\n1\t声音/é;1.wav\tNA\t0002\t31\n"
        "2\tc.wav\t1,5\t12\t",
    ],
)
def test_a_csv_as_people_save_it(load, tmp_path, text):
    assert load("rows.csv", text) == [
        {"audio": f"{tmp_path}/clips/a b.wav", "solution": "007", "speaker": "0001", "age": 6},
        {"audio": f"{tmp_path}/声音/é;1.wav", "solution": "NA", "speaker": "0002", "age": 31},
        {"audio": f"{tmp_path}/c.wav", "solution": "1,5", "speaker": "12", "age": None},
    ]


def test_answers_in_a_csv_stay_as_typed(load):
    answers = ["7", "1.50", "1e3", "None", "null", "nan", "True", "2020-01-01", "[0, 1]", "{x}", "=1+1"]
    rows = load("rows.csv", "solution,audio\n" + "".join(f'"{answer}",a.wav\n' for answer in answers))
    assert [row["solution"] for row in rows] == answers


def test_other_csv_columns_are_typed_only_where_nothing_is_lost(load):
    rows = load(
        "rows.csv", 'prompt,Score,version,child,tags,cue\nhi,0.5,1.1,TRUE,[1],fear\nho,-2,1.10,false,"[2, 3]",\n'
    )
    assert [list(row.values()) for row in rows] == [
        ["hi", 0.5, "1.1", True, [1], "fear"],
        ["ho", -2, "1.10", False, [2, 3], ""],
    ]
    assert "Score" in rows[0]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_list_columns_in_a_csv(load, tmp_path, spell):
    row = {
        "views": ["a.wav", "b.wav"],
        "solution": ["it's", "007"],
        "choices": ["1", "two, three"],
        "kwargs": [{}, {"keywords": ["a"], "num": None}],
        "prompt": [{"role": "user", "content": "Line one\n<audio>"}],
    }
    text = pd.DataFrame([{name: spell(value) for name, value in row.items()}]).to_csv()
    assert load("rows.csv", text) == [row | {"views": [f"{tmp_path}/a.wav", f"{tmp_path}/b.wav"]}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "audio,prompt\na.wav,Hello, you\n", "line 2 has 3 cells.*double quotes"),
        ("a.csv", 'audio,prompt\na.wav,"Hello\nb.wav,Bye\n', "not valid CSV"),
        ("a.csv", "audio,Audio\na.wav,b.wav\n", "`audio` twice"),
        ("a.csv", "audio,choices\na.wav,['a' 'b']\n", "line 2: `choices` must be a JSON list"),
        ("a.csv", "audio,choices\na.wav,red or blue\n", "`choices` must be a JSON list"),
        ("a.csv", "audio,solution\n", "no rows"),
        ("a.csv", "audio,prompt\na.wav,Что вы слышите?\n".encode("cp1251"), "not UTF-8"),
        ("a.csv", "audio,prompt\na.wav,请问你听到了什么声音？\n".encode("gbk"), "not UTF-8"),
        ("a.jsonl.gz", gzip.compress(b'{"audio": "a.wav"}\n' * 99, mtime=0)[:-9], "not a whole gzip file"),
        ("a.json", '[{"audio": "a.wav"}\n{"audio": "b.wav"}]', "line 2.*not valid JSON"),
        ("a.json", "[]", "no rows"),
        ("a.csv", "audio\na.wav\n".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", "", "no rows"),
        ("a.jsonl", '{"audio": "a.wav"}\n\n{"audio": "b.w', "line 3.*not valid JSON"),
        ("a.jsonl", '{"audio": "a.wav"}\n"b.wav"\n', "line 2 is not an object"),
        ("a.jsonl", '{"a":' + "[" * 100_000, "nested too deeply"),
        ("a.json", '{"data": [{"audio": "a.wav"}]}', "under `data`"),
        ("a.xlsx", "PK", "not a manifest"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_unreadable_manifest_names_the_cause(load, name, content, message):
    with pytest.raises(ValueError, match=message) as caught:
        load(name, content)
    assert name in str(caught.value)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '\ufeff{"Audio": "a.wav", "solution": "007"}\r\n\r\n{"audio": "b.wav", "Solution": NaN}'),
        ("a.json", '{"audio": "a.wav", "solution": "007"}\n{"audio": "b.wav"}\n'),
        ("a.JSON", json.dumps([{"audio": "a.wav", "solution": "007"}, {"audio": "b.wav"}], indent=2)),
        ("a.jsonl", json.dumps([{"audio": "a.wav", "solution": "007"}, {"audio": "b.wav"}])),
    ],
)
def test_json_as_people_save_it(load, tmp_path, name, text):
    expected = [{"audio": f"{tmp_path}/a.wav", "solution": "007"}, {"audio": f"{tmp_path}/b.wav", "solution": None}]
    assert load(name, text) == expected


def test_rows_may_mix_types_and_come_back_as_written(load):
    parts = [{"type": "audio"}, {"type": "text", "text": "Why?"}]
    rows = [
        {"audio": "/a.wav", "prompt": "42", "solution": "Paris", "kwargs": [{}, {"n": 2}], "mine": "2020-01-01"},
        {"audio": {"path": "/b.wav"}, "prompt": [{"role": "user", "content": "Hi"}], "solution": 7, "kwargs": []},
        {"audio": {"array": [0.1, 0.7], "sampling_rate": 8000}, "prompt": [{"role": "user", "content": parts}]},
        {"solution": ["a", "b"], "kwargs": [{"words": ["x"]}], "mine": {"weight": 0.3, "text": "0.7"}, "late": True},
    ]
    columns = dict.fromkeys(column for row in rows for column in row)
    assert load("a.jsonl", rows) == [columns | row for row in rows]


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (["007", 7, None], ["007", "7", None]),
        ([7, 0.7], ["7", "0.7"]),
        (["1.50", ["a", 2]], [["1.50"], ["a", "2"]]),
        ([7, 8], [7, 8]),
    ],
)
def test_mixed_answers_survive_a_map(tmp_path, written, read):
    (tmp_path / "a.json").write_text(json.dumps([{"solution": answer} for answer in written]))
    assert list(load_speech_dataset(tmp_path / "a.json").map(lambda row: {**row})["solution"]) == read


def test_paths_resolve_wherever_a_clip_can_stand(load, tmp_path):
    def row(root):
        parts = [{"type": "audio", key: f"{root}{key}.wav"} for key in ("audio", "path", "audio_url")]
        parts += [{"type": "audio", "audio_url": {"url": f"{root}u.wav"}}, {"type": "text", "text": "a.wav"}]
        return {
            "audios": [f"{root}a.wav", {"path": f"{root}b.wav"}, "/c.wav", "hf://datasets/a/b/c.wav"],
            "views": [f"{root}../v.wav"],
            "messages": [{"role": "system", "content": "a.wav"}, {"role": "user", "content": parts}],
            "mine": "a.wav",
        }

    assert load("a.jsonl", [row("")]) == [row(f"{tmp_path}/")]
    assert load("a.jsonl", [row("")], audio_root=tmp_path.parent) == [row(f"{tmp_path.parent}/")]


def test_ms_swift_rows_load_as_they_are(load, tmp_path):
    row = {"messages": [{"role": "user", "content": "<audio>"}], "teacher_prompt": "Heed the voice.\n<audio>"}
    assert load("a.jsonl", [row | {"audios": ["a.wav"]}]) == [row | {"audios": [f"{tmp_path}/a.wav"]}]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_an_edited_manifest_is_never_stale(tmp_path, suffix, streaming):
    path = tmp_path / f"a[1].{suffix}"
    for answer in ("old", "new"):
        frame = pd.DataFrame([{"Audio": "a.wav", "solution": answer}])
        writers = {"jsonl": lambda: frame.to_json(orient="records", lines=True).encode(), "parquet": frame.to_parquet}  # noqa: B023
        path.write_bytes(writers[suffix]() if suffix in writers else frame.to_csv().encode())
        os.utime(path, (1e9, 1e9))  # as `cp -p` and unpacked archives leave it
        rows = load_speech_dataset(path, streaming=streaming).map(lambda row: {"copy": row["solution"]})
        assert list(rows) == [{"audio": f"{tmp_path}/a.wav", "solution": answer, "copy": answer}]


def test_a_manifest_past_the_limit_is_refused_unread(tmp_path):
    path = tmp_path / "huge.jsonl"
    with path.open("wb") as file:
        file.truncate(manifests.MAX_MANIFEST_BYTES + 1)
    with pytest.raises(ValueError, match=r"huge.jsonl.*limit.*streaming=True"):
        load_speech_dataset(path)
    with pytest.raises(ValueError, match="line 1 is longer than the limit"):
        load_speech_dataset(path, streaming=True)


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**53), 2**53) | st.integers(-9999, 9999).map(lambda n: n / 100) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner, max_size=2),
    max_leaves=5,
)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(VALUES, min_size=1, max_size=4))
def test_any_json_column_comes_back_as_written(tmp_path_factory, values):
    path = tmp_path_factory.getbasetemp() / "any.jsonl"
    path.write_text("".join(json.dumps({"mine": value}, ensure_ascii=False) + "\n" for value in values), "utf-8")
    assert [row["mine"] for row in load_speech_dataset(path)] == values


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(TEXT.map(lambda text: f"<{text}>"), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_csv_text_comes_back_as_written(tmp_path_factory, texts, delimiter):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("prompt", "mine"), *((text, text) for text in texts)])
    assert list(load_speech_dataset(path)) == [{"prompt": text, "mine": text} for text in texts]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
@pytest.mark.parametrize("answer", ["é", "café, naïve", "Wie heißt die Straße?", "“it’s” €5 – £3", "¿Qué años?", "Ærø"])
@pytest.mark.parametrize("name", ["a.csv", "a.tsv.gz", "a.jsonl"])
def test_excels_encodings_load(load, name, encoding, answer):
    text = f'{{"solution": "{answer}"}}\r\n' if name == "a.jsonl" else f"solution\tid\r\n{answer}\t\r\n"
    (row,) = load(name, gzip.compress(text.encode(encoding)) if name.endswith(".gz") else text.encode(encoding))
    assert row["solution"] == answer


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("size", range(40, 46))
def test_the_sample_that_decides_the_encoding_may_end_anywhere(tmp_path, monkeypatch, encoding, size):
    monkeypatch.setattr("trl_speech.data.text._SAMPLE_BYTES", size)
    (tmp_path / "a.csv").write_text("solution\n" + "é声\n" * 20, encoding)
    assert list(load_speech_dataset(tmp_path / "a.csv")["solution"]) == ["é声"] * 20
