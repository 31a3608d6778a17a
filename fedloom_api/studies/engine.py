"""The child's side of a study: starts Ray once, and gives each worker one whole cell at a time.

Flower's engine polls for every message, which takes longer than a small model's round. Cells are
independent, so running them side by side keeps the cores as busy without any such wait.
"""

import gc
import os
import traceback
from collections import deque
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from fedloom.errors import FedloomError, InputError, JobError, first_line, storable
from fedloom_api.launcher.child import Send, obey
from fedloom_api.launcher.pool import Pool
from fedloom_api.launcher.workers import start_workers
from fedloom_api.studies.folder import StudyFolder
from fedloom_api.studies.plan import Cell
from server_app.outputs.run_log import end_line

_TICK_SECONDS = 2

Outcome = dict[str, str | None]  # a cell's error for the screen, and for the study's folder


def _run(order: dict[str, Any], send: Send) -> None:
    folder = StudyFolder(Path(order["out"]))
    cells = [Cell.model_validate(cell) for cell in order["cells"]]
    waiting = deque(number for number, cell in enumerate(cells) if not folder.is_finished(cell))
    parameters = _open_first(folder, cells, waiting, send)
    if waiting:
        os.environ.setdefault("RAY_worker_niceness", "0")  # or any other program would starve them
        # By all cells and not by those that are left, so that resuming keeps the thread count.
        pool = start_workers(cells[0].recipe.simulation, len(cells), parameters, [folder.path])
        send({"workers": pool.workers, "text": pool.describe()})
        _work_through(folder, cells, waiting, pool, send)
    send({"exit": 0})


def _open_first(folder: StudyFolder, cells: Sequence[Cell], waiting: deque[int], send: Send) -> int:
    """Finds bad data before Ray starts, fetches the model once, and returns the model's size."""
    from fedloom_api.studies.worker import open_cell

    errors = []
    while waiting:
        try:
            with open_cell(folder, cells[waiting[0]]) as (job, _):
                return job.task.parameter_count()
        except FedloomError as error:
            errors.append(error)
            send({"ended": waiting.popleft(), **_told(error)})
    if len(errors) == len(cells) and isinstance(errors[0], InputError):
        raise errors[0]
    return 0


def _work_through(
    folder: StudyFolder, cells: Sequence[Cell], waiting: deque[int], pool: Pool, send: Send
) -> None:
    import ray
    from ray.exceptions import RayError

    # Imported by name, or Ray would send a copy of this module's functions with every cell.
    from fedloom_api.studies.engine import attempt

    # Tasks and not actors: Ray keeps their processes too, and replaces one that dies.
    # Ray ends one that has held a GPU, though, so that the next cell finds that memory free.
    task = ray.remote(num_cpus=pool.share, num_gpus=pool.gpu_share, max_retries=0)(attempt)
    running: dict[Any, int] = {}
    while waiting or running:
        while waiting and len(running) < pool.workers:
            number = waiting.popleft()
            running[task.remote(str(folder.path), cells[number].model_dump())] = number
            send({"started": number})
        ended, _ = ray.wait(list(running), timeout=_TICK_SECONDS)
        for result in ended:
            try:
                outcome = ray.get(result)
            except RayError as death:
                died = (
                    "Its worker died, perhaps for lack of memory{}. Try fewer simulation.workers."
                )
                outcome = _told(JobError(died.format(f" ({first_line(death)})"), died.format("")))
            send({"ended": running.pop(result), **outcome})
        send({"tick": True})


def attempt(out: str, cell: dict[str, Any]) -> Outcome:
    """In a worker. Returns why the cell failed, if it did."""
    from fedloom_api.studies.worker import run_cell

    _spare_the_libraries()
    try:
        run_cell(StudyFolder(Path(out)), Cell.model_validate(cell))
    except Exception as error:
        if not isinstance(error, FedloomError):
            traceback.print_exc()
        return _told(error)
    return {"error": None, "storable": None}


def _told(error: Exception) -> Outcome:
    return {"error": end_line(error)["error"], "storable": storable(error)}


@cache
def _spare_the_libraries() -> None:
    """Each full garbage collection would otherwise walk through all of torch and transformers."""
    gc.freeze()


if __name__ == "__main__":
    obey(_run)
