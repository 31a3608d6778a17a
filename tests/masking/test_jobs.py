"""Whole masked jobs on real sites, with the links between them in memory."""

import json
import sqlite3
from contextlib import closing, contextmanager
from itertools import count

import pytest
import torch
from flwr.app import Error, Message

import fedloom_api
from client_app.methods import repeating
from fedloom.errors import JobError
from fedloom.masking import SUMMED
from fedloom.messages import wire
from fedloom.messages.masking import MASK
from fedloom.storage.database import Database
from fedloom_cli.main import main
from server_app.outputs.folder import OutputFolder
from server_app.report.closing import closing_text
from server_app.report.page import write_report
from tests.support import tiny
from tests.support.fleet import FleetGrid, run_federated
from tests.support.in_process import Crash, MemoryGrid, run_job, serve
from tests.support.masked import SITES, allow
from tests.support.privacy import flat, ledger_of

MASKED = ("federation.secure_aggregation=true", "simulation.share_scores=false")
SHORT = ("method={name='fedavg', rounds=2}",)
PRIVATE = (*SHORT, "privacy={epsilon=2, sample_rate=0.2}")
LENIENT = ("federation={quorum=0.7, rejoin_seconds=0}",)


@pytest.fixture
def federated(recipe, kits, tmp_path):
    def run(*overrides, grid=None, resume=False, out="out"):
        return run_federated(recipe(*overrides), grid or FleetGrid(kits), tmp_path / out, resume)

    return run


@pytest.fixture
def simulated(recipe, kits, tmp_path):
    return lambda name, *more: run_job(recipe(f"data.path={kits.data}", *more), tmp_path / name)


def test_a_job_is_masked_by_default_and_the_coordinator_keeps_nothing_of_one_site(
    federated, simulated, kits, capsys
):
    replies = []

    def listen(site, asked, message):
        replies.append(answer := grid.serve(site, message))
        return answer

    real = federated(grid=(grid := FleetGrid(kits, listen)))
    assert real.outcome() == simulated("masked", *MASKED).outcome()
    plain = simulated("plain")
    torch.testing.assert_close(real.adapter(), plain.adapter(), atol=1e-4, rtol=0)
    for part in ("value", "interval"):
        ours, theirs = (job.summary["outcome"]["result"][part] for job in (real, plain))
        assert ours == pytest.approx(theirs, abs=1e-4)

    heard = [wire.unpack_reply(reply.content) for reply in replies]
    assert {name for reply in heard for name in reply.tensors} == {MASK}
    write_report(OutputFolder(real.path))
    kept = b"".join(path.read_bytes() for path in real.path.rglob("*") if path.is_file())
    kept += repr([heard, real.events]).encode()
    for site in SITES:
        own = fedloom_api.own_scores(kits.site(site)).as_dict()["scores"]["loss"]
        assert own["result"]["value"] == pytest.approx(
            plain.summary["sites"][site]["after"]["loss"], abs=1e-4
        )
        for moment in ("reference", "result"):
            assert str(own[moment]["value"])[:8].encode() not in kept
    assert str(real.summary["secure_aggregation"]["after"]["loss"])[:8].encode() in kept
    by_site = {key for record in real.records if record["site"] != SUMMED for key in record}
    assert by_site <= {
        *("format", "stage", "round", "site", "state", "masked", "counted"),
        *("steps", "best_round", "bytes_up", "bytes_down"),
    }
    assert b"What the coordinator saw" in kept
    assert "fedloom scores shows them" in closing_text(OutputFolder(real.path))
    assert main(["scores", str(kits.site("west")), f"--job={real.summary['job']}"]) == 0
    assert "Test loss, en" in capsys.readouterr().out
    assert main(["scores", str(kits.site("west")), "--job=none"]) == 2


