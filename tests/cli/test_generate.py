"""`generate` gives the stock model's reply beside each file's name, and never mixes or loses what it has written."""

import json
import os
import random
import re
import shutil
from pathlib import Path

import pytest
import soundfile
from datasets import Dataset
from filelock import FileLock

from tests import stock
from tests.rewards.fake_server import chat, serving
from tests.tiny import noise
from tests.training import load, trained_adapter
from trl_speech import generate, load_audio, load_speech_dataset
from trl_speech.evaluation.sources.models import Outcome, Source
from trl_speech.models.loading import load_model

pytestmark = pytest.mark.usefixtures("calls")
NAMES = [f"calls/{index}.wav" for index in range(6)]
MODEL = "--model_name_or_path model --max_completion_length 5"


class Echo(Source):
    """Says what it was asked and what it heard. It is interrupted once it has given `patience` replies."""

    name = "echo"

    def __init__(self, weights=0, patience=None):
        self.weights, self.patience, self.batches = weights, patience, []

    def identity(self):
        return self.weights

    def answer(self, prompts, decoding):
        if self.patience is not None and sum(self.batches) >= self.patience:
            raise KeyboardInterrupt
        heard = [[float(load_audio(clip).sum()) for clip in prompt.clips] for prompt in prompts]
        self.batches.append(len(prompts))
        return [Outcome(f"{prompt.messages}\n{sounds}") for prompt, sounds in zip(prompts, heard, strict=True)]


def lines(file="out.jsonl"):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def stock_reply(model, processor, file, text):
    ids = stock.greedy(model, processor, stock.ask(text), [load_audio(file)], max_new_tokens=5)
    return processor.tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("adapted", [False, True])
def test_each_reply_is_the_stock_models_and_stands_beside_its_file(shell, tiny_model, adapted):
    model, processor = load(tiny_model)
    if adapted:
        trained_adapter(tiny_model).save_pretrained("adapter")
        model = load_model("adapter")
    expected = [(name, stock_reply(model, processor, name, "Who?")) for name in NAMES]
    flags = f"{MODEL} --model_name_or_path {'adapter' if adapted else 'model'} --prompt Who? --batch_size 4"
    assert shell(f"generate calls/ {flags} --output_file out.jsonl")[:2] == (0, "6 of 6 replies are in out.jsonl\n")
    assert [(line["audio"], line["reply"]) for line in lines()] == expected and len(dict(expected).values()) > 1
    assert [(g.audio, g.reply) for g in generate(model, NAMES, prompt="Who?", max_completion_length=5)] == expected


