"""What a job says of itself: in its summary, its closing table, its report and as it runs."""

import json
import tomllib
from collections import Counter

import pytest
from pyarrow import parquet

from client_app.privacy import noisy_sums
from fedloom.messages import Report, Scores, Spend
from fedloom.scores import COMMONEST, TOP_SHARE
from fedloom.scores.clinical import CLINICAL
from server_app.outputs.folder import FORMAT, OutputFolder
from server_app.outputs.summary import summarise
from server_app.report.closing import closing_text
from server_app.report.page import write_report
from server_app.rounds.progress import Progress, plain_line
from tests.support import labelled, tiny
from tests.support.fleet import FleetGrid, run_federated
from tests.support.in_process import run_job
from tests.support.pages import Page
from tests.support.privacy import PRIVATE, ledger_of

SPEND = Spend(job_epsilon=1, delta=1e-5, public_splits=[], noise_multiplier=1, sample_rate=0.2)


def lopsided(count, is_telling):
    """Two thirds of the rows are cats. Unless it `is_telling`, the place says nothing of that."""
    rows = [r for n, r in enumerate(labelled.points(2, count)) if r["label"] == "cat" or n % 4 == 1]
    return rows if is_telling else [r | {"x": 1 + n / 1e6, "y": 0} for n, r in enumerate(rows)]


def said(path):
    """The first line of the closing text, which must be the report's and the summary's too."""
    output = OutputFolder(path)
    first = closing_text(output).split("\n")[1]
    write_report(output)
    assert first in Page(path).texts
    assert first == output.read_summary()["outcome"]["text"]
    return first


def test_a_classifier_that_gives_one_label_has_learnt_nothing(recipes, tmp_path):
    rows = lopsided(300, is_telling=False)
    job = run_job(recipes.on_points(rows, "method.rounds=6"), tmp_path)
    assert said(tmp_path).startswith("The classifier has learnt nothing: it gives all test rows")
    assert job.summary["outcome"]["has_learnt"] is False
    places = parquet.read_table(tmp_path / "partition.parquet").to_pylist()
    for site, facts in job.summary["sites"].items():
        own = [p["row"] for p in places if (p["site"], p["split"]) == (site, "test")]
        cats = Counter(rows[number]["label"] for number in own)["cat"] / len(own)
        assert facts["outcome"]["reference"]["value"] == pytest.approx(cats)
        assert facts["outcome"]["gain"]["value"] == pytest.approx(0)
        assert facts["after"].keys() == facts["before"].keys() == {"loss", "accuracy", *CLINICAL}


def test_a_classifier_that_has_learnt_is_told_so(recipes, tmp_path):
    settings = ("method.rounds=10", "data.test_share=0.4", "train.learning_rate=0.5")
    job = run_job(recipes.on_points(lopsided(400, is_telling=True), *settings), tmp_path)
    assert said(tmp_path).startswith("The classifier beats the commonest label.")
    assert job.summary["outcome"]["has_learnt"] is True


def test_a_good_classifier_at_sites_of_one_label_is_not_said_to_have_learnt_nothing(
    recipes, tmp_path
):
    rows = [row | {"ward": row["label"]} for row in labelled.points(2, 200)]
    settings = ("partition.kind=column", "partition.column=ward", "train.learning_rate=0.5")
    job = run_job(recipes.on_points(rows, "method.name=local", *settings), tmp_path)
    assert said(tmp_path).startswith("The classifier cannot be judged, since each site's test rows")
    assert job.summary["outcome"]["has_learnt"] is None


def test_a_private_site_picks_its_commonest_label_under_noise_and_at_no_further_charge(
    recipes, tmp_path, monkeypatch
):
    noises, real = [], noisy_sums.with_noise
    monkeypatch.setattr(
        noisy_sums, "with_noise", lambda v, noise: noises.append((len(v), noise)) or real(v, noise)
    )
    rows = lopsided(1500, is_telling=False)
    settings = (*PRIVATE[:-1], "privacy.epsilon=8", "data.test_share=0.4")
    job = run_job(recipes.on_points(rows, *settings), tmp_path)
    first, second = [e for e in ledger_of(tmp_path / "sites" / "site-0") if e.purpose == "score"]
    assert (first.steps, second.steps) == (1, 1)
    assert noises.count((3, first.noise_multiplier)) == 2  # a tally of three labels at each site
    low, high = job.summary["outcome"]["reference"]["interval"]
    assert 0.5 < low < high < 0.85
    assert job.summary["outcome"]["has_learnt"] is False
    assert not any(TOP_SHARE in r["scores"]["means"] for r in job.records if "scores" in r)


