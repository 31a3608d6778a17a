"""Regressions against statsmodels and lifelines on the pooled rows."""

import math

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from lifelines import KaplanMeierFitter
from lifelines.utils import concordance_index
from sklearn.linear_model import LogisticRegression

import fedloom_api
from fedloom.errors import InputError
from fedloom.recipe.loading import load_recipe
from fedloom.tensors.exact_sums import added_up, as_digits
from tasks.tables.concordance import concordant_pairs
from tests.support import tables
from tests.support.tables import (
    ALL_ROWS,
    FEATURES,
    OUTCOMES,
    assert_same_fit,
    coefficients,
    patients,
    pooled_fit,
    run,
)

MASKED = "federation.secure_aggregation=true"


@pytest.mark.parametrize("model", OUTCOMES)
def test_the_fit_is_the_pooled_one_and_masks_change_no_digit(tmp_path, model):
    rows = patients()
    rows.loc[::17, "weight"] = rows.loc[5::40, "stage"] = None
    plain, masked = (run(rows, tmp_path / str(n), model, *ALL_ROWS, *[MASKED] * n) for n in (0, 1))
    assert_same_fit(plain, pooled_fit(rows, model))
    assert coefficients(masked).equals(coefficients(plain))
    assert masked.summary["secure_aggregation"]["fewest_updates"] == 4
    assert plain.summary["regression"]["incomplete_rows"] == len(rows) - len(rows.dropna())


@settings(max_examples=10)
@given(
    model=st.sampled_from(list(OUTCOMES)),
    seed=st.integers(0, 99),
    power=st.integers(-20, 20),
    shift=st.sampled_from([0, 10**9]),
)
def test_the_scale_of_a_column_does_not_matter(tmp_path_factory, model, seed, power, shift):
    rows = patients(200, seed)
    scaled = rows.assign(weight=rows["weight"] * 10.0**power, age=rows["age"] + shift)
    found = coefficients(run(scaled, tmp_path_factory.mktemp("job"), model, *ALL_ROWS, MASKED))
    found.loc["weight", :"ci_high"] *= 10.0**power
    terms = list(tables.TRUTH)
    np.testing.assert_allclose(found.loc[terms], pooled_fit(rows, model).loc[terms], 1e-6, 1e-9)


@given(st.lists(st.floats(-1e25, 1e25), min_size=1, max_size=9))
def test_digits_add_up_as_the_numbers_do(values):
    total = added_up(as_digits({"x": np.array([one, np.nan])}) for one in values)["x"]
    assert total[0] == pytest.approx(math.fsum(values), rel=1e-14, abs=1e-25)
    assert np.isnan(total[1])


def test_identical_patients_all_count_and_are_split_one_by_one(tmp_path):
    rows = patients(1000)[["site", "smoker", "died"]]
    rows[:200].to_csv(tmp_path / "test.csv", index=False)
    given_test = run(
        rows,
        tmp_path / "a",
        "logistic",
        "task.features=smoker",
        f"data.test_path={tmp_path}/test.csv",
    )
    assert_same_fit(given_test, pooled_fit(rows, "logistic", ["smoker"]))
    held_out = run(rows, tmp_path / "b", "logistic", "task.features=smoker")
    assert 870 < held_out.summary["regression"]["rows"] < 930


def test_a_level_without_a_complete_row_is_not_the_reference(tmp_path):
    rows = patients()
    rows.loc[rows["stage"] == "I", "age"] = None
    assert_same_fit(run(rows, tmp_path, "linear", *ALL_ROWS), pooled_fit(rows, "linear"))


def test_each_site_can_have_an_intercept_and_predicts_with_it(tmp_path):
    rows = patients()
    rows["pressure"] += 5 * (rows["site"] == "south")
    job = run(rows, tmp_path, "linear", *ALL_ROWS, "task.site_intercepts=true")
    assert_same_fit(job, expected := pooled_fit(rows, "linear", [*FEATURES, "site"]))
    row = {"age": 0, "weight": 0, "smoker": "no", "stage": "I"}
    [line] = fedloom_api.load_predictor(job.path, "south").predict([row])
    assert line["prediction"] == pytest.approx(
        expected["estimate"][["intercept", "site=south"]].sum()
    )


