import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013
from scipy import stats
from scipy.spatial.distance import jensenshannon

from fedloom.scores import ACCURACY, BUILT_IN, LOSS
from fedloom_api.studies.method_verdicts import comparisons
from fedloom_api.studies.statistics import compare, describe, heterogeneity, holm, replicates_needed
from server_app.outputs.estimates import Estimate, estimate, gain, over_replicates


def test_the_worked_example():
    found = describe([0.9, 0.8, 0.7, 0.2], ACCURACY)
    expected = {"mean": 0.65, "median": 0.75, "p10": 0.35, "worst_tenth": 0.2, "worst": 0.2}
    assert found == approx(expected | {"spread": 0.2693, "jain": 0.8535}, abs=1e-4)


def test_a_losss_tail_is_its_high_end_and_a_tenth_is_rounded_up():
    found = describe([float(n) for n in range(11)], LOSS)
    assert (found["worst"], found["worst_tenth"], found["p10"]) == (10, 9.5, 9)


def test_jains_index_ignores_scale_and_has_no_value_at_zero():
    assert describe([0.1] * 5, ACCURACY)["jain"] == approx(1)
    assert describe([0.0] * 5, ACCURACY)["jain"] is None


def test_two_sites_with_one_class_each():
    found = heterogeneity({"a": {"x": 5}, "b": {"y": 5}})
    expected = {"classes": 2, "label_entropy": 0, "effective_classes": 1, "classes_present": 0.5}
    assert found == approx(expected | {"divergence": 0.3113, "size_spread": 0}, abs=1e-4)
    assert heterogeneity({"a": {}}) is None


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(1, 50), st.integers(0, 50), st.integers(1, 9)), min_size=2))
def test_divergence_is_scipys(counts):
    found = heterogeneity({str(n): dict(zip("xyz", r, strict=True)) for n, r in enumerate(counts)})
    whole = np.sum(counts, axis=0)
    distances = np.nan_to_num([jensenshannon(row, whole, base=2) for row in counts])
    assert found["divergence"] == approx(np.mean(distances**2), abs=1e-9)
    assert found["size_spread"] == approx(np.std(np.sum(counts, axis=1)) * len(counts) / sum(whole))


@settings(max_examples=12)
@given(st.lists(st.integers(-9, 9), min_size=2, max_size=8))
def test_the_sign_flip_test_equals_counting_by_hand(gains):
    flips = itertools.product((1, -1), repeat=len(gains))
    as_extreme = np.mean([abs(np.dot(signs, gains)) >= abs(sum(gains)) for signs in flips])
    assert compare({"x": [g / 100 for g in gains]})["x"]["p"] == approx(as_extreme)


def test_effect_size_win_rate_and_interval():
    gains = [0.03, 0.01, -0.01, 0.05, 0.02, 0.0, 0.04, 0.02, 0.06, 0.01]
    found = compare({"other": [1.0] * 10, "x": gains})
    draws = np.random.default_rng(7).choice(gains, (50_000, 10)).mean(axis=1)
    assert found["x"]["interval"] == approx(np.percentile(draws, [2.5, 97.5]), abs=0.0015)
    t = stats.ttest_1samp(gains, 0).statistic
    assert found["x"]["effect_size"] == approx(t / math.sqrt(10))
    assert (found["x"]["gain"], found["x"]["win_rate"]) == approx((0.023, 0.8))
    assert (found["other"]["effect_size"], found["other"]["p"]) == (None, 2 / 1024)


def test_holm_and_the_replicates_that_it_needs():
    assert holm({"a": 0.01, "b": 0.04, "c": 0.03, "d": 0.005}) == approx(
        {"a": 0.03, "b": 0.06, "c": 0.06, "d": 0.02}
    )
    assert compare({"x": [1, 2, 3, 4, 5]})["x"]["p"] == 0.0625
    assert [replicates_needed(methods) for methods in (1, 5, 7)] == [6, 8, 9]


BASE = [0.9] * 9 + [0.5]


