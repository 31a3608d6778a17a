"""A dry run tells what a private job will be able to measure."""

import re

import pytest

import fedloom_api
from fedloom_api.checks.dry_run import dry_run_simulation, dry_run_submission
from tests.support import labelled, tiny
from tests.support.in_process import run_job


@pytest.fixture
def private(recipes):
    def build(rows, *overrides):
        settings = ("privacy={epsilon=8, sample_rate=0.2}", "method.rounds=2", *overrides)
        return recipes.on_points(rows, *settings)

    return build


def test_the_forecast_is_what_the_job_then_shows(private, tmp_path):
    rows = labelled.points(1, 2000) + labelled.points(2, 12)[12:]
    recipe = private(rows, "data.test_share=0.4")
    plan = dry_run_simulation(recipe)
    assert re.search(r"site-1 +\d +all noise: no score +not measurable", plan)
    [(units, reach)] = re.findall(r"site-0 +(\d+) +± ([\d.]+) points", plan)

    job = run_job(recipe, tmp_path)
    large, small = (site["outcome"] for site in job.summary["sites"].values())
    [scores] = [r["scores"] for r in job.records if (r["stage"], r["site"]) == ("after", "site-0")]
    assert scores["rows"] == pytest.approx(int(units), abs=50)
    low, high = large["reference"]["interval"]  # near a third, as the forecast's is near a half
    assert 50 * (high - low) == pytest.approx(float(reach), rel=0.2)
    assert small["verdict"] == "no score"


def test_the_unit_that_will_be_used_is_named_and_counted(recipes, tmp_path):
    rows = [row | {"Patient ID": str(n // 30)} for n, row in enumerate(labelled.texts(100))]
    data = f"data.path={tiny.save_rows(tmp_path / 'rows.jsonl', rows)}"
    settings = ("text-classification", data, "privacy={epsilon=8, sample_rate=0.2}")
    assert "Unit: one row," in dry_run_simulation(recipes(*settings))
    plan = dry_run_simulation(recipes(*settings, "data.columns.group=Patient ID"))
    assert "Unit: all rows of one Patient ID," in plan
    assert int(re.findall(r"all sites +(\d+)", plan)[0]) < 10  # of ten patients


def test_a_submission_is_forecast_for_a_few_sizes_in_units_of_loss(recipe):
    plan = dry_run_submission(recipe("privacy={epsilon=2, sample_rate=0.2}"))
    assert re.search(r"a site +20 +all noise: no score", plan)
    # The noise is 8 * sqrt(1.25) on a sum of values in [-1, 1]. At a loss of 2.5, the count adds as
    # much again: 1.96 * sqrt(2) * 8.9 / 1000 * 10 / 2.
    assert re.search(r"a site +1,000 +± 0\.12 +0\.17", plan)


@pytest.mark.parametrize(("per_label", "is_enough"), [(20, False), (120, True)])
def test_a_dry_run_says_whether_the_rows_are_enough_for_privacy(tmp_path, per_label, is_enough):
    path = tiny.save_rows(tmp_path / "rows.jsonl", labelled.texts(per_label))
    settings = {"data.path": path, "partition.sites": 2, "privacy.epsilon": 8}
    text = fedloom_api.dry_run("text-classification", settings)
    assert "it takes about 43" in text  # 50 times a deviation of 0.6 times the root of 2
    assert ("too few rows for privacy" not in text) == is_enough
