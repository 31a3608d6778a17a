import itertools
import shutil

import pytest

from client_app import site as site_module
from fedloom.errors import InputError
from fedloom.recipe.loading import load_recipe
from server_app.federation.simulated import open_simulation
from server_app.outputs import folder as outputs_module
from server_app.rounds.checkpoint import Checkpoint
from strategies.base import Order
from tests.support import tiny
from tests.support.in_process import Crash, MemoryGrid, run_job, serve

UNSTEADY = ("data.max_train_rows=6", "train.learning_rate=0.2", "lora.dropout=0.1")
JOBS = {
    "ldes": ["lora.merge=fedsvd", "method.best=local", "method.weights=loss"],
    "early-stop": ["lora.merge=svd"],
    "fedprox": ["lora.merge=shared-a", "lora.site_ranks.site-0=2"],
    "local": [],
    "central": [],
}


def job(recipe, method, *more):
    return recipe(*UNSTEADY, f"method.name={method}", "method.rounds=5", *JOBS[method], *more)


@pytest.mark.parametrize("method", JOBS)
def test_crashing_after_every_reply_and_every_save_changes_nothing(
    recipe, tmp_path, monkeypatch, method
):
    settings = job(recipe, method, "partition.sites=2")
    unbroken = run_job(settings, tmp_path / "unbroken")
    answered, fits = set(), []
    save, train = Checkpoint.save_stage, site_module.train

    def crash_before_the_reply_arrives(asked, message):
        reply = serve(message)
        if (key := (asked.stage, asked.round, asked.site)) not in answered:
            answered.add(key)
            raise Crash
        return reply

    def crash_after_saving(*arguments):
        save(*arguments)
        raise Crash

    monkeypatch.setattr(Checkpoint, "save_stage", crash_after_saving)
    monkeypatch.setattr(site_module, "train", lambda *a, **k: fits.append(1) or train(*a, **k))
    for attempt in itertools.count():
        assert attempt < 50
        try:
            grid = MemoryGrid(intercept=crash_before_the_reply_arrives)
            broken = run_job(settings, tmp_path / "broken", grid, resume=True)
            break
        except Crash:
            continue
    assert attempt > len(answered) > 5
    assert broken.outcome() == unbroken.outcome()
    assert len(fits) == sum("steps" in record for record in unbroken.records)


@pytest.mark.parametrize("method", JOBS)
@pytest.mark.parametrize("first_cap", [2, 3])  # ending on a check, and between two
def test_raising_the_rounds_equals_having_asked_for_them(recipe, tmp_path, method, first_cap):
    def run(folder, rounds):
        settings = job(recipe, method, "method.check_every=2", f"method.rounds={rounds}")
        return run_job(settings, tmp_path / folder, resume=True)

    run("raised", first_cap)
    assert run("raised", 7).outcome() == run("direct", 7).outcome()


@pytest.fixture
def finished(recipe, tmp_path):
    return run_job(recipe("method.rounds=2"), tmp_path / "out")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "change",
    ["seed=1", "train.learning_rate=0.5", "method.rounds=1", "lora.site_ranks.site-0=2"],
)
def test_a_changed_recipe_is_refused_by_its_key_and_nothing_is_touched(recipe, finished, change):
    before = contents(finished.path)
    with pytest.raises(InputError, match=f"{change.split('=')[0]}: was"):
        run_job(recipe("method.rounds=2", change), finished.path, resume=True)
    assert contents(finished.path) == before


def test_changed_rows_or_model_files_are_refused(tmp_path):
    model = tiny.save_model(tmp_path / "model")
    settings = load_recipe(tiny.save_recipe(tmp_path, model), ["method.rounds=1"])
    run_job(settings, tmp_path / "out")
    tiny.save_model(model, seed=1)
    with pytest.raises(InputError, match=r"task\.model"):
        run_job(settings, tmp_path / "out", resume=True)
    tiny.save_rows(tmp_path / "rows.jsonl", [row | {"output": "new"} for row in tiny.rows()])
    with pytest.raises(InputError, match=r"data\.path"):
        run_job(settings, tmp_path / "out", resume=True)