def test_ridge_is_that_of_lifelines_and_scikit_learn(tmp_path):
    rows = patients()
    cox = run(rows, tmp_path / "cox", "cox", *ALL_ROWS, "task.ridge=0.1")
    assert_same_fit(cox, pooled_fit(rows, "cox", ridge=0.1))
    logistic = run(rows, tmp_path / "logistic", "logistic", *ALL_ROWS, "task.ridge=0.1")
    inputs = tables.inputs_of(rows, FEATURES)
    theirs = LogisticRegression(C=1 / (0.1 * len(rows)), solver="newton-cholesky", tol=1e-12)
    theirs.fit(inputs / inputs.std(), rows["died"])
    np.testing.assert_allclose(
        coefficients(logistic)["estimate"][1:], theirs.coef_[0] / inputs.std()
    )


@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        ("linear", lambda r: 2 * r["age"] - r["weight"], "collinear.*: 'age', 'weight', 'odd'\\."),
        ("cox", lambda r: (r["stage"] == "II") * 1, "collinear.*: 'stage', 'odd'\\."),
        ("poisson", lambda r: 7, "^'odd' cannot be fitted"),
        ("cox", lambda r: (r["site"] == "east") * 1, "^'odd' cannot be fitted"),
        ("logistic", lambda r: r["died"] + r["weight"] / 1000, "Separation: .*'odd'"),
        ("logistic", lambda r: r["died"] * (r.index < 9), "Separation: 'odd' can"),
        ("poisson", lambda r: (r["visits"] == 0) * (r.index < 30) * 1, "Separation: 'odd' can"),
        ("cox", lambda r: (1 - r["died"]) * (r.index < 30), "Separation: 'odd' can"),
    ],
)
def test_a_model_without_one_best_fit_names_its_columns(tmp_path, model, change, message):
    rows, features = patients(200).assign(odd=change), f"task.features={[*FEATURES, 'odd']}"
    with pytest.raises(InputError, match=message):
        run(rows, tmp_path / "plain", model, *ALL_ROWS, features)
    if "cannot be fitted" not in message:
        ridged = run(rows, tmp_path / "ridge", model, *ALL_ROWS, features, "task.ridge=0.01")
        assert np.isfinite(coefficients(ridged)).all(axis=None)


def test_a_far_outlier_is_no_separation(tmp_path):
    rows = patients()
    rows.loc[0, ["age", "died"]] = 999_999, 1
    assert_same_fit(run(rows, tmp_path, "logistic", *ALL_ROWS), pooled_fit(rows[1:], "logistic"))


def test_curves_and_the_log_rank_test_are_the_pooled_ones(tmp_path):
    rows = patients()
    job = run(rows, tmp_path, "cox", *ALL_ROWS, f"method.times={list(range(1, 61))}", MASKED)
    curves = pd.read_csv(job.path / "survival.csv", keep_default_na=False)
    assert set(curves["group"]) == {
        "",
        *(f"{n}={v}" for n, own in tables.CATEGORIES.items() for v in own),
    }
    own, found = rows[rows["stage"] == "II"], curves[curves["group"] == "stage=II"]
    theirs = KaplanMeierFitter().fit(own["months"], own["died"], timeline=found["time"])
    expected = pd.concat([theirs.survival_function_, theirs.confidence_interval_], axis=1)
    np.testing.assert_allclose(found[["survival", "ci_low", "ci_high"]], expected)
    _, p_value = sm.duration.survdiff(
        *(rows[n] for n in ("months", "died", "stage")), strata=rows["site"]
    )
    assert float(found["log_rank_p"].iloc[0]) == pytest.approx(p_value)


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans(), st.integers(0, 4)), max_size=40))
def test_the_c_index_is_that_of_lifelines(rows):
    times, events, risks = np.array([(0, True, 1), (7, False, 2), *rows], float).T
    right, pairs = concordant_pairs(times, events > 0, risks)
    assert right.sum() / pairs.sum() == pytest.approx(concordance_index(times, -risks, events))


