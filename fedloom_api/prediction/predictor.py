"""Uses a trained predictor, whatever its task: rows in, rows with a prediction out."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

from fedloom.errors import InputError, JobError
from fedloom.recipe import Hardware
from fedloom.report.wording import counted
from fedloom.storage.files import require_empty
from fedloom_api.arguments import StrPath, absolute
from fedloom_api.prediction.files import require_writable, write_predictions
from fedloom_api.prediction.folders import in_job, job_data, open_predictor
from tasks.base import Task
from tasks.data.inputs import InputRow, read_inputs
from tasks.data.reading import checked_row, with_mapping
from tasks.data.rows.cells import is_filled
from tasks.data.rows.problems import BlankError
from tasks.data.rows.schema import Notation, Schema, column_key
from tasks.data.tables.reading import input_rows
from tasks.models.devices import place
from tasks.registry import build_task

Line = dict[str, Any]
Precision = Literal["float32", "bfloat16", "float16"]


class Predictor:
    """Its model is loaded for the first prediction, so that bad input is found before that."""

    def __init__(
        self,
        folder: StrPath,
        site: str | None = None,
        *,
        model: StrPath | None = None,
        base: bool = False,
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        """With `base`, the model answers as it did before the job."""
        own = in_job(absolute(folder), site, warn)
        self._saved = open_predictor(own, absolute(folder), absolute(model) if model else None)
        self._task = task = build_task(self._saved.recipe, place(Hardware()))
        self._weights = task.before_training(self._saved.weights) if base else self._saved.weights
        self._columns, self._warn = task.input_columns, warn
        known = set(map(column_key, Schema(self._columns).names))
        data = job_data(own)
        self._job_names = {n: its for n, its in data.columns.items() if column_key(n) in known}
        self._notation = Notation(data.decimal, data.values)

    def ask(self, text: str, max_new_tokens: int = 128, **cells: str) -> Any:
        """The prediction alone, for one input and its optional `cells`."""
        if (given := self._input(text, "The input", cells)).row is None:
            raise InputError("The input is blank.")
        [line] = self._predict([given], max_new_tokens)
        if line["prediction"] is None:
            raise JobError("The text did not end within task.max_tokens. Try again.")
        return line["prediction"]

    def predict(
        self, inputs: Iterable[StrPath | Mapping[str, Any]], max_new_tokens: int = 128
    ) -> list[Line]:
        """Each input with its `prediction`, and a classifier's `probability` and `probabilities`.

        An input is a row, or just an instruction, a text, an image file's path or a label. A
        blank one has None for each, as has a written text that did not end within task.max_tokens.
        """
        if isinstance(inputs, str | os.PathLike | Mapping):
            raise InputError("predict takes a list of inputs. Put a single one in brackets.")
        if hasattr(inputs, "columns"):  # it would yield its columns' names, which pass for texts
            raise InputError('predict takes a list of rows. Pass table.to_dict("records").')
        rows = [self._input(given, f"Input {number}", {}) for number, given in enumerate(inputs)]
        return list(self._predict(rows, max_new_tokens))

    def predict_file(
        self,
        path: StrPath,
        columns: Mapping[str, str] | None = None,
        max_new_tokens: int = 128,
        *,
        encoding: str | None = None,
        out: StrPath | None = None,
        each: Callable[[Line], None] = lambda line: None,
    ) -> list[Line]:
        """For any data file or a folder of images. `columns` gives names other than the job's."""
        inputs, lines = self._read(absolute(path), columns or {}, encoding), []
        if blank := sum(one.row is None for one in inputs):
            self._warn(f"no prediction for {counted(blank, 'blank row')} of {len(inputs):,}.")
        if out:
            require_writable(absolute(out), [one.cells for one in inputs])
        for line in self._predict(inputs, max_new_tokens):
            each(line)
            lines.append(line)
        if out:
            write_predictions(absolute(out), lines)
        return lines

    def save_merged(self, out: StrPath, dtype: Precision = "float32") -> Path:
        """Does what `fedloom export --merged` does."""
        from tasks.models.serving import save_merged  # transformers takes seconds to import

        if dtype not in get_args(Precision):
            raise InputError(f"dtype must be one of {', '.join(get_args(Precision))}.")
        require_empty(path := absolute(out))
        save_merged(self._saved, path, dtype)
        return path

    def _read(self, path: Path, given: Mapping[str, str], encoding: str | None) -> list[InputRow]:
        """A column goes by its `given` name, else by the job's name for it if the file has that."""

        def read(names: Mapping[str, str]) -> list[InputRow]:
            notes.clear()
            columns = with_mapping(self._columns, {**names, **given}, "--column")
            return read_inputs(str(path), columns, encoding, notes.append, self._notation)

        notes: list[str] = []
        job, errors = self._job_names, []
        needed = {name: own for name, own in job.items() if name in self._columns.required}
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
            self._warn(note)
        return inputs

    def _input(self, given: Any, subject: str, extra: Mapping[str, str]) -> InputRow:
        """A row's values are read as the same cells of a data file are."""
        columns, record = self._columns, {}
        job_names = self._job_names if isinstance(given, Mapping) else {}  # a text has no headers
        if isinstance(given, str | os.PathLike) and columns.images and len(columns.required) == 1:
            if absolute(given).is_dir():
                raise InputError("For a folder of images, use --file.")
            return read_inputs(str(absolute(given)), columns)[0]
        if isinstance(given, str | os.PathLike):
            given = {**extra, **self._task.cells_of(os.fspath(given))}
        if not isinstance(given, Mapping):
            given = {} if is_filled(given) else dict.fromkeys(columns.required)
        if columns.shape == "entities" and "tokens" in given and "text" not in given:
            tokens = given["tokens"] if isinstance(given["tokens"], str) else list(given["tokens"])
            return InputRow(dict(given), self._checked({"tokens": tokens}, subject))
        for name in columns.names:
            own = job_names.get(name, name)
            if (key := own if own in given else name) not in given and name in columns.required:
                needed = ", ".join(columns.required)
                raise InputError(f"{subject} has no {own!r}. A row needs: {needed}.")
            cell = given.get(key) if is_filled(given.get(key)) else None  # pandas has NaN for that
            is_path = name in columns.images and isinstance(cell, str | os.PathLike)
            record[name] = str(absolute(cell)) if cell and is_path else cell
        return InputRow(dict(given), self._checked(record, subject))

    def _checked(self, record: Line, subject: str) -> Line | None:
        if self._columns.is_table:
            schema = Schema(self._columns, notation=self._notation)
            return input_rows(iter([("its row", record)]), subject, schema)[0]
        try:
            return checked_row(record, Schema(self._columns), Path())
        except BlankError:
            return None
        except ValueError as error:
            raise InputError(f"{subject}: {error}") from None

    def _predict(self, inputs: Sequence[InputRow], max_new_tokens: int) -> Iterator[Line]:
        if max_new_tokens < 1:
            raise InputError(f"max_new_tokens must be 1 or more, not {max_new_tokens}.")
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


def load_predictor(
    folder: StrPath, site: str | None = None, *, model: StrPath | None = None
) -> Predictor:
    """From a job's or a predictor's folder. `model` is the base model's, if that has moved."""
    return Predictor(folder, site, model=model)


def _beside(cells: Mapping[str, Any], answer: Line) -> Line:
    """An input's column of the same name as one of the answer's is kept, under another."""
    line = {}
    for name, cell in cells.items():
        kept = name
        while kept in answer or (kept != name and kept in cells):
            kept = f"input_{kept}"
        line[kept] = cell
    return line | answer
