"""Uses a predictor, whatever its task: rows in, rows with a prediction out."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from fedloom.errors import InputError, suggestion
from fedloom.recipe import Hardware
from fedloom.tensors.lora import is_b
from tasks.base import Columns, Row
from tasks.classification.classifier import Classifier
from tasks.data.inputs import InputRow, read_inputs
from tasks.data.labels import Labels
from tasks.data.languages import normalise_language
from tasks.data.reading import with_mapping
from tasks.data.rows.schema import Schema, column_key
from tasks.models.devices import place
from tasks.predictor import Predictor
from tasks.registry import build_task
from tasks.vision_language.task import VisionLanguageTask

Line = dict[str, Any]

_INSTRUCTIONS = Columns(required=("instruction",), optional=("input", "lang"), content=())
_CLASSIFIED = ("prediction", "probability", "probabilities")
_CHUNK_ROWS = 1024


class LoadedPredictor:
    """The model is loaded for the first prediction, so that bad input is found before that."""

    def __init__(
        self, predictor: Predictor, job_names: Mapping[str, str], base: bool = False
    ) -> None:
        """`job_names` is the job's `data.columns`. With `base`, the model is as before the job."""
        self._recipe, weights = predictor.recipe, predictor.weights
        self._task: Any = build_task(predictor.recipe, place(Hardware()))
        self._classifies = isinstance(self._task, Classifier | VisionLanguageTask)
        self._writes = self._recipe.task.traits.labelled and not self._classifies
        if base and isinstance(self._task, VisionLanguageTask):
            weights = {}  # the plain words
        if base and isinstance(self._task, Classifier):
            raise InputError(
                "--base is for language models: a classifier has no head without the job."
            )
        if base:
            weights = weights | {n: torch.zeros_like(b) for n, b in weights.items() if is_b(n)}
        self._weights = weights
        known = set(map(column_key, Schema(self.columns).names))
        self.job_names = {n: own for n, own in job_names.items() if column_key(n) in known}

    @property
    def columns(self) -> Columns:
        """Those that a prediction is made from."""
        if self._classifies:
            images = self._task.images
            return Columns(self._task.inputs, ("file",) if images else (), (), images=images)
        if self._writes:
            labels = tuple(self._recipe.task.label_columns)
            return Columns(labels, (), content=(), labels=labels)
        return _INSTRUCTIONS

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
        if self._writes:
            labels = Labels(self._recipe.task)
            cells = labels.cells(_code(labels, text))
            return InputRow(cells, cells)
        columns, path = self.columns, Path(text).expanduser() if self.columns.images else None
        if len(columns.required) > 1 or (path and path.is_dir()):
            raise InputError("For several columns or a folder of images, use --file.")
        if path:
            return read_inputs(str(path.absolute()), columns)[0]
        cells = {columns.required[0]: text}
        return InputRow(cells, cells if text.strip() else None)

    def predict(self, inputs: Sequence[InputRow], max_new_tokens: int) -> Iterator[Line]:
        """Each input's cells with its prediction, which is None for a blank input.

        So is that of a written text which did not end within task.max_tokens.
        """
        if self._writes:
            self._codes([one.row for one in inputs if one.row])  # refuses an unknown label now
        blank = dict.fromkeys(_CLASSIFIED if self._classifies else ["prediction"])
        size = self._task.batch_size if self._writes else _CHUNK_ROWS
        for start in range(0, len(inputs), size):
            chunk = inputs[start : start + size]
            rows = [one.row for one in chunk if one.row]
            answers = iter(self._answers(rows, max_new_tokens) if rows else ())
            for one in chunk:
                yield _beside(one.cells, next(answers) if one.row else blank)

    @cached_property
    def _loaded(self) -> Any:
        self._task.load(self._weights, training=False)
        return self._task

    def _answers(self, rows: Sequence[Row], max_new_tokens: int) -> list[Line]:
        task = self._loaded
        if self._classifies:
            return [_classified(task.labels.merged(row)) for row in task.classify(rows).tolist()]
        if self._writes:
            texts = task.write(self._codes(rows), self._recipe.synthesis, secrets.randbits(63))
        else:
            asked = [{**row, "lang": normalise_language(row.get("lang") or "")} for row in rows]
            texts = task.respond(asked, max_new_tokens)
        return [{"prediction": text} for text in texts]

    def _codes(self, rows: Sequence[Row]) -> list[int]:
        labels = Labels(self._recipe.task)
        return [_code(labels, *(row[column].strip() for column in labels.columns)) for row in rows]


def _classified(chances: Mapping[str, float]) -> Line:
    best = max(chances, key=chances.__getitem__)
    rounded = {label: round(chance, 4) for label, chance in chances.items()}
    return dict(zip(_CLASSIFIED, (best, rounded[best], rounded), strict=True))


def _beside(cells: Mapping[str, Any], answer: Line) -> Line:
    """An input's column of the same name as one of the answer's is kept, under another."""
    line = {}
    for name, cell in cells.items():
        kept = name
        while kept in answer or (kept != name and kept in cells):
            kept = f"input_{kept}"
        line[kept] = cell
    return line | answer


def _code(labels: Labels, *parts: str) -> int:
    """Of a label's cells, or of its whole name."""
    name, names = ", ".join(parts), [labels.name(number) for number in range(len(labels))]
    if (found := names.index(name) if name in names else labels.find(parts)) is None:
        raise InputError(f"The model knows no label {name!r}. {suggestion(name, names)}")
    return found
