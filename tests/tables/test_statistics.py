"""The description of a cohort against pandas, and what it hides against a linear programme."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

from fedloom.recipe.loading import load_recipe
from tasks.tables.small_cells import blurred, hidden_in_line, hidden_in_table
from tests.support import labelled, tiny
from tests.support.tables import patients, run, run_recipe, statistics


def described(column):
    shares = {"q25": 0.25, "median": 0.5, "q75": 0.75}
    counts = {"count": column.count(), "missing": column.isna().sum()}
    quartiles = {name: column.quantile(share) for name, share in shares.items()}
    return counts | {"mean": column.mean(), "std": column.std()} | quartiles


@settings(max_examples=5)
@given(seed=st.integers(0, 99), power=st.integers(-12, 12), masked=st.booleans())
def test_every_figure_is_that_of_pandas(tmp_path_factory, seed, power, masked):
    rows = patients(403, seed)
    rows["weight"] *= 10.0**power
    rows.loc[::9, "age"] = None
    settings = ("method.min_cell=1", f"federation.secure_aggregation={str(masked).lower()}")
    found = statistics(run(rows, tmp_path_factory.mktemp("job"), "statistics", *settings))
    for site, own in [("", rows), *rows.groupby("site")]:
        assert found["", "rows", site] == len(own)
        for name in ("age", "weight"):
            for statistic, value in described(own[name]).items():
                assert found[name, statistic, site] == pytest.approx(value, rel=1e-9, abs=0)
        for level, count in own["stage"].value_counts().items():
            assert found[f"stage={level}", "count", site] == count
    bins = {
        tuple(s.split()): n
        for (c, s, at), n in found.items()
        if (c, at) == ("age", "") and " " in s
    }
    assert sum(bins.values()) == rows["age"].count()
    for (_, low, _, _, high), count in (one for one in bins.items() if len(one[0]) == 5):
        assert count == rows["age"].between(float(low), float(high), inclusive="left").sum()


def test_no_small_cell_is_written_or_follows_from_a_mean(tmp_path):
    rows = patients().assign(flag=0, rare=0)
    rows.loc[:2, "stage"], rows.loc[:3, "rare"] = "IV", 1
    rows.loc[rows["site"] != "west", "flag"] = rows["died"]
    rows.loc[rows.index[rows["site"] == "west"][:2], "flag"] = 1
    job = run(rows, tmp_path, "statistics", "task.features=stage,flag,rare,age", report=True)
    found = statistics(job)
    counts = [n for (_, name, _), n in found.items() if name.startswith(("count", "missing")) and n]
    assert min(counts) >= 10
    assert [found[f"stage={level}", "count", ""] for level in ("I", "II", "III", "IV")].count(
        None
    ) == 2
    assert all(found["rare", "mean", site] is None for site in ("", *rows["site"].unique()))
    assert found["flag", "mean", ""] == rows["flag"].mean()
    assert [found["flag", "mean", site] for site in rows["site"].unique()].count(None) == 2
    assert not any("table" in record for record in job.records)


def test_a_cell_of_one_patients_many_rows_is_small(tmp_path):
    rows = patients().assign(group=range(400))
    rows.loc[:29, ["stage", "group", "site"]] = "IV", 0, "east"
    assert statistics(run(rows, tmp_path, "statistics"))["stage=IV", "count", ""] is None


@settings(max_examples=150)
@given(
    st.lists(
        st.lists(st.sampled_from([0, 1, 4, 9, 10, 12, 40]), min_size=4, max_size=4),
        min_size=2,
        max_size=5,
    )
)
def test_no_total_gives_a_hidden_count_away(counts):
    counts = np.add(counts, [40.0, 0, 0, 0])
    sizes, totals = counts.sum(axis=1), counts.sum(axis=0)
    at_home = np.where([hidden_in_line(line, 10, 3) for line in counts], np.nan, counts)
    hidden_totals = hidden_in_line(totals, 10, 3)
    hidden = hidden_in_table(at_home, sizes, totals, hidden_totals, 10).ravel()
    cells = np.eye(counts.size).reshape(*counts.shape, -1)
    known = [*cells.sum(axis=1), *cells.sum(axis=0)[~hidden_totals], *np.eye(counts.size)[~hidden]]
    is_small = (counts > 0) & (counts < 10)
    assert hidden[is_small.ravel()].all()
    for cell in cells[is_small]:
        ends = [
            sign * linprog(sign * cell, A_eq=known, b_eq=np.dot(known, counts.ravel())).fun
            for sign in (1, -1)
        ]
        assert ends[1] - ends[0] >= 10 - 1e-6


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 20)), max_size=60), st.integers(2, 6))
def test_a_blurred_value_is_shared_by_enough_patients(rows, least):
    values, units = np.array(rows, float).reshape(-1, 2).T
    found = blurred(values, units, least)
    assert np.isnan(found).any() == (0 < len(set(units)) < least)
    assert all(len(set(units[found == one])) >= least for one in found[~np.isnan(found)])


@pytest.mark.parametrize(
    ("column", "change", "kind"),
    [
        ("weight", lambda own: own * 2.2, "scale"),
        ("weight", lambda own: own * 1000, "scale"),
        ("months", lambda own: own / 12, "scale"),
        ("months", lambda own: own * 30, "scale"),
        ("died", lambda own: own + 1, "scale"),
        ("smoker", lambda own: own.map({"no": "N", "yes": "J"}), "coding"),
        ("age", lambda own: np.nan, "missing"),
    ],
)
def test_a_site_with_another_unit_or_coding_alone_stands_out(tmp_path, column, change, kind):
    rows = patients()
    rows[column] = rows[column].where(rows["site"] != "north", change(rows[column]))
    hidden = ("federation.secure_aggregation=true", "simulation.share_scores=false")
    job = run(rows, tmp_path, "statistics", "task.features=[]", *hidden)
    assert job.summary["statistics"]["differs"] == {"north": {column: kind}}
    assert job.summary["warnings"][0].startswith(f"north stands out in {column}:")
    assert {site for _, _, site in statistics(job)} == {""}


def test_dates_are_described_as_dates(tmp_path):
    rows = patients(101).assign(seen=pd.date_range("2020-01-01", periods=101).strftime("%d/%m/%Y"))
    found = statistics(run(rows, tmp_path, "statistics", "task.features=seen"))
    assert [found["seen", name, ""] for name in ("q25", "mean")] == ["2020-01-26", "2020-02-20"]


def test_texts_and_images_are_described_without_a_model(tmp_path, recipes):
    def of(kind, path):
        settings = [f"task.kind={kind}", f"data.path={path}", "task.model=org/absent"]
        return statistics(run_recipe(load_recipe("statistics", settings), tmp_path / kind))

    texts, found = labelled.texts(), of("text-classification", recipes.texts)
    assert found["text characters", "mean", ""] == pytest.approx(
        np.mean([len(r["text"]) for r in texts]), abs=0.1
    )
    assert found["label=cat", "count", ""] == sum(row["label"] == "cat" for row in texts)
    assert of("image-classification", recipes.images)["image width", "median", ""] == 8
    found = of("instruction", tiny.save_rows(tmp_path / "rows.jsonl", rows := tiny.rows()))
    assert found["lang=de", "count", ""] == sum(row["lang"] == "de" for row in rows)
    assert ("lang=fr", "count", "") not in found


def test_the_mean_of_a_grade_does_not_solve_for_its_hidden_counts(tmp_path):
    rows = patients().assign(grade=np.repeat(range(5), [120, 110, 100, 66, 4]))
    job = run(
        rows, tmp_path, "statistics", "task.features=grade", "task.outcome=died", "task.labels=0,1"
    )
    found = statistics(job)
    assert found["grade", "mean", ""] is found["grade", "std", ""] is None
    assert found["died=1", "count", ""] == rows["died"].sum()
    assert not (job.path / "partition.parquet").exists()
