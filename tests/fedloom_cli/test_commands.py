import io
import json
import subprocess
import sys
import zipfile

import pytest
from flwr.cli.build import build_fab_from_disk
from flwr.cli.config_utils import load_and_validate

from fedloom.recipe.loading import load_recipe
from fedloom_cli.main import main
from tests.support import reference, tiny
from tests.support.in_process import run_job

ROW = {"instruction": "de?", "input": "7"}


def fedloom(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def jobs(recipe, tmp_path_factory):
    root = tmp_path_factory.mktemp("jobs")
    for method in ("ldes", "local"):
        run_job(recipe(f"method.name={method}"), root / method, report=True)
    return root


def test_help_and_recipe_validation_import_no_torch(tmp_path):
    for arguments, status in ((["--help"], 0), (["simulate", "multilingual", "--set=x=1"], 2)):
        command = [sys.executable, "-X", "importtime", "-m", "fedloom_cli", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
        assert result.returncode == status
        assert "fedloom_cli.main" in imported
        assert not imported & {"torch", "flwr", "transformers"}


def test_init_writes_the_commented_recipe_once(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert fedloom("init", "multilingual") == 0
    assert load_recipe("multilingual.toml") == load_recipe("multilingual")
    assert (tmp_path / "multilingual.toml").read_text().startswith("# ")
    (tmp_path / "multilingual.toml").write_text("edited")
    assert fedloom("init", "multilingual") == 2
    assert "already exists" in capsys.readouterr().err
    assert (tmp_path / "multilingual.toml").read_text() == "edited"


def test_init_writes_a_flower_app_whose_bundle_holds_no_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "patients.jsonl").write_text("private")
    assert fedloom("init", "femam", "--flower") == 0
    config, _ = load_and_validate(tmp_path / "pyproject.toml")
    assert load_recipe(config["tool"]["flwr"]["app"]["config"]["recipe"]) == load_recipe("femam")
    packed = zipfile.ZipFile(io.BytesIO(build_fab_from_disk(tmp_path))).namelist()
    assert set(packed) == {"pyproject.toml", ".info/CONTENT"}
    assert fedloom("init", "sdfed", "--flower") == 2
    assert not (tmp_path / "sdfed.toml").exists()


@pytest.mark.parametrize(
    ("job", "options", "adapter"),
    [
        ("ldes", [], "adapter"),
        ("ldes", ["--base"], None),
        ("local", ["--site", "site-2"], "adapter/site-2"),
    ],
)
def test_predict_answers_as_stock_peft_does(jobs, model, capsys, job, options, adapter):
    assert fedloom("predict", jobs / job, *options, "de?", "--input=7", "--max-new-tokens=9") == 0
    stock = reference.load(model, adapter and jobs / job / adapter)
    assert capsys.readouterr().out == reference.respond(*stock, ROW, 9) + "\n"


def test_predict_answers_a_file_in_order(jobs, model, tmp_path, capsys):
    rows = [ROW, {"instruction": "a longer question"}]
    path = tiny.save_rows(tmp_path / "ask.jsonl", rows)
    assert fedloom("predict", jobs / "ldes", "--file", path, "--max-new-tokens=5") == 0
    lines = capsys.readouterr().out.split("\n")[:-1]
    stock = reference.load(model, jobs / "ldes" / "adapter")
    expected = [reference.respond(*stock, row, 5) for row in rows]
    assert [json.loads(line)["prediction"] for line in lines] == expected


def test_report_rebuilds_the_page(jobs):
    page = jobs / "ldes" / "report.html"
    written = page.read_bytes()
    page.unlink()
    assert fedloom("report", jobs / "ldes") == 0
    assert page.read_bytes() == written


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("simulate multilingal", "Did you mean multilingual?"),
        ("simulate multilingual --set train.step=1", "Did you mean train.steps?"),
        ("simulate multilingual --resume", "--resume needs --out"),
        ("simulate multilingual --out ldes", "already holds a job"),
        ("init nothing", "Choose from: demo, entities"),
        ("report .", "is not a job's output folder"),
        ("predict . hello", "is not a job's output folder"),
        ("predict ldes", "Give either an instruction"),
        ("predict local hello", "Add --site, one of: site-0, site-1, site-2"),
        ("predict ldes hello --site site-7", "no adapter for the site 'site-7'"),
        ("export ldes --out new --dtype float16", "need --merged"),
        ("export ldes --out new --job job-1", "--job is for a site's folder"),
        ("export ldes --out ldes/adapter/copy", "within the predictor's own folder"),
        ("predict ldes --file none.jsonl", "There is no data file"),
    ],
)
def test_bad_input_exits_with_2_and_no_traceback(jobs, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(jobs)
    assert fedloom(*arguments.split()) == 2
    error = capsys.readouterr().err
    assert message in error
    assert "Traceback" not in error
    assert fedloom(*arguments.split(), "--debug") == 2
    assert "Traceback" in capsys.readouterr().err