@pytest.mark.parametrize("model", OUTCOMES)
def test_predictions_and_scores_follow_from_the_coefficients(tmp_path, model):
    rows, tests = patients(), patients(300, seed=1)
    tests.loc[0, "age"] = None
    tests.to_csv(tmp_path / "test.csv", index=False)
    job = run(rows, tmp_path, model, f"data.test_path={tmp_path}/test.csv")
    predictor = fedloom_api.Predictor(job.path, warn=lambda text: None)
    blank, *lines = predictor.predict_file(tmp_path / "test.csv")
    tests, weights = tests[1:], coefficients(job)["estimate"]
    sums = tables.inputs_of(tests, FEATURES).assign(intercept=1.0)[weights.index] @ weights
    found = [
        one["probabilities"]["1"] if model == "logistic" else one["prediction"] for one in lines
    ]
    found, scores = np.array(found), job.summary["sites"]["east"]["after"]
    east = (tests["site"] == "east").to_numpy()
    assert blank["prediction"] is None
    if model == "cox":
        assert np.ptp(np.log(found) - sums) < 1e-5
        expected = concordance_index(tests["months"][east], -sums[east], tests["died"][east])
        assert scores["c_index"] == pytest.approx(expected, abs=1e-3)
        time, _ = next(iter(lines[0]["probabilities"].items()))
        curve = KaplanMeierFitter().fit(rows["months"], rows["died"])
        chance = np.mean([one["probabilities"][time] for one in lines])
        assert chance == pytest.approx(1 - curve.predict(float(time.split()[-1])), abs=0.04)
    elif model == "logistic":
        np.testing.assert_allclose(found, 1 / (1 + np.exp(-sums)), atol=1e-4)
        assert scores["accuracy"] == pytest.approx(((sums > 0) == tests["died"])[east].mean())
    else:
        np.testing.assert_allclose(found, sums if model == "linear" else np.exp(sums), rtol=1e-5)
        errors = abs(found - tests[OUTCOMES[model][0]])
        assert scores["mae"] == pytest.approx(errors[east].mean(), rel=1e-4)
    with pytest.raises(InputError, match="knows no 'stage' of 'IV'"):
        predictor.predict([{"age": 50, "weight": "70,5", "smoker": "NO", "stage": "IV"}])


@pytest.mark.parametrize("name", ["statistics", "regression", "survival"])
def test_a_built_in_recipe_ends_with_a_report(tmp_path, name):
    job = tables.run_recipe(load_recipe(name), tmp_path, report=True)
    page = (tmp_path / "report.html").read_text()
    titles = {
        "statistics": "The cohort",
        "regression": "Coefficients",
        "survival": "Survival by grade",
    }
    assert f"<h2>{titles[name]}</h2>" in page
    assert "data:image/svg" in page
    assert job.summary["warnings"] == []
    assert f"{tmp_path}/{'statistics' if name == 'statistics' else 'coefficients'}.csv" in str(
        fedloom_api.load_result(tmp_path)
    )


def test_a_few_times_give_the_same_survival_as_many(tmp_path):
    job = run(rows := patients(), tmp_path, "cox", *ALL_ROWS, "method.times=[12, 36, 60]")
    curve = job.summary["regression"]["curves"][0]["groups"][""]
    expected = KaplanMeierFitter().fit(rows["months"], rows["died"]).predict([12, 36, 60])
    assert [point["survival"] for point in curve] == pytest.approx(list(expected), abs=0.01)
    assert curve[0]["at_risk"] == (rows["months"] > 12).sum()


def test_a_site_without_events_is_named_and_one_without_rows_has_no_intercept(tmp_path):
    rows, stated = patients(), (*ALL_ROWS, "task.site_intercepts=true")
    rows.loc[rows["site"] == "west", "died"] = 0
    rows.loc[rows["site"] == "south", "age"] = None
    with pytest.raises(InputError, match="Separation: 'site=west'"):
        run(rows, tmp_path / "plain", "logistic", *stated)
    job = run(rows, tmp_path / "ridge", "logistic", *stated, "task.ridge=0.01")
    assert list(coefficients(job).index[-2:]) == ["site=north", "site=west"]
    assert sorted(path.name for path in (job.path / "model").iterdir()) == ["east", "north", "west"]


def test_a_model_is_scored_elsewhere_and_says_which_rows_it_could_not_use(tmp_path):
    fitted, rows = run(patients(), tmp_path / "fit", "cox"), patients(300, seed=1)
    rows.loc[:99, "stage"] = "IV"
    given = ("method.name=evaluate", f"task.start_from={fitted.path}", "data.test_share=1")
    job = run(rows, tmp_path / "elsewhere", "cox", *given, "data.validation_share=0")
    assert (
        "Left out for a missing or unknown value in stage: 100 test rows."
        in job.summary["warnings"]
    )
    assert job.summary["pooled"]["after"]["c_index"] > 0.6
    row = {"age": np.int64(50), "weight": np.float32(70), "smoker": "no", "stage": "I"}
    assert fedloom_api.load_predictor(fitted.path).predict([row])[0]["prediction"] > 0
