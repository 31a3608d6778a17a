"""`federation.participation`: a seeded sample of the sites trains in each round."""

import itertools
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

from fedloom.errors import InputError, JobError
from fedloom.messages import Reply, Report
from fedloom.methods.catalog import METHODS
from fedloom.privacy.budget import TRAINING
from fedloom.tensors.rounding import CONTROL
from server_app.rounds.checkpoint import Checkpoint
from server_app.rounds.participation import chosen_for
from strategies.clustered import Clustered, Grouping
from strategies.ldes import Ldes
from strategies.merger import Merger
from strategies.scaffold import Scaffold
from tests.support import labelled
from tests.support.in_process import Crash, MemoryGrid, run_job, serve
from tests.support.pages import Page
from tests.support.privacy import PRIVATE, ledger_of, prv_epsilon, releases_in

ROWS = labelled.points(sites=5, count=24, groups=2)
SITES = [f"site-{n}" for n in range(5)]
KINDS = {"prompts": "vision-language", "codes": "text-generation"}
DISTINCT = ("fedavg", "ldes", "scaffold", "fedcam", "fedper", "fedavg-tune")  # in how they sample


@pytest.fixture
def sampled(recipes):
    """Two of five sites for two rounds, so that one at least is never chosen."""
    usual = ("federation.participation=0.4", "method={rounds=2, clusters=2}", "train.steps=1")

    def build(method="fedavg", *overrides):
        settings = (*usual, f"method.name={method}", *overrides)
        if kind := KINDS.get(METHODS[method].needs):
            return recipes(kind, "partition.sites=5", "simulation.strong_share=1", *settings)
        return recipes.on_points(ROWS, *settings)

    return build


def trained_in(job, number):
    return [r["site"] for r in job.records if "counted" in r and r["round"] == number]


def upload(value, **report):
    return Reply(Report(**{"train_rows": 1} | report), {"w": torch.tensor([float(value)])})


def test_the_draw_is_uniform_and_follows_from_seed_and_round(recipe):
    settings, sites = recipe("federation.participation=0.2"), [str(n) for n in range(20)]
    draws = [chosen_for(settings, number, sites) for number in range(1000)]
    assert {len(set(draw)) for draw in draws} == {4}
    turns = Counter(itertools.chain(*draws))
    assert all(150 < turns[site] < 250 for site in sites)  # 200, give or take four deviations
    assert set(chosen_for(settings, 7, sites[::-1])) == set(draws[7])
    assert chosen_for(settings.model_copy(update={"seed": 1}), 7, sites) != draws[7]
    assert len(chosen_for(recipe("federation.participation=0.001"), 1, sites)) == 1


@pytest.mark.parametrize(
    "method",
    [
        pytest.param(name, marks=[] if name in DISTINCT else [pytest.mark.thorough])
        for name, traits in METHODS.items()
        if not (traits.why_not_sampled or traits.role in ("alone", "pooled", "untrained"))
    ],
)
def test_only_the_chosen_train_all_are_scored_and_resuming_is_exact(
    sampled, tmp_path, monkeypatch, method
):
    recipe = sampled(method)
    unbroken = run_job(recipe, tmp_path / "unbroken")
    assert trained_in(unbroken, 1) == chosen_for(recipe, 1, SITES)
    second = SITES if method == "fedavg-tune" else chosen_for(recipe, 2, SITES)
    assert trained_in(unbroken, 2) == second
    assert all(site["after"]["loss"] is not None for site in unbroken.summary["sites"].values())

    saves, save = itertools.count(1), Checkpoint.save_stage

    def crash_after_the_first_round(*arguments):
        save(*arguments)
        if next(saves) == 2:
            raise Crash

    monkeypatch.setattr(Checkpoint, "save_stage", crash_after_the_first_round)
    with pytest.raises(Crash):
        run_job(recipe, tmp_path / "broken", MemoryGrid(shuffle=1))
    resumed = run_job(recipe, tmp_path / "broken", MemoryGrid(shuffle=2), resume=True)
    assert resumed.outcome() == unbroken.outcome()


def test_the_yardsticks_keep_their_meaning(sampled, tmp_path):
    alone = run_job(sampled("local", "method.patience=9"), tmp_path / "local")
    assert trained_in(alone, 2) == SITES
    pooled = run_job(sampled("central", "method.patience=9"), tmp_path / "central")
    assert pooled.summary["cost"]["steps"] == 2 * 2


