"""The cap holds even if each job is chosen from the results of the earlier ones."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opacus.accountants.analysis.rdp import compute_rdp

import fedloom_api
from client_app.gate.cap import Claim
from client_app.store.ledger import Event
from fedloom.privacy.accounting import Release, epsilon_of
from fedloom.privacy.filter import filtered_epsilon, order_for
from fedloom.privacy.terms import Terms
from tests.support.hospital import Hospital


@pytest.fixture
def site(tmp_path, recipe, model):
    return Hospital(tmp_path, recipe, model)


def test_it_adds_up_divergences_of_one_order():
    releases = [Release(1.1, 0.02, 300), Release(9.0, 1.0, 2)]
    order = 4.0
    divergence = compute_rdp(q=0.02, noise_multiplier=1.1, steps=300, orders=order) + order / 81
    rest = math.log((order - 1) / order) - (math.log(1e-5) + math.log(order)) / (order - 1)
    assert filtered_epsilon(releases, order, 1e-5) == pytest.approx(divergence + rest, rel=0.01)


@given(st.floats(0.5, 50), st.integers(1, 20), st.floats(0.1, 100))
def test_it_is_never_below_the_exact_figure(noise, steps, cap):
    releases = [Release(noise, 1.0, steps)]
    order = order_for(releases, cap, 1e-5)
    assert filtered_epsilon(releases, order, 1e-5) >= epsilon_of(releases, 1e-5)


def test_a_few_steps_with_little_noise_do_not_use_up_a_larger_cap():
    job = Release(0.851, 0.014, 9)  # of epsilon 1
    assert filtered_epsilon([job] * 10, order_for([job], 3, 1e-5), 1e-5) < 3


def test_the_first_job_settles_the_order(site):
    site.offer("epsilon_cap = 20")
    site.ask("privacy.epsilon=0.5")
    site.ask("privacy.epsilon=4", job="job-2")
    events = fedloom_api.read_ledger(site.folder)["default"].events
    assert {event.job for event in events} == {"job-1", "job-2"}
    assert len({event.orders["20.0"] for event in events}) == 1


def test_a_second_job_must_pass_the_filter_though_the_accountant_would_admit_it(site):
    site.offer("epsilon_cap = 2.3")
    first = site.ask("privacy.epsilon=1")
    assert first.failure is None
    assert site.ask("privacy.epsilon=2.1", job="job-2").failure == "OVER_CAP"
    assert "by the filter" in (site.folder / "state" / "site.log").read_text()
    assert site.ask("privacy.epsilon=1", job="job-2").failure is None
    ledger = fedloom_api.read_ledger(site.folder)["default"]
    assert ledger.epsilon < ledger.filtered_epsilon <= 2.3


def test_a_first_job_may_take_all_of_the_cap_if_none_follows(site):
    site.offer("epsilon_cap = 2")
    assert site.ask().failure is None
    assert site.ask("privacy.epsilon=0.1", job="job-2").failure == "OVER_CAP"
    assert "job-1 needs all of the cap" in str(fedloom_api.read_ledger(site.folder)["default"])
    assert site.ask(round=2).failure is None
    site.offer("epsilon_cap = 6")
    assert site.ask(job="job-2").failure is None


@pytest.mark.parametrize(
    ("first", "now", "noise", "is_admitted"),
    [
        ({"plan": "a", "whole_cap": 2}, "a", 2.9, True),
        ({"plan": "a", "whole_cap": 2}, "b", 50, False),  # though the filter would admit the rest
        ({"plan": "a"}, "b", 2.9, False),
        ({"plan": "a"}, "b", 50, True),
        ({"plan": "a"}, None, 2.9, False),
        ({}, "a", 2.9, True),  # it began before there was a filter
        ({}, "a", 2.91, False),
        ({"job": "another"}, "a", 2.9, False),
    ],
)
def test_only_a_first_job_that_keeps_its_plan_may_pass_the_filter_by(
    first, now, noise, is_admitted
):
    usual = {"purpose": "p", "unit": None, "public_splits": [], "delta": 1e-5, "time": ""}
    usual |= {"job": "job", "stage": "s", "round": 1, **Release(2.9)._asdict()}
    events = [Event(**usual | first)]
    assert epsilon_of([Release(2.9)] * 2, 1e-5) < 2
    cause = Claim(Terms(epsilon_cap=2), events, [Release(noise)], "job", now).why_refused()
    assert cause is None if is_admitted else "by the filter" in cause