def test_a_folder_gives_every_recording_and_the_prompt_alone_whatever_else_it_holds():
    odd = ["a b/c,d.WAV", "a b/deep/-é 你好.flac", "test/{x} <audio>.wav", "z/new\nline.wav"]
    for name in odd:
        Path("calls", name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(f"calls/{name}", noise(0.1), 16000)
    strays = {"0.txt": "words", "costs.csv": "month,euros\nMay,3", "._0.wav": "", "z/cover.jpg": "", "info.json": "{}"}
    for name, text in strays.items():
        Path("calls", name).write_text(text)
    for _ in range(2):
        made = generate(Echo(), ["calls", "calls/1.wav"], "calls/test_replies.jsonl", prompt="Who?")
        assert [each.audio for each in made] == [Path(name).name for name in NAMES] + odd
        assert all(each.reply.startswith(str(stock.ask("Who?"))) for each in made)
    assert len(lines("calls/test_replies.jsonl")) == 10


def test_a_name_that_is_not_utf8_is_answered_printed_and_resumed(shell):
    name = os.fsdecode(b"caf\xe9\x1b.wav")
    shutil.copy(NAMES[0], name)
    assert [generate(Echo(), name, "out.jsonl")[0].audio for _ in range(2)] == [name] * 2
    assert lines()[0]["reply"] and len(lines()) == 1
    assert shell(f"generate {name} {MODEL}")[1].startswith("caf\\udce9\\x1b.wav: ")


def test_manifests_datasets_rows_and_arrays_are_inputs():
    Path("calls/rows.csv").write_text("id,wav,question,split\n7,0.wav,Why?,train\n8,0.wav,When?,test\n")
    made = generate(Echo(), "calls/rows.csv", columns={"wav": "audio"}, prompt="<audio>Say: {question}")
    assert [(g.audio, g.id, g.prompt) for g in made] == [(NAMES[0], "7", "Say: Why?"), (NAMES[0], "8", "Say: When?")]
    Path("kaldi").mkdir()
    Path("kaldi/wav.scp").write_text(f"call {NAMES[1]}\n")
    Path("kaldi/segments").write_text("first call 0 0.1\nsecond call 0.1 0.3\n")
    first, second = generate(Echo(), "kaldi")
    assert (first.id, second.id) == ("first", "second") and first.audio != second.audio and first.reply != second.reply
    views = Dataset.from_list([{"views": NAMES[:2], "view_names": ["clean", "noisy"]}])
    made = generate(Echo(), [views, {"audio": NAMES[2], "prompt": "Own"}, noise(0.1)], "out.jsonl")
    assert [(g.audio, g.view, g.prompt) for g in made] == [
        *[(NAMES[0], "clean", ""), (NAMES[1], "noisy", "")],
        *[(NAMES[2], None, "Own"), ("row 2", None, "")],
    ]


def test_bad_clips_fail_alone_and_are_answered_once_mended(shell):
    Path(NAMES[1]).write_text("not audio")
    soundfile.write(NAMES[4], noise(31), 16000)
    status, _, errors = shell(f"generate calls {MODEL} --output_file out.jsonl")
    assert status == 1 and f"No reply to {NAMES[1]}" in errors and "hears only 30 s" in errors
    before = [line for line in lines() if line["reply"] is not None]
    assert [line["audio"] for line in before] == [NAMES[index] for index in (0, 2, 3, 5)]
    for index in (1, 4):
        shutil.copy(NAMES[0], NAMES[index])
    assert shell(f"generate calls {MODEL} --output_file out.jsonl")[0] == 0
    assert lines()[:4] == before and [line["reply"] for line in lines()[4:]] == [before[0]["reply"]] * 2


@pytest.mark.parametrize("seed", range(6))
def test_a_run_stopped_anywhere_ends_as_an_unbroken_one(seed):
    rng = random.Random(seed)
    whole = generate(Echo(), "calls", "whole.jsonl", batch_size=2)
    with pytest.raises(KeyboardInterrupt):
        generate(Echo(patience=4), "calls", "out.jsonl", batch_size=2)
    written = Path("out.jsonl").read_bytes()
    Path("out.jsonl").write_bytes(kept := written[: rng.randrange(len(written))])
    assert generate(model := Echo(), "./calls/", "out.jsonl", batch_size=2) == whole
    assert lines() == lines("whole.jsonl") and sum(model.batches) <= 6 - kept.count(b"\n")


@pytest.mark.parametrize("newline", ["\r\n\r\n", "\r"])
def test_new_files_are_added_and_what_an_editor_did_to_the_file_is_kept(monkeypatch, newline):
    generate(Echo(), NAMES[::2], "out.jsonl")
    edited = [line | {"note": "mine"} for line in lines()]
    Path("out.jsonl").write_text(newline.join(map(json.dumps, edited)), encoding="utf-8-sig")
    monkeypatch.chdir("calls")
    made = generate(model := Echo(), [f"{index}.wav" for index in range(1, 6)], "../out.jsonl", batch_size=3)
    assert [each.audio for each in made] == NAMES[1:] and model.batches == [3]
    assert lines("../out.jsonl")[:3] == edited and len(lines("../out.jsonl")) == 6


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": Echo(weights=1)}, "another model"),
        ({"prompt": "Else?"}, "another prompt"),
        ({"prompt": "Else?", "inputs": NAMES[5]}, "another prompt"),
        ({"system": "Be brief."}, "another prompt"),
        ({"max_completion_length": 9}, "another max_completion_length"),
        ({"temperature": 1.0}, "temperature"),
    ],
)
def test_another_runs_replies_are_neither_mixed_nor_lost(change, cause):
    call = {"model": Echo(), "inputs": NAMES[:2], "output_file": "out.jsonl"}
    generate(**call)
    before = lines()
    with pytest.raises(FileExistsError, match=cause):
        generate(**call | change)
    assert lines() == before
    made = generate(**call | change, overwrite=True)
    assert [line["reply"] for line in lines()] == [each.reply for each in made]


