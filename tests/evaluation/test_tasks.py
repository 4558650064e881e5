"""Scores of sentences, classes and transcripts, the user's own metrics, and breakdowns by several columns."""

import json
import random
import re

import jiwer
import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, f1_score

from tests.evaluation.scripted import write_lines, write_wav
from trl_speech import evaluate
from trl_speech.cli import main
from trl_speech.evaluation import SavedReplies, build_report, compare, load_evaluation
from trl_speech.rewards import format_reward

CLIP = {"array": np.zeros(800, dtype=np.float32), "sampling_rate": 8000}
MOODS = ["calm", "sad", "tense"]


def scripted(replies):
    remaining = iter(replies)
    return lambda prompt: next(remaining)


def test_accuracy_is_the_commitment_and_exact_match_the_bare_answer():
    replies = ["Oslo", "The capital is Oslo.", "Oslo or Bergen", "It is not Oslo."]
    result = evaluate(scripted(replies), [{"audio": CLIP, "solution": "Oslo"}] * 4)
    assert (result["accuracy"].value, result["exact_match"].value) == (2 / 4, 1 / 4)


def test_macro_f1_and_the_confusion_matrix_equal_sklearns(tmp_path):
    rng = random.Random(0)
    wanted, picked = rng.choices(MOODS, [6, 3, 1], k=60), rng.choices([*MOODS, "unsure"], k=60)
    rows = [{"audio": CLIP, "solution": mood, "choices": rng.sample(MOODS, 3)} for mood in wanted]
    evaluate(scripted(f"She sounds {mood}." for mood in picked), rows, tmp_path)
    result = load_evaluation(tmp_path)
    assert result["macro_f1"].value == pytest.approx(f1_score(wanted, picked, labels=MOODS, average="macro"))
    assert result["macro_f1"].low < result["macro_f1"].value < result["macro_f1"].high
    ours = [[result.confusion_matrix[mood].get(pick, 0) for pick in [*MOODS, "(no answer)"]] for mood in MOODS]
    assert ours == confusion_matrix(wanted, picked, labels=[*MOODS, "unsure"])[:3].tolist()
    assert json.loads((tmp_path / "scores.json").read_text())["confusion_matrix"] == result.confusion_matrix
    assert 'class="confusion' in (tmp_path / "report.html").read_text()


def test_error_rates_are_the_corpus_ones_by_view_and_by_group(tmp_path):
    rng, words = random.Random(1), ["red", "fox", "ran", "far", "home"]
    wanted = [" ".join(rng.choices(words, k=rng.randint(1, 9))) for _ in range(12)]
    said = [" ".join(rng.choices(words, k=rng.randint(0, 9))) for _ in range(24)]
    shared = {"task": "asr", "views": [CLIP] * 2, "view_names": ["near", "far"]}
    rows = [shared | {"solution": text, "site": "ab"[index % 2]} for index, text in enumerate(wanted)]
    result = evaluate(scripted(said), rows, tmp_path, group_by="site")
    doubled = [text for text in wanted for _ in range(2)]
    for name, counts in [("wer", jiwer.process_words(doubled, said)), ("cer", jiwer.process_characters(doubled, said))]:
        assert result[name].value == pytest.approx(getattr(counts, name))
        for kind in ("substitutions", "deletions", "insertions"):
            expected = getattr(counts, kind) / sum(map(len, counts.references))
            assert result[f"{name}_{kind}"].value == pytest.approx(expected)
    by_view = {"near": jiwer.wer(wanted, said[::2]), "far": jiwer.wer(wanted, said[1::2])}
    assert {name: score.value for name, score in result.by_view("wer").items()} == pytest.approx(by_view)
    assert result["worst_view_wer"].value == pytest.approx(max(by_view.values()))
    assert result["wer/group/a"].value == pytest.approx(jiwer.wer(wanted[::2] * 2, said[::4] + said[1::4]))
    assert "WER by view" in (tmp_path / "report.html").read_text()


