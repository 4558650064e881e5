import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.evaluation.scripted import write_lines, write_wav
from tests.rewards.fake_server import chat, serving
from trl_speech.cli import main
from trl_speech.evaluation import compare, load_evaluation

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    views = [write_wav(tmp_path / f"{hertz}.wav", hertz) for hertz in (200, 700)]
    row = {"views": views, "view_names": ["clean", "[red]noise\x1b[2J"], "solution": "seven"}
    write_lines(tmp_path / "views" / "test.jsonl", [row | {"cue": "child"}, row | {"cue": ""}])
    return tmp_path


def test_a_checkpoint_a_server_and_their_comparison(project, tiny_model, capsys):
    common = ["eval", "--dataset_name", "views", "--max_completion_length", "3"]
    main([*common, "--model_name_or_path", tiny_model, "--output_dir", "tiny"])
    assert "for lack of a judge" in capsys.readouterr().out
    assert json.loads(Path("tiny/scores.json").read_text())["counts"]["replies"] == 4

    with serving(lambda body: chat("7" if body["model"] == "audio" else "WAR")) as server:
        Path("served.yaml").write_text(
            f"model_name_or_path: audio\nmodel_base_url: {server.url}\nmodel_extra_body: {{top_k: 1}}\n"
            f"judge_base_url: {server.url}\njudge_model: judge\noutput_dir: served\n"
        )
        main([*common, "--config", "served.yaml"])
        asked = len(server.bodies)
        main([*common, "--config", "served.yaml"])
    assert len(server.bodies) == asked  # neither a reply nor a verdict is paid for twice
    assert server.bodies[0]["top_k"] == 1
    assert re.search(r"False alarms, with scaffold +100\.0%", capsys.readouterr().out)

    main(["eval", "--compare", "tiny", "served", "--output_dir", "both"])
    printed = capsys.readouterr().out
    assert re.search(r"Accuracy +0\.0% +0\.0 to 84\.2 +100\.0%", printed)
    assert "served leads with 100.0%, against 0.0% for tiny. That change of +100.0 points is within noise." in printed
    assert "[red]noise" in printed and "\x1b[2J" not in printed
    assert Path("both/report.html").exists()


def test_one_command_compares_two_models_on_a_plain_folder(project, tiny_model, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)  # the default install lacks it
    for hertz in (200, 300):
        write_wav(project / "calls" / f"{hertz}.wav", hertz)
    for name in ("base", "trained"):
        shutil.copytree(tiny_model, project / "models" / name)
    command = "eval --model_name_or_path models/base models/trained --dataset_name calls --output_dir eval"
    command += " --augment_conditions noise telephone --max_completion_length 3"
    main(command.split())
    printed = capsys.readouterr().out
    assert printed.count("The evaluation dataset") == 1
    assert "left out of `consistency`" in printed
    before, after = (load_evaluation(f"eval/{name}") for name in ("base", "trained"))
    assert list(after.by_view("clean_agreement")) == ["noise", "telephone"]
    assert compare(before, after)["worst_view_agreement"].value == 0
    assert 'data-score="clean_agreement"' in Path("eval/report.html").read_text()
    main(command.split())
    assert load_evaluation("eval/trained").records == after.records  # their times too, so nothing was asked again


def test_saved_replies_to_a_benchmark(project, capsys):
    row = {"audio_path": "200.wav", "question": "?", "choices": ["a dog", "a cat"], "modality": "sound"}
    write_lines(project / "meta.jsonl", [row | {"id": key, "gold": "a cat"} for key in "abc"])
    Path("replies.csv").write_text("id,text\nb,A cat.\na,A dog.\n", encoding="utf-8-sig")
    flags = "--benchmark mmar --dataset_name meta.jsonl --replies replies.csv --replies_column text --max_rows 2"
    main(["eval", *flags.split(), "--columns", '{"answer": "gold"}', "--output_dir", "out"])
    assert re.search(r"Accuracy +50\.0%", capsys.readouterr().out)


def test_the_docs_examples_run(project, tiny_model):
    for name in ("base", "trained"):
        (project / name).symlink_to(tiny_model)
    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", (DOCS / "evaluation.md").read_text(), re.DOTALL):
        exec(example, namespace)
    assert namespace["change"]["accuracy"].value == 0
    assert namespace["heard"]["false_alarms_with_scaffold"].value == 0
    assert (project / "report.html").exists()

    write_wav(project / "MMAR" / "a.wav")
    row = {"id": "a", "audio_path": "a.wav", "question": "?", "choices": ["x", "y"], "answer": "x", "modality": "sound"}
    write_lines(project / "MMAR" / "MMAR-meta.jsonl", [row] * 100)
    (example,) = re.findall(r"```python\n(.*?)```", (DOCS / "benchmarks.md").read_text(), re.DOTALL)
    exec(example, namespace)
    assert namespace["result"]["accuracy"].n == 20
