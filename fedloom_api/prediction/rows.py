"""Uses a predictor, whatever its task: rows in, rows with a prediction out."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from fedloom.errors import InputError
from fedloom.recipe import Hardware
from tasks.base import Columns, Task
from tasks.data.images import check_image
from tasks.data.inputs import InputRow, read_inputs
from tasks.data.reading import with_mapping
from tasks.data.rows.cells import as_name, as_number, as_text
from tasks.data.rows.schema import Schema, column_key
from tasks.models.devices import place
from tasks.predictor import Predictor
from tasks.registry import build_task

Line = dict[str, Any]


class LoadedPredictor:
    """The model is loaded for the first prediction, so that bad input is found before that."""

    def __init__(
        self, predictor: Predictor, job_names: Mapping[str, str], base: bool = False
    ) -> None:
        """`job_names` is the job's `data.columns`. With `base`, the model is as before the job."""
        self._task = build_task(predictor.recipe, place(Hardware()))
        self._weights = self._task.before_training(predictor.weights) if base else predictor.weights
        self.columns = self._task.input_columns
        known = set(map(column_key, Schema(self.columns).names))
        self.job_names = {n: own for n, own in job_names.items() if column_key(n) in known}

    def inputs_in(
        self,
        path: Path,
        own_names: Mapping[str, str],
        encoding: str | None,
        warn: Callable[[str], None],
    ) -> list[InputRow]:
        """A column goes by `own_names`, else by the job's name for it if the file has that."""

        def read(names: Mapping[str, str]) -> list[InputRow]:
            notes.clear()
            columns = with_mapping(self.columns, {**names, **own_names}, "--column")
            return read_inputs(str(path), columns, encoding, notes.append)

        notes: list[str] = []
        job, errors = self.job_names, []
        needed = {name: own for name, own in job.items() if name in self.columns.required}
        for names in {tuple(one.items()): one for one in (job, needed, {})}.values():
            try:
                inputs = read(names)
                break
            except InputError as error:
                errors.append(error)
        else:
            raise errors[0]
        headers = {column_key(header) for one in inputs for header in one.cells}
        held = {name: own for name, own in job.items() if column_key(own) in headers}
        inputs = inputs if held == names else read(held)
        for note in notes:
            warn(note)
        return inputs

    def input_of(self, text: str) -> InputRow:
        """The row that an instruction, a text, an image file's path or a label stands for."""
        if self.columns.images and len(self.columns.required) == 1:
            if (path := Path(text).expanduser()).is_dir():
                raise InputError("For a folder of images, use --file.")
            return read_inputs(str(path.absolute()), self.columns)[0]
        return self.input_from(self._task.cells_of(text), "The input", {})

    def input_from(self, given: Any, place: str, own_names: Mapping[str, str]) -> InputRow:
        """A row's values are read as the same cells of a data file are."""
        columns, row = self.columns, dict[str, Any]()
        if _is_blank(given):
            return InputRow(dict.fromkeys(columns.required), None)
        cells = dict(given) if isinstance(given, Mapping) else {}
        for name in columns.names:
            own = own_names.get(name, name)
            key = own if own in cells else name
            if key not in cells and name in columns.required:
                needed = ", ".join(columns.required)
                raise InputError(f"{place} has no {own!r}. A row needs: {needed}.")
            try:
                if not _is_blank(cell := cells.get(key)):
                    row[name] = _reader(columns, name)(cell, name)
            except ValueError as error:
                raise InputError(f"{place}: {error}") from None
        return InputRow(cells, row if row.keys() >= set(columns.required) else None)

    def predict(self, inputs: Sequence[InputRow], max_new_tokens: int) -> Iterator[Line]:
        """Each input's cells with its prediction, which is None for a blank input.

        So is that of a written text which did not end within task.max_tokens.
        """
        task, blank = self._task, dict.fromkeys(self._task.answers)
        task.check_inputs([one.row for one in inputs if one.row])
        for start in range(0, len(inputs), task.batch_size):
            chunk = inputs[start : start + task.batch_size]
            rows = [one.row for one in chunk if one.row]
            answers = iter(self._loaded.predict(rows, max_new_tokens) if rows else ())
            for one in chunk:
                yield _beside(one.cells, next(answers) if one.row else blank)

    @cached_property
    def _loaded(self) -> Task:
        self._task.load(self._weights, training=False)
        return self._task


def _is_blank(cell: Any) -> bool:
    """pandas fills an empty cell with NaN."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _reader(columns: Columns, name: str) -> Callable[[Any, str], str | bytes]:
    if name in columns.images:
        return _image
    return as_number if name in columns.numbers else as_name if name in columns.labels else as_text


def _image(cell: Any, name: str) -> bytes:
    try:
        data = cell if isinstance(cell, bytes) else Path(cell).expanduser().read_bytes()
        check_image(data)
    except (OSError, TypeError) as error:
        raise ValueError(f"give an image file's path or bytes ({error}).") from None
    except ValueError as error:
        raise ValueError(f"the image {error}") from None
    return data


def _beside(cells: Mapping[str, Any], answer: Line) -> Line:
    """An input's column of the same name as one of the answer's is kept, under another."""
    line = {}
    for name, cell in cells.items():
        kept = name
        while kept in answer or (kept != name and kept in cells):
            kept = f"input_{kept}"
        line[kept] = cell
    return line | answer
