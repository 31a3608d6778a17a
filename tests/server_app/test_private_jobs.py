import itertools
import json
import math
import sqlite3

import pytest

from client_app.local import rows as local_rows
from client_app.store.ledger import Ledger
from fedloom.errors import InputError, JobError
from fedloom.messages import Failure
from fedloom.messages.wire import content_digest
from fedloom_cli.main import main
from server_app.federation.simulated import open_simulation
from server_app.outputs.folder import OutputFolder
from server_app.report.page import write_report
from server_app.rounds.checkpoint import Checkpoint
from server_app.rounds.progress import plain_line
from tests.support import tiny
from tests.support.fleet import FleetGrid, run_federated
from tests.support.in_process import Crash, MemoryGrid, run_job, serve
from tests.support.privacy import PRIVATE, ledger_of, prv_epsilon, releases_in

SITES = ("site-0", "site-1")


@pytest.fixture
def private(recipe, tmp_path):
    """The tiny recipe under FedAvg at epsilon 2, with one site root for the whole test."""
    shared = (*PRIVATE, f"simulation.site_root={tmp_path / 'sites'}")
    return lambda *overrides: recipe(*shared, *overrides)


@pytest.fixture
def events(tmp_path):
    return lambda site="site-0": ledger_of(tmp_path / "sites" / site)


def charges(events):
    return [(event.purpose, event.round, event.steps) for event in events]


WHOLE_JOB = [
    ("score", 0, 1),
    ("training", 1, 2),
    ("size", 1, 1),
    ("check", 2, 1),
    ("training", 2, 2),
    ("check", 2, 1),
    ("score", 2, 1),
]


