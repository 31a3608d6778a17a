"""fedloom fetch JOB"""

from argparse import Namespace
from pathlib import Path

from fedloom.errors import JobError
from fedloom.report.wording import printable
from fedloom_api.remote.following import download, follow, require_own_folder
from fedloom_api.remote.operator import connect
from server_app.outputs.folder import OutputFolder
from server_app.report.text import closing_text


def run(arguments: Namespace) -> None:
    job = arguments.job
    output = OutputFolder(arguments.out or Path("runs", job).absolute())
    with connect(arguments.kit) as operator:
        operator.require_job(job)
        require_own_folder(operator, job, output.path)
        for live in operator.live_runs(job)[-1:]:
            follow(operator, live.id)
        download(operator, job, output.path)
    if (status := output.read_summary()["status"]) != "completed":
        raise JobError(f"The job's status is: {status}. What it has so far is in {output.path}.")
    print(printable(closing_text(output)))
