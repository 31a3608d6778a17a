"""AUROC, calibration and the like: against scikit-learn, at a site and over all sites."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.calibration import calibration_curve

import fedloom_api
from client_app.local.exact_scores import exact_scores
from client_app.privacy.noisy_sums import BoundedScores
from fedloom.errors import InputError
from fedloom.recipe import Recipe, TaskSettings
from fedloom.scores import LOSS
from fedloom.scores.by_label import Layout, brier
from fedloom.scores.clinical import COUNTS, clinical_scores
from fedloom.scores.job import JobScores
from server_app.outputs.estimates import estimate
from tasks.classification.targets import OneLabel, SeveralLabels
from tasks.data.labels import Labels
from tests.support import labelled, tiny
from tests.support.in_process import run_job

KINDS = st.sampled_from([(2, False), (3, False), (6, False), (2, True), (4, True)])


class Drawn:
    """A classifier's outputs for some rows, and the scores of a job with its labels."""

    def __init__(self, seed, rows, labels, several, skill=1.5, sharpness=1.0, coarse=False):
        chance = np.random.default_rng(seed)
        names = [f"label {n}" for n in range(labels)]
        task = TaskSettings(
            kind="text-classification", model="m", labels=names, multi_label=several
        )
        self.scores = JobScores([LOSS, *clinical_scores(task)])
        numbers = chance.integers(labels, size=rows)
        self.held = chance.random((rows, labels)) < 0.3 if several else np.eye(labels)[numbers] > 0
        logits = sharpness * (skill * self.held + chance.normal(size=self.held.shape) - 1)
        logits = torch.tensor(logits.round() if coarse else logits)  # with many ties
        targets = (SeveralLabels if several else OneLabel)(Labels(task), task)
        self.verdicts = targets.verdicts(logits, torch.tensor(self.held if several else numbers))
        self.verdicts = self.verdicts.numpy()
        self.chances = (logits.sigmoid() if several else logits.softmax(dim=1)).numpy()
        self.given = self.chances > 0.5 if several else np.eye(labels)[logits.argmax(dim=1)] > 0
        self.curves = [1] if labels == 2 and not several else range(labels)

    def reply(self, rows=slice(None), least=1):
        own = self.verdicts[rows]
        found = exact_scores(self.scores, {COUNTS: own}, range(len(own)), least)
        return found.model_dump(exclude_none=True)

    def mean(self, measure, values):
        both = [n for n in self.curves if 0 < self.held[:, n].sum() < len(self.held)]
        return np.mean([measure(self.held[:, n], values[:, n]) for n in both]) if both else None


def calibration_error(held, chances):
    shares, means = calibration_curve(held, chances, n_bins=10)
    sizes = np.bincount(np.linspace(0, 1, 11)[1:-1].searchsorted(chances))
    return np.average(abs(shares - means), weights=sizes[sizes > 0])


@given(st.integers(0, 999), st.integers(40, 90), KINDS, st.booleans())
def test_a_sites_scores_equal_scikit_learns(seed, rows, kind, coarse):
    one = Drawn(seed, rows, *kind, coarse=coarse)
    held = np.flatnonzero(one.held.any(axis=0))
    assert one.reply()["means"] == pytest.approx(
        {
            "auroc": one.mean(metrics.roc_auc_score, one.chances),
            "auprc": one.mean(metrics.average_precision_score, one.chances),
            "sensitivity": one.mean(metrics.recall_score, one.given),
            "specificity": one.mean(lambda y, x: metrics.recall_score(~y, ~x), one.given),
            "calibration_error": one.mean(calibration_error, one.chances),
            "macro_f1": metrics.f1_score(one.held, one.given, labels=held, average="macro"),
        },
        abs=1e-9,
    )
    labels, several = kind
    found = np.mean(brier(one.verdicts, one.scores["brier"].ceiling > 1))
    if several:
        assert found == pytest.approx(
            metrics.brier_score_loss(one.held.ravel(), one.chances.ravel())
        )
    else:
        numbers = one.held.argmax(axis=1)
        expected = metrics.brier_score_loss(numbers, one.chances, labels=range(labels))
        assert found == pytest.approx(expected)


