"""Epochs, schedules, the best round, a given start, and sites that only test."""

import json
import math
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler

from client_app.training.loop import train
from client_app.training.schedule import place_in_stage, rates_in
from fedloom.errors import InputError
from fedloom.messages import FIRST_ROUND, LAST_ROUND
from fedloom.recipe import TrainSettings
from fedloom.recipe.loading import load_recipe
from tests.support import labelled, reference, tiny
from tests.support.in_process import MemoryGrid, run_job
from tests.support.privacy import ledger_of

POINTS = labelled.points(sites=4, count=60)
MASKED = "federation.secure_aggregation=true"
PRIVATE = "privacy={epsilon=2, sample_rate=0.2}"


def scores(job, moment):
    return {site: facts[moment] for site, facts in job.summary["sites"].items()}


def assert_same_scores(found, expected, tolerance=1e-4):
    for site, own in found.items():
        assert own == pytest.approx(expected[site], abs=tolerance)


@given(
    st.sampled_from(["constant", "linear", "cosine"]),
    st.integers(1, 6),
    st.integers(1, 9),
    st.data(),
)
def test_the_rates_of_all_rounds_are_those_of_transformers_schedule(kind, rounds, steps, data):
    warm = data.draw(st.integers(0, rounds * steps - 1))
    settings = TrainSettings(learning_rate=0.5, schedule=kind, warmup=warm / (rounds * steps))
    optimiser = torch.optim.SGD([torch.zeros(1)], 0.5)
    name = "constant_with_warmup" if kind == "constant" else kind
    [share] = get_scheduler(name, optimiser, warm, rounds * steps).lr_lambdas
    ours = [rate for n in range(1, rounds + 1) for rate in rates_in(settings, n, rounds, steps)]
    assert ours == pytest.approx([0.5 * share(step) for step in range(rounds * steps)], abs=1e-9)


def test_a_job_follows_its_schedule_and_takes_no_more_rounds(recipes, tmp_path):
    def job(name, *more, **options):
        recipe = recipes.on_points(POINTS, "train.steps=1", *more)
        return run_job(recipe, tmp_path / name, **options)

    falling = job("falling", "method.rounds=2", "train.schedule=linear")
    first = job("first", "method.rounds=1")
    second = job(
        "second", "method.rounds=1", "train.learning_rate=0.05", f"task.start_from={first.path}"
    )
    torch.testing.assert_close(falling.predictor(), second.predictor())
    with pytest.raises(InputError, match="schedule spans 2 rounds"):
        job("falling", "method.rounds=3", "train.schedule=linear", resume=True)


@pytest.mark.parametrize(
    ("method", "shares"),
    [
        ("name='fedavg-tune', global_share=0.4", [1, 1 / 2, 3 / 5, 2 / 5, 1 / 5]),
        # Two models are trained in each round after the warm-up.
        ("name='fedcam', global_share=0.6", [1, 2 / 3, 1 / 3, 1, 1, 1 / 2, 1 / 2]),
        ("name='femam', global_share=0.4, levels=3, clusters=2", [1, 1 / 2, 1, 1 / 2, 1 / 5]),
    ],
)
def test_a_rate_falls_within_each_stage(recipes, tmp_path, monkeypatch, method, shares):
    rates = []

    def noting(*given, **options):
        rates.extend(options["rates"])
        return train(*given, **options)

    monkeypatch.setattr("client_app.site.train", noting)
    falling = (f"method={{{method}, rounds=5}}", "train={steps=1, schedule='linear'}")
    run_job(recipes.on_points(POINTS, *falling), tmp_path)
    assert sorted(rates) == pytest.approx(sorted(0.1 * share for share in shares * 4))


@given(st.integers(0, 10**9), st.integers(), st.integers())
def test_no_stage_that_a_coordinator_names_leaves_the_recipes_rates(number, first, last):
    settings = TrainSettings(learning_rate=1, schedule="linear")
    recipe = SimpleNamespace(method=SimpleNamespace(rounds=5))
    asked = SimpleNamespace(recipe=recipe, options={FIRST_ROUND: first, LAST_ROUND: last})
    [rate] = rates_in(settings, *place_in_stage(number, asked), steps=1)
    assert 0.199 < rate <= 1


def test_epochs_take_the_place_of_steps(recipes, tmp_path):
    settings = ("train={epochs=2.5, batch_size=4}", "method.rounds=2")
    job = run_job(recipes.on_points(POINTS, *settings), tmp_path / "plain")
    for facts in job.summary["sites"].values():
        assert facts["steps"] == 2 * math.ceil(2.5 * facts["rows"]["train"] / 4)
    private = recipes.on_points(POINTS, *settings, "train.steps=10", "privacy.epsilon=2")
    site = run_job(private, tmp_path / "private").summary["sites"]["site-0"]
    assert (site["privacy"]["sample_rate"], site["steps"]) == (0.25, 20)


