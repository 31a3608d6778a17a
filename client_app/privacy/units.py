"""Rows as privacy units, in such a way that no unit's values depend on another's."""

import logging
from collections import defaultdict
from collections.abc import Sequence

import torch

from tasks.base import Example, Row, Task
from tasks.batching import micro_batches

Unit = Sequence[Example]  # all rows of one patient, or a single row

_log = logging.getLogger(__name__)


def encode_units(task: Task, rows: Sequence[Row], column: str | None) -> list[Unit]:
    """Rows that share a value in `column` are one unit. Without a column, each row is one.

    A row that cannot be encoded is left out. The coordinator chooses the prompts, so with an
    error it could ask, free of charge, whether a site holds a certain kind of row.
    """
    units: dict[object, list[Example]] = defaultdict(list)
    problems = []
    for number, row in enumerate(rows):
        try:
            examples = task.encode([row])
        except Exception as error:
            problems.append(error)
        else:
            units[row[column].strip() if column else number] += examples
    if problems:
        _log.warning("%d rows cannot be encoded and are left out: %s", len(problems), problems[0])
    return list(units.values())


@torch.no_grad()
def unit_losses(task: Task, units: Sequence[Unit], micro_batch_tokens: int) -> list[torch.Tensor]:
    """The loaded weights' loss on each unit's rows, finite or not."""
    rows = [row for unit in units for row in unit]
    losses = torch.zeros(len(rows))
    for part in micro_batches([row.length for row in rows], micro_batch_tokens):
        found = task.losses([rows[index] for index in part])
        if not found.isfinite().all():
            # Padding may be the cause, and how a row is padded depends on other units.
            found = torch.cat([task.losses([rows[index]]) for index in part])
        losses[part] = found.float().cpu()
    return list(losses.split([len(unit) for unit in units])) if units else []
