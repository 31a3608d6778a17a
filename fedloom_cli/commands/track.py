"""fedloom track DIR"""

import time
from argparse import Namespace
from collections import defaultdict
from pathlib import Path

from fedloom.errors import InputError
from fedloom.report.wording import counted
from fedloom.runtime.extras import require_extras
from fedloom_api.studies.folder import StudyFolder
from fedloom_api.studies.site_scores import ScoredJob
from fedloom_api.studies.tracking import Dashboard, MLflow, Points, TensorBoard, points_of
from server_app.outputs.folder import OutputFolder

_POLL_SECONDS = 5


def run(arguments: Namespace) -> None:
    if not (arguments.tensorboard or arguments.mlflow):
        raise InputError("Say where to copy to: --tensorboard LOGDIR, --mlflow FILE, or both.")
    asked = [name for name in ("tensorboard", "mlflow") if getattr(arguments, name)]
    require_extras("fedloom track", *asked)
    folder = arguments.folder
    status = OutputFolder(folder).read_summary()["status"]
    dashboards: list[Dashboard] = []
    if arguments.tensorboard:
        dashboards.append(TensorBoard(arguments.tensorboard))
    if arguments.mlflow:
        experiment = folder.name if StudyFolder(folder).holds_study() else "fedloom"
        dashboards.append(MLflow(arguments.mlflow, experiment))

    copied: dict[str, Points] = defaultdict(dict)
    statuses: dict[str, str] = {}
    while True:
        for name, job in _jobs(folder).items():
            if statuses.get(name) == "completed":
                continue
            now = job.summary["status"]  # read first: the records are then at least as new
            new = {key: value for key, value in points_of(job).items() if key not in copied[name]}
            if new or now != statuses.get(name):
                for dashboard in dashboards:
                    dashboard.add(name, job, new)
            copied[name] |= new
            statuses[name] = now
        if not (arguments.follow and status == "running"):
            break
        time.sleep(_POLL_SECONDS)
        status = OutputFolder(folder).read_summary()["status"]
    values = sum(map(len, copied.values()))
    print(f"Copied {counted(values, 'value')} of {counted(len(copied), 'job')}.")


def _jobs(folder: Path) -> dict[str, ScoredJob]:
    study = StudyFolder(folder)
    if not study.holds_study():
        return {folder.name: ScoredJob(OutputFolder(folder))}
    jobs = {}
    for cell in study.read_summary()["cells"]:
        place = cell["partition"], cell["method"], cell["replicate"]
        if (study.job(*place).path / "summary.json").exists():
            jobs["/".join(map(str, place))] = ScoredJob(study.job(*place))
    return jobs
