"""Jobs on real sites, with the links between them in memory."""

import shutil
import time
from collections import Counter
from dataclasses import replace
from itertools import count
from threading import Event
from types import SimpleNamespace

import pytest
import torch
from flwr.app import Error, Message

from client_app.local.cache import CACHE
from fedloom.errors import InputError, JobError
from fedloom.messages import wire
from server_app.transport import superlink
from tests.support import tiny
from tests.support.fleet import HOLD, FleetGrid, run_federated
from tests.support.in_process import run_job

MARKER = "Zq7-patient-marker"
SHORT = ("method.name=fedavg", "method.rounds=2")
LENIENT = (*SHORT, "federation.quorum=0.6")


@pytest.fixture
def simulated(recipe, kits, tmp_path):
    return lambda *overrides: run_job(
        recipe(f"data.path={kits.data}", *overrides), tmp_path / "sim"
    )


@pytest.fixture
def federated(recipe, kits, tmp_path):
    def run(*overrides, grid=None, resume=False):
        return run_federated(recipe(*overrides), grid or FleetGrid(kits), tmp_path / "out", resume)

    return run


def with_fault(kits, fault, site="south", round_number=1, times=1):
    """`fault(grid, message)` stands in for the site's first answers in that round of training."""
    seen = Counter()

    def intercept(here, asked, message):
        seen[here, asked.stage, asked.round] += 1
        is_due = (here, asked.stage, asked.round) == (site, "train", round_number)
        if is_due and seen[here, asked.stage, asked.round] <= times:
            return fault(grid, message)
        return grid.serve(here, message)

    grid = FleetGrid(kits, intercept)
    return grid


def reasons(outputs):
    return {
        (r["stage"], r["round"], r["site"]): r["reason"] for r in outputs.records if "reason" in r
    }


def test_a_job_equals_its_simulation_and_no_path_reaches_a_site(simulated, federated, kits, model):
    tests = tiny.save_rows(kits.folder / "unused.jsonl", tiny.rows(1))
    settings = ("lora.merge=fedsvd", "data.max_train_rows=20", "method.weights=size")
    grid = FleetGrid(kits)
    real = federated(*settings, f"data.test_path={tests}", grid=grid)
    assert real.outcome() == simulated(*settings).outcome()
    headers = {str(message.content) for message in grid.sent}
    assert any(model.name in header for header in headers)
    assert not any(str(kits.folder) in header or str(model) in header for header in headers)


def test_weights_that_stay_home_stay_at_the_site(federated, kits):
    outputs = federated("method.name=local", "method.rounds=1")
    assert not (outputs.path / "adapter").exists()
    assert outputs.summary["cost"]["bytes_up"] == 0
    kept = kits.site("west") / "state" / "jobs" / outputs.summary["job"] / "adapter"
    assert (kept / "adapter_model.safetensors").exists()


def lose_the_reply(grid, message):
    grid.serve("south", message)


@pytest.mark.parametrize(
    ("fault", "repeats"),
    [
        (lambda grid, message: None, 0),
        (lose_the_reply, 1),
        (lambda grid, message: Message(Error(5, "gone"), reply_to=message), 0),
        (lambda grid, message: Message(Error(8, "crashed"), reply_to=message), 0),
    ],
    ids=["restart between polls", "reply lost", "node gone", "worker crashed"],
)
def test_a_lost_message_is_sent_again_and_trained_once(simulated, federated, kits, fault, repeats):
    assert federated(*SHORT, grid=with_fault(kits, fault)).outcome() == simulated(*SHORT).outcome()
    assert [entry.get("decision") for entry in kits.audit("south")].count("repeated") == repeats


def test_an_upload_that_broke_off_is_not_waited_for(simulated, federated, kits, monkeypatch):
    monkeypatch.setattr(superlink, "_FETCH_SECONDS", 2)
    broken, released = set(), Event()
    grid = with_fault(kits, lambda grid, message: broken.add(message.metadata.message_id))
    pull = grid.pull_messages

    def hanging(message_ids):
        replies = pull(message_ids)
        return released.wait() and [] if broken.intersection(message_ids) else replies

    grid.pull_messages = hanging
    assert federated(*SHORT, grid=grid).outcome() == simulated(*SHORT).outcome()
    released.set()


def test_a_request_that_always_kills_its_worker_is_given_up(federated, kits):
    grid = with_fault(kits, lambda grid, message: Message(Error(8, ""), reply_to=message), times=99)
    with pytest.raises(JobError, match="south: it lost the request 4 times"):
        federated(*SHORT, grid=grid)


def test_a_late_reply_counts_in_no_round(federated, recipe, kits, tmp_path, monkeypatch):
    skipped, polls = [0], count()
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + skipped[0])
    monkeypatch.setattr(superlink, "time", clock)

    def until_round_two(grid, message):
        asked = [wire.unpack_request(m.content) for m in grid.sent if not wire.is_probe(m.content)]
        if any(request.instructions.round == 2 for request in asked):
            return grid.serve("south", message)
        if len(asked) == 6 and next(polls) == 50:  # by now the other two have long answered
            skipped[0] = 3600
        return HOLD

    late = federated(*LENIENT, grid=with_fault(kits, until_round_two, times=10**9))
    assert reasons(late) == {("train", 1, "south"): "it did not answer within 3600 s"}
    trained = [e["round"] for e in kits.audit("south") if e.get("action") == "train"]
    assert trained == [1, 2]

    absent = with_fault(kits, lambda grid, message: Message(Error(2, ""), reply_to=message))
    assert late.outcome()[0] == run_federated(recipe(*LENIENT), absent, tmp_path / "b").outcome()[0]