def test_several_columns_and_a_value_for_each_view():
    shared = {"views": [CLIP] * 2, "solution": "7", "accent": ["Irish", "Welsh"], "made": [{"snr": 0}, {"snr": 20}]}
    rows, replies = [shared | {"site": "a"}, shared | {"site": "b"}], ["7", "9", "7", "7"]
    result = evaluate(scripted(replies), rows, group_by=["site", "accent", "made.snr"])
    found = {name: score.value for name, score in result.by("group", "accuracy").items()}
    assert found == {
        "site=a": 0.5,
        "site=b": 1,
        "accent=Irish": 1,
        "accent=Welsh": 0.5,
        "made.snr=0": 1,
        "made.snr=20": 0.5,
    }
    for run in (result, evaluate(scripted(replies), rows, group_by="accent")):
        assert {name: score.value for name, score in run.by("accent", "accuracy").items()} == {"Irish": 1, "Welsh": 0.5}
    with pytest.raises(ValueError, match="`group_by` is 'age'"):
        evaluate(scripted(replies), rows, group_by=["site", "age"])


def length(completions, site):
    return [len(reply) if place == "a" else None for reply, place in zip(completions, site, strict=True)]


def test_own_metrics_are_called_as_rewards_are(tmp_path):
    rows = [{"audio": CLIP, "site": site} for site in "aab"]
    replies = ["x", "xyz", "<think>a</think><answer>b</answer>"]
    before = evaluate(scripted(replies), rows, tmp_path / "a", metrics=[length, format_reward], group_by="site")
    assert (before["length"].value, before["length"].n, before["format_reward/group/b"].value) == (2, 2, 1)
    after = evaluate(scripted(["xxxxx"] * 3), rows, tmp_path / "b", metrics={"length": length})
    assert compare(before, after)["length"].value == 3
    assert 'data-score="length"' in build_report([tmp_path / "a", tmp_path / "b"], tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({"accuracy": length}, "is taken"),
        ([lambda reply, solution: 1], "like a reward"),
        ([lambda completions: 1.0], "one value for each"),
        ([lambda completions: ["good"]], "numbers or None"),
    ],
)
def test_a_metric_that_cannot_work_is_refused(metrics, message):
    with pytest.raises((TypeError, ValueError), match=message):
        evaluate(scripted(["x"]), [{"audio": CLIP}], metrics=metrics)