@pytest.mark.parametrize(("sharing", "is_summed"), [(["west"], True), (["south", "west"], False)])
def test_shared_scores_are_shown_and_give_no_other_site_away(federated, kits, sharing, is_summed):
    for site in sharing:
        allow(kits, site, share_scores=True)
    job = federated(*SHORT, "method.rounds=1")
    assert [s for s, own in job.summary["sites"].items() if own["after"]["loss"]] == sharing
    [after] = (r for r in job.records if (r["stage"], r["site"]) == ("after", SUMMED))
    assert after["sites"].get("scores") == (3 if is_summed else None)


def test_a_job_that_needs_plain_updates_is_refused_before_round_1(federated, kits):
    allow(kits, "south", plain_updates=True)
    with pytest.raises(JobError) as refusal:
        federated("method.name=krum", *LENIENT, "federation.quorum=0.2")
    for words in ("by east, north, west", "krum compares", "[privacy]", "allow.plain_updates"):
        assert words in str(refusal.value)
    assert {entry.get("stage") for entry in kits.audit("south")} == {"before", None}
    assert federated("method.name=krum", *PRIVATE[1:], "method.rounds=2", out="private").adapter()


def test_paused_sites_stay_in_the_sum_and_are_woken_until_three_train(federated, monkeypatch):
    def pausing(site, request):
        tired = {2: ["east"], 3: ["east", "north", "south"], 4: SITES}
        is_paused = site.name in tired.get(request.instructions.round, ())
        monkeypatch.setattr(repeating.Pace, "is_paused", lambda pace, method: is_paused)
        return train(site, request)

    train = repeating.train
    monkeypatch.setattr(repeating, "train", pausing)
    job = federated("method={rounds=4, patience=9}")
    rounds = list(zip(*map(job.states, SITES), strict=True))
    assert [states.count("done") for states in rounds] == [4, 3, 3, 0]
    assert job.summary["secure_aggregation"]["fewest_updates"] == 4
    assert job.summary["cost"]["steps"] == 2 * 10
    assert [record["round"] for record in job.records if "train_loss" in record] == [1]


def failing(kits, action, rounds=(1,), stage="train"):
    """South's SuperNode fails at that action."""

    def intercept(site, asked, message):
        is_due = (site, asked.action, asked.stage) == ("south", action, stage)
        if is_due and asked.round in rounds:
            return Message(Error(0, "gone"), reply_to=message)
        return grid.serve(site, message)

    return (grid := FleetGrid(kits, intercept))


def masked_rounds(kits, site):
    with closing(sqlite3.connect(kits.site(site) / "state" / "site.sqlite")) as store:
        return [number for (number,) in store.execute("SELECT round FROM masked")]


def test_a_site_that_vanishes_from_a_fixed_cohort_voids_the_round(federated, kits):
    grid = failing(kits, MASK)
    job = federated(*PRIVATE, *LENIENT, grid=grid)
    assert "South did not add to the sum, so it is void (round 1)." in job.summary["warnings"]
    assert [r["round"] for r in job.records if r.get("updates")] == [2]
    asked = [wire.unpack_request(m.content) for m in grid.sent if not wire.is_probe(m.content)]
    starts = [flat(one.tensors) for one in asked if one.instructions.action == "train"]
    assert len(starts) == 8
    assert all(start.equal(starts[0]) for start in starts)
    assert sum(one.instructions.action == MASK for one in asked if one.instructions.round == 1) == 4
    charged = [e.round for e in ledger_of(kits.site("north") / "state") if e.purpose == "training"]
    assert charged == masked_rounds(kits, "north") == [1, 2]


def test_a_site_cannot_void_round_after_round(federated, kits):
    with pytest.raises(JobError, match="like the round before"):
        federated(*SHORT, *LENIENT, grid=failing(kits, MASK, rounds=(1, 2)))


@pytest.mark.parametrize(
    ("action", "settings", "cause"),
    [(MASK, (), "lost too many"), ("train", LENIENT, "only with all of the job's sites")],
)
def test_a_job_that_waits_for_a_site_resumes_to_the_same_sum(
    federated, simulated, kits, action, settings, cause
):
    with pytest.raises(JobError, match=cause):
        federated(*SHORT, *settings, grid=failing(kits, action))
    resumed = federated(*SHORT, *settings, resume=True)
    assert resumed.outcome() == simulated("unbroken", *SHORT, *MASKED).outcome()


