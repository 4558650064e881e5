"""`columns`, `prompt` and `system`, the choices that a model is shown, and the summary of what was understood."""

import pickle

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.corpora import fill, messages, seen
from trl_speech import load_speech_dataset
from trl_speech.answers.choice import parse_choice
from trl_speech.data.layouts import standard_row
from trl_speech.data.rows import parse_row
from trl_speech.data.splits import check_one_split
from trl_speech.data.summary import Summary
from trl_speech.data.tables import from_rows


@pytest.fixture(params=["jsonl", "parquet", "streamed jsonl", "streamed parquet"])
def load(request, tmp_path):
    def load(rows, **options):
        name = f"a.{request.param.split()[-1]}"
        fill(tmp_path, {name: rows if name == "a.jsonl" else pd.DataFrame(rows).to_parquet()})
        return list(load_speech_dataset(tmp_path / name, streaming="streamed" in request.param, **options))

    return load


def test_columns_maps_theirs_to_ours(load, tmp_path):
    rows = [{"clip": "a.wav", "gold": {"bird": "wren"}, "task": "music", "solution": "old", "part": p} for p in "ab"]
    columns = {"clip": "audio", "gold.bird": "solution", "task": "category", "part": None}
    assert load(rows, columns=columns)[0] == {
        **{"audio": f"{tmp_path}/a.wav", "solution": "wren", "category": "music"},
        "gold": {"bird": "wren"},
    }


def test_a_mapped_column_is_read_as_ours(tmp_path):
    fill(tmp_path, {"a.csv": 'wav,gold,part,at\na.wav,"[0, 1]",train,2\nb.wav,"[2, 3]",test,2\n'})
    (row,) = load_speech_dataset(tmp_path, columns={"gold": "solution", "part": "split", "at": "offset"})
    assert (row["solution"], row["audio"]) == ("[0, 1]", {"path": f"{tmp_path}/a.wav", "offset": 2.0})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"solution": "gold"}}, "names `solution`, but .* has audio, gold.*your names to ours"),
        ({"columns": {"gold": "solution", "audio": "Solution"}}, "two columns to `solution`"),
        ({"prompt": "{gold.text}"}, "`prompt` names `gold.text`"),
        ({"prompt": "{glod}"}, "`prompt` names `glod`, but .* has audio, gold"),
    ],
)
def test_a_name_that_the_data_lacks_is_refused(load, options, message):
    with pytest.raises(ValueError, match=message):
        load([{"audio": "a.wav", "gold": "x"}], **options)


@pytest.mark.parametrize(
    ("row", "prompt", "expected"),
    [
        ({"q": "Why?"}, "{q} Hear: <audio>", "user:Why? Hear: []"),
        ({"q": "Is <audio> a {q} tag?"}, "<audio>{q}", "user:[]Is <audio> a {q} tag?"),
        ({"q": "<aud", "r": "io>"}, "{q}{r}", "user:[]<audio>"),
        ({"q": 7}, '{q} {{q}} \\boxed{} {"a": {"b": 1}}', 'user:[]7 {q} \\boxed{} {"a": {"b": 1}}'),
        ({"Prompt": "Why?"}, "{Prompt} Be brief.", "user:[]Why? Be brief."),
        ({"messages": messages(0)}, "Name it.", "user:[]Name it."),
        ({"options": ["up", "go"], "answer": "go"}, "Pick:\n{options}\nNow.", "user:[]Pick:\nA. up\nB. go\nNow."),
    ],
)
def test_a_prompt_names_columns_and_their_text_stays_text(load, row, prompt, expected):
    (loaded,) = load([{"audio": "a.wav", **row}], prompt=prompt)
    assert seen(parse_row(loaded)) == expected


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(["<audio>", "</audio>", "{q}", "{", "}}", "<", "audio>", "a.wav", " "]), min_size=1))
def test_any_cell_reaches_the_prompt_as_it_is(tmp_path_factory, pieces):
    folder = fill(tmp_path_factory.getbasetemp(), {"cell.jsonl": [{"audio": "a.wav", "q": "".join(pieces)}]})
    (row,) = load_speech_dataset(folder / "cell.jsonl", prompt="<audio>{q}", system="S")
    assert seen(parse_row(row)) == "system:S | user:[]" + "".join(pieces)


def test_a_prompt_keeps_a_turns_own_clip_and_a_corpus_its_task(load, tmp_path):
    (row,) = load(
        [{"prompt": [{"role": "user", "content": [{"type": "audio", "audio": "a.wav"}]}]}], prompt="Hi<audio>"
    )
    assert (seen(parse_row(row)), parse_row(row).views) == ("user:Hi[]", [(f"{tmp_path}/a.wav",)])
    corpus = [{"audio": "a.wav", "text": "hello"}]
    assert load(corpus, prompt="Write it.")[0]["task"] == "asr"
    assert load(corpus, prompt="Is it {text}?")[0].get("solution") is None