def test_the_quorum_is_a_share_of_the_chosen(sampled, tmp_path):
    lost = chosen_for(sampled(), 1, SITES)[0]

    def grid():
        def intercept(asked, message):
            return None if (asked.site, asked.round) == (lost, 1) else serve(message)

        return MemoryGrid(intercept=intercept)

    hasty = "federation.deadline_seconds=0.2"
    with pytest.raises(JobError, match="needs 2 of its 2 sites"):
        run_job(sampled("fedavg", hasty, "federation.quorum=0.6"), tmp_path, grid())
    job = run_job(sampled("fedavg", hasty, "federation.quorum=0.5"), tmp_path, grid(), resume=True)
    assert [r.get("weight") for r in job.records if r["round"] == 1] == [None, 1.0]
    with pytest.raises(InputError, match=r"federation\.participation: was 0\.4"):
        run_job(sampled("fedavg", "federation.participation=1"), tmp_path, resume=True)


def test_the_report_tells_a_site_that_was_not_chosen_from_one_that_was_missing(sampled, tmp_path):
    job = run_job(sampled(), tmp_path, report=True)
    idle = [site for site in SITES if site not in trained_in(job, 1) + trained_in(job, 2)]
    assert any(f"Never chosen to train: {', '.join(idle)}." in w for w in job.summary["warnings"])
    drawn = Page(tmp_path).plot_texts()
    assert "not chosen" in drawn
    assert "missing" not in drawn


def test_pairs_without_meaning_are_refused_before_anything_is_written(sampled, tmp_path):
    for method in ("early-stop", "femam"):
        with pytest.raises(InputError, match=r"needs federation\.participation = 1"):
            run_job(sampled(method, "method.rounds=5"), tmp_path / "out")
    with pytest.raises(InputError, match="chooses 2 of the 5 sites"):
        run_job(sampled("fesem", "method.clusters=3"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_private_site_divides_its_budget_among_its_own_rounds(recipes, tmp_path):
    recipe = recipes.on_points(
        labelled.points(sites=2), *PRIVATE, "method.rounds=3", "federation.participation=0.5"
    )
    job = run_job(recipe, tmp_path)
    turns = Counter(site for number in (1, 2, 3) for site in trained_in(job, number))
    noise = {}
    for site in turns:
        events = ledger_of(tmp_path / "sites" / site)
        training = [event for event in events if event.purpose == TRAINING]
        assert sum(event.steps for event in training) == turns[site] * recipe.train.steps
        assert 1.8 < prv_epsilon(releases_in(events), 1e-5) < 2.02
        noise[turns[site]] = training[0].noise_multiplier
    assert noise[1] < noise[2]


def test_scaffolds_variate_moves_by_the_chosen_share_of_the_mean_change():
    strategy = Scaffold(Merger(weighting="equal"), {"w": torch.zeros(1)})
    strategy.drawn_from, expected = SITES, 0.0
    for number, changes in enumerate([{0: 1.0, 1: 3.0}, {1: -2.0, 4: 8.0}], start=1):
        replies = {
            SITES[n]: Reply(Report(), {"w": torch.ones(1), f"{CONTROL}w": torch.tensor([change])})
            for n, change in changes.items()
        }
        strategy.apply(number, replies)
        expected += 2 / 5 * sum(changes.values()) / 2
        [order] = strategy.plan(number + 1, SITES[:1]).values()
        assert order.tensors[f"{CONTROL}w"].item() == pytest.approx(expected)


def test_ldes_averages_the_chosen_alone_and_ends_only_once_all_have_paused():
    strategy = Ldes(Merger(weighting="equal"), {"w": torch.zeros(1)})
    strategy.drawn_from = list("abcd")

    def play(number, **replies):
        strategy.plan(number, list(replies))
        return strategy.apply(number, replies)

    def paused(best_round):
        return Reply(Report(state="paused", best_round=best_round))

    play(1, a=upload(2), b=upload(6))
    play(2, a=upload(8, best_round=1), b=upload(8, best_round=1))  # their best is 4
    assert play(3, a=paused(1), b=paused(1)).warning is None
    assert not strategy.finished  # c and d have not been asked
    assert play(4, a=paused(1), c=upload(10, best_round=3)).weights == {"a": 0.5, "c": 0.5}
    assert strategy.model["w"].item() == (4 + 10) / 2
    play(5, c=paused(3), d=upload(1, best_round=4))
    play(6, a=paused(1), b=paused(1))
    assert not strategy.finished
    play(7, a=paused(1), d=paused(4))
    assert strategy.finished


def test_newcomers_join_clusters_of_which_no_member_was_chosen():
    grouping = Grouping(["w"], by_direction=False, clusters=3, seed=0)
    strategy = Clustered(Merger(), {"w": torch.zeros(1)}, grouping=grouping)
    strategy.drawn_from = list("abcdef")
    strategy.apply(1, {"a": upload(0), "b": upload(100), "c": upload(200)})
    strategy.apply(2, {"d": upload(201), "e": upload(203), "f": upload(2)})
    assert len(strategy.models) == 3
    models = torch.cat([strategy.model_for(site)["w"] for site in "abcdef"])
    assert_close(models, torch.tensor([2.0, 100, 202, 202, 202, 2]))