def test_with_privacy_a_site_that_misses_a_round_is_left_out_of_its_sum(federated, kits):
    job = federated(*PRIVATE, *LENIENT, grid=failing(kits, "train"))
    assert [r["updates"] for r in job.records if r.get("updates")] == [3, 4]


def test_void_closing_scores_are_completed_by_resuming(federated, simulated, kits):
    job = federated(*SHORT, *LENIENT, grid=failing(kits, MASK, rounds=(2,), stage="after"))
    assert "South did not add to the sum, so it is void (stage after)." in job.summary["warnings"]
    resumed = federated(*SHORT, *LENIENT, resume=True)
    assert resumed.outcome() == simulated("unbroken", *SHORT, *MASKED).outcome()


def test_losses_of_too_few_sites_are_not_summed_and_the_job_says_so(federated, kits):
    for site in ("east", "west"):
        allow(kits, site, min_rows=8)
        tiny.save_rows(kits.data / f"{site}.jsonl", tiny.rows(18)[::3])
    job = federated("method={name='early-stop', rounds=2}", "eval.max_rows=8")
    assert not any("validation_loss" in record for record in job.records)
    assert any("losses of north, south are in no sum" in w for w in job.summary["warnings"])


def test_a_check_that_a_site_missed_cannot_stop_the_job(federated, kits):
    settings = (*PRIVATE, *LENIENT, "method={name='early-stop', rounds=3, min_delta=100}")
    job = federated(*settings, grid=failing(kits, "train", rounds=(2,)))
    assert (job.summary["rounds"], job.summary["stopped_early"]) == (3, False)


def test_a_summed_stage_is_not_asked_again(recipe, tmp_path):
    def without_site_0(asked, message):
        is_lost = (asked.site, asked.stage) == ("site-0", "after")
        return Message(Error(2, "gone"), reply_to=message) if is_lost else serve(message)

    settings = recipe(*PRIVATE, *MASKED, *LENIENT, "partition.sites=4")
    run_job(settings, tmp_path, MemoryGrid(intercept=without_site_0))
    run_job(settings, tmp_path, grid := MemoryGrid(), resume=True)
    assert not grid.requests


@pytest.mark.parametrize("privacy", [(), PRIVATE[1:]], ids=["exact", "private"])
def test_a_crash_at_every_commit_of_either_side_changes_nothing(
    recipes, tmp_path, monkeypatch, privacy
):
    settings = ("method={name='fedavg', rounds=1}", "train.steps=1", "partition.sites=3", *privacy)
    recipe, transaction, numbers = (
        recipes("image-classification", *settings, *MASKED),
        Database.transaction,
        count(),
    )
    crashed, uploads = set(), {}

    @contextmanager
    def crashing(database):
        """Once before each commit that changes something, and once after it."""
        with transaction(database):
            before = database._connection.total_changes
            yield
            is_new = database._connection.total_changes > before
            place = json.dumps(database.query("SELECT name FROM snapshots ORDER BY name"))
            if is_new and place not in crashed:
                crashed.add(place)
                raise Crash
        if is_new and ("after", place) not in crashed:
            crashed.add(("after", place))
            raise Crash

    def witness(asked, message):
        reply = serve(message)
        if asked.action == MASK:
            digest = wire.content_digest(reply.content)
            assert uploads.setdefault((asked.site, asked.stage), digest) == digest
        return reply

    with monkeypatch.context() as patch:
        patch.setattr(Database, "transaction", crashing)
        while next(numbers) < 200:
            try:
                broken = run_job(recipe, tmp_path / "broken", MemoryGrid(intercept=witness), True)
                break
            except Crash:
                continue
    assert len(crashed) > 40
    assert len(uploads) == 12
    if privacy:
        purposes = [event.purpose for event in ledger_of(broken.path / "sites" / "site-0")]
        assert sorted(purposes) == ["check", "score", "score", "size", "training"]
    else:
        assert broken.outcome() == run_job(recipe, tmp_path / "unbroken").outcome()
