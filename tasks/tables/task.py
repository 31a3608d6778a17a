"""What the table tasks share, whatever their outcome: columns, inputs and the network."""

import logging
from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset
from torch import nn

from fedloom.errors import InputError, suggestion
from fedloom.recipe.table import MLP, features_of, needed_by, variables_of
from tasks.base import Columns, Row, Task
from tasks.built_in_columns import built_in_columns
from tasks.models.examples import Prepared, in_blocks
from tasks.models.network import Model
from tasks.tables.design import design
from tasks.tables.frame import Frame

_HIDDEN = 64
_EXAMPLE = "__example__"  # in a row that `rows_of` gives: its input and its target

_log = logging.getLogger(__name__)


class TableTask(Task):
    @property
    @abstractmethod
    def width(self) -> int:
        """The number of the model's outputs."""

    @abstractmethod
    def targets_in(self, frame: Frame) -> list[Any]: ...

    @cached_property
    def columns(self) -> Columns:
        return built_in_columns(self.recipe.task)

    def build_model(self) -> nn.Module:
        inputs = self._input_count
        if self.recipe.task.model != MLP:
            return nn.Linear(inputs, self.width)
        return nn.Sequential(nn.Linear(inputs, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, self.width))

    def check(self, languages: Collection[str]) -> None:
        if not self._input_count:
            raise InputError("task.features: every one of these has a single value.")
        super().check(languages)

    def rows_of(self, source: Dataset, numbers: Sequence[int]) -> list[Row]:
        """All at once, and without the rows that the model cannot use."""
        table, task = source.data.table.take(np.array(numbers, int)), self.recipe.task
        frame = Frame.of(table, variables_of(task))
        is_usable = Frame.of(table, needed_by(task)).is_complete
        if not is_usable.all():
            _log.warning(
                "%d rows have a missing or unknown value, and are left out.", (~is_usable).sum()
            )
            frame = frame.only(is_usable)
        # Units and subgroups are looked up by the row.
        named = self._naming(table.column_names)
        cells = {name: table[name].filter(is_usable).cast("string").to_pylist() for name in named}
        cells[_EXAMPLE] = list(zip(self._inputs(frame), self.targets_in(frame), strict=True))
        return [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]

    def prepare(self, row: Row) -> Any:
        return row[_EXAMPLE][0]

    def encode(self, rows: Sequence[Row]) -> list[Prepared]:
        pairs = (row[_EXAMPLE] for row in rows)
        return in_blocks([Prepared(inputs, target, 1, False, None) for inputs, target in pairs])

    def dummy_examples(self) -> list[Prepared]:
        variables = variables_of(self.recipe.task)
        values = np.array([0.0, 1.0, 1.0])
        frame = Frame(variables, {one.name: values for one in variables}, np.arange(3))
        pairs = zip(self._inputs(frame), self.targets_in(frame), strict=True)
        return self.encode([{_EXAMPLE: pair} for pair in pairs])

    def outputs(self, model: Model, inputs: list[Any]) -> torch.Tensor:
        found: torch.Tensor = model(torch.from_numpy(np.array(inputs)).to(self.placement.device))
        return found

    @property
    def input_columns(self) -> Columns:
        task = self.recipe.task
        columns = Columns.of_table({one.name: one.kind for one in features_of(task)})
        return replace(columns, optional=(), allows_gaps=task.model == MLP)

    def check_inputs(self, rows: Sequence[Row]) -> None:
        frame = self._frame_of(rows)
        for one in (one for one in frame.variables if one.is_category):
            for row in np.flatnonzero(frame.unlisted[one.name])[:1]:
                value = rows[row][one.name][:40]
                hint = suggestion(value, one.levels)
                raise InputError(f"The model knows no {one.name!r} of {value!r}. {hint}")

    def outputs_for(self, rows: Sequence[Row]) -> torch.Tensor:
        inputs = self._inputs(self._frame_of(rows))
        return self.fixed_outputs(self.encode([{_EXAMPLE: (one, 0)} for one in inputs]))

    @cached_property
    def _input_count(self) -> int:
        return int(design(Frame.empty(features_of(self.recipe.task)), self.recipe.task).shape[1])

    def _naming(self, names: Sequence[str]) -> list[str]:
        """The columns besides those that only the model reads."""
        own = {*self.columns.kinds, *self.columns.content}
        unit = self.recipe.privacy and self.recipe.privacy.unit
        return [n for n in names if n not in own or n in (self.recipe.eval.subgroup, unit)]

    def _frame_of(self, rows: Sequence[Row]) -> Frame:
        features = features_of(self.recipe.task)
        return Frame.of(
            pa.table({f.name: [row[f.name] for row in rows] for f in features}), features
        )

    def _inputs(self, frame: Frame) -> Any:
        return np.ascontiguousarray(design(frame, self.recipe.task), np.float32)
