"""Follows a submitted job through its runs' logs, and brings its outputs home."""

import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import httpx

from fedloom.errors import InputError, JobError
from fedloom_api.remote.operator import Operator
from server_app.outputs import run_log
from server_app.outputs.folder import OutputFolder
from server_app.rounds.progress import Watcher, print_event

_POLL_SECONDS = 0.5
_PATIENCE_SECONDS = 300  # for a coordinator that is away, or a run that does not begin


def follow(
    operator: Operator, run: int, watcher: Watcher = print_event, until_claimed: bool = False
) -> None:
    """Returns when the job has completed or, if asked, when its input has passed all checks."""
    for line in run_log.follow(_lines(operator, run), watcher):
        if until_claimed and "claimed" in line:
            return


def _lines(operator: Operator, run: int) -> Iterator[run_log.Line]:
    """Those of the run, and of each that resumes it."""
    offset, last_seen, is_away, looks_after_its_end = 0, time.monotonic(), False, 0
    while True:
        is_overdue = time.monotonic() - last_seen > _PATIENCE_SECONDS
        try:
            text = operator.run_log(run, offset)
            record = operator.control.run(run) if text is None else None
        except httpx.HTTPError as error:
            is_refusal = isinstance(error, httpx.HTTPStatusError) and error.response.is_client_error
            if is_refusal or is_overdue:
                raise
            if not is_away:
                yield {"kind": "warning", "text": "The coordinator does not answer. Trying again."}
            text, record, is_away = None, None, True
        if record:
            looks_after_its_end += record.finished
            if looks_after_its_end > 10:  # time for the coordinator to resume it
                reason = "an operator stopped it" if record.stopped else record.details
                raise JobError(f"The job ended before it began: {reason}")
            if is_overdue:
                raise JobError(
                    f"The job has not begun in {_PATIENCE_SECONDS} s. See the coordinator's log."
                )
        if text is not None:
            offset, last_seen, is_away = offset + text.rfind(b"\n") + 1, time.monotonic(), False
            for line in run_log.parse_lines(text):
                if "resumed_as" in line:
                    yield {"kind": "warning", "text": "The job was cut off, and is being resumed."}
                    yield from _lines(operator, line["resumed_as"])
                yield line
        time.sleep(_POLL_SECONDS)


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
