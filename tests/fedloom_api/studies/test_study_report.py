"""A study's report as its readers get it, from rows whose every name is markup or a formula."""

import pytest

from fedloom_api.studies.report.page import _headline
from tests.support import browser, labelled, tiny
from tests.support.pages import Page
from tests.support.studies import run_study, save_study

LABELS = {"cat": "<img src=x.png>", "dog": "=SUM(A1)&amp;", "owl": "bell\a</text>"}
SITES = ["<script>f()</script>", '"><h1>@A1']
SUBGROUPS = ["<b>f</b>", "+1<!--"]


@pytest.fixture(scope="module")
def out(tmp_path_factory, recipe_file):
    folder = tmp_path_factory.mktemp("study")
    rows = [
        row | {"label": LABELS[row["label"]], "site": SITES[n % 2], "sex": SUBGROUPS[n // 2 % 2]}
        for n, row in enumerate(labelled.points(count=100))
    ]
    settings = {
        "task": {"kind": f"{labelled.OWN_TASK}:Points", "model": "none"},
        "data.path": str(tiny.save_rows(folder / "rows.jsonl", rows)),
        "partition": {"kind": "column", "column": "site"},
        "method.rounds": 1,
        "eval.subgroup": "sex",
    }
    path = save_study(folder / "study.toml", recipe_file, methods=["local", "fedavg"], set=settings)
    assert run_study(path, folder / "out", report=True)[0] == 0
    return folder / "out"


def test_labels_and_subgroups_stay_text(out):
    page = Page(out)
    assert not {"script", "b"} & page.tags
    assert all(link.startswith("data:image/svg+xml") for link in page.links)
    assert {f"sex {name}" for name in SUBGROUPS} <= set(page.texts) & page.plot_texts()
    assert {label.replace("\a", "\ufffd") for label in LABELS.values()} <= page.plot_texts()


@pytest.mark.thorough
def test_in_a_browser_without_a_network(out, tmp_path):
    page = browser.shown(out / "report.html", tmp_path)
    assert (page.complaints, page.fetched, page.overflow) == ([], [], 0)
    assert len(page.image_widths) == 13  # with the folded ones of the loss and seven other scores
    assert min(page.image_widths) > 0
    assert not {"script", "b"} & set(page.tags)
    assert all(name in page.text for name in (*SITES, *SUBGROUPS))
    assert page.headings == [
        "There are too few replicates to conclude anything. This study needs 6.",
        "Verdict",
        "Is each site better off than training alone?",
        "The average against the worst served",
        "Every site's accuracy",
        "Who holds what",
        "Learning curves",
        "Cost and privacy",
    ]


@pytest.mark.thorough
def test_the_browser_would_notice_a_missing_file_and_a_script(out, tmp_path):
    spoilt = (out / "report.html").read_text() + "<img src=x.png><script>f()</script>"
    (tmp_path / "spoilt.html").write_text(spoilt)
    page = browser.shown(tmp_path / "spoilt.html", tmp_path)
    assert (len(page.complaints), page.image_widths[-1], page.tags[-1]) == (2, 0, "script")


@pytest.mark.parametrize("elsewhere", ["unclear", "fails"])
def test_the_headline_does_not_hide_that_its_winner_fails_elsewhere(elsewhere):
    compared = [{"method": "ditto", "verdict": verdict} for verdict in ("helps", elsewhere)]
    study = {"status": "completed", "baseline": "fedavg", "partitions": {"a": None, "b": None}}
    headline = _headline(study | {"comparisons": compared, "cells": [{"status": "completed"}]})
    assert headline.startswith("On 1 of 2 partitions, ditto serves the worst-off sites better")
    assert ("But ditto fails" in headline) == (elsewhere == "fails")
