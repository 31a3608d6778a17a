"""Sites that are late, wrong, broken or empty."""

import sqlite3
from dataclasses import replace

import pytest
import torch
from flwr.app import Error, Message, RecordDict
from torch.testing import assert_close

from client_app.methods.ldes import ACTIONS
from client_app.site import Site
from fedloom.errors import InputError, JobError
from fedloom.messages.wire import pack_reply, unpack_reply
from server_app.rounds.checkpoint import Checkpoint
from tests.support import tiny
from tests.support.in_process import MemoryGrid, Outputs, run_job, serve

TOLERANT = ("federation.quorum=0.6", "federation.deadline_seconds=0.3")


def only_at(site, number, fault):
    """A grid on which one site's training request of one round meets `fault`."""

    def intercept(asked, message):
        hit = (asked.site, asked.stage, asked.round) == (site, "train", number)
        return fault(message) if hit else serve(message)

    return MemoryGrid(intercept=intercept)


def tampering(change):
    def fault(message):
        reply = unpack_reply(serve(message).content)
        tensors = change(dict(reply.tensors), next(iter(reply.tensors)))
        return Message(pack_reply(replace(reply, tensors=tensors)), reply_to=message)

    return fault


BAD_UPDATES = {
    "NaN or infinite": tampering(lambda t, name: t | {name: t[name] * torch.nan}),
    "infinite values": tampering(lambda t, name: t | {name: t[name] + torch.inf}),
    "has shape": tampering(lambda t, name: t | {name: t[name].T}),
    "has type": tampering(lambda t, name: t | {name: t[name].double()}),
    "is missing": tampering(lambda t, name: {k: v for k, v in t.items() if k != name}),
    "'extra' was not asked for": tampering(lambda t, name: t | {"extra": t[name]}),
    "malformed": lambda message: Message(RecordDict(), reply_to=message),
}


@pytest.fixture(scope="module")
def without_site_1_in_round_2(recipe, tmp_path_factory):
    grid = only_at("site-1", 2, lambda message: None)
    return run_job(recipe(*TOLERANT), tmp_path_factory.mktemp("late"), grid)


def test_a_late_site_is_named_and_the_job_goes_on_with_a_quorum(without_site_1_in_round_2):
    outputs = without_site_1_in_round_2
    assert outputs.states("site-1") == ["done", "late", "done"]
    weights = [r.get("weight") for r in outputs.records if (r["stage"], r["round"]) == ("train", 2)]
    assert weights == [0.5, None, 0.5]
    assert outputs.summary["warnings"] == [
        "site-1 was left out, as it did not answer within 0.3 s (round 2)."
    ]
    assert ("site-1", "late") in [(event.site, event.text) for event in outputs.events]


