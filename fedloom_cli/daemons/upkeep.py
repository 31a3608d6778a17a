"""The coordinator's chores: the SuperLink's keys follow the roster, and cut-off jobs resume."""

import logging
from contextlib import suppress

import httpx

from fedloom.errors import FedloomError
from fedloom.flower_internals import Control, RunRecord
from fedloom.keys import public_text
from fedloom_cli.remote.bundle import start_run
from server_app.coordinator_kit import CoordinatorState, Roster
from server_app.outputs import OutputFolder
from server_app.run_log import Line, RunLog, is_end

_MAX_ATTEMPTS = 5  # in a row without a saved round

_log = logging.getLogger(__name__)


def register_roster(control: Control, roster: Roster) -> None:
    nodes = {node.key: node for node in control.nodes()}
    wanted = {public_text(key): (name, key) for name, key in roster.site_keys().items()}
    for text, node in nodes.items():
        if text not in wanted and node.status != "unregistered":
            control.unregister(node.id)
            _log.info("Revoked the key ending in %s.", text[-12:])
    for text, (name, key) in wanted.items():
        if text not in nodes:
            control.register(key)
            _log.info("Registered site %s.", name)
        elif nodes[text].status == "unregistered":
            _log.warning("The key of site %s was revoked earlier. It needs a new one.", name)


class JobKeeper:
    """Finds runs whose ServerApp is gone without a last word."""

    def __init__(self, control: Control, state: CoordinatorState) -> None:
        self._control = control
        self._state = state
        self._ended: set[str] = set()

    def look(self) -> None:
        for path in self._state.runs.glob("*.jsonl"):
            if path.stem in self._ended or not path.stem.isdecimal():
                continue
            log = RunLog(self._state.runs, int(path.stem))
            if log.is_being_written():
                continue
            lines = log.lines()
            if not any(map(is_end, lines)):
                log.end(self._settle(int(path.stem), lines))
            self._ended.add(path.stem)

    def _settle(self, number: int, lines: list[Line]) -> Line:
        try:
            run = self._control.run(number)
        except httpx.HTTPStatusError as error:
            if error.response.status_code != httpx.codes.NOT_FOUND:
                raise
            return {"exit": 1, "error": "The SuperLink has forgotten the job. Submit it again."}
        claimed, saved = (any(key in line for line in lines) for key in ("claimed", "saved"))
        attempt = 1 if saved else run.config.get("attempt", 0) + 1
        if run.stopped:
            self._note(run, claimed, "interrupted")
            return {"exit": 1, "error": "An operator stopped the job. Continue it with --resume."}
        if attempt > _MAX_ATTEMPTS:
            end: Line = {
                "exit": 1,
                "error": f"The job was cut off {attempt} times without finishing a round, perhaps "
                "for lack of memory at the coordinator. Fix the cause, and submit with --resume.",
            }
            self._note(run, claimed, "failed", end["error"])
        else:
            again = {"resume": claimed or run.config["resume"], "attempt": attempt}
            end = {"resumed_as": start_run(self._control, run.config | again)}
            _log.warning("The job %s was cut off. Resuming it.", run.config["job"])
        with suppress(httpx.HTTPError):  # Flower would take a minute to notice by itself
            self._control.stop(number)
        return end

    def _note(self, run: RunRecord, claimed: bool, status: str, error: str | None = None) -> None:
        if claimed:
            with suppress(FedloomError):
                OutputFolder(self._state.jobs / run.config["job"]).note_end(status, error)
