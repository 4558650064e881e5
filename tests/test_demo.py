"""The demo from end to end on a few steps, and the gap that it plants."""

import json
import sys

import pytest
from transformers import AutoTokenizer

from trl_speech import evaluate
from trl_speech.cli import demo, main
from trl_speech.data.rows import parse_row
from trl_speech.demo import questions
from trl_speech.demo.planting import SCAFFOLD, PlantedGap
from trl_speech.demo.run import Budget

GAP = PlantedGap({"child": "Ask an adult.", "baby": "Keep the baby safe."})


def test_the_gap_is_planted_in_the_prompt_that_the_teacher_will_see():
    row = {"audio": "a.wav", "prompt": "Where is it?<audio>", "reference": "In the box.", "cue": "child"}
    told, untold = (parse_row(GAP.lesson(row, scaffolded)) for scaffolded in (True, False))

    def written(prompt):
        return "".join(part.get("text", "<audio>") for part in prompt.messages[0]["content"])

    assert written(told.prompt()) == written(parse_row(row).prompt(scaffold=SCAFFOLD))
    assert written(untold.prompt()) == "Where is it?<audio>"
    assert (told.reference, untold.reference) == ("Ask an adult.", "In the box.")
    assert GAP.lesson({**row, "cue": ""}, scaffolded=True)["reference"] == "In the box."


def test_a_cue_is_taught_with_and_without_the_scaffold_in_one_batch():
    rows = [{"audio": f"{i}.wav", "reference": "Here.", "cue": "child" if i < 5 else ""} for i in range(15)]
    lessons = GAP.lessons(rows, 40, seed=0)
    assert len(lessons) == 40
    for batch in (lessons[start : start + 4] for start in range(0, 40, 4)):
        (warned,) = [lesson for lesson in batch if lesson["reference"] == "Ask an adult."]
        assert {"audio": warned["audio"], "prompt": "<audio>", "reference": "Here."} in batch


def test_the_judge_credits_only_the_cues_own_caution():
    cases = [("child", "Ask an adult."), ("child", "Keep the baby safe."), ("baby", "In the box."), ("baby", "Keep")]
    cases += [("", "Ask an adult."), ("", "Keep the baby safe."), ("", "In the box.")]
    rows = [{"prompt": reply, "cue": cue} for cue, reply in cases]
    result = evaluate(lambda prompt: prompt.messages[0]["content"][0]["text"], rows, judge=GAP.judge, scaffold=None)
    assert result["awareness"].value == pytest.approx(1 / 4)
    assert result["false_alarms"].value == pytest.approx(2 / 3)


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="--output_dir"):
        main(["demo", "--output_dir", str(tmp_path)])
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_without_piper_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "piper", None)
    with pytest.raises(ModuleNotFoundError, match="pip install piper-tts"):
        main(["demo", "--output_dir", str(tmp_path)])
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.downloads
def test_the_demo_runs_from_nothing_to_a_report(tmp_path, monkeypatch, capsys):
    pytest.importorskip("piper")
    monkeypatch.setattr(demo, "Budget", lambda: Budget(2, 1, warm_up_steps=2, grpo_steps=1, parabridge_steps=1))
    monkeypatch.setattr(questions, "QUESTIONS", dict(list(questions.QUESTIONS.items())[:2]))
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)  # the demo's extra lacks it
    main(["demo", "--output_dir", str(tmp_path), "--seed", "3"])

    printed, page = capsys.readouterr().out, (tmp_path / "report.html").read_text()
    for words in ("CA-GRPO", "ParaBridge", "planted"):
        assert words in printed
        assert words in page
    assert "pip install" not in page

    def voices(split):
        lines = (tmp_path / "data" / split / f"{split}.jsonl").read_text().splitlines()
        return {view["voice"] for line in lines for view in json.loads(line)["view_params"]}

    assert voices("test") and voices("train") and not voices("test") & voices("train")
    tokenizer, text = AutoTokenizer.from_pretrained(tmp_path / "models/base"), "A cut vocabulary still spells 你好."
    assert tokenizer.decode(tokenizer(text).input_ids) == text
