"""Studies that stopped inside a cell. The other methods of its replicate are done or not begun, and
all must share one partition."""

import csv
import json
from contextlib import suppress
from pathlib import Path

import pytest

from tests.released.support import assert_holds, fedloom, ledger, read_json, study


def table(text):
    def cell(value):
        with suppress(ValueError):
            return float(value)
        return value

    return [{name: cell(row[name]) for name in row} for row in csv.DictReader(text.splitlines())]


def scores(verdicts):
    return [
        [
            finding["subject"],
            {name: one and one["value"] for name, one in finding["scores"].items()},
        ]
        for verdict in verdicts["verdicts"]
        for finding in verdict["findings"]
    ]


def test_a_stopped_study_gets_its_verdict(released):
    stopped = released("plain_study")["stopped"]
    now = json.loads(fedloom("verdict", "study", "--json"))
    assert_holds(scores(now), scores(stopped["verdict"]))


@pytest.mark.thorough
def test_a_stopped_study_gets_its_report(released):
    released("plain_study")
    fedloom("report", "study")
    page = Path("study/report.html").read_text(encoding="utf-8")
    assert all(name in page for name in ("local", "fedavg", "fedprox", "even", "skewed"))


def test_a_study_runs_only_its_open_cells_and_equals_its_unbroken_twin(released):
    twin = released("plain_study")["twin"]
    assert study() == [("fedavg", 1), ("fedprox", 1)]

    assert_holds(table(Path("study/results.csv").read_text()), table(twin["results"]))
    summary = read_json("study/summary.json")
    for key in ("status", "methods", "partitions"):
        assert_holds(summary[key], twin["summary"][key], key)
    for now, then in zip(summary["cells"], twin["summary"]["cells"], strict=True):
        assert_holds(now, {key: then[key] for key in ("folder", "hashes", "cost", "scores")})
    for now, then in zip(summary["comparisons"], twin["summary"]["comparisons"], strict=True):
        for score, statistics in then["scores"].items():
            gains = {name: {"gain": one["gain"]} for name, one in statistics.items()}
            assert_holds(now["scores"][score], gains, score)


def test_a_private_study_ends_on_one_partition_with_no_second_charge(released):
    twin = released("private_study")["twin"]
    assert study() == [("fedavg", 0), ("fedprox", 0)]

    keys = ("method", "site", "steps", "epsilon")
    then = [{key: row[key] for key in keys} for row in table(twin["results"])]
    assert_holds(table(Path("study/results.csv").read_text()), then, tolerance=1e-3)
    sites = sorted(Path("study/cells/even").glob("*/0/sites/site-*"))
    assert len(sites) == 6
    assert {event["unit"] for site in sites for event in ledger(site)["events"]} == {None}
