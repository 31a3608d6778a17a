"""Scores of one's own, from a site's rows to the verdict."""

import pytest
from sklearn import metrics
from sklearn.preprocessing import normalize

import fedloom_api
from fedloom.errors import InputError, JobError
from tests.support import labelled, tiny
from tests.support.extensions import BRIER, EXAMPLES
from tests.support.fleet import FleetGrid, run_federated
from tests.support.hospital import Hospital
from tests.support.in_process import run_job
from tests.support.kits import LANGUAGES
from tests.support.pages import Page
from tests.support.studies import run_study, save_study, summary_of

ROWS = labelled.points(2, 150)
LEARNING = ("method.rounds=3", "train.learning_rate=0.5", "data.test_share=0.4")
SCORES = """
from fedloom_api.extensions import Histogram, Mean, Ratio

def found(chances, label):
    return label == "cat" and chances["cat"] > 0.5, label == "cat"

RECALL = Ratio(name="recall", better="higher", percent=True, of=found)
AUROC = Histogram(
    name="auroc", better="higher", bound=1, bins=5000, of=lambda p, y: (p["cat"], y == "cat")
)
UNBOUNDED = Mean(name="odd", better="lower", of=lambda p, y: 0)
TAKEN = Mean(name="accuracy", better="lower", of=lambda p, y: 0)
NEGATIVE = Mean(name="odd", better="higher", bound=1, of=lambda p, y: p[y] - 1)
BROKEN = Mean(name="odd", better="lower", bound=1, of=lambda p, y: p["emu"])
"""


@pytest.fixture
def scores(tmp_path):
    (path := tmp_path / "mine.py").write_text(SCORES)
    return path


def test_scores_pool_over_sites_to_what_scikit_learn_finds_in_all_rows(recipes, scores, tmp_path):
    asked = f"eval.metrics={BRIER},{scores}:RECALL,{scores}:AUROC"
    job = run_job(recipes.on_points(ROWS, asked, *LEARNING), tmp_path / "job", report=True)
    rows = [row for site in job.summary["sites"] for row in job.rows(ROWS, site, "test")]
    inputs = [{"x": row["x"], "y": row["y"]} for row in rows]
    answers = fedloom_api.load_result(job.path).predictor().predict(inputs)
    chances = [[one["probabilities"][name] for name in labelled.TOPICS] for one in answers]
    labels = [row["label"] for row in rows]
    is_cat, as_cat = [label == "cat" for label in labels], [row[0] for row in chances]
    for name, expected in {
        "brier": metrics.brier_score_loss(labels, normalize(chances, norm="l1")),
        "recall": metrics.recall_score(is_cat, [chance > 0.5 for chance in as_cat]),
        "auroc": metrics.roc_auc_score(is_cat, as_cat),
    }.items():
        [verdict] = fedloom_api.judge(job.path, score=name).partitions
        assert verdict.overall.scores["job"].value == pytest.approx(expected, abs=1e-3)
    assert "Brier score by site" in Page(job.path).texts
    assert "averaged over rows. Lower is better." in "".join(Page(job.path).texts)


def test_the_gate_closes_on_the_job_whose_brier_score_is_higher(recipes, tmp_path):
    good, poor = (
        run_job(recipes.on_points(ROWS, f"eval.metrics={BRIER}", *LEARNING, rate), tmp_path / name)
        for name, rate in (("good", "seed=0"), ("poor", "train.learning_rate=0.001"))
    )
    for site, facts in good.summary["sites"].items():
        assert facts["after"]["brier"] < poor.summary["sites"][site]["after"]["brier"] - 0.1

    def breaches(baseline):
        asked = {"baseline": baseline, "score": "brier", "margin": 0.02}
        return fedloom_api.judge(good.path, poor.path, **asked).breaches

    assert breaches("poor") == []
    assert [line.partition(",")[0] for line in breaches("good")] == [
        f"poor: {site} is worse off than with good" for site in good.summary["sites"]
    ]