@pytest.mark.parametrize("more", [(), (MASKED,), ("method.name=scaffold",)])
@pytest.mark.parametrize("score", ["calibration_error", "auroc", "loss"])
def test_the_best_round_by_a_score_is_kept(recipes, tmp_path, score, more):
    settings = ("train={learning_rate=4.0, steps=1}", *more)
    best = recipes.on_points(POINTS, *settings, f"eval.keep_best={score}", "method.rounds=6")
    job, checks = run_job(best, tmp_path / "best"), {}
    for record in job.records:
        if "validation_score" in record:
            number = record["round"] - (record["stage"] == "train")
            checks.setdefault(number, []).append(record["validation_score"])
    chosen = (max if score == "auroc" else min)(checks, key=lambda n: round(fmean(checks[n]), 9))
    assert (job.summary["best_round"], len(checks)) == (chosen, 6)
    short = recipes.on_points(POINTS, *settings, f"method.rounds={chosen}")
    torch.testing.assert_close(job.predictor(), run_job(short, tmp_path / "short").predictor())


@pytest.mark.parametrize("method", ["fedavg", "local", "ldes"])
def test_the_best_round_can_be_kept_under_privacy(recipes, tmp_path, method):
    recipe = recipes.on_points(POINTS, PRIVATE, "eval.keep_best=accuracy", f"method.name={method}")
    job = run_job(recipe, tmp_path)
    checks = [r for r in job.records if r["site"] == "site-0" and "validation_score" in r]
    assert (
        len(checks) == sum(e.purpose == "check" for e in ledger_of(tmp_path / "sites/site-0")) > 1
    )
    assert job.summary["sites"]["site-0"]["epsilon"] <= 2


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        *((kind, ()) for kind in ("instruction", "image-classification", *labelled.HOSPITAL_TASKS)),
        ("text-classification", ("train.head_rounds=2",)),
        ("text-classification", ("train.head_rounds=2", "task.tune=head")),
    ],
)
def test_a_later_job_begins_where_an_earlier_one_ended(recipes, tmp_path, kind, more):
    first = run_job(recipes(kind, "method.rounds=1", *more), tmp_path / "first")
    start, grid = f"task.start_from={first.path}", MemoryGrid()
    later = run_job(recipes(kind, "method.rounds=1", start), tmp_path / "later", grid)
    assert_same_scores(scores(later, "before"), scores(first, "after"))
    assert not any(str(first.path) in one.instructions.model_dump_json() for one in grid.requests)

    record = load_recipe(first.path / "recipe.toml", [start, "method.name=evaluate"])
    scored = run_job(record, tmp_path / "scored", report=True)
    assert_same_scores(scores(scored, "after"), scores(first, "after"))
    assert (scored.summary["cost"]["steps"], scored.summary["cost"]["bytes_up"]) == (0, 0)


@pytest.mark.parametrize("method", ["fedavg", "local"])
def test_a_trained_head_outlasts_the_standardising(recipes, tmp_path, method):
    first = run_job(recipes("text-classification", "train.head_rounds=3"), tmp_path / "first")
    still = ("train.learning_rate=1e-9", f"task.start_from={first.path}", f"method.name={method}")
    later = run_job(
        recipes("text-classification", "train.head_rounds=3", *still), tmp_path / "later"
    )
    assert_same_scores(scores(later, "after"), scores(first, "after"))


@pytest.mark.parametrize(
    "settings",
    [
        {"r": 2, "lora_alpha": 7, "target_modules": ["q_proj", "v_proj"]},
        {"r": 3, "use_rslora": True, "target_modules": ".*(up|down)_proj"},
        {"r": 2, "rank_pattern": {"q_proj": 4}, "alpha_pattern": {"v_proj": 1}},
    ],
)
def test_any_lora_adapter_of_peft_is_scored_as_peft_runs_it(recipe, model, tmp_path, settings):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(model)
    stock = get_peft_model(base, LoraConfig(init_lora_weights=False, **settings)).eval()
    stock.save_pretrained(tmp_path / "peft")
    given = recipe(f"task.start_from={tmp_path / 'peft'}", "method.name=evaluate")
    job, tokenizer = run_job(given, tmp_path / "out"), AutoTokenizer.from_pretrained(model)
    rows = job.rows(tiny.rows(), "site-0", "test")
    expected = fmean(reference.loss(stock, tokenizer, row).item() for row in rows)
    assert scores(job, "after")["site-0"]["loss"] == pytest.approx(expected, rel=1e-4)


