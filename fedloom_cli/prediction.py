"""Uses a predictor, whatever its task: rows in, rows with a prediction out."""

import secrets
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from fedloom.errors import InputError, suggestion
from fedloom.lora import is_b
from fedloom.recipe import Hardware
from tasks.base import Columns, Row
from tasks.classification.classifier import Classifier
from tasks.data.languages import normalise_language
from tasks.data.reading import read_rows, with_mapping
from tasks.devices import place
from tasks.labels import Labels
from tasks.predictor import Predictor
from tasks.registry import build_task
from tasks.vision_language.task import VisionLanguageTask

Line = dict[str, Any]

_INSTRUCTIONS = Columns(required=("instruction",), optional=("input", "lang"), content=())
_CHUNK_ROWS = 1024


class LoadedPredictor:
    def __init__(self, predictor: Predictor, base: bool = False) -> None:
        """With `base`, it is the model as it was before the job."""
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
        self._task.load(weights, training=False)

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

    def rows_in(self, path: Path, own_names: Mapping[str, str] | None = None) -> Iterator[Row]:
        rows = read_rows(str(path), with_mapping(self.columns, dict(own_names or {}), "--column"))
        for start in range(0, len(rows), _CHUNK_ROWS):
            yield from rows.select(range(start, min(start + _CHUNK_ROWS, len(rows)))).to_list()

    def row_of(self, text: str) -> Row:
        """The row that an instruction, a text, an image file's path or a label stands for."""
        if self._writes:
            labels = Labels(self._recipe.task)
            return labels.cells(_code(labels, text))
        columns, path = self.columns, Path(text)
        if len(columns.required) > 1 or (columns.images and path.expanduser().is_dir()):
            raise InputError("For several columns or a folder of images, use --file.")
        if columns.images:
            return next(self.rows_in(path.expanduser().absolute()))
        return {columns.required[0]: text}

    def predict(self, rows: Iterable[Row], max_new_tokens: int) -> Iterator[Line]:
        """A written text that did not end within task.max_tokens is predicted as None."""
        remaining, size = iter(rows), self._task.batch_size if self._writes else _CHUNK_ROWS
        while chunk := list(islice(remaining, size)):
            if self._classifies:
                yield from self._classify(chunk)
            elif self._writes:
                yield from self._write(chunk)
            else:
                yield from self._respond(chunk, max_new_tokens)

    def _respond(self, rows: list[Row], max_new_tokens: int) -> Iterator[Line]:
        asked = [{**row, "lang": normalise_language(row.get("lang") or "")} for row in rows]
        for row, response in zip(rows, self._task.respond(asked, max_new_tokens), strict=True):
            yield {**row, "prediction": response}

    def _classify(self, rows: list[Row]) -> Iterator[Line]:
        task = self._task
        for row, chances in zip(rows, task.classify(rows), strict=True):
            shown = {name: cell for name, cell in row.items() if cell and name not in task.images}
            best = int(chances.argmax())
            yield shown | {
                "prediction": task.labels.name(best),
                "probability": round(float(chances[best]), 4),
            }

    def _write(self, rows: list[Row]) -> Iterator[Line]:
        labels = Labels(self._recipe.task)
        names = [", ".join(row[column].strip() for column in labels.columns) for row in rows]
        codes = [_code(labels, name) for name in names]
        texts = self._task.write(codes, self._recipe.synthesis, secrets.randbits(63))
        for code, text in zip(codes, texts, strict=True):
            yield labels.cells(code) | {"prediction": text}


def _code(labels: Labels, name: str) -> int:
    names = [labels.name(number) for number in range(len(labels))]
    if name not in names:
        raise InputError(f"The model knows no label {name!r}. {suggestion(name, names)}")
    return names.index(name)
