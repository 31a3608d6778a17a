"""Runs one cell from end to end in one process: the real job, and each site's real gate."""

import gc
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from fedloom.errors import FedloomError
from fedloom.storage.files import syncing_at_the_end
from fedloom.tensors import packed_digest, to_bytes
from fedloom_api.launcher.direct import DirectTransport
from fedloom_api.studies.folder import CellRecord, StudyFolder
from fedloom_api.studies.plan import Cell
from server_app.federation.simulated import SimulatedFederation, open_simulation
from server_app.outputs.run_log import Line, end_line
from server_app.rounds.lifecycle import OpenJob

# Each full garbage collection would otherwise walk through all of torch and transformers.
_freeze_once = cache(gc.freeze)


@contextmanager
def open_cell(folder: StudyFolder, cell: Cell) -> Iterator[tuple[OpenJob, CellRecord]]:
    out, first_rules = folder.job_of(cell).path, folder.keeps_first_rules()
    with open_simulation(cell.recipe, out, True, lambda event: None, first_rules) as job:
        identity = job.checkpoint.identity()
        assert identity is not None
        record = CellRecord(
            method=cell.method,
            recipe=cell.recipe,
            partition_hash=identity["data"],
            start_hash=packed_digest(to_bytes(job.start)),
            first_rules=identity["first_rules"],
        )
        folder.enter_pairing(cell, record)
        yield job, record


def attempt(out: str, cell: dict[str, Any]) -> Line | None:
    """Returns why the cell failed, if it did."""
    _freeze_once()
    try:
        _run_cell(StudyFolder(Path(out)), Cell.model_validate(cell))
    except Exception as error:
        if not isinstance(error, FedloomError):
            traceback.print_exc()
        return end_line(error)
    return None


def _run_cell(folder: StudyFolder, cell: Cell) -> None:
    started_at = time.monotonic()
    # Waiting for the disk at every message would take about as long as a small model's round.
    with syncing_at_the_end(folder.job_of(cell).path), open_cell(folder, cell) as (job, record):
        assert isinstance(job.federation, SimulatedFederation)
        is_resumed = bool(job.checkpoint.records())
        job.run_with(DirectTransport(job.federation), report=False)
    seconds = None if is_resumed else time.monotonic() - started_at
    folder.save_record(cell, record.model_copy(update={"finished": True, "seconds": seconds}))
