"""Private jobs that stopped when two sites had paid for round 2, and the coordinator had not saved
it. Their rows have a `group` and no unit, so their ledgers protect the row."""

from pathlib import Path

import pytest

from tests.released.support import fedloom, json_lines, ledger, read_json, resume_job, submit

JOBS = ["private_simulation", "private_federation"]


def charges(events):
    """Without the time and the noisy result, which differ from run to run."""
    keys = ("job", "stage", "round", "purpose", "steps", "sample_rate", "unit", "public_splits")
    return [[event[key] for key in keys] for event in events]


def noise(events):
    return [event["noise_multiplier"] for event in events]


@pytest.mark.parametrize("name", JOBS)
def test_the_job_resumes_with_the_stored_replies_and_no_second_charge(released, name):
    expected = released(name)
    resume_job()

    summary = read_json("job/summary.json")
    assert (summary["status"], summary["rounds"]) == ("completed", 3)
    assert summary["job"] == expected["twin"]["summary"]["job"]
    for site, state in expected["states"].items():
        stopped, twin = expected["stopped"][site], expected["twin"]["sites"][site]["ledger"]
        now = ledger(state)
        assert charges(now["events"]) == charges(twin["events"])
        assert noise(now["events"]) == pytest.approx(noise(twin["events"]), rel=1e-3)
        assert now["epsilon"] == pytest.approx(twin["epsilon"], rel=1e-3)
        assert 1.9 < summary["sites"][site]["privacy"]["job_epsilon"] <= 2
        assert summary["sites"][site]["privacy"]["unit"] is None
        # Counts leave only for a public split, and must be of the rows that were public before.
        assert summary["sites"][site]["rows"] == expected["twin"]["summary"]["sites"][site]["rows"]

        fedloom("audit", state, "--head", stopped["audit"]["head"])
        entries = json_lines(Path(state, "audit.jsonl").read_text())[stopped["audit"]["entries"] :]
        first = next(entry for entry in entries if entry["event"] == "reply")
        if site in expected["answered"]:
            assert first["decision"] == "repeated"
            assert first["reply"] == stopped["audit"]["last"]["reply"]
        else:
            assert first["decision"] == "answered"


@pytest.mark.parametrize("name", JOBS)
def test_the_ledgers_hold_the_released_events_and_epsilon(released, name):
    expected = released(name)
    for site, state in expected["states"].items():
        then, now = expected["stopped"][site]["ledger"], ledger(state)
        assert now["epsilon"] == pytest.approx(then["epsilon"], rel=1e-6)
        assert now["delta"] == then["delta"]
        for old, new in zip(then["events"], now["events"], strict=True):
            assert old.items() <= new.items()


@pytest.mark.thorough
def test_a_new_job_adds_to_the_released_ledgers_under_their_unit(released):
    expected = released("private_federation")
    submit("next")

    for site, state in expected["states"].items():
        then, now = expected["stopped"][site]["ledger"], ledger(state)
        assert charges(now["events"])[: len(then["events"])] == charges(then["events"])
        assert {event["unit"] for event in now["events"]} == {None}
        assert now["epsilon"] > then["epsilon"] + 0.3
        reported = read_json("next/summary.json")["sites"][site]["epsilon"]
        assert reported == pytest.approx(now["epsilon"])


@pytest.mark.thorough
def test_a_new_simulation_adds_to_the_ledgers_of_a_released_site_root(released):
    expected = released("private_simulation")
    fedloom("simulate", "recipe.toml", "--out", "next", "--set", "simulation.site_root=job/sites")

    for site, state in expected["states"].items():
        now = ledger(state)
        assert {event["unit"] for event in now["events"]} == {None}
        assert now["epsilon"] > max(2, expected["stopped"][site]["ledger"]["epsilon"])
