"""Every row of a file comes back, with all its columns."""

import csv
import json
import shutil

import openpyxl
import pytest

import fedloom_api
from fedloom_cli.main import main
from tasks.classification.text import TextClassification
from tests.support import labelled, tiny
from tests.support.in_process import run_job

ROWS = [
    {"Note ID": "007", "Note text": "ab ca bc", "prediction": "=1+1"},
    {"Note ID": "008", "Note text": " ", "prediction": "-0.5"},
    {"Note ID": "č9", "Note text": "xy zx yz", "prediction": "@a"},
]


@pytest.fixture(scope="module")
def job(recipes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("notes")
    rows = [
        {"Note text": row["text"], "Kind": row["label"], "Patient": str(number)}
        for number, row in enumerate(labelled.texts(8))
    ]
    names = "data.columns={text='Note text', label='Kind', group='Patient'}"
    path = tiny.save_rows(folder / "rows.jsonl", rows)
    settings = recipes("text-classification", f"data.path={path}", names, "method.rounds=1")
    return run_job(settings, folder / "out").path


@pytest.fixture
def notes(tmp_path):
    def save(rows=ROWS, encoding="utf-8"):
        with (tmp_path / "notes.csv").open("w", newline="", encoding=encoding) as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        return tmp_path / "notes.csv"

    return save


@pytest.fixture
def predict(job, capsys):
    def run(path, *options, folder=job):
        status = main(["predict", str(folder), f"--file={path}", *options])
        printed = capsys.readouterr()
        lines = [json.loads(line) for line in printed.out.splitlines() if line.startswith("{")]
        return printed.err if status else lines

    return run


def test_each_row_comes_back_with_its_columns_and_each_labels_probability(job, notes, predict):
    first, blank, last = lines = predict(notes(encoding="cp1250"), "--encoding=cp1250")
    assert [(one["Note ID"], one["input_prediction"]) for one in lines] == [
        (row["Note ID"], row["prediction"]) for row in ROWS
    ]
    assert (blank["prediction"], blank["probability"], blank["probabilities"]) == (None,) * 3
    predictor = fedloom_api.load_predictor(job)
    for line in (first, last):
        chances = line["probabilities"]
        assert list(chances) == list(labelled.TOPICS)
        assert sum(chances.values()) == pytest.approx(1, abs=1e-3)
        assert line["probability"] == chances[line["prediction"]] == max(chances.values())
        [alone] = predictor.predict([line["Note text"]])
        assert alone["probabilities"] == pytest.approx(chances, abs=2e-4)
    assert first["probabilities"] != last["probabilities"]
    assert predictor.predict_file(notes()) == predictor.predict(ROWS) == lines
    assert predict(notes(), folder=job / "adapter") == lines


def test_a_file_may_have_the_tasks_own_name_or_any_other(job, notes, predict, tmp_path):
    [expected] = predict(notes([{"Note text": "ab"}]))
    for name, options in (("text", []), ("Body", ["--column=text=Body"])):
        [line] = predict(notes([{name: "ab"}]), *options)
        assert (line[name], line["probabilities"]) == ("ab", expected["probabilities"])
    exported = shutil.copytree(job / "adapter", tmp_path / "exported")
    assert "--column" in predict(notes(), folder=exported)


def test_bad_input_is_refused_before_the_model_is_loaded(notes, predict, tmp_path, monkeypatch):
    monkeypatch.setattr(TextClassification, "load", lambda *_, **__: pytest.fail("it was loaded"))
    assert "'Note text'" in predict(notes([{"Body": "ab"}]))
    assert "encoding" in predict(notes(encoding="cp1250"))
    assert "exists already" in predict(notes(), f"--out={notes()}")
    assert "must end in" in predict(notes(), f"--out={tmp_path / 'a.doc'}")
    assert "no folder" in predict(notes(), f"--out={tmp_path / 'absent' / 'a.csv'}")
    long = notes([{"Note text": "ab", "More": "x" * 40_000}])
    assert "cannot hold 'More' of row 1" in predict(long, f"--out={tmp_path / 'a.xlsx'}")


def test_text_stays_text_in_a_spreadsheet(notes, predict, tmp_path):
    lines = predict(notes())
    for name in ("a.xlsx", "a.csv", "a.jsonl"):
        assert predict(notes(), f"--out={tmp_path / name}") == []
    assert list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines())) == lines

    header, first, blank, last = openpyxl.load_workbook(tmp_path / "a.xlsx").active.rows
    names = ["Note ID", "Note text", "input_prediction", "prediction", "probability"]
    assert [c.value for c in header] == [*names, *(f"probability: {n}" for n in labelled.TOPICS)]
    assert [(c.value, c.data_type) for c in first[:3:2]] == [("007", "s"), ("=1+1", "s")]
    assert [cell.value for cell in last[5:]] == list(lines[2]["probabilities"].values())
    assert {cell.value for cell in blank[3:]} == {None}

    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        found = [(row["Note ID"], row["input_prediction"]) for row in csv.DictReader(file)]
    assert found == [("007", "'=1+1"), ("008", "-0.5"), ("č9", "'@a")]
