"""With privacy: no patient moves a sum by more than its bound, and the results are still of use."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from client_app.local.table import LocalTable
from fedloom.recipe.table import variables_of
from server_app.methods.tables.private_survey import _range_in
from tasks.tables import bounded
from tasks.tables.design import design
from tasks.tables.frame import Frame
from tests.support import tables
from tests.support.privacy import ledger_of
from tests.support.tables import ALL_ROWS, OUTCOMES, coefficients, patients, run, statistics

ANY = st.one_of(st.floats(-1e30, 1e30), st.floats(-3, 3), st.just(float("nan")))


def table_of(recipe, frame, noise):
    account = SimpleNamespace(charge=lambda name: SimpleNamespace(noise_multiplier=noise))
    return LocalTable(frame, SimpleNamespace(recipe=recipe, masking=None), account, 1)


@pytest.mark.parametrize("model", OUTCOMES)
@given(data=st.data())
def test_one_patient_moves_no_sum_by_more_than_its_bound(model, data):
    recipe = tables.real_recipe(model, "privacy.epsilon=1").without_simulation()
    variables, task = variables_of(recipe.task), recipe.task
    cells = {
        one.name: st.sampled_from([0.0, 1.0]) if one.kind in ("category", "event") else ANY
        for one in variables
    }
    columns = {
        n: np.array(data.draw(st.lists(own, min_size=5, max_size=5))) for n, own in cells.items()
    }
    frame, newton = (
        Frame(variables, columns, np.array([7, 1, 7, 2, 7])),
        bounded.BoundedNewton(task, 5),
    )
    weights = np.array(data.draw(st.lists(ANY, min_size=newton.size, max_size=newton.size)))
    ranges = np.array([[0.0, 2.0]] * len(variables))
    for values in (
        lambda rows: newton.values(rows, design(rows, task), weights),
        lambda rows: bounded.histogram_marks(rows, variables, ranges),
        lambda rows: bounded.moment_values(rows, ["age", "weight"], ranges[:2]),
        lambda rows: 1e6 * np.column_stack([rows["age"]]),
    ):
        both = (frame, frame.only(frame.units != 7))
        one, other = (table_of(recipe, own, 0).noisy_sum("newton", values, False) for own in both)
        assert np.linalg.norm(one - other) <= 1 + 1e-6


def test_the_noise_is_what_was_charged():
    recipe = tables.real_recipe("statistics", "privacy.epsilon=1")
    table = table_of(recipe, Frame.empty([]), noise=3.0)
    assert table.noisy_sum(
        "moments", lambda rows: np.zeros((0, 20_000)), False
    ).std() == pytest.approx(3, rel=0.04)


def test_private_statistics_are_noised_charged_and_near_the_truth(tmp_path):
    rows = patients(20_000).assign(weight=lambda own: own["weight"] * 1e6)
    job = run(rows, tmp_path, "statistics", "privacy.epsilon=2", report=True)
    found, noise = statistics(job), job.summary["statistics"]["noise"]
    for name in ("age", "weight"):
        for statistic, exact in {
            "mean": rows[name].mean(),
            "median": rows[name].median(),
            "std": rows[name].std(),
        }.items():
            assert 0 < abs(found[name, statistic, ""] - exact) < 0.2 * rows[name].std()
    assert abs(found["stage=II", "count", ""] - (rows["stage"] == "II").sum()) < 6 * noise < 200
    assert {site for _, _, site in found} == {""}
    assert [e.purpose for e in ledger_of(job.path / "sites" / "east")] == [
        "magnitudes",
        "histograms",
        "moments",
    ]
    assert 1.95 < job.summary["sites"]["east"]["epsilon"] <= 2


@pytest.mark.parametrize("model", OUTCOMES)
def test_a_private_regression_finds_the_truth_and_claims_no_interval(tmp_path, model):
    rows = patients(30_000)
    rows["died"] = 1 if model == "cox" else rows["died"]
    found = coefficients(run(rows, tmp_path, model, *ALL_ROWS, "privacy.epsilon=8", report=True))
    assert found.drop(columns="estimate").isna().all(axis=None)
    for term, truth in tables.TRUTH.items():
        assert found["estimate"][term] == pytest.approx(
            truth, abs=0.008 if "=" not in term else 0.15
        )


@pytest.mark.parametrize("beside_zero", [0.0, 3.5])
@pytest.mark.parametrize(("ones", "expected"), [(0.0, (0, 1)), (9.0, (0, 2))])
def test_noise_beside_zero_does_not_shrink_a_range(beside_zero, ones, expected):
    counts = np.zeros(len(bounded.MAGNITUDE_EDGES) + 1)
    zero, one = bounded.cell_of(np.array([0.0, 1.0]), bounded.MAGNITUDE_EDGES).astype(int)
    counts[[zero, zero + 1, one]] = 30, beside_zero, ones
    assert _range_in(counts[1:-1]) == expected


def test_a_column_that_is_lost_in_the_noise_gets_no_figure(tmp_path):
    rows, stated = patients(60), ("privacy.epsilon=0.1", "task.ranges.age=[0, 110]")
    job = run(rows, tmp_path, "logistic", *stated, report=True)
    assert list(coefficients(job).dropna(subset="estimate").index[:3]) == [
        "intercept",
        "age",
        "smoker=yes",
    ]
    assert job.summary["warnings"][0].startswith("The range of weight is lost")