def planted(score="accuracy", replicates=10, **methods):
    """Each method's sites' scores, with a little noise in every replicate."""
    noise = np.random.default_rng(0)
    cells = [
        {"partition": "p", "method": method, "replicate": r, "status": "completed"}
        | {"scores": {score: describe(list(sites + noise.normal(0, 0.002, 10)), BUILT_IN[score])}}
        | {"sites_missing": []}
        for r in range(replicates)
        for method, sites in ({"base": BASE} | methods).items()
    ]
    return {one["method"]: one for one in comparisons(cells, "base", [BUILT_IN[score]])}


def test_planted_cases_get_their_verdicts():
    found = planted(
        elitist=[0.97] * 9 + [0.3],
        levelling=[0.45] * 10,
        fair=[0.9] * 9 + [0.7],
        taxing=[0.8] * 9 + [0.7],
        same=BASE,
    )
    assert {name: one["verdict"] for name, one in found.items()} == {
        "elitist": "fails",
        "levelling": "fails",
        "fair": "helps",
        "taxing": "fails",
        "same": "unclear",
    }
    assert found["elitist"]["scores"]["accuracy"]["mean"]["gain"] > 0
    assert "at the cost of the worst-served" in found["elitist"]["text"]
    assert found["levelling"]["scores"]["accuracy"]["jain"]["gain"] > 0
    assert "more equal only because" in found["levelling"]["text"]
    assert found["fair"]["scores"]["accuracy"]["worst_tenth"]["p_holm"] == approx(5 * 2 / 1024)


def test_for_a_loss_less_is_better():
    found = planted("loss", 7, lower=[0.8] * 9 + [0.4], higher=[1.0] * 9 + [0.6])
    assert (found["lower"]["verdict"], found["higher"]["verdict"]) == ("helps", "fails")


@pytest.mark.parametrize("replicates", [1, 5])
def test_too_few_replicates_conclude_nothing(replicates):
    found = planted(replicates=replicates, fair=[0.95] * 10)["fair"]
    assert (found["verdict"], found["replicates_needed"]) == ("too few replicates", 6)


def accuracy(right, rows):
    return estimate([{"rows": rows, "means": {"accuracy": right / rows}}], ACCURACY)


def losses(values):
    errors = {"loss": stats.sem(values)} if len(values) > 1 else {}
    return {"rows": len(values), "means": {"loss": np.mean(values)}, "errors": errors}


@pytest.mark.parametrize(("right", "rows"), [(0, 7), (13, 20), (40, 40)])
def test_an_accuracys_interval_is_wilsons(right, rows):
    expected = stats.binomtest(right, rows).proportion_ci(method="wilson")
    assert accuracy(right, rows).interval == approx(tuple(expected), abs=1e-12)


def test_the_interval_of_a_difference_covers_the_truth():
    draws = np.random.default_rng(0).binomial([40, 25], [0.95, 0.7], (1000, 2))
    found = [gain(accuracy(new, 40), accuracy(old, 25), 1).interval for new, old in draws]
    assert 0.93 <= np.mean([low <= 0.25 <= high for low, high in found]) <= 0.98
    fall = gain(Estimate(1.0, (0.7, 1.6)), Estimate(3.0, (2.2, 3.4)), -1)
    assert (fall.value, *fall.interval) == approx((2, 1, 2.5))


@settings(max_examples=20)
@given(st.lists(st.lists(st.integers(0, 99), min_size=1, max_size=6), min_size=2, max_size=4))
def test_pooling_sites_equals_pooling_their_rows(parts):
    rows = [value for part in parts for value in part]
    reach = stats.t.ppf(0.975, len(rows) - 1) * stats.sem(rows)
    found = estimate([losses(part) for part in parts], LOSS)
    assert found.interval == approx((np.mean(rows) - reach, np.mean(rows) + reach), abs=1e-6)


def test_privacy_noise_and_replicates_only_widen_an_interval():
    exact = accuracy(500, 1000)
    scores = {"rows": 1000, "means": {"accuracy": 0.5}, "deviations": {"accuracy": 0.02}}
    assert estimate([scores], ACCURACY).arms()[0] == approx(math.hypot(0.0392, 0.031), abs=1e-3)
    assert over_replicates([exact] * 10).interval == approx(exact.interval)
    assert over_replicates([accuracy(400, 1000), accuracy(600, 1000)]).arms()[0] > 0.1
