"""Simulations on each form of data and with each kind of method, stopped in mid-round."""

from pathlib import Path

import pytest

import fedloom_api
from tests.released.support import assert_holds, assert_same_metrics, cases, fedloom

SOURCES = [
    *("workbook", "csv", "test-file", "files-by-site", "conversations", "languages"),
    *("image-folder", "parquet", "levels"),
]
METHODS = ["scaffold", "ditto", "fedper", "fedyogi", "fesem", "fedcam", "own-method"]
REREAD = ["code-page", "missing-values", "id-spellings", "named-splits", "reasoning"]


@pytest.mark.parametrize("name", cases(SOURCES, in_ci=["workbook", "conversations"]))
def test_the_job_resumes_on_the_rows_and_splits_that_it_began_with(released, name):
    twin = released("sources")[name]
    fedloom("simulate", f"{name}.toml", "--out", name, "--resume")

    result = fedloom_api.load_result(name)
    assert_holds(result.summary["sites"], twin["sites"])
    assert_same_metrics(result.metrics, twin["metrics"])


@pytest.mark.parametrize("name", cases(METHODS, in_ci=["own-method"]))
def test_a_method_resumes_from_its_released_state(released, monkeypatch, tmp_path, name):
    twin = released("methods")[name]
    monkeypatch.syspath_prepend(tmp_path / "installed")
    fedloom("simulate", f"{name}.toml", "--out", name, "--resume")
    assert_same_metrics(fedloom_api.load_result(name).metrics, twin["metrics"])


@pytest.mark.parametrize("name", cases(REREAD, in_ci=["id-spellings"]))
def test_a_job_resumes_on_a_file_that_is_now_read_in_another_way(released, name):
    twin = released("reread_sources")[name]
    encoding = ["--set", "data.encoding=cp1252"] if name == "code-page" else []
    fedloom("simulate", f"{name}.toml", "--out", name, "--resume", *encoding)
    assert_same_metrics(fedloom_api.load_result(name).metrics, twin["metrics"])
    assert not list(Path(name, "sites").rglob("*.parquet"))


@pytest.mark.thorough
def test_a_job_that_began_with_two_spellings_of_each_label_ends_with_one(released):
    """Its later rounds differ from its twin's on purpose, but not its rows or steps."""
    twin = released("reread_sources")["label-spellings"]
    fedloom("simulate", "label-spellings.toml", "--out", "label-spellings", "--resume")

    result = fedloom_api.load_result("label-spellings")
    for site, then in twin["sites"].items():
        assert_holds(
            result.summary["sites"][site], {k: then[k] for k in ("rows", "steps", "before")}
        )
    [row] = result.predictor().predict(["ab ba cc"])
    assert sorted(map(str.lower, row["probabilities"])) == ["cat", "dog", "owl"]
