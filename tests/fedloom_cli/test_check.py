"""`fedloom check`, and what `fedloom doctor` and a real site make of a data set's columns."""

import json
from types import SimpleNamespace

import pytest
from PIL import Image

from client_app.gate.site_file import DataSet
from fedloom_api.checks import doctor
from fedloom_cli.main import main
from tests.support import tiny

NOTES = "Notes\nNote;Label;Name\nrash;Skin;A\nrash;skin;B\ncough;lung;C\n"


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main(["check", *arguments]) == status
        output = capsys.readouterr()
        return json.loads(output.out) if "--json" in arguments else output.out + output.err

    return run


@pytest.fixture
def images(tmp_path):
    for label, width in (("cat", 4), ("dog", 9)):
        (tmp_path / "images" / label).mkdir(parents=True)
        Image.new("L", (width, 3)).save(tmp_path / "images" / label / "a.png")
    return tmp_path / "images"


def data_set(path, **settings):
    return DataSet.model_construct(path=path, **settings)


def test_labelled_text(check, tmp_path):
    (tmp_path / "a.csv").write_text(NOTES)
    found = check("a.csv", "--task=text-generation", "--column=text=note", "--json")
    assert (found["rows"], found["duplicates"], found["problems"]) == (3, 1, [])
    assert found["labels"] == {"Skin": 2, "lung": 1}
    assert found["columns"] == {"Note": "text", "Label": "label", "Name": None}
    assert found["sample"][2] == {"text": "cough", "label": "lung", "lang": "", "group": ""}
    assert found["lengths"] == {"text": {"min": 4, "median": 4, "max": 5}}
    assert "'skin' as 'Skin'" in str(found["notes"])


def test_a_row_of_totals_and_a_doubled_space_are_pointed_out(check, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n" + "a,b c\nd,b  c\n" * 2 + "Total,4\n")
    assert check("a.csv", "--task=text-classification", "--json")["notes"] == [
        "A label has one spelling, so these are read alike: 'b  c' as 'b c'.",
        "These labels have only one row: '4'.",
    ]


@pytest.mark.parametrize(("groups", "is_parted"), [(("", ""), True), ("xy", True), ("xx", False)])
def test_a_conversation_that_is_spread_over_rows(check, tmp_path, groups, is_parted):
    first = {"instruction": "q1", "output": "a1", "group": groups[0]}
    second = {"instruction": "q", "output": "a", "history": [["q1", "a1"]], "group": groups[1]}
    tiny.save_rows(tmp_path / "a.jsonl", [first, second, first | {"output": "other"}])
    found = check("a.jsonl", "--json")
    assert found["lengths"]["earlier_turns"] == {"min": 0, "median": 0, "max": 4}
    learnt, *parted = found["notes"]
    assert learnt == "1 responses in earlier turns are learnt too."
    assert [note[:35] for note in parted] == ["1 of the rows continue another row,"] * is_parted


def test_the_share_of_rows_that_a_model_would_truncate(check, tmp_path, model):
    rows = [{"prompt": "q", "completion": "a" * length, "lang": "EN"} for length in (1, 2, 10, 11)]
    tiny.save_rows(tmp_path / "a.jsonl", rows)
    found = check("a.jsonl", f"--model={model}", "--max-tokens=20", "--json")
    assert found["lengths"]["tokens"] == {"min": 11, "median": 12, "max": 20}  # the template has 9
    assert (found["truncated"], found["languages"]) == (0.25, {"en": 4})


def test_every_bad_row_is_listed_and_none_can_steer_the_terminal(check, tmp_path):
    rows = [{"instruction": "a"}, {"instruction": "a", "output": "b", "lang": "\x1b[2J"}, {}]
    tiny.save_rows(tmp_path / "a.jsonl", rows)
    output = check("a.jsonl", status=2)
    assert "1 usable" in output
    assert "line 1: there is no column 'output'" in output
    assert "line 3: there is no column 'instruction'" in output
    assert "\x1b" not in output


def test_a_fault_of_all_rows_is_one_error_that_names_every_column(check, tmp_path):
    (tmp_path / "a.csv").write_text("Note text,Category\n" + "a,b\n" * 30)
    output = check("a.csv", "--task=text-classification", status=2)
    assert output.count("there is no column") == 1
    assert "no column 'text' or 'label', only 'Note text', 'Category'" in output
    assert "29 more rows" in output
    assert "skip" not in output


def test_the_options_for_encodings_and_bad_rows(check, tmp_path):
    (tmp_path / "a.csv").write_text("instruction,output\nč,a\nb,\nc,\n", "cp1250")
    assert "--encoding" in check("a.csv", status=2)
    assert "there is no encoding 'czech'" in check("a.csv", "--encoding=czech", status=2)
    assert "--skip-bad-rows" in check("a.csv", "--encoding=cp1250", status=2)
    found = check("a.csv", "--encoding=cp1250", "--skip-bad-rows", "--json")
    assert (found["rows"], found["bad_rows"], found["sample"][0]["instruction"]) == (1, 2, "č")
    (note,) = found["notes"]
    assert "line 3: 'output' is empty" in note


def test_a_folders_splits_and_sites(check, tmp_path):
    for name in ("a_train", "b_train", "a_test"):
        (tmp_path / f"{name}.csv").write_text(f"instruction,output\n{name},a\n")
    found = check(".", "--json")
    assert (found["splits"], found["sites"]) == ({"train": 2, "test": 1}, {"a": 2, "b": 1})


def test_an_image_folder(check, images):
    found = check("images", "--task=image-classification", "--json")
    assert found["labels"] == {"cat": 1, "dog": 1}
    assert found["lengths"]["width"] == {"min": 4, "median": 4, "max": 9}
    assert found["sample"][1]["image"].startswith("9 x 3 pixels")


def test_the_doctor_finds_the_task_that_the_data_suits(tmp_path, images):
    def findings(path, **settings):
        site = SimpleNamespace(allow=SimpleNamespace(tasks=[]))
        return [(f.verdict, f.text) for f in doctor._data("d", data_set(path, **settings), site)]

    (tmp_path / "a.csv").write_text(NOTES)
    verdict, text = findings(tmp_path / "a.csv", columns={"text": "note", "output": "x"})[0]
    assert verdict == "ok"
    assert "3 rows for text-generation or text-classification (Skin; lung)" in text
    ((verdict, text),) = findings(tmp_path / "a.csv", columns={"text": "note", "groups": "x"})
    assert verdict == "failed"
    assert "no column 'groups'. Did you mean group?" in text
    assert "there is no column 'text'" in findings(tmp_path / "a.csv")[0][1]
    assert findings(images) == [
        ("ok", "d: 2 rows for image-classification or vision-language (cat; dog).")
    ]
    (images / "loose.png").touch()
    assert "loose.png has no label" in findings(images)[0][1]


def test_sites_are_not_told_how_a_simulation_maps_its_columns(recipe):
    assert "secret" not in recipe("data.columns.output=secret").for_sites().model_dump_json()
