import math

import pytest
from scipy.stats import norm

from fedloom.privacy import accounting
from fedloom.privacy.accounting import MIN_NOISE, Release, calibrate, epsilon_of, gaussian_noise
from tests.support.privacy import prv_epsilon


@pytest.mark.parametrize(
    ("epsilon", "delta", "sensitivity", "deviation"),
    [
        (1, 1e-5, 1, 3.730632),
        (8, 1e-5, 1, 0.600229),
        (6, 1e-5, 5**0.5, 1.707540),
        (2, 5e-6, 1, 2.067206),
        (6, 5e-6, 5**0.5, 1.757505),
    ],
)
def test_the_analytic_gaussian_has_its_reference_values(epsilon, delta, sensitivity, deviation):
    noise = gaussian_noise(epsilon, delta)
    assert noise * sensitivity == pytest.approx(deviation, abs=1e-6)
    half, shift = 0.5 / noise, epsilon * noise
    exact = norm.cdf(half - shift) - math.exp(epsilon) * norm.cdf(-half - shift)
    assert exact == pytest.approx(delta, rel=1e-6)
    assert epsilon_of([Release(noise)], delta) == pytest.approx(epsilon, abs=1e-6)


@pytest.mark.parametrize(
    ("release", "reference"),
    [
        (Release(1.0, 0.01, 1000), 1.8384),
        (Release(0.8, 0.05, 200), 7.7127),
        (Release(1.0, 0.01, 100), 0.7281),
    ],
)
def test_sampled_steps_have_their_reference_values(release, reference):
    assert epsilon_of([release], 1e-5) == pytest.approx(reference, abs=0.02)


def test_ten_rounds_cost_what_their_steps_cost_together():
    assert epsilon_of([Release(1.0, 0.01, 100)] * 10, 1e-5) == pytest.approx(1.8384, abs=0.02)


def test_a_profile_and_a_vote_cost_less_than_the_sum_of_their_epsilons():
    releases = [Release(gaussian_noise(2, 5e-6)), Release(gaussian_noise(6, 5e-6))]
    assert epsilon_of(releases, 1e-5) == pytest.approx(6.28, abs=0.005)


def test_mixed_releases_agree_with_another_accountant():
    releases = [Release(0.9, 0.03, 40), Release(6.0, 1.0, 3), Release(1.4, 0.2, 7)]
    assert epsilon_of(releases, 1e-6) == pytest.approx(prv_epsilon(releases, 1e-6), abs=0.02)


def test_nothing_costs_nothing_and_no_noise_costs_everything():
    assert epsilon_of([], 1e-5) == 0
    assert epsilon_of([Release(1.0, 0.1, 5), Release(0.0)], 1e-5) == math.inf


@pytest.mark.parametrize("epsilon", [0.2, 8])
def test_calibration_spends_nearly_all_and_never_more(epsilon):
    beside = [Release(3 * gaussian_noise(epsilon, 1e-5))]
    releases = [Release(calibrate(epsilon, 1e-5, 0.05, 30, beside), 0.05, 30), *beside]
    assert 0.99 * epsilon < epsilon_of(releases, 1e-5) <= epsilon
    assert prv_epsilon(releases, 1e-5) == pytest.approx(epsilon, rel=0.01, abs=0.02)


def test_a_huge_epsilon_gets_the_least_noise_instead_of_a_crash():
    assert calibrate(1000, 1e-5, 0.1, 2) == MIN_NOISE


def test_the_looser_accountant_steps_in_where_the_tight_one_fails(monkeypatch):
    assert 1.84 < epsilon_of([Release(1.0, 0.01, 1000)], 1e-20) < 10
    monkeypatch.setattr(accounting, "_grid", lambda *_: 1 / 0)
    assert epsilon_of([Release(1.0, 0.01, 1000)], 1.0001e-5) == pytest.approx(2.1014, abs=1e-3)
