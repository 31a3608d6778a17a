"""Tasks of one's own that are no classifiers."""

import pytest
from sklearn.linear_model import LinearRegression
from sklearn.metrics import mean_absolute_error

import fedloom_api
from fedloom.errors import InputError, JobError
from fedloom.recipe.loading import recipe_from
from tests.support import tiny
from tests.support.extensions import EXAMPLES, PROGRESSION, patients
from tests.support.fleet import FleetGrid, run_federated
from tests.support.in_process import run_job
from tests.support.kits import LANGUAGES
from tests.support.pages import Page
from tests.support.privacy import ledger_of, prv_epsilon, releases_in

ROWS = patients()
INPUTS = ("age", "bmi", "bp")
MINE = """
import torch
from fedloom_api import extensions as fl

class Ages(fl.Task):
    class Settings(fl.Section):
        unit: float = 1.0

    columns = fl.Columns.of(inputs=["age"], numbers=["age"])

    def prepare(self, row):
        return float(row["age"]) / self.settings.unit

def add_up(site, request):
    total = site.noisy_sum("age", lambda unit: [unit[0].input, 1], size=2)
    return fl.Answer(upload={"sums": total})

def run(job, start):
    order = fl.Order("add", expected=fl.layout_of({"sums": torch.zeros(2)}))
    replies = job.ask("add", "Adding up", dict.fromkeys(job.sites, order))
    total, count = sum(reply.tensors["sums"] for reply in replies.values()).tolist()
    return fl.Result(0, facts={"mean_age": total / count})

AGE = fl.Statistic(meaning="years", share=None, bound=200)
PLAN = fl.Plan(fits_per_round=0, validates=False, scorings=0, statistics={"age": AGE})
MeanAge = fl.Method(run=run, actions={"add": add_up}, plan=lambda *_: PLAN, needs=None)
"""


@pytest.fixture
def recipe(tmp_path):
    rows = tiny.save_rows(tmp_path / "patients.jsonl", ROWS)
    usual = [f"task.kind={PROGRESSION}", f"data.path={rows}", "partition={kind='iid', sites=3}"]
    usual += ["train={steps=20, batch_size=32, learning_rate=0.02}", "data.test_share=0.3"]
    return lambda *overrides: recipe_from([*usual, *overrides])


def table(rows):
    return [[row[name] for name in INPUTS] for row in rows], [row["progression"] for row in rows]


def test_a_regression_is_scored_reported_and_as_good_as_least_squares(recipe, tmp_path):
    job = run_job(recipe("method.rounds=4"), tmp_path / "job", report=True)
    train, test = (
        [row for site in job.summary["sites"] for row in job.rows(ROWS, site, split)]
        for split in ("train", "test")
    )
    answers = fedloom_api.load_result(job.path).predictor().predict(test)
    inputs, targets = table(test)
    error = mean_absolute_error(targets, [answer["prediction"] for answer in answers])
    pooled = mean_absolute_error(targets, LinearRegression().fit(*table(train)).predict(inputs))
    [verdict] = fedloom_api.judge(job.path).partitions
    assert verdict.overall.scores["job"].value == pytest.approx(error, rel=1e-5)
    assert verdict.overall.standing("job") == "better"
    assert error < 1.1 * pooled
    assert "Lower is better." in "".join(Page(job.path).texts)


def test_it_takes_its_own_settings_and_resumes_exactly(recipe, tmp_path):
    whole = run_job(recipe("task.hidden=5", "method.rounds=2"), tmp_path / "whole")
    assert whole.predictor()["0.weight"].shape == (5, 3)
    run_job(recipe("task.hidden=5", "method.rounds=1"), tmp_path / "parts")
    parts = run_job(recipe("task.hidden=5", "method.rounds=2"), tmp_path / "parts", resume=True)
    assert parts.outcome()[0] == whole.outcome()[0]
    with pytest.raises(InputError, match=r"task\.hiden.*Did you mean task\.hidden"):
        run_job(recipe("task.hiden=5"), tmp_path / "slip")


def test_it_is_private_like_any_other(recipe, tmp_path):
    job = run_job(recipe("privacy.epsilon=8", "method.rounds=1"), tmp_path / "job")
    for site in job.summary["sites"]:
        releases = releases_in(ledger_of(job.path / "sites" / site))
        assert prv_epsilon(releases, 1e-5) == pytest.approx(8, abs=0.2)


def test_real_sites_run_it_once_they_list_it(recipe, kits, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    job = recipe("method.rounds=1").without_simulation()
    allow = {"methods": ["fedavg"], "models": [kits.model_name]}
    for number, site in enumerate(LANGUAGES):
        kits.furnish(site, tiny.save_rows(kits.data / f"{site}.jsonl", ROWS[number::3]))
    with pytest.raises(JobError, match="does not allow the task"):
        run_federated(job, FleetGrid(kits), tmp_path / "refused")
    for site in LANGUAGES:
        kits.edit(site, allow=allow | {"tasks": ["regression:Progression"]})
    sites = run_federated(job, FleetGrid(kits), tmp_path / "job").summary["sites"].values()
    assert all(site["after"]["mae"] < site["before"]["mae"] / 2 for site in sites)


def test_a_task_without_a_model_gives_a_statistic_for_its_own_settings(recipe, tmp_path):
    """Both jobs run at the same sites, whose cache must not serve the first one's examples."""
    (mine := tmp_path / "mine.py").write_text(MINE)
    settings = [f"task.kind={mine}:Ages", f"method.name={mine}:MeanAge"]
    settings.append(f"simulation.site_root={tmp_path / 'sites'}")
    for unit in (1, 10):
        job = run_job(recipe(*settings, f"task.unit={unit}"), tmp_path / f"job-{unit}", report=True)
        ages = [
            row["age"] for site in job.summary["sites"] for row in job.rows(ROWS, site, "train")
        ]
        assert job.summary["mean_age"] == pytest.approx(sum(ages) / len(ages) / unit)
    with pytest.raises(InputError, match="needs weights to train"):
        run_job(recipe(settings[0]), tmp_path / "trained")


def test_a_task_without_a_model_can_be_private(recipe, tmp_path):
    (mine := tmp_path / "mine.py").write_text(MINE)
    settings = (f"task.kind={mine}:Ages", f"method.name={mine}:MeanAge", "privacy.epsilon=8")
    job = run_job(recipe(*settings), tmp_path / "job")
    assert [event.purpose for event in ledger_of(job.path / "sites" / "site-0")] == ["age"]


def test_a_made_up_row_that_it_cannot_read_is_not_blamed_on_the_data(recipe, tmp_path):
    (mine := tmp_path / "mine.py").write_text(MINE.replace("float(row", "int(row"))
    with pytest.raises(InputError, match=r"made-up row: .*'0\.25'.* dummy_row"):
        run_job(recipe(f"task.kind={mine}:Ages", f"method.name={mine}:MeanAge"), tmp_path / "job")
