"""A study's output folder. Each cell is a job's own folder, and all that is known of it is there.

So deleting a cell's folder is all it takes to run that cell afresh.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel

from fedloom.errors import InputError, file_errors
from fedloom.recipe import Recipe
from fedloom.recipe.defaults import as_chosen_for, as_first_stated
from fedloom.storage.files import folder_name, write_atomically
from fedloom.storage.site_folder import remove_row_copies
from fedloom_api.studies.plan import Cell
from server_app.outputs.folder import OutputFolder
from server_app.rounds.resume import changes_that_count, described

_RECORD = Path("checkpoints", "cell.json")
_LOCK = ".lock"  # no name that `folder_name` gives begins with a dot


class CellRecord(BaseModel, frozen=True):
    """Kept beside the job's checkpoint, since a private job's hash of its rows is as secret."""

    format: Literal[1] = 1
    method: str
    recipe: Recipe
    partition_hash: str
    start_hash: str
    first_rules: bool = True  # as in the job's `Identity`
    finished: bool = False
    seconds: float | None = None  # unless it was resumed


class StudyFolder(OutputFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.results = path / "results.csv"
        self._cells = path / "cells"

    def holds_study(self) -> bool:
        return self._cells.is_dir()

    def job(self, partition: str, method: str, replicate: int) -> OutputFolder:
        return OutputFolder(
            self._cells / folder_name(partition) / folder_name(method) / str(replicate)
        )

    def job_of(self, cell: Cell) -> OutputFolder:
        return self.job(cell.partition, cell.method, cell.replicate)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with file_errors(f"Cannot use {self.path} for output"):
            if self.path.exists() and not self.holds_study() and any(self.path.iterdir()):
                raise InputError(
                    f"{self.path} is not empty and holds no study. Choose a new output folder."
                )
            self._cells.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self._cells / _LOCK, blocking=False).acquire()
        except Timeout:
            raise InputError(f"Another process is running the study in {self.path}.") from None
        with held:
            yield

    def record(self, cell: Cell) -> CellRecord | None:
        path = self.job_of(cell).path / _RECORD
        return _read_record(path) if path.exists() else None

    def is_finished(self, cell: Cell) -> bool:
        record = self.record(cell)
        if record is None or not record.finished:
            return False
        try:
            self.job_of(cell).read_summary()
        except InputError:
            return False  # resuming its job writes the summary again, and trains nothing
        return True

    def save_record(self, cell: Cell, record: CellRecord) -> None:
        write_atomically(self.job_of(cell).path / _RECORD, record.model_dump_json())

    def as_begun(self, cell: Cell) -> Cell:
        """A study of the first release keeps the values that a built-in recipe stated then."""
        own = next(self._cells.glob(f"*/{folder_name(cell.method)}/*/{_RECORD}"), None)
        path = own or min(self._cells.glob(f"*/*/*/{_RECORD}"), default=None)
        if path is None or not (record := _read_record(path)).first_rules:
            return cell
        if own:
            recipe = as_chosen_for(record.recipe, cell.recipe, is_first_release=True)
        else:  # a method that has not begun gets the others' budget
            recipe = as_first_stated(record.recipe, cell.recipe)
        return cell.model_copy(update={"recipe": recipe})

    def require_unchanged(self, cells: Sequence[Cell]) -> None:
        for cell in cells:
            record = self.record(cell)
            if record and (changes := changes_that_count(record.recipe, cell.recipe)):
                raise InputError(
                    f"{cell} has already run with other settings:{described(changes)}\nRestore "
                    "them, list the new ones under another name, delete "
                    f"{self.job_of(cell).path.parent}, or choose a new output folder."
                )

    def keeps_first_rules(self) -> bool:
        """All cells follow the same rules, or they could not be compared. So any one can tell."""
        path = next(self._cells.glob(f"*/*/*/{_RECORD}"), None)
        return path is not None and _read_record(path).first_rules

    def remove_row_copies(self, cells: Sequence[Cell]) -> None:
        """Of finished cells, whose jobs are not opened again."""
        for cell in filter(self.is_finished, cells):
            remove_row_copies(self.job_of(cell).path / "sites")

    def enter_pairing(self, cell: Cell, record: CellRecord) -> None:
        """Saves the record, unless another method of its replicate had other rows or weights."""
        partition = self.job_of(cell).path.parent.parent
        with FileLock(partition / _LOCK):
            for path in sorted(partition.glob(f"*/{cell.replicate}/{_RECORD}")):
                other = _read_record(path)
                for what, same in (
                    ("partition", other.partition_hash == record.partition_hash),
                    ("starting weights", other.start_hash == record.start_hash),
                ):
                    if not same:
                        raise InputError(
                            f"It would not have the same {what} as {other.method}: the hashes "
                            "differ. The data, the model or a setting has changed since that run. "
                            f"Restore it and delete {self.job_of(cell).path}, or choose a new "
                            "output folder."
                        )
            self.save_record(cell, record)


def _read_record(path: Path) -> CellRecord:
    try:
        return CellRecord.model_validate(json.loads(path.read_bytes()))
    except (OSError, ValueError):
        raise InputError(
            f"{path} is damaged, or from another version of Fedloom. Delete {path.parent.parent} "
            "to run that cell again."
        ) from None
