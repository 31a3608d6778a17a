"""Made-up patients, jobs on them, and the same models from statsmodels and lifelines."""

import csv
from unittest import mock

import numpy as np
import pandas as pd
import statsmodels.api as sm

from fedloom.recipe.loading import load_recipe
from fedloom_api.launcher.direct import DirectTransport
from server_app.federation.simulated import open_simulation
from tests.support.in_process import Outputs
from tests.support.masked import SITES, allow

FEATURES = ["age", "weight", "smoker", "stage"]
OUTCOMES = {
    "linear": ["pressure"],
    "logistic": ["died"],
    "poisson": ["visits"],
    "cox": ["months", "died"],
}
CATEGORIES = {"smoker": ["no", "yes"], "stage": ["I", "II", "III"]}
TRUTH = {"age": 0.04, "weight": -0.02, "smoker=yes": 0.6, "stage=II": 0.3, "stage=III": 0.8}
ALL_ROWS = ("data.test_share=0", "data.validation_share=0")


def patients(count=400, seed=0):
    """At four unequal sites. Every outcome follows from `TRUTH`, and months are often tied."""
    chance = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {
            "site": chance.choice(list(SITES), count, p=[0.4, 0.25, 0.2, 0.15]),
            "age": chance.normal(60, 12, count).round(),
            "weight": chance.normal(80, 15, count).round(1),
            "smoker": chance.choice(CATEGORIES["smoker"], count),
            "stage": chance.choice(CATEGORIES["stage"], count),
        }
    )
    risk = inputs_of(rows, FEATURES) @ pd.Series(TRUTH) - 1.5
    rows["pressure"] = (120 + risk + chance.normal(size=count)).round(2)
    rows["died"] = (chance.logistic(size=count) < risk).astype(int)
    rows["visits"] = chance.poisson(np.exp(risk))
    rows["months"] = np.ceil(chance.exponential(30 * np.exp(-risk)))
    return rows


def inputs_of(rows, features):
    parts = (pd.get_dummies(rows[[n]], prefix_sep="=", drop_first=True) for n in features)
    return pd.concat(parts, axis=1).astype(float)


def pooled_fit(rows, model, features=FEATURES, outcome=None, ridge=0.0):
    """Columns as in coefficients.csv."""
    outcome = outcome or OUTCOMES[model]
    rows = rows.dropna(subset=[*features, *outcome])
    inputs = inputs_of(rows, features)
    if model == "cox":
        from lifelines import CoxPHFitter

        table = pd.concat([inputs, rows[[*outcome, "site"]]], axis=1)
        exactly = {"precision": 1e-12, "r_precision": 1e-18}
        fit = CoxPHFitter(penalizer=ridge).fit(table, *outcome, strata="site", fit_options=exactly)
        found = fit.summary[["coef", "se(coef)", "coef lower 95%", "coef upper 95%", "p"]]
    else:
        inputs.insert(0, "intercept", 1.0)
        kind = {"linear": sm.OLS, "logistic": sm.Logit, "poisson": sm.Poisson}[model]
        fit = kind(rows[outcome[0]], inputs).fit(**({} if model == "linear" else {"disp": 0}))
        found = pd.concat([fit.params, fit.bse, fit.conf_int(), fit.pvalues], axis=1)
    return found.set_axis(["estimate", "std_error", "ci_low", "ci_high", "p_value"], axis=1)


def assert_same_fit(job, expected):
    found = coefficients(job)
    assert list(found.index) == list(expected.index)
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-9)


def coefficients(job):
    return pd.read_csv(job.path / "coefficients.csv", index_col="term")


def statistics(job):
    """By column, statistic and site, with None for what is hidden."""
    lines = csv.DictReader((job.path / "statistics.csv").read_text().splitlines())
    return {(one["column"], one["statistic"], one["site"]): _value(one["value"]) for one in lines}


def _value(text):
    return None if not text else text if text.count("-") == 2 and "e" not in text else float(text)


def recipe_for(path, name, *overrides):
    """`name` is a model, or `statistics`."""
    own = [f"task.model={name}", f"task.outcome={OUTCOMES[name]}"] if name in OUTCOMES else []
    built_in = {"cox": "survival", "statistics": name}.get(name, "regression")
    usual = [f"data.path={path}", "partition.column=site", f"task.features={FEATURES}"]
    return load_recipe(built_in, [*usual, *own, *overrides])


def run(rows, folder, name, *overrides, report=False):
    folder.mkdir(parents=True, exist_ok=True)
    rows.to_csv(folder / "rows.csv", index=False)
    return run_recipe(recipe_for(folder / "rows.csv", name, *overrides), folder / "out", report)


def run_recipe(recipe, out, report=False):
    events = []
    with mock.patch("os.fsync"), open_simulation(recipe, out, False, events.append) as job:
        job.run_with(DirectTransport(job.federation), report=report)
    return Outputs(out, events)


def furnish(kits, rows, **data):
    """Gives each real site its rows, and the usual floor."""
    for site in kits.sites:
        path = kits.data / f"{site}.csv"
        rows[rows["site"] == site].drop(columns="site").to_csv(path, index=False)
        offered = {"path": str(path), "table_columns": [n for n in rows if n != "site"]}
        kits.edit(site, data={"default": offered | data})
        allow(kits, site, min_rows=10)


def real_recipe(name, *overrides):
    listed = [f"task.categories.{column}={levels}" for column, levels in CATEGORIES.items()]
    return recipe_for("builtin:diabetes", name, *listed, *overrides)
