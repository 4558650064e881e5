import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trl_speech.answers.qa import read_answer
from trl_speech.answers.solutions import accepted_answers
from trl_speech.rewards import verifiable_reward

SMALL = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
SMALL += ["thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"]
TENS = ["", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]


def score_qa(answer, solution):
    return read_answer(answer, accepted_answers(solution)).score


def spell(n):
    for size, name in [(10**9, "billion"), (10**6, "million"), (1000, "thousand"), (100, "hundred")]:
        if n >= size:
            joiner = " and " if n % size < 100 else " "
            return f"{spell(n // size)} {name}" + (joiner + spell(n % size) if n % size else "")
    return SMALL[n] if n < 20 else TENS[n // 10] + (f"-{SMALL[n % 10]}" if n % 10 else "")


@pytest.mark.parametrize(
    ("answer", "solution"),
    [
        *[("Seven.", "7"), ("7", "seven"), ("**7**", 7), ("7", 7.0), ("zero", 0), ("７", 7), ("0.00001", 1e-5)],
        *[("three point five", 3.5), ("3.50", "3.5"), (".5", "0.5"), ("minus four", -4), ("−4", "-4")],
        *[("1,000", "a thousand"), ("2.5 million", 2500000), ("nineteen eighty-four", 1984), ("50%", "fifty percent")],
        *[("the Eiffel Tower!", "Eiffel tower"), ("U.S.A.", "USA"), ("NYC", ["New York", "NYC"]), ("true", True)],
        *[
            ("北京。", "北京"),
            ("二十一", 21),
            ("一百零五", 105),
            ("一百五", 150),
            ("三万二千", 32000),
            ("负三点五", -3.5),
        ],
        *[("007", "007"), ("NA", "NA"), ("A", "a"), (">", ">"), ("red, green, blue", "red green blue")],
        *[("To be or not to be", "to be, or not to be"), ("5 km", "5km"), ("$5", 5), ("100", 100.0)],
    ],
)
def test_equal_answers(answer, solution):
    assert verifiable_reward([answer], solution=[solution]) == [1.0]


@pytest.mark.parametrize(
    ("answer", "solution"),
    [
        *[("35", "3.5"), ("3.5", "35"), ("4", "-4"), ("-4", "4"), ("7", "007"), ("seventeen", 7), ("twenty-seven", 7)],
        *[("2/1", "1/2"), ("C", "C++"), ("", "7"), ("the", "a"), ("<", ">"), ("someone", 1), ("दिन", "दान")],
        *[("six or seven", 7), ("7 or 8", 7), ("6, 7", 7), ("6 7 8", 7), ("It is not seven", 7), ("yes no", "yes")],
        *[("Paris, London, Rome", "Paris"), ("Paris or London", "Paris"), ("Paris\nLondon\nRome", "Paris")],
        *[("6 and 7", 7), ("It is 5, 6, 7 and 8", 7), ("北京或上海", "北京"), ("北京还是上海", "上海")],
    ],
)
def test_wrong_or_hedged_answers(answer, solution):
    assert verifiable_reward([answer], solution=[solution]) == [0.0]


@pytest.mark.parametrize(
    ("answer", "solution", "sentences"),
    [
        ("It is seven.", 7, 1),
        ("Paris, France", "Paris", 1),
        ("北京市", "北京", 1),
        ("July 4, 1776", 1776, 1),
        ("3 + 4 = 7", 7, 1),
        ("It is seven." + " I hope that helps you." * 4, 7, 2),
        ("It is seven." + " I hope that helps you." * 20, 7, 9),
    ],
)
def test_a_right_answer_loses_a_little_for_each_dozen_other_words(answer, solution, sentences):
    assert score_qa(answer, solution) == pytest.approx(0.75 + 0.25 / (1 + sentences))


def test_breaking_a_sentence_gains_nothing():
    assert score_qa("The speaker says nine.", 9) == score_qa("The speak nine.", 9) < score_qa("Nine.", 9)


def test_a_wrong_answer_earns_a_tenth_of_its_f1():
    assert score_qa("vitamin", "vitamin A") == pytest.approx(2 / 3 / 10)
    assert score_qa("New Delhi", "New York") == pytest.approx(1 / 2 / 10)


@settings(derandomize=True, max_examples=300)
@given(st.integers(0, 2000) | st.integers(0, 10**12 - 1))
def test_spelled_numbers_equal_their_digits_and_no_others(n):
    assert score_qa(spell(n), n) == score_qa(f"{n:,}", spell(n)) == 1
    assert score_qa(spell(n), n + 1) == score_qa(f"minus {spell(n + 1)}", n + 1) == 0


def test_plain_words_follow_the_squad_formula():
    rng = random.Random(0)
    for _ in range(300):
        answer, gold = (rng.choices(["red", "fox", "ran", "far", "home"], k=rng.randint(1, 5)) for _ in range(2))
        shared = sum(min(answer.count(word), gold.count(word)) for word in set(gold))
        precision, recall = shared / len(answer), shared / len(gold)
        f1 = 2 * precision * recall / (precision + recall) if shared else 0
        reading = read_answer(" ".join(answer), [" ".join(gold)])
        assert (reading.exact, reading.f1) == (answer == gold, pytest.approx(f1))


@pytest.mark.parametrize("joiner", [" ", ", ", " or ", " and ", "\n", " / "])
@pytest.mark.parametrize("pool", [SMALL[:10], ["Paris", "Rome", "Oslo", "Lima"], ["yes", "no"]])
def test_a_list_of_guesses_earns_less_on_average_than_one_guess(pool, joiner):
    for count in range(2, len(pool) + 1):
        assert sum(score_qa(joiner.join(pool[:count]), truth) for truth in pool) < 1
