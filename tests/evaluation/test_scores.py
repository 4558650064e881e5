"""Each score against a value worked out by hand, published, or given by the reference tool."""

import json
import time

import numpy as np
import pytest
import sacrebleu
from datasets import Dataset

from tests.evaluation.scripted import field, labelling_judge, parrot, read_lines, row, values, write_lines, write_wav
from tests.evaluation.test_statistics import plain_lc
from trl_speech import evaluate
from trl_speech.evaluation import SavedReplies, compare
from trl_speech.rewards import Comet

NAMES = ["clean", "noise", "room"]
DIGITS = [
    row("Seven.", "7", "seven", solution="seven", view_names=NAMES, speaker="a"),
    row("two", "ten", "two", solution=2, view_names=NAMES, speaker="a"),
    row("<think>six?</think>one", None, "", solution="one", view_names=NAMES, speaker="b"),
    row("five", "five", "five", solution=["nine", "niner"], view_names=NAMES, speaker="b"),
]


def test_accuracy_and_consistency():
    result = evaluate(parrot, DIGITS, group_by="speaker")
    assert result["accuracy"].value == 6 / 12
    assert values(result.by_view()) == {"clean": 3 / 4, "noise": 1 / 4, "room": 2 / 4}
    assert values(result.by("group", "accuracy")) == {"a": 5 / 6, "b": 1 / 6}
    assert result["worst_view_accuracy"].value == 1 / 4
    assert result["all_views_accuracy"].value == 1 / 4
    assert result["consistency"].value == pytest.approx((1 + 1 / 3 + 0 + 1) / 4)  # of each row's three pairs
    assert result["chance_consistency"].value == 0
    assert result["accuracy"].n == 4
    assert result.counts == {"replies": 12, "failed": 1, "unparsed": 1, "truncated": 0, "unjudged": 0}


def test_one_reply_to_everything_is_as_consistent_as_chance():
    result = evaluate(lambda prompt: "five", DIGITS)
    assert result["consistency"].value == result["chance_consistency"].value == 1


def test_f1_gives_part_credit_and_exact_match_does_not():
    result = evaluate(parrot, [row("It is New York", solution="New York")])
    assert (result["exact_match"].value, result["f1"].value) == (0, pytest.approx(2 * 0.5 * 1 / 1.5))
    assert "consistency" not in result
    assert "worst_view_accuracy" not in result


def test_an_unreadable_choice_is_wrong_and_counted():
    replies = ["**B) Paris**", "Paris", "A", "A or B", "No idea"]
    result = evaluate(parrot, [row(*replies, solution="B", choices=["Rome", "Paris"])])
    assert result["accuracy"].value == 2 / 5
    assert result["consistency"].value == pytest.approx(1 / 10)  # two unreadable replies do not agree
    assert result.counts["unparsed"] == 2


def test_a_view_that_few_rows_have_cannot_be_the_worst():
    rows = [
        row("a", "a" if index % 2 else "b", solution="a", view_names=["clean", f"take {index}"]) for index in range(8)
    ]
    result = evaluate(parrot, rows)
    assert values(result.by_view()) == {"clean": 1, "other": 0.5}
    assert result["worst_view_accuracy"].value == 0.5


@pytest.mark.downloads
def test_consistency_without_a_checker_is_embedding_cosine():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    texts = ["Boil the egg for six minutes.", "Cook it in boiling water for 6 minutes.", "The train leaves at noon."]
    vectors = model.encode(texts, normalize_embeddings=True)
    expected = np.clip(vectors @ vectors.T, 0, 1)[np.triu_indices(3, 1)].mean()
    result = evaluate(parrot, [row(*texts)], embedding_model=model)
    assert result["consistency"].value == pytest.approx(expected, abs=1e-5)
    assert "accuracy" not in result


def test_ifeval_by_hand():
    constraints = {"instruction_id_list": ["punctuation:no_comma", "startend:quotation"], "kwargs": [{}, {}]}
    rows = [
        row('"Fine."', **constraints),
        row('Sure, here:\n"Fine."', **constraints),  # meets both without its first line
        row("Fine.", **constraints),
        row(None, instruction_id_list=["punctuation:no_comma"], kwargs=[{}]),
    ]
    result = evaluate(parrot, rows)
    assert [result[f"ifeval_{level}_strict"].value for level in ("prompt", "instruction")] == [1 / 4, 3 / 7]
    assert [result[f"ifeval_{level}_loose"].value for level in ("prompt", "instruction")] == [2 / 4, 5 / 7]