def test_a_changed_recording_or_question_is_refused_and_a_further_question_is_added():
    rows = [{"audio": NAMES[0], "prompt": "Why?"}] * 2
    generate(Echo(), rows, "out.jsonl")
    generate(model := Echo(), [*rows, {"audio": NAMES[0], "prompt": "When?"}], "out.jsonl")
    assert model.batches == [1] and len(lines()) == 3
    with pytest.raises(FileExistsError, match="another sound or prompt"):
        generate(Echo(), [*rows, {"audio": NAMES[0], "prompt": "Where?"}], "out.jsonl")
    shutil.copy(NAMES[1], NAMES[0])
    with pytest.raises(FileExistsError, match="another sound or prompt"):
        generate(Echo(), rows, "out.jsonl")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "Name a recording"),
        ("calls/9.wav", "9.wav does not exist"),
        ("cals", "cals does not exist"),
        ("text.jsonl", "no audio"),
        ("calls --prompt {question}", "names `question`"),
        ("calls --batch_size 0", "1 or more"),
        ("calls --output_file out.csv", "replies.jsonl"),
        ("calls --output_file text.jsonl", "did not write"),
        ("calls text.jsonl --output_file text.jsonl --overwrite", "one of the inputs"),
        ("calls --output_file held.jsonl", "Another run is writing"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(shell, monkeypatch, flags, cause):
    monkeypatch.setattr("trl_speech.cli.models.ModelArguments.load", pytest.fail)
    Path("text.jsonl").write_text('{"prompt": "Hi"}')
    with FileLock(".held.jsonl.lock"):
        status, _, errors = shell(f"generate {flags} {MODEL}")
    assert status and cause in errors and errors.count("\n") == 1
    assert Path("text.jsonl").read_text() == '{"prompt": "Hi"}'


def test_a_served_model_answers_in_the_terminal(shell):
    Path("rows.jsonl").write_text("\n".join(json.dumps({"audio": NAMES[0], "prompt": q}) for q in ("Why?", "When?")))
    with serving(lambda body: chat(f"To {body['messages'][0]['content'][1]['text']}\nMore\x1b")) as server:
        status, printed, _ = shell(f"generate rows.jsonl --model_name_or_path served --model_base_url {server.url}")
    assert (status, printed) == (0, "".join(f"{NAMES[0]} ({q}): To {q}\n    More\\x1b\n" for q in ("Why?", "When?")))


def test_eval_scores_the_file_and_training_does_not_take_it_for_a_manifest(shell):
    rows = [{"audio": name, "prompt": "Which?", "solution": name[6]} for name in NAMES]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    generate(lambda prompt: Path(prompt.clips[0]).stem, rows[::-1], "calls/out.jsonl")
    assert shell("eval --replies calls/out.jsonl --dataset_name rows.jsonl --output_dir scored --resamples 2")[0] == 0
    assert json.loads(Path("scored/scores.json").read_text())["scores"]["accuracy"]["value"] == 1
    assert load_speech_dataset("calls").column_names == ["audio"]


def test_the_manuals_examples_run(capsys):
    shutil.move("model", "robust")
    shutil.copy(NAMES[0], "call.wav")
    page = (Path(__file__).parents[2] / "docs" / "generate.md").read_text()
    for code in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(code, {})
    printed = capsys.readouterr().out
    assert all(name in printed for name in NAMES)