def test_a_moved_job_resumes_from_its_own_recipe_and_rebuilds_lost_outputs(finished, tmp_path):
    expected, moved = finished.outcome(), finished.path.rename(tmp_path / "moved")
    shutil.rmtree(moved / "adapter")
    (moved / "metrics.jsonl").write_text('{"format": 1, "sta')
    grid = MemoryGrid()
    settings = load_recipe(moved / "recipe.toml", ["federation.quorum=0.5"])
    assert run_job(settings, moved, grid, resume=True).outcome() == expected
    assert not grid.requests
    longer = load_recipe(moved / "recipe.toml", ["method.rounds=3"])
    assert run_job(longer, moved, resume=True).summary["rounds"] == 3


def test_an_existing_folder_is_never_overwritten(recipe, finished, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "summary.json").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="already holds a job"):
        run_job(recipe(), finished.path)
    for resume in (False, True):
        with pytest.raises(InputError, match="is not empty"):
            run_job(recipe(), tmp_path / "mine", resume=resume)
    with pytest.raises(InputError, match="Not a directory"):
        run_job(recipe(), tmp_path / "mine" / "summary.json")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("leftover", [[], ["job.sqlite"]])
def test_a_job_killed_before_its_first_checkpoint_resumes_from_nothing(recipe, tmp_path, leftover):
    (tmp_path / "checkpoints").mkdir()
    for name in leftover:
        (tmp_path / "checkpoints" / name).touch()
    assert run_job(recipe(), tmp_path, resume=True).summary["status"] == "completed"


def test_a_damaged_checkpoint_is_reported(recipe, finished):
    (finished.path / "checkpoints" / "job.sqlite").write_bytes(b"x" * 5000)
    with pytest.raises(InputError, match="Cannot open the checkpoint"):
        run_job(recipe(), finished.path, resume=True)


def test_two_processes_cannot_run_one_job(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(outputs_module, "_LOCK_WAIT_SECONDS", 0)
    with (
        open_simulation(recipe(), tmp_path, False, lambda event: None),
        pytest.raises(InputError, match="Another process"),
    ):
        run_job(recipe(), tmp_path, resume=True)


def test_a_job_that_appears_while_the_input_is_checked_is_not_adopted(
    recipe, tmp_path, monkeypatch
):
    def overtaken(*arguments):
        monkeypatch.undo()
        run_job(recipe("seed=5", "method.rounds=1"), tmp_path)
        return []

    monkeypatch.setattr("server_app.federation.simulated.check_sites", overtaken)
    with pytest.raises(InputError, match="Another process has just started"):
        run_job(recipe(), tmp_path, resume=True)


def test_jobs_that_share_a_site_root_do_not_share_state(recipe, tmp_path):
    shared = recipe("method.name=local", f"simulation.site_root={tmp_path / 'sites'}")
    first, second = (run_job(shared, tmp_path / name) for name in ("first", "second"))
    assert first.summary["job"] != second.summary["job"]
    assert first.outcome() == second.outcome()
    assert len(list(tmp_path.glob("sites/site-0/jobs/*"))) == 2


@pytest.mark.parametrize("keep_state", [False, True])
def test_sites_build_on_a_stage_only_if_it_keeps_state(recipe, tmp_path, monkeypatch, keep_state):
    """A script of two checks of one adapter, with a crash between them."""
    crashes, best_rounds = [Crash], []

    def script(job, start):
        orders = {"site-0": Order("check", start)}
        job.ask("first", "First", orders, round_number=1, keep_state=keep_state)
        if crashes:
            raise crashes.pop()
        reply = job.ask("second", "Second", orders, round_number=2)["site-0"]
        best_rounds.append(reply.report.best_round)
        raise Crash

    monkeypatch.setattr("server_app.rounds.lifecycle.resolved", lambda half: script)
    for _ in range(2):
        with pytest.raises(Crash):
            run_job(recipe(), tmp_path, resume=True)
    assert best_rounds == [1 if keep_state else 2]
