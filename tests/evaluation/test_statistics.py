import numpy as np
import pytest
from scipy import optimize, special, stats

from tests.evaluation.scripted import labelling_judge, parrot, row
from trl_speech import evaluate
from trl_speech.evaluation import compare
from trl_speech.evaluation.report.display import display_of
from trl_speech.evaluation.scores.intervals import Score, bootstrap
from trl_speech.evaluation.scores.statistics import Difference, Extreme, length_controlled, ratio

ANY_NUMBER = (-np.inf, np.inf)


def score(statistic, n, **options):
    return bootstrap({"x": statistic}, n, **options)["x"]


def ends(found):
    return found.low, found.high


def exact(right, n):
    return np.array(stats.binomtest(right, n).proportion_ci(method="exact"))


def change(before, after, **options):
    n = len(before)
    return score(Difference(ratio(range(n), after), ratio(range(n), before)), n, **options)


@pytest.mark.parametrize("n", [1, 2, 5, 30, 400])
def test_a_share_has_clopper_and_pearsons_interval(n):
    for right in {0, 1, n // 3, n - 1, n}:
        found = score(ratio(range(n), np.arange(n) < right), n, resamples=4000)
        assert ends(found) == pytest.approx(exact(right, n), abs=0.01 if 0 < right < n else 1e-6)


def test_with_many_instructions_it_is_scipys_bootstrap():
    sample = np.random.default_rng(0).beta(2, 3, size=1000)
    expected = stats.bootstrap((sample,), np.mean, n_resamples=3000, rng=1).confidence_interval
    assert ends(score(ratio(range(1000), sample), 1000, resamples=3000)) == pytest.approx(tuple(expected), abs=0.002)


@pytest.mark.parametrize("n", [2, 3, 50])
def test_a_mean_with_no_bounds_has_students_interval(n):
    sample = np.random.default_rng(n).normal(0, 20, n)
    expected = np.array(stats.ttest_1samp(sample, 0).confidence_interval())
    found = score(ratio(range(n), sample, bounds=ANY_NUMBER), n, resamples=20000)
    assert ends(found) == pytest.approx(expected, abs=0.01 * np.ptp(expected))


def test_copies_of_a_view_do_not_narrow_the_interval():
    right = np.random.default_rng(0).random(60) < 0.7
    once = score(ratio(range(60), right), 60)
    assert ends(score(ratio(np.repeat(range(60), 4), np.repeat(right, 4)), 60)) == pytest.approx(ends(once))


@pytest.mark.parametrize(("n", "rate"), [(3, 0.7), (10, 0.95), (30, 0.03), (100, 0.7)])
def test_the_interval_covers_the_truth_when_views_are_correlated(n, rate):
    rng, covered = np.random.default_rng(0), 0
    for seed in range(200):
        right = rng.random((n, 4)) < rng.beta(rate, 1 - rate, (n, 1))
        found = score(ratio(np.repeat(range(n), 4), right.ravel()), n, resamples=300, seed=seed)
        covered += found.low <= rate <= found.high
    assert covered >= 186


def test_the_worst_of_equal_views_covers_their_rate():
    rng, covered = np.random.default_rng(0), 0
    for seed in range(100):
        views = [ratio(range(60), rng.random(60) < 0.6) for _ in range(6)]
        found = score(Extreme(views, np.fmin, 60), 60, seed=seed)
        covered += found.low <= 0.6 <= found.high
    assert covered >= 93


@pytest.mark.parametrize("lost", [0, 1, 4, 10])
def test_a_change_leaves_out_zero_where_mcnemars_exact_test_rejects(lost):
    for gained in range(1, 26):
        p = stats.binomtest(gained, gained + lost).pvalue
        found = change([0] * gained + [1] * lost + [1] * 9, [1] * gained + [0] * lost + [1] * 9, resamples=4000)
        if not 0.042 < p < 0.058:  # sampling decides the closest cases
            assert (found.low > 0 or found.high < 0) == (p < 0.05), gained


@pytest.mark.parametrize("gain", [0, 0.1])
def test_a_change_over_views_is_found_as_often_as_a_permutation_test_finds_it(gain):
    rng, ours, theirs = np.random.default_rng(0), 0, 0
    for seed in range(200):
        ease = 0.85 * rng.beta(2, 1, (30, 1))
        before, after = ((rng.random((30, 4)) < ease + more).mean(axis=1) for more in (0, gain))
        found = change(before, after, seed=seed)
        ours += found.low > 0 or found.high < 0
        flipped = np.abs(rng.choice([-1, 1], (1000, 30)) @ (after - before))
        theirs += np.mean(flipped >= abs(sum(after - before)) - 1e-9) < 0.05
    assert ours == pytest.approx(theirs, abs=8)


def test_a_change_is_paired_and_never_certain():
    sample = np.random.default_rng(0).uniform(0, 0.9, 50)
    steady = change(sample, sample + 0.1)
    assert 0.08 < steady.low < steady.value < steady.high < 0.11
    assert ends(change(sample, sample)) == pytest.approx(exact(0, 50)[1] * np.array([-1, 1]), abs=1e-6)
    assert change([0.2, 0.3], [0.9, 1.0]).low < 0


def test_a_rare_subgroup_has_an_interval_and_an_undefined_ratio_has_no_score():
    scores = bootstrap({"rare": ratio([7], [1.0]), "undefined": ratio([1, 2], [0, 0], [0, 0])}, 100)
    assert scores == {"rare": Score(1.0, pytest.approx(0.025), 1.0, 1)}
    assert f"{scores['rare']:.0%}" == "100%"


def never(completions):
    return [0] * len(completions)


def always_five(completions):
    return [5] * len(completions)


SENTENCE = "Das ist doch ein Test"
RATED = {"judge": lambda messages: '{"quality": 5}', "metrics": ["quality"]}


@pytest.mark.parametrize("n", [1, 3, 30])
@pytest.mark.parametrize(
    ("reply", "columns", "options", "name", "value", "other_end"),
    [
        ("no", {"solution": "7"}, {}, "accuracy", 0, 1),
        ("7", {"solution": "7"}, {}, "worst_view_accuracy", 1, 0),
        ("same", {}, {}, "clean_agreement", 1, 0),
        ("x", {"solution": "x", "choices": ["x", "y"]}, {}, "macro_f1", 1, 0),
        (SENTENCE, {"solution": SENTENCE, "task": "asr"}, {}, "wer", 0, 1),
        (SENTENCE, {"solution": SENTENCE, "task": "translation"}, {}, "bleu", 100, 0),
        (("DAR", "DAR"), {"cue": ""}, {"judge": labelling_judge}, "false_alarms", 0, 1),
        (None, {"reference": "Hello"}, {"judge": lambda messages: "A"}, "lc_win_rate", 0, 1),
        ("Fine", {}, RATED, "quality", 5, 1),
        ("x", {}, {"metrics": [never, always_five]}, "never", 0, 1),
    ],
)
def test_no_kind_of_score_is_certain_when_all_instructions_agree(n, reply, columns, options, name, value, other_end):
    rows = [row(reply, reply, **columns)] * n + [row("x", solution="x")] * (reply is None)
    result = evaluate(parrot, rows, embedding_model=None, **options)
    assert ends(result[name]) == pytest.approx(sorted([value, value + (other_end - value) * exact(0, n)[1]]), abs=1e-5)
    for scores in (result, compare(result, result)):
        assert [name for name, each in scores.items() if not -np.inf < each.low < each.high < np.inf] == []


def test_replies_that_were_timed_together_count_once():
    latency = evaluate(parrot, [row("x")] * 64, batch_size=64, metrics=["latency"])["latency"]
    assert latency.low < 0.1 * latency.value


@pytest.mark.parametrize(
    ("found", "sign", "shown"),
    [
        (Score(0, 0, 0.116, 30), "", "0.0 to 11.6"),
        (Score(0, 0, 0.00004, 10**5), "", "0.000 to 0.004"),
        (Score(1, 0.9997, 1, 10**4), "", "99.97 to 100.00"),
        (Score(0.02, 0.0003, 0.04, 99), "+", "+0.03 to +4.00"),
        (Score(0.02, -0.0003, 0.04, 99), "+", "0.0 to +4.0"),
    ],
)
def test_rounding_hides_nothing_of_an_interval(found, sign, shown):
    assert display_of("accuracy").interval(found, sign) == shown


def plain_lc(wins, extra):
    """AlpacaEval's minimal regression with our ridge, written out and left to a general optimiser."""
    x = np.tanh(extra / np.std(extra, ddof=1))

    def loss(weights):
        z = weights[0] + weights[1] * x
        return np.mean(np.logaddexp(0, z) - wins * z) + 0.5 * 0.02 * weights[1] ** 2

    return special.expit(optimize.minimize(loss, [0, 0], tol=1e-10).x[0])


@pytest.mark.parametrize("seed", range(12))
def test_length_control_equals_a_general_optimiser(seed):
    rng = np.random.default_rng(seed)
    n = int(rng.integers(8, 200))
    extra = rng.normal(rng.normal(0, 400), 300, n).round()
    wins = special.expit(rng.normal(0, 1, n) - extra / rng.choice([30, 300]))
    wins = wins.round() if seed % 2 else wins
    wins[:2] = 0, 1
    statistic = length_controlled(range(n), wins, extra)
    assert score(statistic, n, resamples=20).value == pytest.approx(plain_lc(wins, extra), abs=1e-5)
    drawn = np.r_[0, 1, rng.integers(n, size=n - 2)]  # a resample as weights is that resample written out
    weights = np.bincount(drawn, minlength=n)[:, None].astype(float)
    assert statistic.compute(weights)[0] == pytest.approx(plain_lc(wins[drawn], extra[drawn]), abs=1e-5)


def test_length_control_takes_back_most_of_what_padding_won():
    rng = np.random.default_rng(0)
    extra = rng.normal(-200, 300, 2000)
    wins = special.expit(-1.5 * np.tanh(extra / extra.std()))
    assert wins.mean() > 0.63
    assert 0.5 < score(length_controlled(range(2000), wins, extra), 2000, resamples=5).value < 0.54


@pytest.mark.parametrize(
    ("wins", "extra", "expected"),
    [
        ([0.5] * 4, [0] * 4, 0.5),  # a model against itself
        ([1, 1, 1, 0], [9] * 4, 0.75),  # no spread in length, so nothing to control for
        ([1] * 4, [1, 5, -3, 2], 1),
        ([0] * 4, [1, 5, -3, 2], 0),
        ([0.5, 0.5, 0, 0], [0, 0, np.nan, np.nan], 0.25),  # failed replies stay losses
        ([0] * 4, [np.nan] * 4, 0),
    ],
)
def test_length_control_at_the_edges(wins, extra, expected):
    found = score(length_controlled(range(4), wins, extra), 4)
    assert found.value == pytest.approx(expected)
    assert 0 <= found.low <= found.high <= 1


def test_five_instructions_are_too_few_to_be_beyond_noise():
    rng = np.random.default_rng(0)
    for n in (5, 20, 500):
        for seed in range(20):
            after = np.r_[rng.uniform(0.5, 1, 5) if seed % 2 else np.ones(5), np.zeros(n - 5)]
            assert change(np.zeros(n), after, seed=seed).low < 0