@given(st.integers(0, 999), st.integers(80, 400), KINDS, st.sampled_from([0.2, 1, 4]))
def test_pooled_scores_are_those_of_all_rows_together(seed, rows, kind, sharpness):
    one = Drawn(seed, rows, *kind, sharpness=sharpness)
    parts = [one.reply(slice(*ends)) for ends in [(0, 3), (3, 30), (30, None)]]
    for name, exact in one.reply()["means"].items():
        pooled = estimate(parts, one.scores[name])
        assert pooled.value == pytest.approx(exact, abs=0.002 if name == "auroc" else 0.02)
        assert 0 <= pooled.interval[0] <= pooled.value <= pooled.interval[1] <= 1


def test_a_site_that_lacks_a_label_adds_to_the_pooled_score_and_has_none_itself():
    one = Drawn(0, 200, 2, False)
    healthy, ill = (one.reply(one.held[:, n]) for n in (0, 1))
    assert healthy["means"].keys() == {"specificity", "calibration_error", "macro_f1"}
    assert estimate([healthy], one.scores["auroc"]) is None
    exact = metrics.roc_auc_score(one.held[:, 1], one.chances[:, 1])
    assert estimate([healthy, ill], one.scores["auroc"]).value == pytest.approx(exact, abs=1e-3)


@pytest.mark.parametrize("kind", [(2, False), (4, False), (3, True)])
@pytest.mark.parametrize("name", ["auroc", "auprc", "sensitivity", "calibration_error"])
def test_an_interval_holds_the_true_score_about_95_times_in_100(kind, name):
    whole = Drawn(0, 15_000, *kind)
    true, score = whole.reply()["means"][name], whole.scores[name]
    found = [estimate([whole.reply(slice(n, n + 150))], score) for n in range(0, 15_000, 150)]
    assert sum(one.interval[0] <= true <= one.interval[1] for one in found) >= 89
    spread = np.std([one.value for one in found])
    width = np.median([one.interval[1] - one.interval[0] for one in found])
    assert width < (25 if name == "calibration_error" else 7) * spread