def test_a_file_of_replies_and_solutions_needs_no_dataset(tmp_path, capsys):
    rows = [
        {"solution": "Oslo", "reply": reply, "who": who, "set_by": "x"}
        for who, reply in [("a", "It is Oslo."), ("b", "Bern")]
    ]
    (tmp_path / "replies.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ["--group_by", "who", "set_by", "--metrics", "trl_speech.rewards.format_reward"]
    main(["eval", "--replies", str(tmp_path / "replies.jsonl"), "--output_dir", str(tmp_path / "out"), *flags])
    assert load_evaluation(tmp_path / "out")["accuracy/group/who=a"].value == 1
    assert "format_reward" in capsys.readouterr().out


def as_the_first_release_wrote_it(folder):
    """Its `correct` was the exact match, and it recorded no version of the scoring."""
    records = [json.loads(line) for line in (folder / "replies.jsonl").read_text().splitlines()]
    for record in records:
        record["marks"]["correct"] = record["marks"].pop("exact")
        del record["groups"]
    (folder / "replies.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    saved = json.loads((folder / "scores.json").read_text())
    saved["scores"]["accuracy"] = saved["scores"].pop("exact_match")
    del saved["about"]["scoring"], saved["about"]["group_by"], saved["confusion_matrix"]
    (folder / "scores.json").write_text(json.dumps(saved))


def test_a_stored_run_keeps_its_scores_and_the_new_rule_is_never_shown_as_a_gain(tmp_path):
    rows, replies = [{"audio": CLIP, "solution": "Oslo"}] * 4, ["Oslo", "It is Oslo.", "It is Oslo.", "Bern"]
    evaluate(scripted(replies), rows, tmp_path / "old")
    as_the_first_release_wrote_it(tmp_path / "old")
    old, new = load_evaluation(tmp_path / "old"), evaluate(SavedReplies(tmp_path / "old"), rows, tmp_path / "new")
    assert (old["accuracy"].value, new["accuracy"].value) == (1 / 4, 3 / 4)
    with pytest.warns(UserWarning, match="earlier release"):
        assert compare(old, new)["accuracy"].value == 0
    page = build_report([tmp_path / "old", tmp_path / "new"], tmp_path / "report.html").read_text()
    assert "earlier release" in page
    assert "+50.0" not in page


def test_a_dataset_with_nothing_to_score_is_refused_before_any_reply():
    rows = [{"audio": CLIP, "truth_value": "7"}]
    with pytest.raises(ValueError, match=r"nothing to score.*truth_value"):
        evaluate(scripted([]), rows)
    assert evaluate(scripted(["7"]), rows, metrics=["latency"]).records[0].reply == "7"


def test_a_reference_alone_is_scored_by_its_overlap():
    result = evaluate(scripted(["Boil it for ten minutes."]), [{"audio": CLIP, "reference": "Boil it gently."}])
    assert result["reference_f1"].value == 2 * 2 / (5 + 3)
    assert "for lack of a judge" in result.notes[0]


def test_another_tools_columns_are_scored():
    assert evaluate(scripted(["Seven"]), [{"audio": CLIP, "question": "Which?", "answer": "7"}])["accuracy"].value == 1


def test_the_split_is_recorded_and_training_rows_are_called_so(tmp_path):
    write_wav(tmp_path / "a.wav")
    write_lines(tmp_path / "train.jsonl", [{"audio": "a.wav", "solution": "1"}])
    trained = evaluate(scripted(["1"]), tmp_path)
    assert trained.about["split"] == "train"
    assert "If the model was trained on them" in trained.notes[0]
    write_lines(tmp_path / "heldout.jsonl", [{"audio": "a.wav", "solution": "2"}])
    held_out = evaluate(scripted(["2"]), tmp_path)
    assert (held_out["accuracy"].value, held_out.notes) == (1, [])
    assert held_out.about["split"] in ("test", "heldout")
    with pytest.raises(ValueError, match="mixes training and held-out rows"):
        evaluate(scripted([]), [{"audio": CLIP, "solution": "1", "split": split} for split in ("train", "test")])


def test_agreement_needs_no_labels_and_no_judge(tmp_path):
    rows = [{"views": [CLIP] * 3, "view_names": ["clean", "noise", "room"]}] * 2
    plain = ["Turn left now", "turn left, now.", "turn right now", "seven", "nine", "7"]
    options = {"embedding_model": None, "output_dir": tmp_path}
    told = ["turn left now"] * 3 + ["Get out"] * 3
    result = evaluate(scripted(plain + told), rows, scaffold="Listen closely.", **options)
    assert result["clean_agreement"].value == pytest.approx((1 + 2 / 3 + 0 + 1) / 4)
    assert result["clean_agreement/view/noise"].value == 1 / 2
    assert result["chance_agreement"].value == 0
    assert result["scaffold_agreement"].value == pytest.approx((1 + 1 + 2 / 3) / 6)
    cards = re.findall(r'class="card headline" data-score="(\w+)"', (tmp_path / "report.html").read_text())
    assert cards == ["clean_agreement", "scaffold_agreement", "worst_view_agreement", "chance_agreement"]
    assert "scaffold_agreement" not in evaluate(scripted(plain), rows, embedding_model=None)
    cued = [row | {"cue": ""} for row in rows]
    assert "scaffold_agreement" in evaluate(
        scripted(plain * 2), cued, embedding_model=None, metrics=["scaffold_agreement"]
    )


@pytest.mark.slow
def test_a_folder_of_recordings_is_evaluated_and_a_scaffold_added_later(tiny_model, tmp_path):
    for name in "ab":
        write_wav(tmp_path / "calls" / f"{name}.wav")
    flags = ["--model_name_or_path", tiny_model, "--dataset_name", str(tmp_path / "calls"), "--augment_views", "3"]
    flags += ["--output_dir", str(tmp_path / "out"), "--max_completion_length", "3", "--embedding_model", "none"]
    main(["eval", *flags])
    first = load_evaluation(tmp_path / "out")
    main(["eval", *flags, "--scaffold", "voice"])
    second = load_evaluation(tmp_path / "out")
    assert (first.counts["replies"], second.counts["replies"]) == (6, 12)
    assert [r.latency_seconds for r in second.records[:6]] == [r.latency_seconds for r in first.records]
    assert {"clean_agreement", "scaffold_agreement"} <= second.keys()