@pytest.mark.parametrize("reason", BAD_UPDATES)
def test_a_bad_update_is_rejected_by_site_and_leaves_no_trace(
    recipe, tmp_path, without_site_1_in_round_2, reason
):
    outputs = run_job(recipe(*TOLERANT), tmp_path, only_at("site-1", 2, BAD_UPDATES[reason]))
    [warning] = outputs.summary["warnings"]
    assert warning.startswith("site-1")
    assert reason in warning
    assert_close(outputs.adapter(), without_site_1_in_round_2.adapter(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "setting", ["method.name=ldes", "lora.merge=shared-a", "method.name=local"]
)
def test_a_reply_after_the_deadline_counts_in_no_round_and_changes_no_site(
    recipe, tmp_path, setting
):
    settings = recipe(*TOLERANT, "method.name=fedavg", setting)
    held = []

    def intercept(asked, message):
        if (asked.site, asked.stage, asked.round) == ("site-1", "train", 2):
            return held.append(serve(message))
        if asked.round == 3 and held:
            overdue = held.pop()
            grid.replies[overdue.metadata.reply_to_message_id] = overdue
        return serve(message)

    grid = MemoryGrid(intercept=intercept)
    late = run_job(settings, tmp_path / "late", grid)
    never = run_job(settings, tmp_path / "never", only_at("site-1", 2, lambda message: None))
    assert late.outcome() == never.outcome()
    assert not held
    assert not grid.replies  # collected and dropped


def test_without_a_quorum_the_job_fails_by_site_name_and_can_be_resumed(recipe, tmp_path):
    with pytest.raises(JobError, match=r"needs 3 of its 3 sites.*\n  site-2: it did not answer"):
        run_job(recipe(TOLERANT[1]), tmp_path / "out", only_at("site-2", 3, lambda message: None))
    summary = Outputs(tmp_path / "out").summary
    assert (summary["status"], summary["rounds"]) == ("failed", 2)
    resumed = run_job(recipe(), tmp_path / "out", resume=True)
    assert resumed.outcome() == run_job(recipe(), tmp_path / "unbroken").outcome()


def test_a_stuck_worker_gets_no_more_requests_and_no_other_site_is_blamed(recipe, tmp_path):
    nodes = []

    def intercept(asked, message):
        nodes.append(message.metadata.dst_node_id)
        return None if len(nodes) == 1 else serve(message)

    outputs = run_job(recipe(*TOLERANT), tmp_path / "two", MemoryGrid(2, intercept))
    assert outputs.summary["status"] == "completed"
    assert nodes.count(nodes[0]) == 1
    nodes.clear()
    with pytest.raises(JobError, match=r"Every worker is stuck on a late request, for site-0\."):
        run_job(recipe(*TOLERANT), tmp_path / "one", MemoryGrid(1, intercept))


def test_a_site_that_missed_the_last_stage_gets_its_adapter_on_resume(recipe, tmp_path):
    def intercept(asked, message):
        return None if (asked.site, asked.stage) == ("site-1", "after") else serve(message)

    settings = recipe(*TOLERANT, "method.name=local")
    run_job(settings, tmp_path / "out", MemoryGrid(intercept=intercept))
    assert not (tmp_path / "out" / "adapter" / "site-1").exists()
    resumed = run_job(settings, tmp_path / "out", resume=True)
    assert resumed.outcome() == run_job(settings, tmp_path / "unbroken").outcome()


def test_a_site_that_raises_is_named_with_its_error(recipe, tmp_path, monkeypatch):
    monkeypatch.setitem(ACTIONS, "train", lambda site, request: 1 / 0)
    with pytest.raises(JobError, match=r"site-0: it raised an error \(ZeroDivisionError"):
        run_job(recipe(), tmp_path)


def test_a_diverging_site_says_so(recipe, tmp_path):
    with pytest.raises(JobError, match=r"new job with a lower train\.learning_rate"):
        run_job(recipe("train.learning_rate=1e30"), tmp_path)


FAILED_IMPORT = """<class 'ray.exceptions.RaySystemError'>:<'System error: No module named 'peft'
traceback: Traceback (most recent call last):
  File "tasks/models/adapters.py", line 9, in <module>
ModuleNotFoundError: No module named 'peft'
'>"""


@pytest.mark.parametrize(
    ("reason", "told"),
    [
        ("<class 'ray.exceptions.ActorDiedError'>:<'The actor died unexpectedly'>", "died"),
        (FAILED_IMPORT, "could not start: ModuleNotFoundError: No module named 'peft'\n"),
    ],
    ids=["killed", "import failed"],
)
def test_a_broken_worker_ends_the_job_at_once(recipe, tmp_path, reason, told):
    grid = only_at("site-1", 1, lambda message: Message(Error(0, reason), reply_to=message))
    with pytest.raises(JobError, match=f"worker that served site-1 {told}"):
        run_job(recipe(*TOLERANT), tmp_path, grid)


def test_a_lost_site_store_is_noticed_and_not_silently_restarted(recipe, tmp_path):
    run_job(recipe(), tmp_path)
    (tmp_path / "sites" / "site-2" / "site.sqlite").unlink()
    with pytest.raises(JobError, match="site-2: its store no longer holds"):
        run_job(recipe("method.rounds=4"), tmp_path, resume=True)


def test_a_full_disk_at_the_coordinator_is_explained(recipe, tmp_path, monkeypatch):
    def full(*_):
        raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr(Checkpoint, "save_stage", full)
    with pytest.raises(JobError, match="disk is full"):
        run_job(recipe(), tmp_path)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.path=missing.jsonl", "There is no data file"),
        ("partition.sites=500", "No training rows for"),
    ],
)
def test_bad_input_makes_no_folder(recipe, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        run_job(recipe(override), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_site_without_rows_is_refused_before_anything_is_written(recipe, tmp_path):
    path = tiny.save_rows(tmp_path / "few.jsonl", tiny.rows()[:2])
    with pytest.raises(InputError, match=r"No training rows for .*site-2"):
        run_job(recipe(f"data.path={path}"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("method", ["fedavg", "ldes", "local"])
def test_a_site_that_finds_no_rows_at_run_time_abstains(recipe, tmp_path, method):
    def intercept(asked, message):
        if asked.site == "site-0":
            message.content["simulation"]["train"] = b""
        return serve(message)

    outputs = run_job(recipe(f"method.name={method}"), tmp_path, MemoryGrid(intercept=intercept))
    assert outputs.states("site-0") == ["abstained"] * 3
    assert outputs.summary["cost"]["steps"] == 12


def test_a_job_in_which_nobody_trains_fails_without_an_adapter(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(Site, "can_train", False)
    with pytest.raises(JobError, match="No site trained"):
        run_job(recipe(), tmp_path)
    assert "No site sent a usable update" in str(Outputs(tmp_path).summary["warnings"])
    assert not (tmp_path / "adapter").exists()


def test_missing_held_out_rows_are_refused_only_where_the_method_needs_them(recipe, tmp_path):
    thin = ("data.validation_share=0", "data.test_share=0")
    with pytest.raises(InputError, match="no site has validation rows"):
        run_job(recipe(*thin), tmp_path)
    summary = run_job(recipe(*thin, "method.name=fedavg"), tmp_path).summary
    assert summary["sites"]["site-0"]["after"] == {"loss": None}


def test_a_site_with_too_few_groups_for_a_split_is_named(recipe, tmp_path):
    rows = [row for row in tiny.rows(9) if row["lang"] != "es" or row["input"] == "0"]
    path = tiny.save_rows(tmp_path / "few.jsonl", rows)
    job = recipe(f"data.path={path}", "partition.column=lang", "method.rounds=1")
    assert run_job(job, tmp_path / "out").summary["warnings"][:2] == [
        "No validation rows for es, which cannot tell when to stop. There are too few groups.",
        "No test rows for es, which will have no scores. There are too few groups.",
    ]


def test_a_rank_for_an_unknown_site_is_refused(recipe, tmp_path):
    with pytest.raises(InputError, match="there is no site 'site0'"):
        run_job(recipe("lora.site_ranks.site0=2"), tmp_path)


def test_truncation_is_counted_and_reported(recipe, tmp_path):
    rows = [row | {"input": "x" * 300} if n % 9 == 0 else row for n, row in enumerate(tiny.rows())]
    path = tiny.save_rows(tmp_path / "long.jsonl", rows)
    summary = run_job(recipe(f"data.path={path}", "method.rounds=1"), tmp_path / "out").summary
    assert sum(sum(site["truncated"].values()) for site in summary["sites"].values()) == 20
    assert summary["warnings"][0].startswith("20 of 180 rows are longer")