def test_a_job_spends_its_epsilon_and_all_outputs_say_the_same(private, tmp_path, events, capsys):
    job = run_job(private(), tmp_path / "out", report=True)
    assert charges(events()) == WHOLE_JOB
    assert main(["ledger", str(tmp_path / "sites" / "site-0"), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert 1.98 < printed["epsilon"] <= 2
    assert printed["delta"] == 1e-5
    releases = [(e["noise_multiplier"], e["sample_rate"], e["steps"]) for e in printed["events"]]
    assert prv_epsilon(releases, 1e-5) == pytest.approx(printed["epsilon"], abs=0.02)
    assert job.summary["sites"]["site-0"]["epsilon"] == printed["epsilon"]
    page = (job.path / "report.html").read_text()
    assert f"{printed['epsilon']:.3f}" in page
    assert "added to or removed from" in page

    cost = job.summary["cost"]
    assert (cost["steps"], cost["tokens"], cost["train_seconds"]) == (8, None, None)
    assert job.summary["sites"]["site-0"]["rows"] == dict.fromkeys(["train", "validation", "test"])
    told = {key for record in job.records for key in record}
    assert not told & {"tokens", "train_seconds", "train_loss", "splits", "languages"}
    assert json.loads((job.path / "partition.json").read_text()) == {"format": 1, "sites": {}}
    assert not any("rows" in event.text for event in job.events)
    losses = [plain_line(event) for event in job.events if event.loss is not None]
    assert not [line for line in losses if not line.endswith(" (noised)")]


def test_two_jobs_with_one_seed_differ_and_add_up_until_the_cap_refuses_one(
    private, tmp_path, events
):
    settings = private("simulation.epsilon_cap=3.4")
    first, second = (run_job(settings, tmp_path / name) for name in "ab")
    assert first.outcome()[0] != second.outcome()[0]
    site = second.summary["sites"]["site-1"]
    assert site["epsilon"] == pytest.approx(prv_epsilon(releases_in(events()), 1e-5), abs=0.02)
    assert site["privacy"]["job_epsilon"] <= 2 < 2.6 < site["epsilon"]

    grid = MemoryGrid()
    with pytest.raises(JobError, match=r"(?s)privacy cap.*Nothing resets a ledger"):
        run_job(settings, tmp_path / "c", grid)
    assert {request.instructions.stage for request in grid.requests} == {"before"}
    assert charges(events()) == 2 * WHOLE_JOB


@pytest.mark.thorough
def test_the_job_goes_on_without_a_site_that_has_no_budget_left(private, tmp_path, events):
    def only_site_0(asked, message):
        if asked.site == "site-1":
            raise Crash
        return serve(message)

    with pytest.raises(Crash):
        run_job(private(), tmp_path / "a", MemoryGrid(nodes=1, intercept=only_site_0))
    job = run_job(private("simulation.epsilon_cap=2", "federation.quorum=0.5"), tmp_path / "b")
    assert (job.states("site-0"), job.states("site-1")) == (["failed"] * 2, ["done"] * 2)
    assert (len(events()), charges(events("site-1"))) == (1, WHOLE_JOB)
    assert any(Failure.OVER_CAP in warning for warning in job.summary["warnings"])


def test_crashes_at_every_point_neither_refund_nor_charge_twice(
    private, tmp_path, events, monkeypatch
):
    survived, sent = set(), {}
    append, save = Ledger.append, Checkpoint.save_stage

    def crash_once(*point):
        if point not in survived:
            survived.add(point)
            raise Crash

    def append_and_crash(ledger, data, event):
        append(ledger, data, event)
        crash_once("in the transaction", event.stage, event.round, event.purpose)

    def serve_and_crash(asked, message):
        reply = serve(message)
        digest = content_digest(reply.content)
        point = (asked.site, asked.stage, asked.round)
        assert sent.setdefault(point, digest) == digest  # no fresh noise
        assert (asked.stage, asked.round) in {(e.stage, e.round) for e in events(asked.site)}
        crash_once("reply lost", *point)
        return reply

    def crash_around_saving(checkpoint, stage, state, records):
        crash_once("before saving", stage, records[0]["round"])
        save(checkpoint, stage, state, records)
        raise Crash

    monkeypatch.setattr(Ledger, "append", append_and_crash)
    monkeypatch.setattr(Checkpoint, "save_stage", crash_around_saving)
    for attempt in itertools.count():
        assert attempt < 50
        try:
            run_job(private(), tmp_path / "out", MemoryGrid(intercept=serve_and_crash), resume=True)
            break
        except Crash:
            continue
    assert attempt == 7 + 10 + 5 + 5
    assert [charges(events(site)) for site in SITES] == [WHOLE_JOB] * 2


def test_a_reply_that_is_lost_stays_charged_and_the_summary_warns(private, tmp_path, events):
    def lose_some(asked, message):
        reply = serve(message)
        lost = asked.site == "site-0" and (asked.round == 1 or asked.stage == "after")
        return None if lost else reply

    settings = private("federation.quorum=0.5", "federation.deadline_seconds=0.2")
    job = run_job(settings, tmp_path / "out", MemoryGrid(nodes=4, intercept=lose_some))
    assert job.states("site-0") == ["late", "done"]
    assert charges(events()) == WHOLE_JOB
    assert any("site-0 may have spent more" in warning for warning in job.summary["warnings"])


def test_a_job_without_privacy_ends_the_guarantee_for_good(private, recipe, tmp_path, capsys):
    plain = [key for key in PRIVATE if not key.startswith("privacy.")]
    plain.append(f"simulation.site_root={tmp_path / 'sites'}")
    with pytest.raises(JobError, match=Failure.PRIVACY_REQUIRED):
        run_job(recipe(*plain, "simulation.epsilon_cap=100"), tmp_path / "refused")
    assert run_job(recipe(*plain), tmp_path / "a").summary["sites"]["site-0"]["epsilon"] is None
    site = run_job(private(), tmp_path / "b").summary["sites"]["site-0"]
    assert site["epsilon"] is None
    assert site["privacy"]["job_epsilon"] <= 2
    with pytest.raises(JobError, match="used without privacy"):
        run_job(private("simulation.epsilon_cap=100"), tmp_path / "c")
    main(["ledger", str(tmp_path / "sites" / "site-0"), "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert (printed["epsilon"], printed["private"]) == (None, False)
    main(["ledger", str(tmp_path / "sites" / "site-0")])
    assert "no guarantee" in capsys.readouterr().out


def test_rows_that_were_protected_cannot_become_a_public_test_split(private, tmp_path):
    tests = tiny.save_rows(tmp_path / "test.jsonl", tiny.rows(2))
    public = "simulation.public_splits=test"
    with open_simulation(private(public, f"data.test_path={tests}"), tmp_path / "a", False, print):
        pass
    with pytest.raises(InputError, match=r"(?s)different partition.*test_share"):
        run_job(private(public), tmp_path / "b")


def test_an_epsilon_out_of_reach_is_bad_input(private, tmp_path):
    with pytest.raises(InputError, match="No amount of noise"):
        run_job(private("privacy.epsilon=0.01", "privacy.delta=1e-20"), tmp_path / "a")


def test_editing_the_file_keeps_the_ledger_and_another_partition_is_refused(
    private, tmp_path, events
):
    run_job(private(), tmp_path / "a")
    edited = tiny.save_rows(tmp_path / "other.jsonl", tiny.rows(30))
    run_job(private(f"data.path={edited}", "seed=7"), tmp_path / "b")
    assert charges(events()) == 2 * WHOLE_JOB
    for change in ("partition.sites=3", "privacy.unit=input", "simulation.public_splits=test"):
        with pytest.raises(InputError, match=f"(?s)different partition.*{change.split('=')[0]}"):
            run_job(private(change), tmp_path / "c")
        assert not (tmp_path / "c").exists()
    with pytest.raises(InputError, match=r"noise was calibrated for 2 rounds"):
        run_job(private("method.rounds=3"), tmp_path / "a", resume=True)


@pytest.mark.parametrize(
    "settings",
    [
        ["method.name=ldes", "privacy.unit=group", "partition.kind=iid", "eval.metrics=rouge1"],
        pytest.param(["method.name=early-stop", "lora.merge=fedsvd"], marks=pytest.mark.thorough),
        ["method.name=fedprox", "lora.merge=shared-a", "method.weights=loss"],
        ["method.name=local"],
    ],
    ids=lambda settings: settings[0],
)
def test_every_method_stays_within_its_epsilon(private, tmp_path, events, settings):
    job = run_job(private(*settings, "eval.max_new_tokens=2"), tmp_path / "out")
    for site in SITES:
        assert 1 < job.summary["sites"][site]["epsilon"] <= 2
        trained = sum(event.steps for event in events(site) if event.purpose == "training")
        assert trained == job.summary["sites"][site]["steps"] > 0


def test_ldes_pauses_by_the_noisy_loss_and_a_paused_round_costs_only_its_check(
    private, tmp_path, events, monkeypatch
):
    real, rising = local_rows.with_noise, itertools.count()

    def worse_each_time(exact, deviation):
        total = real(exact, deviation)
        total[0], total[-1] = 500, 10 * next(rising)  # no real loss would give these
        return total

    monkeypatch.setattr(local_rows, "with_noise", worse_each_time)
    job = run_job(private("method={name='ldes', rounds=4, noise_margin=0}"), tmp_path / "out")
    assert job.states("site-0") == ["done", "done", "paused"]
    assert [event.purpose for event in events() if event.round == 3] == ["check"]
    assert job.summary["sites"]["site-0"]["epsilon"] < 1.9


def test_public_splits_and_a_declared_size_are_exact_and_free(private, tmp_path, events):
    terms = ("simulation.public_splits=validation,test", "simulation.declared_size=50")
    job = run_job(private(*terms), tmp_path / "out", report=True)
    assert charges(events()) == [("training", 1, 2), ("training", 2, 2)]
    site = job.summary["sites"]["site-0"]
    assert 1.98 < site["epsilon"] <= 2
    assert site["rows"]["train"] is None
    assert site["rows"]["test"] > 0
    assert {r["train_rows"] for r in job.records if r["stage"] == "train"} == {50}
    assert math.isfinite(job.summary["languages"]["de"]["after"]["loss"])
    assert "declared public" in (job.path / "report.html").read_text()


def test_a_full_disk_at_the_ledger_lets_nothing_leave(private, tmp_path, events, monkeypatch):
    def full(*_):
        raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr(Ledger, "append", full)
    with pytest.raises(JobError, match=Failure.STORAGE):
        run_job(private(), tmp_path / "out")
    assert events() == []


def test_real_sites_each_keep_to_their_own_terms(recipe, kits, tmp_path):
    terms = {
        "north": {"epsilon_cap": 1.0},
        "south": {"required": True},
        "west": {"unit": "group", "public_splits": ["test"], "declared_size": 40},
    }
    for site, privacy in terms.items():
        offered = {"path": str(kits.data / f"{site}.jsonl"), "privacy": privacy}
        kits.edit(site, data={"default": offered})
    settings = recipe(*PRIVATE, "federation.quorum=0.6", "simulation.public_splits=validation")
    job = run_federated(settings, FleetGrid(kits), tmp_path / "out")
    north, south, west = (job.summary["sites"][site] for site in terms)
    assert (north["steps"], ledger_of(kits.site("north") / "state")) == (0, [])
    assert charges(ledger_of(kits.site("south") / "state")) == WHOLE_JOB
    assert (south["privacy"]["unit"], south["privacy"]["public_splits"]) == ("group", [])
    assert (west["privacy"]["unit"], west["noise"]["after"]) == ("group", None)
    assert west["privacy"]["noise_multiplier"] < south["privacy"]["noise_multiplier"]
    write_report(OutputFolder(job.path))
    assert "all privacy noise" in (job.path / "report.html").read_text()
