"""The intervals hold the truth as often as they say, from what a site's own code reports."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from client_app.local.exact_scores import exact_scores
from client_app.privacy.noisy_sums import BoundedScores
from fedloom.privacy.budget import COUNT_WEIGHT
from fedloom.privacy.noisy_means import share_interval
from fedloom.scores import ACCURACY, BUILT_IN, LOSS, Ratio
from fedloom.scores.histogram import Histogram
from fedloom.scores.job import JobScores, names_in
from server_app.outputs.estimates import estimate, gain, standing

BOUNDED_LOSS = replace(LOSS, bound=10)
MEANS = BoundedScores([BOUNDED_LOSS, ACCURACY])
NOISE, DRAWS = 2.4, 400  # the scores' noise at epsilon 8
TOO_MANY_MISSES = stats.binom.ppf(0.999, DRAWS, 0.05)


@pytest.fixture
def chance():
    return np.random.default_rng(0)


def noised(chance, units, share, noise=NOISE):
    """A reply whose units have this mean accuracy, and ten times that as their loss."""
    total = units * np.array([COUNT_WEIGHT, 2 * share - 1, 2 * share - 1])
    total += chance.normal(0, noise * MEANS.bound, 3)
    return MEANS.scores(torch.tensor(total), noise).model_dump(exclude_none=True)


def exact(values, units, name="loss"):
    return exact_scores(JobScores(()), {name: list(values)}, list(units)).model_dump(
        exclude_none=True
    )


def misses(estimates, truth):
    return sum(not one.interval[0] <= truth <= one.interval[1] for one in estimates if one)


@pytest.mark.parametrize("share", [0, 0.03, 0.5, 1])
@pytest.mark.parametrize("units", [2, 20, 35, 100, 5000])
def test_a_noised_loss_is_in_its_interval(chance, units, share):
    found = [estimate([noised(chance, units, share)], BOUNDED_LOSS) for _ in range(DRAWS)]
    assert misses(found, 10 * share) <= TOO_MANY_MISSES
    if units >= 100:
        assert all(found)
        assert misses(found, 10 * share) > 0  # or it would be wider than it need be


@pytest.mark.parametrize("noise", [0.1, NOISE, 50])
@pytest.mark.parametrize("units", [0, 1])
def test_a_site_with_next_to_no_test_unit_gets_no_score(chance, units, noise):
    given = sum(bool(estimate([noised(chance, units, 1, noise)], ACCURACY)) for _ in range(DRAWS))
    assert given <= 2 * units


@pytest.mark.parametrize("truth", [0.02, 0.6, 1])
@pytest.mark.parametrize(("units", "noise"), [(20, 0.1), (50, NOISE), (5000, NOISE)])
def test_a_noised_accuracy_allows_for_the_sample_too(chance, units, noise, truth):
    shares = chance.binomial(units, truth, DRAWS) / units
    found = [estimate([noised(chance, units, share, noise)], ACCURACY) for share in shares]
    assert sum(map(bool, found)) > 0.95 * DRAWS
    assert misses(found, truth) <= TOO_MANY_MISSES


@pytest.mark.parametrize("share", [0, 0.3])
def test_sites_that_are_all_noise_alone_give_a_score_together(chance, share):
    def sites():
        return [noised(chance, units, share) for units in [0, 10, 15] * 12]

    found = [estimate(sites(), BOUNDED_LOSS) for _ in range(60)]
    assert sum(map(bool, found)) > 55
    assert misses(found, 10 * share) <= stats.binom.ppf(0.999, 60, 0.05)


@pytest.mark.parametrize(("units", "old", "new"), [(40, 0.3, 0.3), (400, 0.9, 0.1), (400, 0, 0)])
def test_a_noised_change_is_in_its_interval(chance, units, old, new):
    def change():
        pair = [estimate([noised(chance, units, share)], BOUNDED_LOSS) for share in (new, old)]
        return gain(*pair, direction=-1) if all(pair) else None

    assert misses([change() for _ in range(DRAWS)], 10 * (old - new)) <= TOO_MANY_MISSES


def test_a_reply_without_its_sums_gives_the_same_interval(chance):
    reply = noised(chance, 200, 0.2)
    earlier = reply | {"means": {name: reply["means"][name] for name in names_in(reply)}}
    assert earlier["means"].keys() == {"loss", "accuracy"}
    expected = estimate([reply], BOUNDED_LOSS).interval
    assert estimate([earlier], BOUNDED_LOSS).interval == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.97, 1])
@pytest.mark.parametrize(("count", "noise"), [(np.inf, 0.1), (30, 0.05), (5, 0.4), (np.inf, 2)])
def test_the_interval_is_what_a_search_of_all_shares_finds(share, count, noise):
    m = np.linspace(-1, 1, 20_001)
    variance = noise**2 * (1 + (m / COUNT_WEIGHT) ** 2) + (1 - m**2) / count
    held = (m[(2 * share - 1 - m) ** 2 <= stats.chi2.ppf(0.95, 1) * variance] + 1) / 2
    assert share_interval(share, count, noise) == pytest.approx((held.min(), held.max()), abs=1e-4)


@pytest.mark.parametrize("name", ["loss", "accuracy"])
def test_copies_of_a_patients_row_do_not_narrow_an_interval(chance, name):
    def width(copies):
        parts = [
            exact(np.repeat(own, copies), np.repeat(range(len(own)), copies), name) for own in sites
        ]
        return sum(estimate(parts, BUILT_IN[name]).arms())

    sites = [chance.integers(0, 2, patients).astype(float) for patients in (1, 12, 30)]
    assert width(20) == pytest.approx(width(1), rel=1e-6)


def test_a_perfect_accuracy_rests_on_the_patients_and_not_their_rows():
    found = estimate([exact([1.0] * 300, np.repeat(range(3), 100), "accuracy")], ACCURACY)
    assert found.interval == pytest.approx(
        tuple(stats.binomtest(3, 3).proportion_ci(method="wilson"))
    )
    assert estimate([exact([1.0, 2.0], [0, 0])], LOSS).interval is None


@pytest.mark.parametrize(("name", "patients"), [("loss", 4), ("loss", 25), ("accuracy", 15)])
def test_rows_that_go_by_patient_are_covered_and_no_gain_is_made_of_them(chance, name, patients):
    def site():
        units = np.repeat(range(patients), chance.integers(6, 14, patients))
        leaning = chance.normal(0, 1, patients)[units] + chance.normal(0, 0.5, len(units))
        return exact(leaning + 0.5 if name == "loss" else (leaning > 0) * 1.0, units, name)

    found = [estimate([site(), site()], BUILT_IN[name]) for _ in range(DRAWS)]
    assert misses(found, 0.5) <= TOO_MANY_MISSES
    gains = [standing(gain(new, old, 1)) for new, old in zip(found, np.roll(found, 1), strict=True)]
    assert DRAWS - gains.count("unclear") <= TOO_MANY_MISSES


def recalls(chance, rows):
    ill = chance.random(rows) < 0.3
    return zip(ill & (chance.random(rows) < 0.8), ill, strict=True)


def rates(chance, rows):
    return zip(chance.uniform(0, 3, rows), chance.uniform(0, 2, rows), strict=True)


def ranks(chance, rows):
    """The positives' density is 2x, so one of them outranks a negative two times in three."""
    ill = chance.random(rows) < 0.4
    return zip(chance.random(rows) ** np.where(ill, 0.5, 1), ill, strict=True)


