"""An output folder holds no text, image or id of any row, at any moment."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from client_app import site as site_module
from client_app.local import simulated
from fedloom.errors import InputError, JobError
from fedloom.methods.catalog import METHODS
from fedloom.recipe.loading import load_recipe
from fedloom.recipe.task_kinds import TASKS
from server_app.federation.simulated import open_simulation
from server_app.outputs.folder import OutputFolder
from server_app.report.page import write_report
from tasks.synthesis.evaluation import Judge
from tests.support import tiny
from tests.support.in_process import MemoryGrid, Outputs, run_job, serve
from tests.support.markers import MARKER, files_with_rows, save_marked_rows

SHORT = ("method={rounds=3, levels=3, clusters=2}", "train.steps=1", "eval.test_rows=4")
PRIVATE = "privacy={epsilon=2, sample_rate=0.2}"
IN_CI = {
    ("ldes", "instruction", True),
    ("femam", "image-classification", False),
    ("sdfed", "vision-language", False),
    ("newton", "table", False),
    ("central", "text-classification", False),
}
JOBS = [
    pytest.param(*job, marks=[] if job in IN_CI else [pytest.mark.thorough])
    for name, method in METHODS.items()
    for kind, task in TASKS.items()
    for job in [(name, kind, False), (name, kind, True)]
    if method.needs in (None, *task.offers)
    and not (method.only_scores and (task.labelled or kind == "table"))  # it would need a model
    and not (job[2] and (method.why_not_private or (kind == "vision-language" and name != "sdfed")))
]


@pytest.fixture
def marked(recipes, tmp_path):
    def recipe(kind, *overrides):
        return recipes(kind, f"data.path={save_marked_rows(tmp_path, kind)}", *SHORT, *overrides)

    return recipe


def quote_a_row(*arguments, **keywords):
    try:
        raise KeyError(f"{MARKER} 17")
    except KeyError as error:
        raise ValueError(f"cannot use {MARKER} 17") from error


@pytest.mark.parametrize("kind", ["instruction", "image-classification"])
def test_the_search_finds_a_row_in_a_compressed_file_or_a_database(tmp_path, kind):
    save_marked_rows(tmp_path, kind)
    with closing(sqlite3.connect(tmp_path / "store.sqlite")) as store:
        store.execute(f"CREATE TABLE notes AS SELECT '{MARKER}'")
    assert files_with_rows(tmp_path) == ["marked.parquet", "store.sqlite"]


@pytest.mark.parametrize(("method", "kind", "private"), JOBS)
def test_no_file_holds_a_row_during_or_after_a_job(marked, tmp_path, method, kind, private):
    out, looked = tmp_path / "out", []

    def look_as_if_killed(asked, message):
        reply = serve(message)
        if asked.stage not in looked:
            looked.append(asked.stage)
            assert files_with_rows(out) == []
        return reply

    # No prompt can be private.
    head = ["train.head_rounds=2", "prompt.local_length=16"] * (private and method == "sdfed")
    head += ["task={model='logistic', ridge=0.1}"] * (method == "newton")
    recipe = marked(kind, f"method.name={method}", *[PRIVATE] * private, *head)
    report = method in ("fedavg", "fesem", "coop", "dp-vote")  # plots take longer than a job
    job = run_job(recipe, out, MemoryGrid(intercept=look_as_if_killed), report=report)
    assert job.summary["status"] == "completed"
    assert len(looked) > (method != "evaluate")
    assert files_with_rows(out) == []


@pytest.mark.parametrize("private", [False, True])
def test_a_sites_error_is_shown_and_not_kept(marked, tmp_path, monkeypatch, private):
    monkeypatch.setattr(site_module, "train", quote_a_row)
    out = tmp_path / "out"
    with pytest.raises(
        JobError, match=f"site-0: it raised an error .ValueError: cannot use {MARKER}"
    ):
        run_job(marked("image-classification", *[PRIVATE] * private), out)
    assert "site-0: it raised an error\n" in Outputs(out).summary["error"]
    log = (out / "sites" / "site-0" / "site.log").read_text()
    assert "in quote_a_row" in log
    assert "KeyError\nwhich caused\n" in log
    assert files_with_rows(out) == []


def test_the_error_of_a_site_that_is_left_out_is_shown_and_not_kept(marked, tmp_path, monkeypatch):
    def fail_at_one_site(asked, message):
        with monkeypatch.context() as patch:
            if asked.site == "site-1":
                patch.setattr(site_module, "train", quote_a_row)
            return serve(message)

    recipe = marked("image-classification", "federation.quorum=0.5")
    job = run_job(recipe, tmp_path / "out", MemoryGrid(intercept=fail_at_one_site))
    write_report(OutputFolder(job.path))
    assert any(MARKER in str(event) for event in job.events)
    assert job.states("site-1") == ["failed"] * 3
    assert files_with_rows(job.path) == []


def test_the_coordinators_own_error_is_raised_and_not_kept(marked, tmp_path, monkeypatch):
    monkeypatch.setattr("server_app.rounds.lifecycle.save_predictor", quote_a_row)
    with pytest.raises(ValueError, match=MARKER):
        run_job(marked("image-classification"), tmp_path / "out")
    assert Outputs(tmp_path / "out").summary["error"].startswith("ValueError")
    assert files_with_rows(tmp_path / "out") == []


@pytest.mark.thorough
def test_a_failed_comparison_of_synthetic_text_is_shown_and_not_kept(marked, tmp_path, monkeypatch):
    monkeypatch.setattr(Judge, "compare", quote_a_row)
    job = run_job(marked("text-generation", "method.name=dp-vote"), tmp_path / "out", report=True)
    assert any(MARKER in str(event) for event in job.events)
    assert any("comparison with real rows failed" in text for text in job.summary["warnings"])
    assert files_with_rows(job.path) == []


def test_a_record_that_has_slipped_into_the_label_column_is_only_counted(recipes, tmp_path):
    rows = [{"text": f"note {n}", "label": ["cat", "dog"][n % 2]} for n in range(40)]
    rows += [{"text": str(n), "label": f"{MARKER} has a cough"} for n in range(9)]
    path = tiny.save_rows(tmp_path / "rows.jsonl", rows)
    recipe = recipes("text-classification", f"data.path={path}", "task.labels=cat,dog")
    with open_simulation(recipe, tmp_path / "out", False, lambda event: None) as job:
        assert "Left out, as task.labels lacks the label: 9 rows." in job.federation.warnings
    assert files_with_rows(tmp_path / "out") == []


def test_a_worker_that_finds_the_source_changed_trains_on_nothing(tmp_path, model):
    recipe = load_recipe(tiny.save_recipe(tmp_path, model))
    simulated._read.cache_clear()
    with open_simulation(recipe, tmp_path / "out", False, lambda event: None) as job:
        shutil.copy(tmp_path / "rows.jsonl", tmp_path / "before.jsonl")
        tiny.save_rows(tmp_path / "rows.jsonl", tiny.rows()[::-1])
        with pytest.raises(JobError, match=r"its rows have changed since the job began .restore"):
            job.run(MemoryGrid())
    with pytest.raises(InputError, match=r"the rows \(data.path\) have changed"):
        run_job(recipe, tmp_path / "out", resume=True)
    shutil.copy(tmp_path / "before.jsonl", tmp_path / "rows.jsonl")
    assert run_job(recipe, tmp_path / "out", resume=True).summary["status"] == "completed"


def test_a_worker_reads_the_source_once_for_all_its_sites(marked, tmp_path):
    simulated._read.cache_clear()
    run_job(
        marked("image-classification", "partition.sites=5", "method.rounds=1"), tmp_path / "out"
    )
    assert simulated._read.cache_info().misses == 1


def test_image_features_may_not_be_kept_in_the_output_folder(marked, tmp_path):
    recipe = marked("vision-language", f"simulation.feature_cache={tmp_path / 'out' / 'features'}")
    with pytest.raises(InputError, match="must be outside the output folder"):
        run_job(recipe, tmp_path / "out")
