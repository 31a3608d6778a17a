import csv
import errno
import json
import shutil
from unittest import mock

import pytest

from client_app.gate.gate import Gate
from fedloom_api.studies.folder import StudyFolder
from fedloom_api.studies.results import as_csv
from fedloom_cli.main import main
from tests.support import tiny
from tests.support.in_process import Outputs, run_job
from tests.support.markers import MARKER, files_with_rows
from tests.support.pages import Page
from tests.support.studies import run_study, save_study, summary_of

SHORT = {"method.rounds": 1, "train.steps": 1, "partition.sites": 2, "eval.test_rows": 6}


@pytest.fixture
def study(tmp_path, recipe_file):
    def save(*methods, settings=None, **content):
        content |= {"methods": list(methods), "set": SHORT | (settings or {})}
        return save_study(tmp_path / "study.toml", recipe_file, **content)

    return save


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def results(out):
    with (out / "results.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_an_interrupted_cell_resumes_and_equals_a_simulation(study, out, recipe, tmp_path):
    path = study("fedavg", settings={"method.rounds": 3, "seed": 4})
    answer, asked = Gate.answer, []

    def press_ctrl_c_once(gate, content):
        asked.append(content)
        if len(asked) == 6:
            raise KeyboardInterrupt
        return answer(gate, content)

    with mock.patch.object(Gate, "answer", press_ctrl_c_once):
        assert run_study(path, out)[0] == 130
        assert summary_of(out)["status"] == "interrupted"
        assert run_study(path, out)[0] == 0
    assert len(asked) == 2 * 6 + 2  # only the broken round is asked for again

    cell = Outputs(out / "cells" / "default" / "fedavg" / "0")
    same = [f"{key}={value}" for key, value in SHORT.items()]
    job = run_job(recipe(*same, "method.name=fedavg", "method.rounds=3", "seed=4"), tmp_path / "s")
    assert cell.outcome() == job.outcome()
    assert {row["site"]: float(row["loss"]) for row in results(out)} == {
        name: site["after"]["loss"] for name, site in job.summary["sites"].items()
    }
    assert not list(cell.path.glob("sites/**/*.parquet"))


def test_a_study_grows_goes_past_a_failure_and_refuses_a_change(study, out, capsys):
    assert run_study(study("fedavg"), out) == (0, [("fedavg", 0)])
    wild = {"wild": {"method.name": "fedavg", "train.learning_rate": 1e30}}
    path = study("fedavg", "wild", set_for=wild)
    assert run_study(path, out, "--replicates=2") == (1, [("wild", 0), ("fedavg", 1), ("wild", 1)])
    cells = summary_of(out)["cells"]
    assert [cell["status"] for cell in cells] == ["completed", "failed"] * 2
    assert "no longer finite" in cells[1]["error"]
    assert not set(cells[0]["hashes"].values()) & set(cells[2]["hashes"].values())
    [entry, _] = summary_of(out)["methods"]
    losses = [float(row["loss"]) for row in results(out)]
    assert entry["scores"]["loss"]["mean"] == pytest.approx(sum(losses) / 4)
    assert main(["verdict", str(out), "--gate=100", "--judge=fedavg"]) == 1
    assert main(["verdict", str(out), "--gate=100", "--judge=fedavg", "--baseline=start"]) == 0

    capsys.readouterr()
    assert run_study(path, out, "--set=train.steps=2") == (2, [])
    assert "train.steps: was 1, is now 2" in capsys.readouterr().err
    for key, value in (("federation.participation", 0.5), ("federation.wire", "bfloat16")):
        assert run_study(study("fedavg"), out, f"--set={key}={value}") == (2, [])
        assert f"{key}: was" in capsys.readouterr().err
    free = ("simulation.workers=1", "simulation.gradient_checkpointing=true", "federation.quorum=1")
    assert run_study(study("fedavg"), out, *(f"--set={setting}" for setting in free)) == (0, [])


@pytest.mark.parametrize("fault", ["at a site", "in the file"])
def test_a_study_shows_an_error_and_keeps_no_row(study, out, tmp_path, capsys, fault):
    rows = [row | {"input": f"{MARKER} {row['input']}"} for row in tiny.rows(20)]
    rows[7]["lang"] += f" {MARKER}" * 20 * (fault == "in the file")  # too long for a site
    settings = {"data.path": str(tiny.save_rows(tmp_path / "rows.jsonl", rows))}
    path = study("fedavg", settings=settings | {"partition.column": "lang"})
    with mock.patch("client_app.site.train", side_effect=ValueError(rows[0])):
        assert run_study(path, out)[0] == 1
    assert MARKER.lower() in "".join(capsys.readouterr()).lower()
    assert summary_of(out)["cells"][0]["error"]
    assert files_with_rows(out) == []


def test_a_study_recovers_from_a_full_disk_and_a_damaged_summary(study, out, capsys):
    path, summary = study("fedavg"), out / "cells" / "default" / "fedavg" / "0" / "summary.json"
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch.object(StudyFolder, "write_summary", side_effect=[None, full, full]):
        assert run_study(path, out) == (1, [("fedavg", 0)])
    assert "make room, and run the same command again" in capsys.readouterr().err
    assert run_study(path, out) == (0, [])

    whole = results(out)
    summary.write_text(summary.read_text()[:100])
    with mock.patch.object(Gate, "answer", side_effect=AssertionError("nothing is left to ask")):
        assert run_study(path, out) == (0, [("fedavg", 0)])
    assert results(out) == whole


@pytest.mark.parametrize("what", ["partition", "private partition", "starting weights"])
def test_a_mismatched_hash_is_refused_before_training(study, out, tmp_path, what):
    rows = tiny.save_rows(tmp_path / "rows.jsonl", tiny.rows(20))
    settings = {"data.path": str(rows)} | ({"privacy.epsilon": 8} if "private" in what else {})
    # The first method only has to begin.
    with mock.patch.object(Gate, "answer", side_effect=KeyboardInterrupt):
        run_study(study("fedavg", settings=settings), out)
        if what == "starting weights":
            settings["lora.rank"] = 2
        else:
            tiny.save_rows(rows, tiny.rows(21))
        assert run_study(study("local", settings=settings), out)[0] == 1
    error = summary_of(out)["cells"][0]["error"]
    assert f"not have the same {what.removeprefix('private ')} as fedavg" in error


def test_a_private_study_shows_no_hash_of_its_rows(study, out):
    assert run_study(study("fedavg", settings={"privacy.epsilon": 8}), out)[0] == 0
    [record] = out.glob("cells/*/*/*/checkpoints/cell.json")
    secret = json.loads(record.read_text())["partition_hash"].encode()
    holders = [file for file in out.rglob("*") if file.is_file() and secret in file.read_bytes()]
    assert {file.parent.name for file in holders} == {"checkpoints"}
    [cell] = summary_of(out)["cells"]
    assert cell["heterogeneity"] is None
    assert 0 < cell["epsilon"] <= 8


def test_a_foreign_or_busy_folder_is_refused(study, out, tmp_path, capsys):
    assert run_study(study("fedavg"), tmp_path) == (2, [])
    with StudyFolder(out).claimed():
        assert run_study(study("fedavg"), out) == (2, [])
    errors = capsys.readouterr().err
    assert "holds no study" in errors
    assert "Another process" in errors


@pytest.mark.parametrize("separator", ",;")
def test_no_cell_is_a_formula_whichever_separator_a_spreadsheet_expects(separator):
    names = ["=1+1", " @A1", "a;=1+1;", 'a;"+1', "a,=1+1", "\t-1", "＝1"]
    lines = as_csv(["gain", "site"], [{"gain": 1, "site": name} for name in names]).splitlines()
    cells = [cell for row in csv.reader(lines, delimiter=separator) for cell in row]
    assert not [cell for cell in cells if cell.strip().startswith(tuple("=+-@＝"))]
    assert as_csv([], [{"site": "a-b; c", "gain": -0.5}]) == "site,gain\r\na-b; c,-0.5\r\n"


def test_names_stay_text_in_the_report_and_the_csv(study, out, tmp_path):
    wards = {"de": "<script>alert(1)</script>", "en": "=1+1", "es": "../$x^$"}
    rows = [row | {"ward": wards[row["lang"]]} for row in tiny.rows(20)]
    settings = {"data.path": str(tiny.save_rows(tmp_path / "rows.jsonl", rows))}
    variant = "@<b>/.."
    path = study(
        "local",
        variant,
        settings=settings,
        set_for={variant: {"method.name": "fedavg"}},
        partitions={"-p": {"kind": "column", "column": "ward"}},
    )
    assert run_study(path, out, report=True)[0] == 0
    assert {row["site"] for row in results(out)} == {wards["de"], "'=1+1", wards["es"]}
    assert {(row["method"], row["partition"]) for row in results(out)} == {
        ("local", "'-p"),
        (f"'{variant}", "'-p"),
    }
    page = Page(out)
    assert not {"script", "b"} & page.tags
    assert {*wards.values(), variant} <= set(page.texts) & page.plot_texts()
    assert all(link.startswith("data:image/svg+xml") for link in page.links)
    assert any("too few replicates to conclude" in text for text in page.texts)

    # What is safe to share is enough for a verdict.
    for secret in [*out.glob("cells/*/*/*/sites"), *out.glob("cells/*/*/*/checkpoints")]:
        shutil.rmtree(secret)
    assert main(["verdict", str(out)]) == 0