@pytest.mark.parametrize("noise", [0, 1])
@pytest.mark.parametrize(
    ("score", "draw", "truth"),
    [
        (Ratio(name="x", better="higher", percent=True), recalls, 0.8),
        (Ratio(name="x", better="lower", bound=3), rates, 1.5),
        (Histogram(name="x", better="higher", bound=1, bins=20), ranks, 2 / 3),
        (
            Histogram(name="x", better="lower", bound=4, bins=20, quantile=0.75),
            lambda chance, rows: chance.uniform(0, 4, rows),
            3,
        ),
    ],
    ids=["share", "ratio", "auroc", "quantile"],
)
def test_ratios_and_histograms_of_two_sites_are_in_their_interval(
    chance, score, draw, truth, noise
):
    bounded, draws = BoundedScores([BOUNDED_LOSS, score]), 100

    def site(rows):
        values = {"x": [score.checked(given) for given in draw(chance, rows)]}
        if not noise:
            return exact_scores(JobScores([score]), values, range(rows))
        total = rows * bounded.vector(values, rows)  # as that many units of one row add up
        total += torch.tensor(chance.normal(0, noise * bounded.bound, bounded.size))
        return bounded.scores(total, noise)

    found = [
        estimate([site(rows).model_dump(exclude_none=True) for rows in (100, 400)], score)
        for _ in range(draws)
    ]
    assert misses(found, truth) <= stats.binom.ppf(0.999, draws, 0.05)
    errors = [one.value - truth for one in found]
    assert np.mean([sum(one.arms()) for one in found]) < 3 * 2 * 1.96 * np.std(errors)