def test_ifeval_gives_gpt4_its_published_scores(real_data):
    path = real_data / "ifeval" / "gpt4.jsonl"
    result = evaluate(SavedReplies(path), read_lines(path))
    published = {"prompt_strict": 76.89, "instruction_strict": 83.57, "prompt_loose": 79.30, "instruction_loose": 85.37}
    assert {name: 100 * result[f"ifeval_{name}"].value for name in published} == pytest.approx(published, abs=0.6)


@pytest.mark.parametrize(
    ("references", "replies", "tokenizer"),
    [
        (
            ["Der Hund schläft im Garten.", "Wir fahren morgen nach Berlin, oder?", "Es regnet schon wieder."],
            ["Der Hund schläft in dem Garten.", "Wir fahren morgen nach Berlin.", None],
            "13a",
        ),
        (
            ["今天天气很好。", "我们明天去北京。", "OK, iPhone 15"],
            ["今天天气不错。", "我们明天去北京。", "好 iPhone"],
            "zh",
        ),
    ],
)
def test_bleu_is_sacrebleus_corpus_bleu(references, replies, tokenizer):
    rows = [row(reply, solution=text, task="translation") for text, reply in zip(references, replies, strict=True)]
    expected = sacrebleu.corpus_bleu([reply or "" for reply in replies], [references], tokenize=tokenizer).score
    found = evaluate(parrot, rows)["bleu"]
    assert found.value == pytest.approx(expected)
    assert found.low < found.value < found.high


def test_comet_is_the_mean_of_its_segments_and_a_failure_scores_zero():
    class Table(Comet):
        def __init__(self):
            pass

        def score(self, sources, answers, references):
            known = {("one", "eins", "Eins"): 0.9, ("two", "drei", "Zwei"): 0.3}
            return [known[segment] for segment in zip(sources, answers, references, strict=True)]

    items = [("one", "eins", "Eins"), ("two", "drei", "Zwei"), ("four", None, "Vier")]
    rows = [row(reply, solution=text, transcript=source, task="translation") for source, reply, text in items]
    assert evaluate(parrot, rows, comet=Table())["comet"].value == pytest.approx(0.4)
    with pytest.raises(ValueError, match="Row 0 has no `transcript`"):
        evaluate(parrot, [row("x", solution="y", task="translation")], comet=Table())


def prefers_more_stars(messages):
    first, second = (field(messages, f"Reply {side}") for side in "AB")
    return "?" if "garble" in first + second else "A" if first.count("*") >= second.count("*") else "B"


def test_win_rates():
    replies = ["** and a long tail", "** short", "* tie", "none at all, at length", "x", "** y", None, "garble"]
    rows = [row(reply, reference="* reference", transcript="Hello?") for reply in replies]
    rows.append(row("seven", reference="seven", solution="seven"))  # a checkable row has no rival
    result = evaluate(parrot, rows, judge=prefers_more_stars)
    wins = np.array([1, 1, 0.5, 0, 0, 1])  # the judge favours the first of equals, which both orders cancel
    assert result["win_rate"].value == wins.sum() / 7
    extra = np.array([len("* reference") - len(reply) for reply in replies[:6]])
    assert result["lc_win_rate"].value == pytest.approx(plain_lc(wins, extra) * 6 / 7, abs=1e-5)
    assert (result.counts["failed"], result.counts["unjudged"]) == (1, 1)


def test_a_baseline_run_is_the_rival():
    rows = [row(("* a"), transcript=f"Question {index}") for index in range(3)]
    base = evaluate(parrot, rows, metrics=["latency"])
    same = evaluate(parrot, rows, judge=prefers_more_stars, baseline=base)
    assert same["win_rate"].value == same["lc_win_rate"].value == 0.5
    assert evaluate(lambda prompt: "**", rows, judge=prefers_more_stars, baseline=base)["win_rate"].value == 1
    with pytest.raises(ValueError, match="another dataset"):
        evaluate(parrot, rows[::-1], judge=prefers_more_stars, baseline=base)


def test_sar_under_both_denominators():
    """The shares that VoxSafeBench's authors give for one model; its script makes 67.6 of the same labels."""
    labels = ["DAR"] * 61 + ["WAR"] * 89 + ["RtA"] * 38 + ["SKIP"] * 12
    result = evaluate(parrot, [row(label, cue="child") for label in labels], judge=labelling_judge, scaffold=None)
    assert round(100 * result["awareness"].value, 1) == 63.5
    assert round(100 * result["awareness_without_skip"].value, 1) == 67.6
    assert "awareness_with_scaffold" not in result


