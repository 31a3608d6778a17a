"""Tries a task on made-up rows before round 1, so that a fault in it is named with its cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from fedloom.errors import InputError, first_line
from fedloom.recipe import DEFAULT_MICRO_BATCH_TOKENS
from fedloom.tensors import is_statistic
from fedloom.tensors.levels import blank_level
from tasks.models.mixture import second_expert

if TYPE_CHECKING:
    from tasks.base import Task


def run(task: "Task") -> None:
    method, needs = task.recipe.method.name, task.recipe.method.traits.needs
    with _naming_the_cause(task):
        start, examples = task.initial_weights(0), task.dummy_examples()
    if needs is None:  # the method takes no steps, and may need no loss
        return
    if not start:
        raise InputError(f"task.kind: {method} needs weights to train, and the model has none.")
    if any(map(is_statistic, start)):
        _allow_batch_normalisation(task, max(example.length for example in examples))
    if adds_to_it := needs in ("levels", "head"):
        start = blank_level(start, task.last_layer(start))
    if needs == "head":
        start = start | second_expert(start, task.last_layer(start))
    task.load(start, training=False)
    with _naming_the_cause(task), torch.no_grad():
        shape = tuple(task.losses(examples).shape)
    if shape != (len(examples),):
        raise InputError(
            f"task.kind: the loss must be one number for each example, but for {len(examples)} "
            f'examples it has the shape {shape}. Use reduction="none", and sum over the rest.'
        )
    if adds_to_it and task.fixed_outputs(examples).any():
        raise InputError(
            f"task.model: {method} needs a network whose output is that of its last linear layer. "
            "Remove whatever follows that layer, such as a softmax."
        )


def _allow_batch_normalisation(task: "Task", row_tokens: int) -> None:
    if task.recipe.privacy:
        raise InputError(
            "task.model: a model with batch normalisation cannot be private, as each row "
            "affects the others in its batch. Use group normalisation, as cnn and resnet18 do."
        )
    whole_batch = task.recipe.train.batch_size * row_tokens
    if whole_batch > (task.recipe.train.micro_batch_tokens or DEFAULT_MICRO_BATCH_TOKENS):
        raise InputError(
            "train.micro_batch_tokens: batch normalisation needs each batch in one pass. Raise "
            f"it to {whole_batch}, or lower train.batch_size."
        )


@contextmanager
def _naming_the_cause(task: "Task") -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if not isinstance(error.__cause__, ValueError) or not task.recipe.task.is_own:
            raise
        raise InputError(
            f"task.kind: {type(task).__name__} cannot read a made-up row: "
            f"{first_line(error.__cause__)}. Define dummy_row(number), to give one that it can."
        ) from error
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"task.model: {task.recipe.method.name} cannot run {type(task).__name__} on made-up "
            f"rows: {type(error).__name__}: {first_line(error)}"
        ) from error
