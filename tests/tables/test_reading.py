"""A table as people save it gives the clean table's columns, or an error that names the cause."""

import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedloom.errors import InputError
from fedloom.recipe.data import DataSettings
from fedloom.recipe.loading import load_recipe
from tasks.columns import ROW_ID, Columns
from tasks.data.first_row import as_the_rows_are
from tasks.data.sources import read_splits
from tasks.data.tables import cells
from tests.support.tables import FEATURES, patients

NAN = float("nan")


def read(tmp_path, kind, written, private=False, **data):
    path = tmp_path / "rows.csv"
    path.write_text("x;n\n" + "".join(f"{cell};1\n" for cell in written), encoding="utf-8")
    files = DataSettings(path=str(path), **data)
    return read_splits(files, Columns.of_table({"x": kind}), private=private).rows["x"][:]


def days(*day):
    return (datetime.date(*day) - datetime.date(1970, 1, 1)).days


@pytest.mark.parametrize(
    ("kind", "written", "expected"),
    [
        (
            "number",
            ["1,5", "2,125", "1.234,5", "1 234,5", "-0,5"],
            [1.5, 2.125, 1234.5, 1234.5, -0.5],
        ),
        ("number", ["1.5", "1,234", "1,234,567.5", " 7 ", "−2"], [1.5, 1234, 1234567.5, 7, -2]),
        ("number", ["1.234", "987,5"], [1234, 987.5]),
        ("number", ["1.234", "2.345"], [1.234, 2.345]),
        ("number", ["1.5", "2,5", "12%", "1E-3"], [1.5, 2.5, 12, 0.001]),
        ("number", ["", "NA", "n/a", "?", ".", "-", "NULL", "nan", "3"], [NAN] * 8 + [3]),
        ("event", ["Yes", "no", "1.0", "TRUE", "Dead", "NA"], [1, 0, 1, 1, 1, NAN]),
        ("date", ["2020-03-04", "2020/3/4 10:30", "4.3.2020"], [days(2020, 3, 4)] * 3),
        (
            "date",
            ["4 Mar 2020", "March 4, 2020", "04MAR2020", "4-Mar-2020"],
            [days(2020, 3, 4)] * 4,
        ),
        ("date", ["04/03/2020", "31/03/2020"], [days(2020, 3, 4), days(2020, 3, 31)]),
        ("date", ["03/04/2020", "03/31/2020"], [days(2020, 3, 4), days(2020, 3, 31)]),
        ("category", [" Yes ", "NA", "None", "-"], ["Yes", "", "None", "-"]),
    ],
)
def test_cells_are_read_as_they_were_meant(tmp_path, kind, written, expected):
    np.testing.assert_equal(read(tmp_path, kind, written), expected)


@pytest.mark.parametrize(
    ("kind", "written", "message"),
    [
        ("number", ["1", "1,234"], "line 3: in 'x', '1,234' could have decimals or thousands"),
        ("number", ["1", "<5"], "line 3: 'x' is '<5', and must be a number"),
        ("number", ["1", "inf"], "'x' is 'inf'"),
        ("amount", ["1", "-3"], "not negative"),
        ("event", ["1", "2"], "'x' is '2', and must be 1 or yes"),
        ("date", ["03/04/2020"], "could have the day or the month first"),
        ("date", ["31/03/20"], "four digits"),
    ],
)
def test_a_cell_that_is_not_clear_is_named(tmp_path, kind, written, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, kind, written)


def test_a_row_of_totals_is_no_patient(tmp_path):
    rows = patients(20)[["age", "weight"]]
    pd.concat([rows, rows.sum().to_frame().T]).to_csv(tmp_path / "rows.csv", index=False)
    with pytest.raises(InputError, match="line 22: this row holds the totals"):
        read_splits(
            DataSettings(path=f"{tmp_path}/rows.csv"),
            Columns.of_table(dict.fromkeys(rows, "number")),
        )


def test_the_owner_can_say_what_cells_mean(tmp_path):
    stated = {"decimal": ",", "values": {"X": {"999": "", "<5": "2,5"}}}
    np.testing.assert_equal(
        read(tmp_path, "number", ["1,234", "999", "<5"], **stated), [1.234, NAN, 2.5]
    )


def test_at_a_private_site_no_row_affects_another_or_raises(tmp_path):
    found = read(tmp_path, "number", ["1.234", "987,5", "secret"], private=True)
    np.testing.assert_equal(found, [1.234, 987.5, NAN])


@given(st.lists(st.integers(0, 2), min_size=2, max_size=12), st.data())
def test_taking_a_row_away_changes_no_other_id(tmp_path_factory, values, data):
    def ids(own):
        (path := folder / "rows.csv").write_text("x\n" + "".join(f"{one}\n" for one in own))
        return set(
            read_splits(DataSettings(path=str(path)), Columns.of_table({"x": "number"})).rows[
                ROW_ID
            ][:]
        )

    folder, gone = tmp_path_factory.mktemp("ids"), data.draw(st.integers(0, len(values) - 1))
    assert len(ids(values)) == len(values)
    assert ids(values[:gone] + values[gone + 1 :]) < ids(values)


