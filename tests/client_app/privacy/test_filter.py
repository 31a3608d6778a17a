"""The cap holds even if each job is chosen from the results of the earlier ones."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opacus.accountants.analysis.rdp import compute_rdp

import fedloom_api
from fedloom.privacy.accounting import Release, epsilon_of
from fedloom.privacy.filter import filtered_epsilon
from tests.support.hospital import Hospital


@pytest.fixture
def site(tmp_path, recipe, model):
    return Hospital(tmp_path, recipe, model)


def test_it_adds_up_divergences_of_one_order_that_only_the_cap_decides():
    releases = [Release(1.1, 0.02, 300), Release(9.0, 1.0, 2)]
    order = 3.5
    divergence = compute_rdp(q=0.02, noise_multiplier=1.1, steps=300, orders=order) + order / 81
    rest = math.log((order - 1) / order) - (math.log(1e-5) + math.log(order)) / (order - 1)
    assert filtered_epsilon(releases, 10, 1e-5) == pytest.approx(divergence + rest, rel=0.01)
    assert filtered_epsilon([], 10, 1e-5) == 0


@given(st.floats(0.5, 50), st.integers(1, 20), st.floats(0.1, 100))
def test_it_is_never_below_the_exact_figure(noise, steps, cap):
    releases = [Release(noise, 1.0, steps)]
    assert filtered_epsilon(releases, cap, 1e-5) >= epsilon_of(releases, 1e-5)


def test_a_second_job_must_pass_the_filter_though_the_accountant_would_admit_it(site):
    site.offer("epsilon_cap = 2.3")
    first = site.ask("privacy.epsilon=1")
    assert first.failure is None
    assert site.ask("privacy.epsilon=2.1", job="job-2").failure == "OVER_CAP"
    assert "by the filter" in (site.folder / "state" / "site.log").read_text()
    assert site.ask("privacy.epsilon=1", job="job-2").failure is None
    ledger = fedloom_api.read_ledger(site.folder)["default"]
    assert ledger.epsilon < ledger.filtered_epsilon <= 2.3


def test_a_first_job_may_take_all_of_the_cap_if_it_keeps_its_plan_and_none_follows(site):
    site.offer("epsilon_cap = 2")
    assert site.ask().failure is None
    assert site.ask("privacy.statistics_share=0.5", "method.rounds=1", round=2).failure is not None
    assert site.ask("privacy.epsilon=0.1", job="job-2").failure == "OVER_CAP"
    assert "job-1 needs all of the cap" in str(fedloom_api.read_ledger(site.folder)["default"])
    assert site.ask(round=2).failure is None
    site.offer("epsilon_cap = 6")
    assert site.ask(job="job-2").failure is None


def test_a_job_cannot_grow_into_the_whole_cap_after_it_has_seen_results(site):
    site.offer("epsilon_cap = 2")
    assert site.ask("privacy.epsilon=0.5").failure is None
    assert site.ask(round=2).failure == "OVER_CAP"
    assert "by the filter" in (site.folder / "state" / "site.log").read_text()
