"""The child's side of a study: starts Ray once, and gives each worker one whole cell at a time.

Flower's engine polls for every message, which takes longer than a small model's round. Cells are
independent, so running them side by side keeps the cores as busy without any such wait.
"""

import os
from collections import deque
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from fedloom.errors import FedloomError, InputError, JobError, first_line
from fedloom_api.launcher.pool import Pool
from fedloom_api.launcher.workers import start_workers
from fedloom_api.studies.folder import StudyFolder
from fedloom_api.studies.plan import Cell
from fedloom_api.studies.worker import attempt, open_cell
from server_app.outputs.run_log import Writer, end_line
from server_app.rounds.progress import Progress

_TICK_SECONDS = 2
_DIED = "Its worker died, perhaps for lack of memory{}. Try fewer simulation.workers."

Waiting = deque[tuple[int, Cell]]  # each with its number in the study


def run(log: Writer, out: str, cells: list[dict[str, Any]]) -> None:
    folder, planned = StudyFolder(Path(out)), list(map(Cell.model_validate, cells))
    waiting = deque((n, cell) for n, cell in enumerate(planned) if not folder.is_finished(cell))
    parameters = _open_first(folder, waiting, len(cells), log)
    if waiting:
        os.environ.setdefault("RAY_worker_niceness", "0")  # or any other program would starve them
        wish, note = planned[0].recipe.simulation, Progress(log.show).note
        # By all cells and not by those that are left, so that resuming keeps the thread count.
        pool = start_workers(wish, len(cells), parameters, [folder.path], note)
        log.write({"workers": pool.workers})
        _work_through(out, waiting, pool, log)
    log.write({"exit": 0})


def _open_first(folder: StudyFolder, waiting: Waiting, cell_count: int, log: Writer) -> int:
    """Finds bad data before Ray starts, fetches the model once, and returns the model's size."""
    errors = []
    while waiting:
        try:
            with open_cell(folder, waiting[0][1]) as (job, _):
                return job.task.parameter_count()
        except FedloomError as error:
            errors.append(error)
            log.write({"ended": waiting.popleft()[0], "failure": end_line(error)})
    if len(errors) == cell_count and isinstance(errors[0], InputError):
        raise errors[0]
    return 0


def _work_through(out: str, waiting: Waiting, pool: Pool, log: Writer) -> None:
    # Tasks and not actors: Ray keeps their processes too, and replaces one that dies.
    # Ray ends one that has held a GPU, though, so that the next cell finds that memory free.
    task = ray.remote(num_cpus=pool.share, num_gpus=pool.gpu_share, max_retries=0)(attempt)
    running: dict[Any, int] = {}
    while waiting or running:
        while waiting and len(running) < pool.workers:
            number, cell = waiting.popleft()
            running[task.remote(out, cell.model_dump(exclude_unset=True))] = number
            log.write({"started": number})
        for result in ray.wait(list(running), timeout=_TICK_SECONDS)[0]:
            try:
                failure = ray.get(result)
            except RayError as death:
                error = JobError(_DIED.format(f" ({first_line(death)})"), _DIED.format(""))
                failure = end_line(error)
            log.write({"ended": running.pop(result), "failure": failure})
        log.write({"tick": True})
