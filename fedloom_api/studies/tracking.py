"""Copies jobs' curves and scores to TensorBoard or MLflow, from their output folders.

Reading the folder serves every kind of run alike, and keeps both libraries out of the job itself.
"""

import hashlib
import os
import re
import time
from collections import defaultdict
from pathlib import Path

from fedloom.errors import InputError, file_errors, first_line
from fedloom.recipe.loading import leaves
from fedloom.runtime.extras import require_extras
from fedloom.storage.files import folder_name
from fedloom_api.studies.folder import StudyFolder
from fedloom_api.studies.site_scores import ScoredJob
from fedloom_api.studies.statistics import describe
from server_app.outputs.curves import by_round, mean_curve, validation_curves
from server_app.outputs.folder import OutputFolder
from server_app.outputs.outcome import given_scores

Points = dict[tuple[str, int], float]  # by tag and round

_POLL_SECONDS = 5
_JOB_TAG = "fedloom.job"
_MLFLOW_STATUS = {"completed": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}


def track(
    folder: Path, tensorboard: Path | None, mlflow: Path | None, follow: bool = False
) -> dict[str, Points]:
    """Replaces whatever was copied of these jobs before. Returns what is now there, by job."""
    if not (tensorboard or mlflow):
        raise InputError("Say where to copy to: --tensorboard LOGDIR, --mlflow FILE, or both.")
    require_extras(
        "fedloom track", *["tensorboard"] * bool(tensorboard), *["mlflow"] * bool(mlflow)
    )
    status = OutputFolder(folder).read_summary()["status"]
    dashboards: list[TensorBoard | MLflow] = [TensorBoard(tensorboard)] if tensorboard else []
    if mlflow:
        experiment = folder.name if StudyFolder(folder).holds_study() else "fedloom"
        dashboards.append(MLflow(mlflow, experiment))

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
        if not (follow and status == "running"):
            return copied
        time.sleep(_POLL_SECONDS)
        status = OutputFolder(folder).read_summary()["status"]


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


def points_of(job: ScoredJob) -> Points:
    points: Points = {}
    for measure, curves in (
        ("train_loss", by_round(job.records, "train_loss")),
        ("validation_loss", validation_curves(job.recipe, job.records)),
    ):
        named = {f"{measure}_by_site/{site}": curve for site, curve in curves.items()}
        for tag, curve in ({measure: mean_curve(list(curves.values()))} | named).items():
            points |= {(tag, step): value for step, value in curve.items()}
    for moment, step in (("before", 0), ("after", job.summary["rounds"])):
        by_score: dict[str, list[float]] = defaultdict(list)
        for site, reply in job.replies(moment).items():
            for score, value in given_scores(job.scores, reply["scores"]).items():
                if value is not None:
                    points[f"test_{score}_by_site/{site}", step] = value
                    by_score[score].append(value)
        for score, values in by_score.items():
            for statistic, value in describe(values, job.scores[score]).items():
                if value is not None:
                    points[f"test_{score}/{statistic}", step] = value
    return points


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        from tensorboard.summary import Writer

        self._open = Writer
        self._folder = folder
        self._begun: set[Path] = set()

    def add(self, name: str, job: ScoredJob, points: Points) -> None:
        run = self._folder.joinpath(*map(folder_name, name.split("/")), job.summary["job"])
        if run not in self._begun:
            self._begun.add(run)
            for earlier in run.glob("events.out.tfevents.*"):
                earlier.unlink()
        with file_errors(f"Cannot write to {self._folder}"):
            run.mkdir(parents=True, exist_ok=True)
        writer = self._open(str(run))
        for (tag, step), value in points.items():
            writer.add_scalar(tag, value, step)
        writer.close()


class MLflow:
    """Writes to an SQLite file, and never to a server."""

    def __init__(self, database: Path, experiment: str) -> None:
        os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
        from mlflow import MlflowClient

        try:
            database.parent.mkdir(parents=True, exist_ok=True)
            database.touch()  # MLflow would retry an unusable path for minutes
            self._client = MlflowClient(f"sqlite:///{database}")
            known = self._client.get_experiment_by_name(experiment)
            files = database.with_name("mlruns").as_uri()
            self._experiment = (
                known.experiment_id if known else self._client.create_experiment(experiment, files)
            )
        except Exception as error:  # MLflow, SQLAlchemy and Alembic each have their own
            raise InputError(f"Cannot use {database} for MLflow: {first_line(error)}") from error
        self._runs: dict[str, str] = {}

    def add(self, name: str, job: ScoredJob, points: Points) -> None:
        from mlflow.entities import Metric

        if name not in self._runs:
            self._runs[name] = self._begin(name, job)
        now = int(1000 * time.time())
        metrics = [Metric(_key(tag), value, now, step) for (tag, step), value in points.items()]
        for start in range(0, len(metrics), 1000):  # MLflow's limit
            self._client.log_batch(self._runs[name], metrics[start : start + 1000])
        if status := _MLFLOW_STATUS.get(job.summary["status"]):
            self._client.set_terminated(self._runs[name], status)

    def _begin(self, name: str, job: ScoredJob) -> str:
        from mlflow.entities import Param

        tags = {_JOB_TAG: job.summary["job"]}
        for earlier in self._client.search_runs([self._experiment]):
            if earlier.data.tags.get(_JOB_TAG) == tags[_JOB_TAG]:
                self._client.delete_run(earlier.info.run_id)
        run: str = self._client.create_run(self._experiment, tags=tags, run_name=name).info.run_id
        settings = leaves(job.recipe.model_dump(exclude_none=True))
        params = [Param(_key(".".join(key)), str(value)[:6000]) for key, value in settings]
        for start in range(0, len(params), 100):
            self._client.log_batch(run, params=params[start : start + 100])
        return run


def _key(tag: str) -> str:
    """MLflow takes few characters, and nothing that looks like a path. Names must stay apart."""
    head, slash, tail = tag.partition("/")
    plain = re.sub(r"[^\w .-]", "_", head) + slash + re.sub(r"[^\w -]", "_", tail)
    return plain if plain == tag else f"{plain}-{hashlib.sha256(tag.encode()).hexdigest()[:6]}"
