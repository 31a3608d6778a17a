"""Simulations on each form of data, stopped in mid-round."""

import pytest

import fedloom_api
from tests.released.support import assert_holds, assert_same_metrics, fedloom

SOURCES = [
    *("workbook", "csv", "test-file", "files-by-site", "conversations", "languages"),
    *("image-folder", "parquet", "levels"),
]


@pytest.mark.parametrize("name", SOURCES)
def test_the_job_resumes_on_the_rows_and_splits_that_it_began_with(released, name):
    twin = released("sources")[name]
    fedloom("simulate", f"{name}.toml", "--out", name, "--resume")

    result = fedloom_api.load_result(name)
    assert_holds(result.summary["sites"], twin["sites"])
    assert_same_metrics(result.metrics, twin["metrics"])