def test_a_private_job_with_a_few_test_rows_shows_no_figure(recipe, tmp_path):
    path = tiny.save_rows(tmp_path / "rows.jsonl", tiny.rows()[:30])
    job = run_job(recipe(*PRIVATE, f"data.path={path}"), tmp_path / "out")
    assert "not measurable" in said(job.path)
    assert "%" not in closing_text(OutputFolder(job.path))
    for facts in job.summary["sites"].values():
        assert facts["before"] == facts["after"] == {"loss": None}
        assert "all privacy noise" in facts["outcome"]["reason"]
    assert any("are all privacy noise" in warning for warning in job.summary["warnings"])


def test_a_real_site_that_withholds_its_scores_is_shown_without_any(recipe, kits, tmp_path):
    for site, floor in (("north", 1), ("south", 64), ("west", 64)):
        allow = tomllib.loads((kits.site(site) / "site.toml").read_text())["allow"]
        kits.edit(site, allow=allow | {"min_rows": floor})
    limits = ("train.batch_size=64", "train.steps=1", "eval={max_rows=64, test_rows=64}")
    settings = recipe("method.name=fedavg", "method.rounds=1", *limits)
    job = run_federated(settings, FleetGrid(kits), tmp_path / "out")
    said(job.path)
    north, *others = (site["outcome"] for site in job.summary["sites"].values())
    assert north["result"]["value"] == job.summary["outcome"]["result"]["value"]
    assert [(one["verdict"], one["result"]) for one in others] == [("no score", None)] * 2
    page = " ".join(Page(job.path).texts)
    assert "At south, west, there are too few test rows" in page
    assert "Too few training rows to take part: south, west." in page


@pytest.fixture
def planted(tmp_path):
    """Writes the folder of a job whose sites gave these replies before and after."""

    def write(recipe, replies, others=()):
        line = {"format": FORMAT, "state": "done", "round": 0}
        records = [line | other for other in others]
        for site, pair in replies.items():
            for stage, reply in zip(("before", "after"), pair, strict=True):
                records.append(line | {"site": site, "stage": stage} | reply)
        output, summary = OutputFolder(tmp_path), summarise(recipe, replies, records, "completed")
        output.write_recipe(recipe)
        output.write_partition({"sites": {}})
        output.write_metrics(records)
        output.write_summary(summary | {"job": "j"})
        return json.loads(json.dumps(summary)), " ".join(closing_text(output).split())

    return write


def loss(value, error=None, noise=None):
    spread = {"errors": {"loss": error}} if error else {"deviations": {"loss": noise}}
    return {"scores": {"rows": 100, "means": {"loss": value}} | spread}


def test_a_change_within_its_noise_is_not_measurable(planted, recipe, tmp_path):
    summary, text = planted(
        recipe(*PRIVATE),
        {
            "near": (loss(4, noise=0.3), loss(3.5, noise=0.3)),
            "far": (loss(4, noise=0.1), loss(3, noise=0.1)),
        },
    )
    near, far = (site["outcome"] for site in summary["sites"].values())
    assert (near["verdict"], near["gain"]["value"]) == ("not measurable", None)
    assert (far["verdict"], far["gain"]["value"]) == ("better", pytest.approx(1))
    assert "not measurable far" in text
    assert "-25.0%" in text
    assert said(tmp_path).startswith("Test loss fell from 4.00 (")
    assert "-12.5%" not in text + " ".join(Page(tmp_path).texts)
    assert "near" not in Page(tmp_path).plot_texts()


@pytest.mark.parametrize(
    ("after", "words"),
    [
        (3.9, "Test loss went from 4.000 to 3.900, which could be chance."),
        (3.0, "Test loss fell from 4.000 to 3.000. Of 1 site, 1 clearly gained"),
        (5.0, "The result is worse than the starting model. Test loss rose"),
    ],
)
def test_an_exact_change_is_held_to_its_error(planted, recipe, after, words):
    _, text = planted(recipe(), {"a": (loss(4, error=0.1), loss(after, error=0.1))})
    assert text.startswith(words)
    assert ("-2.5% (could be chance)" in text) == (after == 3.9)


