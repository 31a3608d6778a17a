"""The coordinator's resuming of jobs, against a SuperLink in memory."""

import json
from dataclasses import replace

import pytest

from fedloom.flower.internals import RunRecord
from fedloom_api.daemons.maintenance import JobResumer
from server_app.federation.coordinator_kit import CoordinatorState
from server_app.outputs.run_log import RunLog


class Link:
    def __init__(self, folder):
        self.state, self.runs = CoordinatorState(folder), {}
        self.summary = self.state.jobs / "job" / "summary.json"
        self.summary.parent.mkdir(parents=True)
        self.summary.write_text('{"format": 1, "status": "running"}')
        self.state.runs.mkdir()
        self.resumer = JobResumer(self, self.state)
        self.start({}, {"job": "job", "resume": False, "attempt": 0})

    def start(self, files, config):
        number = len(self.runs) + 1
        self.runs[number] = RunRecord(number, config, False, False, "")
        return number

    def stop(self, number, stopped=True):
        if not self.runs[number].finished:
            self.runs[number] = replace(self.runs[number], finished=True, stopped=stopped)

    def run(self, number):
        return self.runs[number]

    def recent_runs(self):
        return list(self.runs.values())

    def crash(self, *said):
        with RunLog(self.state.runs, len(self.runs)).writing() as log:
            for key in said:
                log.write({key: True})
            started = len(self.runs)
            self.resumer.look()
            assert len(self.runs) == started  # it is alive until here
        self.resumer.look()

    @property
    def status(self):
        return json.loads(self.summary.read_text())["status"]


@pytest.fixture
def link(tmp_path):
    return Link(tmp_path)


def test_a_job_is_resumed_while_it_gets_anywhere_and_then_given_up(link):
    for _ in range(8):
        link.crash("claimed", "saved")
    for _ in range(4):
        link.crash("claimed")
    assert (len(link.runs), link.status) == (13, "running")
    assert link.runs[13].config["resume"]
    link.crash("claimed")
    assert (len(link.runs), link.status) == (13, "failed")
    assert all(run.finished for run in link.runs.values())


def test_a_run_that_never_claimed_its_folder_does_not_take_over_anothers(link):
    link.crash()
    assert link.runs[2].config["resume"] is False


@pytest.mark.parametrize(
    ("stopped", "expected"), [(True, (2, "interrupted")), (False, (3, "running"))]
)
def test_a_successor_that_ends_before_it_has_a_log_is_settled_too(link, stopped, expected):
    link.crash("claimed")
    link.resumer.look()
    link.stop(2, stopped)
    for _ in range(3):
        link.resumer.look()
    assert (len(link.runs), link.status) == expected


def test_a_full_disk_or_a_new_supervisor_starts_no_second_successor(link, monkeypatch):
    def full(log, line):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(RunLog, "append", full)
        with pytest.raises(OSError, match="No space"):
            link.crash("claimed")
    JobResumer(link, link.state).look()
    assert RunLog(link.state.runs, 1).lines()[-1] == {"resumed_as": 2}
    assert (len(link.runs), link.status) == (2, "running")