@given(st.integers(0, 999), st.integers(10, 60), KINDS)
def test_under_a_floor_no_bin_rests_on_fewer_units(seed, units, kind):
    one = Drawn(seed, 2 * units, *kind)
    layout, rows = Layout.of(one.scores["auroc"]), np.repeat(one.verdicts[:units], 2, axis=0)
    cells = layout.count(rows, np.arange(2 * units) // 2, least=10)[4 * layout.labels :]
    bins = cells.reshape(len(layout.curves), 2, -1).sum(axis=1)
    assert bins[bins > 0].min() >= 18  # ten units of two rows; each end may part one
    assert (bins.sum(axis=1) == 2 * units).all()


@pytest.mark.parametrize("kind", [(2, False), (4, True)])
def test_under_a_floor_a_sites_auroc_is_exact_and_the_pooled_one_close(kind):
    for seed in range(10):
        one = Drawn(seed, 1200, *kind)
        ends = [(0, 100), (100, 300), (300, 600), (600, None)]
        parts, auroc = [one.reply(slice(*end), least=10) for end in ends], one.scores["auroc"]
        assert estimate(parts[:1], auroc).value == one.reply(slice(100))["means"]["auroc"]
        exact = one.reply()["means"]["auroc"]
        assert estimate(parts, auroc).value == pytest.approx(exact, abs=0.002)


@given(st.integers(0, 999), st.integers(1, 5), KINDS)
def test_a_unit_adds_no_more_than_the_bound_to_the_noisy_sum(seed, rows, kind):
    one = Drawn(seed, rows, *kind)
    bounded = BoundedScores(one.scores.listed)
    worst = {"loss": [99.0] * rows, "brier": [9.0] * rows, COUNTS: one.verdicts}
    norm = bounded.vector(worst, rows).norm().item()
    assert norm <= bounded.bound + 1e-9
    assert rows > 1 or norm == pytest.approx(bounded.bound)


def test_a_noised_auroc_has_an_interval_that_holds_it_or_is_withheld():
    one, chance = Drawn(0, 3000, 2, False), torch.Generator().manual_seed(0)
    bounded, auroc = BoundedScores(one.scores.listed), one.scores["auroc"]
    vectors = torch.stack([bounded.vector({COUNTS: row[None]}, 1) for row in one.verdicts])

    def noised(rows, noise=2.5):
        total = vectors[:rows].sum(dim=0)
        total = total + noise * bounded.bound * torch.randn(len(total), generator=chance)
        return estimate([bounded.scores(total, noise).model_dump(exclude_none=True)], auroc)

    exact, found = one.reply()["means"]["auroc"], [noised(3000) for _ in range(60)]
    assert sum(one.interval[0] <= exact <= one.interval[1] for one in found) >= 54
    assert max(one.interval[1] - one.interval[0] for one in found) < 0.1
    assert noised(40) is None


@pytest.mark.parametrize("kind", ["text-classification", "multi-label"])
def test_a_jobs_summary_has_the_scores_of_its_own_predictions(recipes, tmp_path, kind):
    source = labelled.coded_texts() if kind == "multi-label" else labelled.texts()
    job = run_job(recipes(kind, "data.test_share=0.5"), tmp_path, report=True)
    by_site = {site: job.rows(source, site, "test") for site in job.summary["sites"]}
    found = {site: job.summary["sites"][site]["after"] for site in by_site}
    by_site["all"], found["all"] = sum(by_site.values(), []), job.summary["pooled"]["after"]  # noqa: RUF017
    for site, rows in by_site.items():
        lines = fedloom_api.load_predictor(tmp_path).predict([row["text"] for row in rows])
        held = np.array([[label in row["label"] for label in labelled.TOPICS] for row in rows])
        chances = [list(line["probabilities"].values()) for line in lines]
        given = [[label in line["prediction"] for label in labelled.TOPICS] for line in lines]
        assert found[site]["auroc"] == pytest.approx(metrics.roc_auc_score(held, chances), abs=2e-3)
        for average in ("macro", "micro") if kind == "multi-label" else ("macro",):
            expected = metrics.f1_score(held, given, average=average)
            assert found[site][f"{average}_f1"] == pytest.approx(expected)
    low, high = job.summary["pooled"]["intervals"]["auroc"]
    assert low <= found["all"]["auroc"] <= high
    assert job.summary["pooled"]["before"].keys() == found["all"].keys()
    page = (tmp_path / "report.html").read_text()
    assert all(f'alt="Plot: {title}"' in page for title in ("ROC curves", "Calibration"))


def test_the_positive_label_decides_what_sensitivity_means(recipes, tmp_path):
    rows = [row for row in labelled.points(count=90) if row["label"] != "owl"]
    dog, cat = (
        run_job(recipes.on_points(rows, *more), tmp_path / str(len(more))).summary["pooled"][
            "after"
        ]
        for more in ([], ["task.positive=cat"])
    )
    assert (dog["sensitivity"], dog["specificity"]) == (cat["specificity"], cat["sensitivity"])
    assert dog["auroc"] == pytest.approx(cat["auroc"], abs=1e-3)
    with pytest.raises(InputError, match="there is no label 'cta'"):
        run_job(recipes.on_points(rows, "task.positive=cta"), tmp_path / "slip")


def test_a_weighted_label_counts_so_much_in_the_loss():
    task = TaskSettings(
        kind="text-classification", model="m", labels=["a", "b"], label_weights={"b": 3}
    )
    logits = torch.zeros(2, 2)
    single = OneLabel(Labels(task), task).loss(logits, torch.tensor([0, 1]))
    assert (single / math.log(2)).tolist() == pytest.approx([1, 3])
    several = SeveralLabels(Labels(task), task).loss(logits, torch.tensor([[1, 0], [0, 1]]))
    assert (several / math.log(2)).tolist() == pytest.approx([2, 4])


def test_all_of_a_classifiers_test_rows_are_scored(model, tmp_path):
    rows = tiny.save_rows(tmp_path / "rows.jsonl", labelled.points(sites=1, count=1500))
    recipe = Recipe.model_validate(
        {
            "task": {"kind": f"{labelled.OWN_TASK}:Points"},
            "data": {"path": str(rows), "test_share": 0.6},
            "partition": {"sites": 1},
            "method": {"rounds": 1},
        }
    )
    job = run_job(recipe, tmp_path / "out")
    assert job.records[-1]["scores"]["rows"] == job.summary["sites"]["site-0"]["rows"]["test"] > 512