def test_a_site_without_a_score_is_given_its_reason(planted, recipe, tmp_path):
    none = {"splits": {s: {"rows": n, "truncated": 0} for s, n in (("train", 9), ("test", 0))}}
    partly = {"splits": {"validation": {"rows": 12, "truncated": 0}}}
    summary, text = planted(
        recipe(),
        {
            "large": (loss(4, error=0.1), loss(3, error=0.1)),
            "empty": (none, none),
            "small": (partly, partly),
            "away": (loss(40, error=0.1), {"state": "late", "reason": "it was late"}),
        },
        [{"site": "small", "stage": "train", "state": "abstained", "counted": True, "round": 1}],
    )
    assert said(tmp_path).startswith("Test loss fell from 4.000 to 3.000.")
    for site, reason in (("empty", "no test rows"), ("small", "too few"), ("away", "not been")):
        outcome = summary["sites"][site]["outcome"]
        assert (outcome["verdict"], reason in outcome["reason"]) == ("no score", True)
        assert f"At {site}, {outcome['reason']}" in text
        assert f"At {site}, {outcome['reason']}" in " ".join(Page(tmp_path).texts)
    assert any(
        w.startswith("Too few training rows to take part: small") for w in summary["warnings"]
    )


@pytest.mark.parametrize(
    ("commonest", "words"),
    [
        (None, "Whether the classifier beats always giving each site's commonest label is not"),
        (0.7, "The classifier has learnt nothing that beats the commonest label."),
        (0.55, "The classifier has not been shown to have learnt anything"),
        (0.3, "The classifier beats the commonest label."),
    ],
)
def test_an_untrained_head_is_never_the_reference(planted, recipes, commonest, words):
    def reply(**means):
        return {"scores": {"rows": 100, "means": {"loss": 1} | means}}

    before = reply(accuracy=0.175, **({COMMONEST.name: commonest} if commonest else {}))
    _, text = planted(recipes("text-classification"), {"a": (before, reply(accuracy=0.6))})
    assert text.startswith(words)
    assert "175" not in text


@pytest.mark.parametrize(
    ("overrides", "size", "last", "is_remarked"),
    [
        (["method.name=fedavg"], 100, 2.3, True),
        (["method.name=fedavg"], 100, 2.01, False),
        (["method.name=ldes"], 100, 2.3, False),  # which goes back to its best round
        (["method.name=femam"], 100, 2.3, False),  # which deletes a level that does harm
        (PRIVATE, 100_000, 2.3, True),
        (PRIVATE, 1000, 2.3, False),
        (PRIVATE, 50, 9.0, False),
    ],
)
def test_a_rise_of_the_validation_loss_is_remarked_on(
    planted, recipe, overrides, size, last, is_remarked
):
    spend = {"privacy": SPEND.model_dump()} if overrides == PRIVATE else {}
    checks = [
        {"site": "a", "stage": "check", "round": n, "validation_loss": value, "train_rows": size}
        | spend
        for n, value in enumerate([3.0, 2.0, last])
    ]
    _, text = planted(recipe(*overrides), {"a": ({}, {})}, checks)
    assert ("Validation loss rose at 1 of 1 sites (a)" in text) == is_remarked


def test_a_rise_under_masks_names_no_site(planted, recipe):
    checks = [
        {"site": "(sum)", "stage": "check", "round": n, "validation_loss": value}
        for n, value in enumerate([3.0, 2.0, 2.5])
    ]
    _, text = planted(recipe("method.name=fedavg"), {"a": ({}, {})}, checks)
    assert "Validation loss rose over all sites:" in text


@pytest.mark.parametrize(("last", "is_remarked"), [(0.0013, False), (0.02, True)])
def test_a_loss_near_zero_may_waver(planted, recipe, last, is_remarked):
    checks = [
        {"site": "a", "stage": "check", "round": n, "validation_loss": value}
        for n, value in enumerate([0.157, 0.000004, last])
    ]
    _, text = planted(recipe("method.name=fedavg"), {"a": ({}, {})}, checks)
    assert ("Validation loss rose" in text) == is_remarked


def test_progress_shows_a_noised_loss_only_where_it_tells_something(recipe):
    events, settings = [], recipe(*PRIVATE)
    progress = Progress(events.append)
    for site, value, noise in (("a", 4, 0.1), ("a", 3.9, 0.1), ("a", 3, 0.1), ("b", 4, 3.0)):
        scores = Scores(rows=100, means={"loss": value}, deviations={"loss": noise})
        progress.reply(site, Report(scores=scores, privacy=SPEND), settings)
    for value in (1.0, 9.0):
        progress.reply("c", Report(validation_loss=value, train_rows=50, privacy=SPEND), settings)
    progress.reply("d", Report(validation_loss=1.5), recipe())
    assert [plain_line(event).strip() for event in events] == [
        "a: done, loss 4.00 (noised)",
        "a: done, loss change not measurable",
        "a: done, loss 3.00 (noised)",
        "b: done",
        "c: done",
        "c: done, loss change not measurable",
        "d: done, loss 1.500",
    ]
