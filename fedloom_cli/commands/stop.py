"""fedloom stop JOB"""

import time
from argparse import Namespace
from contextlib import suppress

import httpx

from fedloom.errors import JobError
from fedloom_api.remote.operator import connect

_PATIENCE_SECONDS = 90


def run(arguments: Namespace) -> None:
    job, give_up_at = arguments.job, time.monotonic() + _PATIENCE_SECONDS
    with connect(arguments.kit) as operator:
        operator.require_job(job)
        while True:  # the coordinator may be resuming it at this very moment
            for live in operator.live_runs(job):
                with suppress(httpx.HTTPStatusError):  # it has just ended
                    operator.control.stop(live.id)
            status = (operator.summary(job) or {}).get("status", "gone")
            if status != "running" and not operator.live_runs(job):
                break
            if time.monotonic() > give_up_at:
                raise JobError(f"{job} has not stopped yet. See the coordinator's log.")
            time.sleep(0.5)
    if status == "completed":
        print(f"The job {job} has completed, so there is nothing to stop.")
    else:
        print(f"The job {job} has stopped ({status}). To continue it, submit it with --resume.")
