"""The momentum that the coordinator gives FeMAM's shared levels."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fedloom.errors import InputError
from fedloom.messages import Reply, Report
from strategies.merger import Merger
from strategies.momentum import WithMomentum
from tests.support import labelled
from tests.support.in_process import Crash, MemoryGrid, run_job, serve

FEMAM = "method={name='femam', rounds=8, levels=3, clusters=2, server_momentum=0.7}"
ROWS = labelled.points(sites=4, count=60, groups=2)


def play(strategy, upload):
    strategy.apply(1, {"a": Reply(Report(train_rows=1), upload)} if upload else {})


@given(st.floats(0, 0.95), st.integers(0, 99))
def test_it_is_pytorchs_sgd_with_momentum_on_the_mean_update(momentum, seed):
    def started():
        return WithMomentum(Merger(), {"w": torch.zeros(3)}, 1, momentum=momentum)

    weight, strategy = torch.zeros(3), started()
    reference = torch.optim.SGD([weight], lr=1, momentum=momentum)
    for update in torch.randn(5, 3, generator=torch.Generator().manual_seed(seed)):
        weight.grad = -update
        reference.step()
        play(strategy, {"w": strategy.model["w"] + update})
        play(strategy, {})  # a round without an update changes nothing
        saved, strategy = strategy.save(), started()
        strategy.restore(saved)
        assert_close(strategy.model["w"], weight)


def test_a_running_variance_is_only_averaged():
    strategy = WithMomentum(Merger(), {"norm.running_var": torch.ones(1)}, 1, momentum=0.9)
    for _ in range(2):
        play(strategy, {"norm.running_var": torch.tensor([0.25])})
    assert strategy.model["norm.running_var"] == 0.25


def test_the_first_levels_second_round_goes_on_by_that_share_of_its_first(recipes, tmp_path):
    def after(rounds, momentum, *more):
        method = f"method={{name='femam', levels=1, rounds={rounds}, server_momentum={momentum}}}"
        recipe = recipes.on_points(ROWS, method, "method.label_prior=false", *more)
        return run_job(recipe, tmp_path / f"{rounds}-{momentum}-{len(more)}").predictor("site-0")

    start, first, plain = after(1, 0, "train.learning_rate=1e-30"), after(1, 0), after(2, 0)
    assert_close(after(2, 0.5), {n: plain[n] + 0.5 * (first[n] - start[n]) for n in plain})


def test_a_clusters_level_has_momentum_too(recipes, tmp_path):
    def sent(momentum):
        """To one site in each round. The first level has one, and so is the same in both jobs."""
        grid, own = MemoryGrid(), f"method={{global_share=0.1, server_momentum={momentum}}}"
        run_job(recipes.on_points(ROWS, FEMAM, own), tmp_path / str(momentum), grid)
        asked = ((one.instructions, one.tensors) for one in grid.requests)
        return [tensors for to, tensors in asked if (to.site, to.stage) == ("site-0", "level-2")]

    start, first, plain, *_ = sent(0)
    assert_close(sent(0.5)[2], {n: plain[n] + 0.5 * (first[n] - start[n]) for n in plain})


@pytest.mark.parametrize("crashed", [("level-1", 3), ("level-2", 6)])
def test_a_resumed_job_keeps_its_momentum_and_its_rates(recipes, tmp_path, crashed):
    def crash(asked, message):
        if (asked.stage, asked.round) == crashed:
            raise Crash
        return serve(message)

    recipe = recipes.on_points(ROWS, FEMAM, "train.schedule=linear")
    whole = run_job(recipe, tmp_path / "whole")
    with pytest.raises(Crash):
        run_job(recipe, tmp_path / "broken", MemoryGrid(nodes=4, intercept=crash))
    resumed = run_job(recipe, tmp_path / "broken", resume=True)
    assert resumed.summary["sites"]["site-0"]["models"] > 1
    assert_close(resumed.predictor("site-0"), whole.predictor("site-0"), atol=0, rtol=0)


def test_the_papers_form_refuses_it(recipes):
    with pytest.raises(InputError, match="has no last move"):
        recipes.on_points(ROWS, FEMAM, "method.tiers=false").load_own_code()
