"""fedloom status [JOB]"""

import json
from argparse import Namespace
from typing import Any

from fedloom.report.wording import counted, printable
from fedloom_api.remote.operator import Operator, connect

_SITE_STATES = {"registered": "never connected", "unregistered": "revoked"}
_JOB_FACTS = ("status", "method", "rounds", "error", "warnings")


def run(arguments: Namespace) -> None:
    with connect(arguments.kit) as operator:
        if arguments.job:
            operator.require_job(arguments.job)
        status = {"sites": _sites(operator), "jobs": _jobs(operator, arguments.job)}
    if arguments.json:
        print(json.dumps(status, indent=2))
        return
    width = max(map(len, ["Sites", *status["sites"], *status["jobs"]])) + 2
    lines = ["Sites", *(f"  {name:<{width}}{state}" for name, state in status["sites"].items())]
    lines.append("Jobs" if status["jobs"] else "No jobs yet.")
    for name, job in status["jobs"].items():
        work = (
            f", {job['method']}, {counted(job['rounds'], 'round')} done" if "method" in job else ""
        )
        lines.append(f"  {name:<{width}}{job['status']}{work}")
        if arguments.job:
            lines += filter(None, [job.get("error"), *job.get("warnings", [])])
    print(printable("\n".join(lines)))


def _sites(operator: Operator) -> dict[str, Any]:
    by_key = {node.key: node.status for node in operator.control.nodes()}
    states = {name: by_key.get(key, "registered") for name, key in operator.roster().sites.items()}
    return {name: _SITE_STATES.get(state, state) for name, state in states.items()}


def _jobs(operator: Operator, only: str | None) -> dict[str, Any]:
    live = {run.config["job"] for run in operator.live_runs(only)}
    jobs = {}
    for name in [only] if only else sorted({*operator.jobs(), *live}):
        summary = operator.summary(name) or {"status": "failed"}
        jobs[name] = {key: summary[key] for key in _JOB_FACTS if key in summary}
        if name in live and summary["status"] != "running":  # the summary is the last run's
            jobs[name] = {"status": "starting"}
    return jobs