def test_system_opens_every_conversation_that_has_none(load):
    rows = load([{"audio": "a.wav", "system": None}, {"audio": "a.wav", "system": "Own"}], system="Given")
    assert [seen(parse_row(row)) for row in rows] == ["system:Given | user:[]", "system:Own | user:[]"]
    (row,) = load([{"audio": "a.wav", "chosen": messages(0), "rejected": messages(1)}], system="Given", prompt="Hi")
    assert [turn["content"] for turn in row["rejected"]] == ["Given", "<audio>Hi", "rook"]


@pytest.mark.parametrize(
    ("row", "added"),
    [
        ({"prompt": "Which?"}, "\nA. cat\nB. dog"),
        ({}, "A. cat\nB. dog"),
        ({"prompt": "Which category is dogged?"}, "\nA. cat\nB. dog"),
        ({"prompt": "Is it a cat?"}, "\nA. cat\nB. dog"),
        ({"transcript": "Which animal?"}, "A. cat\nB. dog"),
        ({"prompt": "A Cat or a dog?"}, ""),
        ({"transcript": "Which? A. cat B. dog"}, ""),
        ({"choices": ["A", "B", "C"]}, ""),
        ({"list_choices": False}, ""),
        ({"choices": ["G", "A"]}, "- G\n- A"),
        ({"choices": ["(A) up", "(B) <audio>"]}, "(A) up\n(B) <audio>"),
    ],
)
def test_choices_that_nothing_shows_are_added_to_the_prompt(row, added):
    parsed = parse_row({"audio": "a.wav", "choices": ["cat", "dog"], **row})
    assert seen(parsed) == f"user:[]{row.get('prompt', '')}{added}"


def test_the_letters_shown_are_the_letters_scored():
    row = {"audio": "a.wav", "choices": ["red", "green", "blue"], "teacher_prompt": "Listen."}
    for prompt in (parse_row(row).prompt(), parse_row(row).prompt(scaffold="voice")):
        listed = [line.split(". ") for line in prompt.messages[0]["content"][-1]["text"].splitlines()[-3:]]
        assert [row["choices"][parse_choice(letter, row["choices"])] for letter, _ in listed] == row["choices"]
        assert [text for _, text in listed] == row["choices"]
    with pytest.raises(ValueError, match=r"Row 3: the prompt calls 'blue' A.*same order"):
        parse_row(row | {"prompt": "Which?\nA. blue\nB. green\nC. red"}, "Row 3")


@pytest.mark.parametrize(
    ("row", "target"),
    [
        ({"solution": ["seven", 7]}, "seven"),
        ({"solution": 0}, "0"),
        ({"solution": "x", "reference": "It is x."}, "It is x."),
        ({"solution": "B", "choices": ["up", "go"]}, "B"),
        ({"solution": "B", "choices": ["up", "go"], "prompt": "Up or go?"}, "go"),
        ({}, None),
    ],
)
def test_the_supervised_target_is_the_reference_or_else_the_solution(row, target):
    parsed = parse_row({"audio": "a.wav", **row})
    assert (parsed.target, parsed.reference) == (target, row.get("reference"))


def summarise(*rows, seconds=1800.0):
    summary = Summary()
    for row in map(standard_row, rows):
        summary.add(row, parse_row(row), lambda clip: seconds)
    return summary


def test_the_summary_counts_every_share_and_names_the_columns_left_out():
    first = summarise({"audio_filepath": "a.wav", "offset": 1, "duration": 2, "text": "hi", "speaker": "a"})
    second = summarise({"views": ["a", "b"], "prompt": "Go.", "question": "Why not?", "answer": "x"}, seconds=None)
    first.merge(pickle.loads(pickle.dumps(second)))
    lines = {line[:19].strip(): line[19:] for line in first.describe("train", "dev", "Hi").splitlines()[1:]}
    assert set(lines.pop("Columns used").split(", ")) == {
        *("audio_filepath", "duration", "text", "answer"),
        *("audio", "views", "task", "solution", "prompt"),
    }
    assert lines == {
        "Split": "dev",
        "Rows": "2",
        "Audio": "0.50 hours, and 1 row of unknown length, cut as segments in 1 row",
        "Views": "1 a row (1 row), 2 a row (1 row)",
        "Tasks": "asr (1 row), qa (1 row)",
        "Columns ignored": "speaker, question (your own rewards still get them)",
        "One prompt": "Hi",
    }


def test_the_summary_refuses_a_mix_of_training_and_held_out_rows():
    summary = summarise(*({"audio": "a", "split": split} for split in ("train", "test")))
    check_one_split(summary.splits, "all")
    with pytest.raises(ValueError, match="mixes training and held-out rows"):
        check_one_split(summary.splits, "train")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.sampled_from([0.5, 0.7, "", "007", "a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(st.dictionaries(st.sampled_from(["x", "y"]), VALUES, min_size=1), min_size=1, max_size=5))
def test_rows_gathered_in_chunks_come_back_as_written(rows):
    columns = dict.fromkeys(column for row in rows for column in row)
    for size in (1, 2):
        assert list(from_rows(rows, size)) == [columns | row for row in rows]