def test_an_offline_site_holds_up_no_round_and_may_rejoin(federated, kits):
    def intercept(site, asked, message):
        if asked.round == 2:
            grid.offline.clear()
            time.sleep(0.2)
        return grid.serve(site, message)

    grid = FleetGrid(kits, intercept)
    grid.offline.add("south")
    outputs = federated(*LENIENT, "federation.rejoin_seconds=0", grid=grid)
    assert set(reasons(outputs).values()) == {"it is not connected"}
    assert outputs.states("south") == ["late", "done"]
    assert any((event.site, event.text) == ("south", "offline") for event in outputs.events)


def test_without_a_quorum_an_offline_site_is_awaited_until_the_deadline(federated, kits):
    grid = FleetGrid(kits)
    grid.offline.update(["north", "south", "west"])
    with pytest.raises(JobError, match="it did not connect within 1 s"):
        federated("federation.rejoin_seconds=0", "federation.deadline_seconds=1", grid=grid)


def test_a_call_into_flower_that_never_returns_ends_at_the_deadline(federated, kits):
    grid, released = FleetGrid(kits), Event()
    grid.pull_messages = lambda message_ids: released.wait() and []
    with pytest.raises(JobError, match="it did not answer within 1 s"):
        federated("federation.deadline_seconds=1", grid=grid)
    released.set()


def tampered(change, signer="south"):
    def fault(grid, message):
        reply = wire.unpack_reply(grid.serve("south", message).content)
        tensors = {name: change(tensor) for name, tensor in reply.tensors.items()}
        content = wire.pack_reply(replace(reply, tensors=tensors))
        if signer:
            wire.sign_reply(content, message.content, grid.key(signer))
        return Message(content, reply_to=message)

    return fault


def replayed(grid, message):
    earlier = next(m for m in grid.sent if m.metadata.dst_node_id == message.metadata.dst_node_id)
    return Message(grid.serve("south", earlier).content, reply_to=message)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (tampered(lambda tensor: tensor * torch.nan), "holds NaN"),
        (tampered(lambda tensor: tensor[1:]), "has shape"),
        (tampered(torch.clone, signer="north"), "not signed with its registered key"),
        (tampered(torch.clone, signer=None), "not signed with its registered key"),
        (replayed, "not signed with its registered key"),
        (lambda grid, message: Message(Error(2, MARKER), reply_to=message), "Flower's error 2"),
    ],
    ids=["NaN", "shape", "another site's key", "unsigned", "reply to another request", "raises"],
)
def test_a_bad_reply_is_left_out_by_name(federated, kits, fault, reason):
    outputs = federated(*LENIENT, grid=with_fault(kits, fault))
    [(place, text)] = reasons(outputs).items()
    assert place == ("train", 1, "south")
    assert reason in text
    assert MARKER not in str(outputs.summary)


def test_a_site_revoked_during_a_round_counts_no_more(federated, kits):
    def revoke(grid, message):
        kits.federation["sites"]["south"]["revoked"] = True
        assert kits.provision() == 0
        return grid.serve("south", message)

    outputs = federated(*LENIENT, grid=with_fault(kits, revoke, round_number=2))
    assert outputs.states("south") == ["done", "failed"]
    assert set(reasons(outputs).values()) == {"it has been revoked"}


def test_a_resumed_job_keeps_the_sites_that_it_began_with(federated, kits):
    federated("method.rounds=1")
    kits.federation["sites"]["east"] = {}
    assert kits.provision() == 0
    assert list(federated("method.rounds=2", resume=True).summary["sites"]) == [
        "north",
        "south",
        "west",
    ]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("method.name=central", "runs only in simulation"),
        ("federation.sites=north,suoth", "no site 'suoth'. Did you mean south?"),
        ("lora.site_ranks={site-0=2}", "lora.site_ranks: there is no site 'site-0'"),
    ],
)
def test_what_cannot_run_is_refused_before_a_folder_is_made(federated, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        federated(override)
    assert not (tmp_path / "out").exists()


def test_only_the_named_sites_take_part(federated, kits):
    outputs = federated("method.rounds=1", "federation.sites=west")
    assert list(outputs.summary["sites"]) == ["west"]
    assert kits.audit("north") == []


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ("README.md", None),
        ("model.safetensors", "south: its copy of the model differs"),
        ("chat_template.jinja", "south: its copy of the tokenizer differs"),
    ],
)
def test_a_sites_copy_of_the_model_must_be_the_same(federated, kits, model, changed, message):
    copy = shutil.copytree(model, kits.folder / "copy")
    with (copy / changed).open("ab") as file:
        file.write(b" ")
    kits.edit("south", model_folders={model.name: str(copy)})
    if message is None:
        assert federated("method.rounds=1").summary["status"] == "completed"
    else:
        with pytest.raises(JobError, match=message):
            federated("method.rounds=1")


def test_rows_that_change_during_a_job_are_noticed(federated, kits):
    federated("method.rounds=1")
    tiny.save_rows(kits.data / "south.jsonl", tiny.rows(30))
    CACHE._examples.clear()  # as when the worker restarts
    with pytest.raises(JobError, match="south: its rows have changed since the job began"):
        federated("method.rounds=2", resume=True)


def test_text_that_has_slipped_into_the_language_column_stays_home(federated, kits):
    tags = [MARKER, "sr-Latn", "de-Smith", "pt-BR"]
    rows = [row | {"lang": tags[n % 4]} for n, row in enumerate(tiny.rows())]
    tiny.save_rows(kits.data / "south.jsonl", rows)
    outputs = federated("method.rounds=1", "federation.sites=south")
    assert list(outputs.summary["languages"]) == ["other", "pt-BR", "sr-Latn"]
