"""Jobs on a real federation. Each call connects afresh, with an operator's kit."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from fedloom.errors import InputError, JobError
from fedloom.recipe.values import require_name
from fedloom_api.arguments import Overrides, RecipeSource, StrPath, absolute, read_recipe
from fedloom_api.jobs import Result
from fedloom_api.remote.bundle import job_config, start_run
from fedloom_api.remote.following import download, follow, require_own_folder
from fedloom_api.remote.operator import connect
from server_app.outputs.folder import fresh_output_path
from server_app.rounds.progress import Event, Watcher, print_event

_STOP_SECONDS = 90
_SITE_STATES = {"registered": "never connected", "unregistered": "revoked"}
_JOB_FACTS = ("status", "method", "rounds", "error", "warnings")


@dataclass
class RemoteJob:
    """It goes on at the coordinator, whatever becomes of this process."""

    name: str
    out: Path
    kit: StrPath | None
    _run: int | None  # Flower's, until it has been followed to its end

    def follow(self, watch: Watcher | None = print_event, *, until_started: bool = False) -> None:
        """Shows its progress from the start, and raises if it fails or is stopped."""
        if self._run is not None:
            with connect(self.kit) as operator:
                follow(operator, self._run, watch or (lambda event: None), until_started)
            self._run = self._run if until_started else None

    def fetch(self, watch: Watcher | None = print_event) -> Result:
        """Waits for its end, and downloads its outputs. See their summary for its status."""
        with connect(self.kit) as operator:
            require_own_folder(operator, self.name, self.out)
        self.follow(watch)
        with connect(self.kit) as operator:
            download(operator, self.name, self.out)
        return Result(self.out)

    def stop(self) -> str:
        """Keeps its finished rounds, and returns its status."""
        give_up_at = time.monotonic() + _STOP_SECONDS
        with connect(self.kit) as operator:
            while time.monotonic() < give_up_at:  # the coordinator may be resuming it right now
                for live in operator.live_runs(self.name):
                    with suppress(httpx.HTTPStatusError):  # it has just ended
                        operator.control.stop(live.id)
                state: str = (operator.summary(self.name) or {}).get("status", "gone")
                if state != "running" and not operator.live_runs(self.name):
                    self._run = None
                    return state
                time.sleep(0.5)
        raise JobError(f"{self.name} has not stopped yet. See the coordinator's log.")


def submit(
    recipe: RecipeSource,
    out: StrPath | None = None,
    overrides: Overrides = None,
    *,
    kit: StrPath | None = None,
    name: str | None = None,
    resume: bool = False,
    watch: Watcher | None = print_event,
) -> RemoteJob:
    """Returns as soon as the coordinator has the job. `out` is where `fetch` will put it."""
    source, settings = read_recipe(recipe, out, overrides)
    if resume and not (name or out):
        raise InputError("--resume needs the --name or the --out of the job to continue.")
    try:
        name = require_name(name or absolute(out or fresh_output_path(source)).name)
    except ValueError as error:
        raise InputError(f"{error} Give the job a --name.") from None
    path = absolute(out or Path("runs", name))
    with connect(kit) as operator:
        if operator.live_runs(name):
            raise InputError(f"The job {name} is running. Follow it with `fedloom fetch {name}`.")
        if operator.summary(name) and not resume:
            raise InputError(
                f"The coordinator already has a job {name}. Continue it with --resume, or choose "
                "another --name."
            )
        require_own_folder(operator, name, path)
        run = start_run(operator.control, job_config(name, settings, resume))
    note = f"Submitted {name}. Each site uses its data set {settings.data.name!r}."
    if not settings.task.labels and (labels := settings.without_simulation().task.labels):
        listed = ", ".join(map(str, labels))
        note += f"\nSites use only rows with a label of {settings.data.path}: {listed}."
        note += "\nIf they hold other labels, stop the job and set task.labels."
    if watch:
        watch(Event("note", note))
    return RemoteJob(name, path, kit, run)


def find_job(name: str, out: StrPath | None = None, *, kit: StrPath | None = None) -> RemoteJob:
    with connect(kit) as operator:
        operator.require_job(name)
        live = operator.live_runs(name)
    return RemoteJob(name, absolute(out or Path("runs", name)), kit, live[-1].id if live else None)


def status(job: str | None = None, *, kit: StrPath | None = None) -> dict[str, dict[str, Any]]:
    """The state of the `sites` and of the `jobs`, each by name."""
    with connect(kit) as operator:
        if job:
            operator.require_job(job)
        nodes = {node.key: node.status for node in operator.control.nodes()}
        sites = {
            name: nodes.get(key, "registered") for name, key in operator.roster().sites.items()
        }
        live = {run.config["job"] for run in operator.live_runs(job)}
        jobs = {}
        for name in [job] if job else sorted({*operator.jobs(), *live}):
            summary = operator.summary(name) or {"status": "failed"}
            jobs[name] = {key: summary[key] for key in _JOB_FACTS if key in summary}
            if name in live and summary["status"] != "running":  # the summary is the last run's
                jobs[name] = {"status": "starting"}
    return {"sites": {name: _SITE_STATES.get(s, s) for name, s in sites.items()}, "jobs": jobs}
