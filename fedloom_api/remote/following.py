"""Follows a submitted job through its runs' logs, and brings its outputs home."""

import time
from pathlib import Path
from urllib.parse import quote

import httpx

from fedloom.errors import InputError, JobError
from fedloom_api.launcher.display import open_display
from fedloom_api.remote.operator import Operator
from server_app.outputs.folder import OutputFolder
from server_app.outputs.run_log import Line, parse_lines
from server_app.rounds.progress import Event, Watcher

_POLL_SECONDS = 0.5
_PATIENCE_SECONDS = 300  # for a coordinator that is away, or a run that does not begin


def follow(operator: Operator, run: int, until_claimed: bool = False) -> None:
    """Returns when the job has completed or, if asked, when its input has passed all checks."""
    with open_display() as watcher:
        reader = _LogReader(operator, run)
        while True:
            for line in reader.new_lines(watcher):
                match line:
                    case {"exit": 0}:
                        return
                    case {"claimed": True} if until_claimed:
                        return
                    case {"exit": status, "error": text}:
                        raise (InputError if status == InputError.exit_status else JobError)(text)
                    case {"resumed_as": successor}:
                        watcher(Event("warning", "The job was cut off, and is being resumed."))
                        reader = _LogReader(operator, successor)
                    case {"kind": _}:
                        watcher(Event(**line))
            time.sleep(_POLL_SECONDS)


class _LogReader:
    def __init__(self, operator: Operator, run: int) -> None:
        self._operator = operator
        self._run = run
        self._offset = 0
        self._last_seen = time.monotonic()
        self._is_away = False
        self._looks_after_its_end = 0

    def new_lines(self, watcher: Watcher) -> list[Line]:
        try:
            text = self._read()
        except httpx.HTTPError as error:
            is_refusal = isinstance(error, httpx.HTTPStatusError) and error.response.is_client_error
            if is_refusal or time.monotonic() - self._last_seen > _PATIENCE_SECONDS:
                raise
            if not self._is_away:
                watcher(Event("warning", "The coordinator does not answer. Trying again."))
            self._is_away = True
            return []
        self._is_away = False
        self._offset += text.rfind(b"\n") + 1
        return parse_lines(text)

    def _read(self) -> bytes:
        headers = {"Range": f"bytes={self._offset}-"}
        response = self._operator.files.get(f"runs/{self._run}.jsonl", headers=headers)
        if response.status_code == httpx.codes.NOT_FOUND:
            self._require_starting()
            return b""
        self._last_seen = time.monotonic()
        if response.status_code == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
            return b""
        whole = response.raise_for_status().status_code != httpx.codes.PARTIAL_CONTENT
        return response.content[self._offset :] if whole else response.content

    def _require_starting(self) -> None:
        run = self._operator.control.run(self._run)
        self._looks_after_its_end += run.finished
        if self._looks_after_its_end > 10:  # time for the coordinator to resume it
            reason = "an operator stopped it" if run.stopped else run.details
            raise JobError(f"The job ended before it began: {reason}")
        if time.monotonic() - self._last_seen > _PATIENCE_SECONDS:
            raise JobError(
                f"The job has not begun within {_PATIENCE_SECONDS} s. See the coordinator's log."
            )


def require_own_folder(operator: Operator, job: str, out: Path) -> None:
    """Refuses a folder that holds anything but an earlier download of this job."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    summary = operator.summary(job)
    is_download = summary is not None and (out / "summary.json").exists()
    if not (summary and is_download and OutputFolder(out).read_summary()["job"] == summary["job"]):
        raise InputError(f"{out} is not empty, and is no copy of {job}. Choose another --out.")


def download(operator: Operator, job: str, out: Path) -> None:
    require_own_folder(operator, job, out)
    try:
        _copy(operator, f"jobs/{job}", out)
    except OSError as error:
        raise JobError(
            f"Cannot write to {out}: {error.strerror}. The coordinator still has the job: fix "
            f"the cause and run `fedloom fetch {job}`."
        ) from error


def _copy(operator: Operator, folder: str, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    # The summary comes first: it is what marks the folder as this job's, should the rest fail.
    for entry in sorted(operator.listing(folder), key=lambda e: e["name"] != "summary.json"):
        name = entry["name"]
        if name == "checkpoints" or name.startswith(".") or "/" in name:
            continue
        if entry["type"] == "directory":
            _copy(operator, f"{folder}/{quote(name)}", target / name)
            continue
        draft = target / f".{name}.draft"
        with operator.files.stream("GET", f"{folder}/{quote(name)}") as response:
            response.raise_for_status()
            with draft.open("wb") as file:
                file.writelines(response.iter_bytes())
        draft.replace(target / name)
