"""Each method that says it works on sums gives, under masks, what it gives without them."""

import pytest
import torch

from fedloom.errors import InputError
from fedloom.masking import SUMMED
from fedloom.methods.catalog import METHODS
from fedloom.recipe import Recipe
from tests.support.in_process import run_job
from tests.support.labelled import HOSPITAL_TASKS

MASKED = ("federation.secure_aggregation=true", "simulation.share_scores=false")
SHORT = ("method={rounds=3, levels=2, patience=9}", "train.steps=1", "eval.test_rows=8")
NOT_ON_SUMS = {"central", "fedmedian", "fedtrimmedavg", "krum", "fesem", "fedcam", "dp-vote"}
NOT_TRAINING = {"zero-shot", "evaluate", "statistics", "newton"}
KINDS = {"prompts": "vision-language", "codes": "text-generation"}


def both(recipe, tmp_path, *overrides):
    # Adam would turn the rounding of a gradient that is all but zero into a whole step.
    overrides = (*overrides, "train={optimiser='sgd', learning_rate=0.05}")
    plain = run_job(recipe(*overrides), tmp_path / "plain")
    return plain, run_job(recipe(*overrides, *MASKED), tmp_path / "masked")


def assert_alike(plain, masked):
    files = plain.outcome()[0]
    assert files.keys() == masked.outcome()[0].keys()
    for site in {(name.split("/")[1:-1] or [None])[0] for name in files}:
        torch.testing.assert_close(masked.predictor(site), plain.predictor(site), atol=2e-5, rtol=0)
    ours, theirs = (job.summary["outcome"]["result"]["value"] for job in (masked, plain))
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert masked.summary["cost"]["steps"] == plain.summary["cost"]["steps"]


@pytest.mark.parametrize("method", sorted(METHODS.keys() - NOT_ON_SUMS - NOT_TRAINING))
def test_a_method_gives_its_plain_result(recipes, tmp_path, method):
    kind = KINDS.get(METHODS[method].needs, "image-classification")
    settings = (kind, *SHORT, f"method.name={method}", "partition.sites=3")
    assert_alike(*both(recipes, tmp_path, *settings))


@pytest.mark.parametrize("kind", [*HOSPITAL_TASKS, "text-classification"])
def test_a_task_gives_its_plain_result_and_its_pooled_scores(recipes, tmp_path, kind):
    settings = (kind, *SHORT, "partition.sites=3", "train.standardise=false")
    plain, masked = both(recipes, tmp_path, *settings)
    assert_alike(plain, masked)
    for moment in ("before", "after"):
        assert masked.summary["pooled"][moment] == pytest.approx(
            plain.summary["pooled"][moment], abs=1e-3
        )


@pytest.mark.parametrize("rule", ["average", "frozen-a", "fedsvd", "shared-a"])
def test_a_merging_rule_gives_its_plain_result(recipe, tmp_path, rule):
    uneven = "partition={kind='quantity', sites=3, alpha=2}"
    settings = ("method={name='fedavg', rounds=2}", f"lora.merge={rule}", uneven)
    plain, masked = both(recipe, tmp_path, *settings)
    assert len({site["rows"]["train"] for site in plain.summary["sites"].values()}) == 3
    assert_alike(plain, masked)
    assert not any({"weight", "merge_error"} & record.keys() for record in masked.records)


def test_the_head_stage_is_summed_too(recipes, tmp_path):
    settings = ("text-classification", *SHORT, "train.head_rounds=2", "partition.sites=3")
    plain, masked = both(recipes, tmp_path, *settings, "method.name=fedavg")
    assert_alike(plain, masked)
    stages = {r["stage"] for r in masked.records if r["site"] == SUMMED and r["updates"] == 3}
    assert stages == {"features", "head", "train"}


def test_sdfeds_vectors_are_summed_and_a_finished_job_takes_more_rounds(recipes, tmp_path):
    def sdfed(*more):
        tables = recipes("vision-language", *SHORT, "method.name=sdfed", *more).stated()
        tables["train"] |= {"head_rounds": 2}
        tables["partition"] |= {"sites": 3}
        return Recipe.model_validate(tables | {"prompt": {}})

    run_job(sdfed(*MASKED, "method.rounds=1"), tmp_path / "masked")
    masked = run_job(sdfed(*MASKED, "method.rounds=2"), tmp_path / "masked", resume=True)
    assert any(r["stage"] == "head" and r.get("updates") == 3 for r in masked.records)
    assert_alike(run_job(sdfed("method.rounds=2"), tmp_path / "plain"), masked)


def test_early_stopping_stops_alike(recipe, tmp_path):
    plain, masked = both(recipe, tmp_path, "method={name='early-stop', rounds=5, min_delta=100}")
    assert masked.summary["rounds"] == plain.summary["rounds"] == 2
    assert_alike(plain, masked)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["method.name=krum"], "krum compares the sites' own updates"),
        (["method.name=fesem"], "finds its clusters"),
        (["method={name='femam', rounds=3}"], "unless it has method.levels = 2"),
        (["method.best=global"], 'only with method.best = "update"'),
        (["lora.merge=svd"], "each site's own factors"),
        (["lora.site_ranks.site-0=2"], "different shapes"),
        (["method.weights=loss"], "each site's own loss"),
        (["federation.wire=bfloat16"], "rounds each update"),
        (["method.name=fedavg", "federation.participation=0.7"], "changing samples"),
        (["partition.sites=2"], "fewer than 3 sites"),
    ],
)
def test_what_needs_a_sites_own_values_is_refused_with_the_cause(
    recipe, tmp_path, overrides, reason
):
    with pytest.raises(InputError, match=reason):
        run_job(recipe("method.best=update", *overrides, *MASKED), tmp_path / "out")
    assert not (tmp_path / "out").exists()