def settled(path, *overrides, warn=lambda text: None):
    recipe = load_recipe("regression", [f"data.path={path}", "partition.column=site", *overrides])
    return as_the_rows_are(recipe, recipe.data, warn)


WAYS = {
    "plain.csv": lambda rows, path: rows.to_csv(path),
    "german.csv": lambda rows, path: rows.to_csv(path, sep=";", decimal=",", encoding="utf-8-sig"),
    "from_r.csv.gz": lambda rows, path: rows.to_csv(path, na_rep="NA", quoting=2),
    "shouted.tsv": lambda rows, path: rows.assign(
        smoker=rows["smoker"].where(rows.index > 9, rows["smoker"].str.upper())
    ).to_csv(path, sep="\t"),
    "titled.xlsx": lambda rows, path: rows.to_excel(path, startrow=2, index=False),
    "rows.parquet": lambda rows, path: rows.to_parquet(path),
    "rows.jsonl": lambda rows, path: rows.to_json(path, orient="records", lines=True),
}


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("name", WAYS)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, monkeypatch, name, large):
    def rows_in(path):
        task = settled(path, "task.outcome=died").task
        kinds = {n: "category" if n in task.categories else "number" for n in task.features}
        rows = read_splits(DataSettings(path=str(path)), Columns.of_table(kinds)).rows
        return task, rows[ROW_ID][:]

    rows = patients(60)[["site", *FEATURES, "died"]]
    rows.loc[3, "weight"] = rows.loc[4, "stage"] = None
    rows.to_csv(tmp_path / "clean.csv", index=False)
    expected = rows_in(tmp_path / "clean.csv")
    assert (expected[0].features, expected[0].model) == (FEATURES, "logistic")
    monkeypatch.setattr(cells, "LARGE_FILE", 0 if large else 10**9)
    WAYS[name](rows, tmp_path / name)
    assert rows_in(tmp_path / name) == expected


def test_ids_names_and_empty_columns_are_left_out_and_named(tmp_path):
    extra = {"Patient ID": range(60), "Name": [f"person {n}" for n in range(60)], "Note": None}
    rows = patients(60)[["site", *FEATURES, "pressure"]].assign(**extra, group=range(60))
    rows.assign(seen=pd.date_range("2020-01-01", periods=60), **{"Body mass index": 20}).to_csv(
        tmp_path / "rows.csv"
    )
    warnings = []
    task = settled(tmp_path / "rows.csv", "task.outcome=Pressure", warn=warnings.append).task
    assert (task.features, task.dates, task.model) == (
        [*FEATURES, "seen", "Body mass index"],
        ["seen"],
        "linear",
    )
    assert all(repr(name) in warnings[0] for name in extra)
    assert "person" not in warnings[0] + task.model_dump_json()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task.outcome=dead"], "there is no column 'dead'"),
        (["task.outcome=stage"], "needs an outcome with two values, and 'stage' has 3"),
        (["task.outcome=died", "task.features=age,site"], "set task.site_intercepts"),
        (["task.outcome=died", "task.categories.stages=[]"], "Did you mean stage"),
        (["task.outcome=died", "data.columns.group=smoker"], "has only 2 values"),
        (["task.outcome=died", "task.model=cox"], "needs task.outcome to name two"),
        (["task.outcome=died", "task.model=logit"], "Did you mean logistic"),
    ],
)
def test_a_recipe_that_does_not_suit_its_table_says_why(tmp_path, overrides, message):
    patients(60).to_csv(tmp_path / "rows.csv", index=False)
    with pytest.raises(InputError, match=message):
        settled(tmp_path / "rows.csv", *overrides)


def test_a_stated_decimal_mark_that_the_cells_contradict_is_refused(tmp_path):
    with pytest.raises(InputError, match="could have decimals or thousands"):
        read(tmp_path, "number", ["1.234", "0.987"], decimal=",")


def test_an_unknown_outcome_is_missing_and_no_third_class(tmp_path):
    rows = patients(60)[["site", "age", "died"]].astype({"died": str})
    rows.loc[0, "died"] = "unknown"
    rows.assign(PatID=rows["age"], running=range(5, 65), patient_name="a").to_csv(
        tmp_path / "rows.csv"
    )
    task = settled(tmp_path / "rows.csv", "task.outcome=died").task
    assert (task.model, task.labels, task.features) == ("logistic", ["0", "1"], ["age"])


def test_a_column_that_one_site_lacks_is_not_dropped_in_silence(tmp_path):
    for site, own in patients(60).groupby("site"):
        own.drop(columns=["weight"] * (site == "east")).to_csv(tmp_path / f"{site}.csv")
    assert "weight" in settled(tmp_path, "task.outcome=died").task.features
