"""What `fedloom predict` does with each kind of task: rows in, rows with a prediction out."""

import secrets
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset

from fedloom.errors import InputError, JobError, suggestion
from fedloom.lora import is_b
from fedloom.recipe import Hardware, SiteRecipe
from tasks.base import Columns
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


def predict(predictor: Predictor, asked: Namespace) -> Iterator[Line]:
    task, weights = build_task(predictor.recipe, place(Hardware())), predictor.weights
    if asked.base and isinstance(task, VisionLanguageTask):
        weights = {}  # the plain words
    if asked.base and isinstance(task, Classifier):
        raise InputError("--base is for language models: a classifier has no head without the job.")
    if asked.base:
        weights = weights | {name: torch.zeros_like(b) for name, b in weights.items() if is_b(name)}
    task.load(weights, training=False)
    if isinstance(task, Classifier | VisionLanguageTask):
        return _classify(task, asked)
    if predictor.recipe.task.traits.labelled:
        return _write(task, predictor.recipe, asked)
    return _respond(task, asked)


def _respond(task: Any, asked: Namespace) -> Iterator[Line]:
    if asked.file:
        rows = _read(asked, _INSTRUCTIONS).to_list()
    else:
        language = normalise_language(asked.lang)
        rows = [{"instruction": asked.instruction, "input": asked.input, "lang": language}]
    for row, response in zip(rows, task.respond(rows, asked.max_new_tokens), strict=True):
        yield row | {"prediction": response}


def _classify(task: Classifier | VisionLanguageTask, asked: Namespace) -> Iterator[Line]:
    source = asked.file
    if source is None and (len(task.inputs) > 1 or (task.images and _path(asked).is_dir())):
        raise InputError("For several columns or a folder of images, use --file.")
    if source is None and not task.images:
        chunks = iter([[{task.inputs[0]: asked.instruction}]])
    else:
        optional = ("file",) if task.images else ()
        columns = Columns(task.inputs, optional, content=(), images=task.images)
        rows = _read(asked, columns)
        chunks = (
            rows.select(range(n, min(n + _CHUNK_ROWS, len(rows)))).to_list()
            for n in range(0, len(rows), _CHUNK_ROWS)
        )
    for chunk in chunks:
        for row, chances in zip(chunk, task.classify(chunk), strict=True):
            shown = {
                name: value for name, value in row.items() if value and name not in task.images
            }
            best = int(chances.argmax())
            yield shown | {
                "prediction": task.labels.name(best),
                "probability": round(float(chances[best]), 4),
            }


def _write(task: Any, recipe: SiteRecipe, asked: Namespace) -> Iterator[Line]:
    labels = Labels(recipe.task)
    codes = {labels.name(number): number for number in range(len(labels))}
    names = [asked.instruction]
    if asked.file:
        columns = Columns(tuple(labels.columns), (), content=(), labels=tuple(labels.columns))
        rows = _read(asked, columns).to_list()
        names = [", ".join(row[column].strip() for column in labels.columns) for row in rows]
    for name in set(names) - codes.keys():
        raise InputError(f"The model knows no label {name!r}. {suggestion(name, codes)}")
    for start in range(0, len(names), task.batch_size):
        batch = [codes[name] for name in names[start : start + task.batch_size]]
        texts = task.write(batch, recipe.synthesis, secrets.randbits(63))
        if not asked.file and texts == [None]:
            raise JobError("The text did not end within task.max_tokens. Try again.")
        yield from (labels.cells(c) | {"prediction": t} for c, t in zip(batch, texts, strict=True))


def _read(asked: Namespace, columns: Columns) -> Dataset:
    mapped = with_mapping(columns, dict(asked.column), "--column")
    return read_rows(str(asked.file or _path(asked)), mapped)


def _path(asked: Namespace) -> Path:
    return Path(asked.instruction).expanduser().absolute()