def test_a_start_that_does_not_fit_is_refused_with_the_cause(recipes, recipe, tmp_path):
    first = run_job(recipe("method.rounds=1"), tmp_path / "first")
    own = run_job(recipe("method={name='local', rounds=1}"), tmp_path / "own")
    images = run_job(recipes("image-classification", "method.rounds=1"), tmp_path / "images")
    (tmp_path / "dora").mkdir()
    (tmp_path / "dora/adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "use_dora": True})
    )
    for settings, start, cause in [
        (recipe("lora.rank=2"), first.path, "Raise lora.rank"),
        (recipe("lora.targets=q_proj"), first.path, "lora.targets"),
        (recipe(), own.path, "a model for each site"),
        (recipe(), tmp_path / "dora", "no plain LoRA"),
        (recipe(), tmp_path / "nothing", "holds neither"),
        (recipes("image-classification", "task.labels=dog,cat,owl"), images.path, "task.labels"),
    ]:
        with pytest.raises(InputError, match=f"task.start_from: .*{cause}"):
            run_job(settings.with_task(start_from=str(start)), tmp_path / "out")
        assert not (tmp_path / "out").exists()


def test_evaluate_can_score_all_rows_and_spends_its_whole_budget_on_that(recipes, tmp_path):
    first = run_job(recipes.on_points(POINTS), tmp_path / "first")
    settings = (f"task.start_from={first.path}", "method.name=evaluate")
    settings += ("data={test_share=1, validation_share=0}",)
    plain = run_job(recipes.on_points(POINTS, *settings), tmp_path / "plain")
    assert [site["rows"]["test"] for site in plain.summary["sites"].values()] == [60] * 4
    assert plain.summary["outcome"]["has_learnt"]
    private = run_job(recipes.on_points(POINTS, *settings, "privacy.epsilon=8"), tmp_path / "dp")
    assert [(e.purpose, e.steps) for e in ledger_of(tmp_path / "dp/sites/site-0")] == [("score", 1)]
    assert 7.5 < private.summary["sites"]["site-0"]["epsilon"] <= 8
    assert private.summary["outcome"]["reference"] is None  # no rows tell the commonest label
    public = (*settings, "privacy.epsilon=8", "simulation.public_splits=test")
    free = run_job(recipes.on_points(POINTS, *public), tmp_path / "public")
    assert_same_scores(scores(free, "after"), scores(plain, "after"))
    assert free.summary["sites"]["site-0"]["epsilon"] == 0
    with pytest.raises(InputError, match=r"needs task\.start_from"):
        recipes("image-classification", "method.name=evaluate")


@pytest.mark.parametrize(
    "more", [(), (MASKED,), *([f"method.name={m}"] for m in ("early-stop", "ldes", "central"))]
)
def test_a_site_that_only_tests_changes_no_weight_and_scores_all_its_rows(recipes, tmp_path, more):
    job = run_job(
        recipes.on_points(POINTS, "federation.test_only=site-3", *more), tmp_path / "with"
    )
    without = run_job(recipes.on_points(POINTS[:180], *more), tmp_path / "without")
    torch.testing.assert_close(job.predictor(), without.predictor())
    site = job.summary["sites"]["site-3"]
    assert (site["steps"], site["test_only"]) == (0, True)
    [scored] = [r for r in job.records if (r["site"], r["stage"]) == ("site-3", "after")]
    assert scored["scores"]["rows"] == 60
    assert job.summary["pooled"]["test_only"]["after"] == pytest.approx(site["after"])
    assert job.summary["warnings"] == without.summary["warnings"]


def test_a_site_that_only_tests_pays_for_its_scores_alone(recipes, tmp_path):
    run_job(recipes.on_points(POINTS, "federation.test_only=site-3", PRIVATE), tmp_path)
    assert {event.purpose for event in ledger_of(tmp_path / "sites/site-3")} == {"score"}


def test_a_site_that_only_tests_scores_no_group_that_another_trains_on(recipe, tmp_path):
    job = run_job(recipe("federation.test_only=site-2", "method.rounds=1"), tmp_path)

    def groups(sites, splits):
        return {row["group"] for s in sites for x in splits for row in job.rows(tiny.rows(), s, x)}

    scored = groups(["site-2"], ["train", "validation", "test"])
    assert scored
    assert scored.isdisjoint(groups(["site-0", "site-1"], ["train", "validation"]))


def test_sampled_sites_budget_for_their_turns_beside_sites_that_only_test(recipes, tmp_path):
    rows = labelled.points(sites=6, count=30)
    drawn = ("federation={participation=0.5, test_only='site-4,site-5'}", "method.rounds=10")
    sites = run_job(recipes.on_points(rows, PRIVATE, *drawn), tmp_path).summary["sites"]
    assert sum(site["steps"] for site in sites.values()) == 10 * 2 * 2
    assert all(1.9 < sites[f"site-{number}"]["epsilon"] <= 2 for number in range(4))