def test_in_a_study_the_worst_site_has_the_highest_brier_score(recipes, tmp_path):
    settings = [*recipes.overrides("image-classification"), f"eval.metrics={BRIER}"]
    options = [f"--set={one}" for one in (*settings, "method.rounds=1") if "method.name" not in one]
    study = save_study(tmp_path / "study.toml", recipes.file, methods=["fedavg", "local"])
    assert run_study(study, tmp_path / "out", *options)[0] == 0
    summary = summary_of(tmp_path / "out")
    base, other = (cell["scores"]["brier"] for cell in summary["cells"])
    assert base["worst"] > base["mean"]
    gained = summary["comparisons"][0]["scores"]["brier"]["mean"]["gain"]
    assert gained == pytest.approx(base["mean"] - other["mean"])


def test_under_privacy_the_score_is_noised_at_no_further_charge(recipes, tmp_path):
    settings = ("privacy={epsilon=8, sample_rate=0.2, statistics_share=0.5}", "method.rounds=1")
    rows = labelled.points(2, 600)
    plain, own = (
        run_job(recipes.on_points(rows, *settings, "data.test_share=0.5", more), tmp_path / name)
        for name, more in (("plain", "seed=0"), ("own", f"eval.metrics={BRIER}"))
    )
    for site, facts in own.summary["sites"].items():
        assert facts["privacy"] == plain.summary["sites"][site]["privacy"]
        assert 0 < facts["noise"]["before"]["brier"] < 0.05
        assert facts["before"]["brier"] == pytest.approx(2 / 3, abs=0.3)  # of an untrained head
    assert not any("errors" in record.get("scores", ()) for record in own.records)


def test_real_sites_give_the_score_once_they_list_it(recipes, kits, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    settings = (f"eval.metrics={BRIER}", "task.labels=cat,dog,owl", "method.rounds=1")
    recipe = recipes.on_points(ROWS, *settings).without_simulation()
    allow = {"methods": ["fedavg"], "models": [kits.model_name], "tasks": ["own_task:Points"]}
    for number, site in enumerate(LANGUAGES):
        kits.furnish(site, tiny.save_rows(kits.data / f"{site}.jsonl", ROWS[number::3]))
        kits.edit(site, allow=allow | {"min_rows": 1})
    with pytest.raises(JobError, match=r"its allow\.scores does not include"):
        run_federated(recipe, FleetGrid(kits), tmp_path / "refused")
    for site in LANGUAGES:
        kits.edit(site, allow=allow | {"min_rows": 1, "scores": ["own_score:BRIER"]})
    sites = run_federated(recipe, FleetGrid(kits), tmp_path / "job").summary["sites"].values()
    assert all(site["after"]["brier"] < site["before"]["brier"] for site in sites)


def test_a_site_imports_no_score_that_it_has_not_listed(recipe, model, tmp_path, monkeypatch):
    mark = tmp_path / "imported"
    (tmp_path / "marking.py").write_text(f"open({str(mark)!r}, 'w').close()\n{SCORES}")
    monkeypatch.syspath_prepend(tmp_path)
    site = Hospital(tmp_path, recipe, model)
    site.offer(scores=["marking:RECALL"])
    for asked in ("marking:AUROC", "marking:RECALL,marking:AUROC", f"{tmp_path}/marking.py:AUROC"):
        assert site.ask(f"eval.metrics={asked}", private=False).failure == "SCORE_REFUSED"
    assert not mark.exists()
    assert site.ask("eval.metrics=marking:RECALL", private=False).failure is None
    assert mark.exists()


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("found", "seed=0", "must be a Mean, Ratio or Histogram"),
        ("TAKEN", "seed=0", "cannot be named 'accuracy'"),
        ("UNBOUNDED", "privacy.epsilon=8", "needs a bound"),
        ("NEGATIVE", "privacy.epsilon=8", "negative on a made-up row"),
        ("BROKEN", "seed=0", "The score odd failed .* KeyError: 'emu'"),
    ],
)
def test_a_bad_score_gets_an_error_that_says_why(recipes, scores, tmp_path, name, setting, message):
    with pytest.raises((InputError, JobError), match=message):
        run_job(recipes.on_points(ROWS, f"eval.metrics={scores}:{name}", setting), tmp_path / "job")
    written = [file for file in (tmp_path / "job").rglob("*") if file.is_file()]
    assert not any(b"'emu'" in file.read_bytes() for file in written)  # it could have been a row's
