"""FeMAM's personal level on shared levels that are scaled down."""

import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.testing import assert_close

from client_app.local import simulated as simulated_sites
from client_app.methods import femam
from fedloom.errors import InputError
from fedloom.recipe import MethodSettings
from fedloom.tensors import Snapshot
from fedloom.tensors.discount import try_calibrated
from fedloom.tensors.levels import unstacked
from fedloom_cli.main import main
from tasks.models.shared_levels import load_shared_levels
from tests.support import labelled, tiny
from tests.support.in_process import Crash, MemoryGrid, Outputs, run_job, serve

DISCOUNTED = (
    "method={name='femam', rounds=8, levels=2, discount=0.75, personal_share=0.5}",
    "method={label_prior=false, patience=8, min_gain=0.05}",
    "train={steps=5, learning_rate=0.5}",
)
UNLIKE = labelled.points(sites=4, count=90, groups=3)  # the fourth site comes late
EARLY = [row for row in UNLIKE if row["site"] != "site-3"]


@pytest.fixture(scope="module")
def job(recipes, tmp_path_factory):
    return run_job(recipes.on_points(EARLY, *DISCOUNTED), tmp_path_factory.mktemp("discounted"))


def scale_of(level, shared):
    """Of the last layer, which is all that may differ."""
    factor = (level["2.weight"].norm() / shared["2.weight"].norm()).item()
    assert_close(level, {n: factor * t if n.startswith("2.") else t for n, t in shared.items()})
    return factor


@given(st.floats(0.6, 0.95), st.floats(1, 3.5))
def test_calibration_finds_the_log_odds_of_being_right(right, overstated):
    def loss(weights):
        logit = sum(t.item() for name, t in weights.items() if name.endswith("head"))
        return math.log1p(math.exp(logit)) - right * logit

    odds = math.log(right / (1 - right))
    shared, own = (
        {"head": torch.tensor(share * overstated * odds), "body": torch.tensor(1.0)}
        for share in (2, 0.5)
    )
    (below, top), found, without = try_calibrated([shared], own, 0.75, ["head"], loss)
    assert 0.75 < (below["head"] + top["head"]) / odds < 1 / 0.75
    assert below["body"] == top["body"] == 1
    assert found == pytest.approx(loss({"head": 2 * top["head"]}))
    assert without == pytest.approx(stats.entropy([right, 1 - right]), abs=0.01)


def test_a_site_that_cannot_check_takes_no_discount(recipes, tmp_path, monkeypatch):
    monkeypatch.setitem(simulated_sites._NO_BOUNDS, "min_rows", 10)
    rows = [row for row in EARLY if row["site"] == "site-0"][:30]
    rows += [row for row in EARLY if row["site"] != "site-0"]
    job = run_job(recipes.on_points(rows, *DISCOUNTED), tmp_path)
    assert job.summary["sites"]["site-0"]["levels"][0]["validation_loss"] is None
    [below], _ = unstacked(job.predictor("site-0"))
    assert scale_of(below, load_shared_levels(tmp_path / "levels")[1][0]) == 1


def test_sites_that_differ_keep_their_own_level_on_a_quarter_or_less_of_the_shared_one(job):
    [shared] = load_shared_levels(job.path / "levels")[1]
    for name, site in job.summary["sites"].items():
        [below], _ = unstacked(job.predictor(name))
        assert 0.05 < scale_of(below, shared) < 0.2501
        assert site["after"]["accuracy"] > 0.8  # one model could reach a third


def test_a_site_that_deletes_its_own_level_has_the_shared_one_whole(recipes, tmp_path):
    job = run_job(recipes.on_points(EARLY, *DISCOUNTED, "method.min_gain=0.999"), tmp_path)
    [shared] = load_shared_levels(job.path / "levels")[1]
    for name in job.summary["sites"]:
        assert_close(job.predictor(name), shared, atol=0, rtol=0)


@pytest.mark.parametrize(("added", "kept"), [(0.01, False), (-3.0, True)])
def test_less_confidence_alone_is_no_gain_and_a_better_answer_is(added, kept):
    """The shared level is sure of two rows, whose labels are yes by chances of 0.9 and 0.3."""

    def loss(weights):
        logits = sum(t for name, t in weights.items() if name.endswith("head"))
        return binary_cross_entropy_with_logits(logits, torch.tensor([0.9, 0.3])).item()

    shared, own = {"head": torch.tensor([8.0, 8.0])}, {"head": torch.tensor([0.0, added])}
    site = SimpleNamespace(
        state=Snapshot({"loss": loss(shared)}, {"level-0": shared, "latest": own}),
        recipe=SimpleNamespace(method=MethodSettings(discount=0.75, min_gain=0.15)),
        task=SimpleNamespace(last_layer=list),
        build_on=lambda levels: None,
        check=loss,
    )
    assert femam.judge_own(site, None).kept == kept
    assert site.state.tensors["level-0"]["head"].tolist() == ([2, 2] if kept else [8, 8])


def test_a_job_that_is_resumed_in_its_judgement_discounts_once(recipes, job, tmp_path):
    def crash(asked, message):
        reply = serve(message)
        if (asked.site, asked.stage) == ("site-1", "level-2/judge"):
            raise Crash
        return reply

    recipe = recipes.on_points(EARLY, *DISCOUNTED)
    with pytest.raises(Crash):
        run_job(recipe, tmp_path, MemoryGrid(intercept=crash))
    assert run_job(recipe, tmp_path, resume=True).outcome() == job.outcome()


def test_a_late_site_discounts_too(job, tmp_path):
    path = tiny.save_rows(tmp_path / "late.jsonl", [r for r in UNLIKE if r["site"] == "site-3"])
    assert main(["adopt", str(job.path), f"--rows={path}", f"--out={tmp_path / 'model'}"]) == 0
    [below], _ = unstacked(Outputs(tmp_path).predictor())
    assert 0.05 < scale_of(below, load_shared_levels(job.path / "levels")[1][0]) < 0.2501


def test_a_private_job_refuses_it(recipes):
    with pytest.raises(InputError, match="exact validation losses"):
        recipes.on_points(EARLY, *DISCOUNTED, "privacy.epsilon=1").load_own_code()
