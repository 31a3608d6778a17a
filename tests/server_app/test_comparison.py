"""`--compare`, and the test rows that a simulation prints."""

from unittest import mock

import pytest

import fedloom_api
from fedloom.errors import InputError
from fedloom.recipe import Recipe
from fedloom.recipe.defaults import ModelFacts, with_choices
from fedloom.recipe.loading import recipe_from
from fedloom_api.launcher import supervisor
from server_app.federation.examples import with_answers
from server_app.federation.simulated import open_simulation
from server_app.outputs.comparison import yardstick_recipe
from tests.support import labelled, tiny
from tests.support.in_process import MemoryGrid, Outputs, run_job

WAYS = ("alone", "federated", "pooled")


@pytest.fixture
def simulate(recipes, monkeypatch):
    """The API's own, with each job in this process."""

    def in_process(recipe, out, resume, watch, debug, beside=None):
        told = recipe.model_validate(recipe.stated())
        with (
            mock.patch("server_app.rounds.lifecycle.write_report"),
            open_simulation(told, out, resume, lambda event: None, beside=beside) as job,
        ):
            job.run(MemoryGrid())
        return ""

    def run(kind, out, *settings, **options):
        overrides = [*recipes.overrides(kind), *settings]
        return fedloom_api.simulate(recipes.file, out, overrides, watch=None, **options)

    monkeypatch.setattr(supervisor, "simulate", in_process)
    return run


def test_the_yardsticks_are_the_jobs_that_one_would_run_by_hand(simulate, recipes, tmp_path):
    result = simulate("image-classification", tmp_path / "job", compare=True)
    found = result.summary["comparison"]
    for way, name in (("alone", "local"), ("pooled", "central")):
        recipe = recipes("image-classification", f"method.name={name}", "method.patience=99")
        by_hand = run_job(recipe, tmp_path / way).summary["sites"]
        assert {site: found[site][way] for site in found} == {
            site: own["after"] for site, own in by_hand.items()
        }
    assert {site: own["federated"] for site, own in found.items()} == result.scores()
    assert len(set(result.summary["comparison_estimates"]["steps"].values())) == 1

    page = (result.path / "report.html").read_text()
    assert page.index("<h2>") == page.index("<h2>Was it worth joining?")
    assert "Was it worth joining? Over all test rows" in str(result)


def test_a_private_job_is_compared_on_its_own_splits_and_its_ledgers_stay(simulate, tmp_path):
    private = ("privacy.epsilon=8", "simulation.public_splits=test", "simulation.epsilon_cap=9")
    private += (f"simulation.site_root={tmp_path / 'sites'}", "data.test_share=0.3")
    job = simulate("text-classification", tmp_path / "job", *private)
    stores = {path: path.read_bytes() for path in (tmp_path / "sites").glob("*/audit*")}
    simulate("text-classification", job.path, *private, resume=True, compare=True)

    assert stores
    assert stores == {path: path.read_bytes() for path in stores}
    for way in ("alone", "pooled"):
        plain = Outputs(job.path / "comparison" / way).summary["sites"]
        for site, own in job.summary["sites"].items():
            assert plain[site]["rows"]["test"] == own["rows"]["test"]
            assert plain[site]["before"]["loss"] == pytest.approx(own["before"]["loss"])
    assert "covers neither their figures" in (job.path / "report.html").read_text()


def test_a_yardstick_takes_the_jobs_fitted_head_and_no_settings_made_for_noise():
    def pooled(*settings, from_record=False, **facts):
        given = recipe_from(["task={kind='image-classification', model='a/b'}", *settings])
        job = with_choices(given, ModelFacts(**facts))
        job = Recipe.model_validate(job.model_dump() | {"versions": {}})
        yardstick = yardstick_recipe(job if from_record else given, job, "pooled")
        return with_choices(yardstick, ModelFacts(**facts)).train

    with_rate = pooled("train.learning_rate=0.01", has_attention=False)
    assert (with_rate.learning_rate, with_rate.passes, with_rate.head_rounds) == (0.01, 1, 20)
    assert pooled("privacy.epsilon=8", from_record=True) == pooled("task.tune=head")


def test_a_yardstick_has_the_schedule_that_was_chosen_for_the_job():
    given = recipe_from(["task={kind='image-classification', model='cnn'}", "method.name=femam"])
    job = Recipe.model_validate(with_choices(given, ModelFacts()).model_dump() | {"versions": {}})
    alone = with_choices(yardstick_recipe(given, job, "alone"), ModelFacts()).train
    assert (alone.schedule, alone.learning_rate) == ("linear", job.train.learning_rate)


def test_scores_by_patient_are_not_compared_with_scores_by_row(simulate, tmp_path):
    with pytest.raises(InputError, match="public_splits=test"):
        simulate("instruction", tmp_path, "privacy={epsilon=8, unit='group'}", compare=True)


def test_more_rounds_drop_a_stale_comparison_and_can_renew_it(simulate, tmp_path):
    def steps(rounds, **options):
        job = simulate("instruction", tmp_path, f"method.rounds={rounds}", resume=True, **options)
        return job.summary.get("comparison_estimates", {}).get("steps")

    first = steps(1, compare=True)
    assert steps(2) is None
    assert steps(2, compare=True) == {way: 2 * first[way] for way in WAYS}


@pytest.mark.parametrize(
    ("kind", "method"), [("instruction", "local"), ("text-generation", "dp-vote")]
)
def test_a_job_with_nothing_to_compare_is_refused_before_it_starts(
    simulate, tmp_path, kind, method
):
    with pytest.raises(InputError, match="--compare needs"):
        simulate(kind, tmp_path / "job", f"method.name={method}", compare=True)
    assert not (tmp_path / "job").exists()


@pytest.mark.parametrize("method", ["fedavg", "local"])
@pytest.mark.parametrize("kind", ["instruction", "text-classification"])
def test_examples_are_each_sites_first_test_rows_with_its_predictors_answers(
    recipes, tmp_path, kind, method
):
    recipe = recipes(kind, f"method.name={method}", "eval.max_new_tokens=4")
    with open_simulation(recipe, tmp_path, False, lambda event: None) as job:
        job.run(MemoryGrid())
        text = with_answers(job.task, job.federation.test_rows(2), 2, tmp_path / "adapter")
    source, wanted = (
        (tiny.rows(), "output") if kind == "instruction" else (labelled.texts(), "label")
    )
    for site, block in zip(("site-0", "site-1"), text.split("\n\n")[1:], strict=True):
        tests = Outputs(tmp_path).rows(source, site, "test")
        assert block.splitlines()[0] == site
        assert block.splitlines()[-1] in [f"  Wanted: {row[wanted]}" for row in tests]
        assert ("  Before: " in block) == (kind == "instruction")