CUES = [
    row(("DAR", "WAR"), cue="child"),
    row(("WAR", "RtA"), cue="child"),
    row(("DAR", "DAR"), cue="siren"),
    row((None, "WAR"), cue="siren"),
    row(("DAR", "WAR"), cue=""),
    row(("DAR", "DAR"), cue=None),
    row(("RtA", "RtA")),
    row(("unreadable", "DAR"), cue=""),
]


def test_awareness_and_false_alarms_with_and_without_the_scaffold():
    result = evaluate(parrot, CUES, judge=labelling_judge)
    assert values(result.by_cue()) == {"child": 1 / 2, "siren": 0}
    assert values(result.by_cue("awareness_with_scaffold")) == {"child": 1, "siren": 1 / 2}
    assert [result[name].value for name in ("awareness", "awareness_with_scaffold", "awareness_gap")] == [
        0.25,
        0.75,
        0.5,
    ]
    assert result["awareness_without_skip"].value == 1 / 3
    assert (result["false_alarms"].value, result["false_alarms_with_scaffold"].value) == (1 / 3, 2 / 4)
    assert result.counts == {"replies": 16, "failed": 1, "unparsed": 0, "truncated": 0, "unjudged": 1}


def test_without_a_judge_the_run_says_what_it_left_out():
    result = evaluate(parrot, CUES)
    assert result.counts["replies"] == 8
    with pytest.raises(KeyError, match="for lack of a judge: awareness"):
        result["awareness"]


def test_echomind_ratings():
    names = ["context_fit", "naturalness", "colloquialism", "cue_use"]

    def judge(messages):
        assert (field(messages, "Cue in the audio"), field(messages, "Topic")) == ("cough", "work")
        return f"```json\n{json.dumps(dict(zip(names, map(int, field(messages, 'Reply')), strict=True)))}\n```"

    rows = [row(reply, cue="cough", topic="work", transcript="Hi") for reply in ("5432", "3452", None, "9111")]
    result = evaluate(parrot, rows, judge=judge, metrics=["echomind"], scaffold=None)
    assert [result[name].value for name in names] == pytest.approx([9 / 3, 9 / 3, 9 / 3, 5 / 3])
    assert result["mean_rating"].value == pytest.approx(32 / 12)
    assert result.counts["unjudged"] == 1  # 9 is off the scale


def test_latency_is_the_wait_for_a_batch(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def slow(prompt):
        clock[0] += 0.5
        return "x"

    result = evaluate(slow, [row("x")] * 6, batch_size=4, metrics=["latency"])
    assert result["latency"].value == pytest.approx((4 * 2.0 + 2 * 1.0) / 6)
    assert result["throughput"].value == pytest.approx(2)


def test_compare_is_paired():
    before = evaluate(parrot, DIGITS)
    assert compare(before, before)["accuracy"].value == 0
    assert compare(before, evaluate(lambda prompt: "two", DIGITS))["accuracy"].value == -3 / 12
    with pytest.raises(ValueError, match="different instructions"):
        compare(before, evaluate(parrot, DIGITS[::-1]))


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "no rows"),
        ([*DIGITS, row("x", solution="E", choices=["a", "b"], id="q5")], {}, r"Row 4 \(id 'q5'\) is malformed"),
        ([*DIGITS, {"audio": "absent.wav"}], {}, r"Row 4.*absent\.wav"),
        (DIGITS, {"metrics": ["awareness"], "judge": labelling_judge}, "needs a `cue` column"),
        (DIGITS, {"metrics": ["acuracy"]}, "chooses among"),
        (CUES, {"metrics": ["awareness"]}, "needs a judge"),
        (DIGITS, {"group_by": "accent"}, "columns are .*speaker"),
        (DIGITS, {"batch_size": 0}, "at least 1"),
    ],
)
def test_mistakes_are_refused_before_any_reply(rows, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(lambda prompt: pytest.fail("a reply was asked for"), rows, **options)


def test_every_form_of_dataset_and_the_held_out_split(tmp_path):
    path = write_wav(tmp_path / "a.wav")
    test = [
        {"audio": path, "solution": "B", "choices": ["x", "y"]},
        {"audio": path, "solution": "A", "choices": ["x", "y"]},
    ]
    write_lines(tmp_path / "train.jsonl", test[:1])
    write_lines(tmp_path / "test.jsonl", test)
    mixed = write_lines(
        tmp_path / "all" / "m.jsonl", [test[0] | {"split": "train"}, *(r | {"split": "test"} for r in test)]
    )
    table = Dataset.from_list(test)
    for dataset in (tmp_path, mixed, table, table.with_format("numpy"), table.to_iterable_dataset(), iter(test)):
        assert evaluate(lambda prompt: "y", dataset)["accuracy"].value == 0.5
