"""A site's rows as columns of numbers, on which every sum is taken."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedloom.recipe.table import Variable
from tasks.data.labels import name_key
from tasks.data.tables.values import Floats as Floats
from tasks.data.tables.values import Marks as Marks

Counts = NDArray[np.int64]


@dataclass(frozen=True)
class Frame:
    variables: Sequence[Variable]
    columns: Mapping[str, Floats]  # a category as its level's number; NaN for a missing value
    units: Counts  # equal for the rows of one patient
    unlisted: Mapping[str, Marks] = field(default_factory=dict)  # missing, for want of a level

    @classmethod
    def of(cls, table: pa.Table, variables: Sequence[Variable], unit: str | None = None) -> Self:
        """A row without a value in `unit` is a unit by itself."""
        columns, unlisted, units = {}, {}, np.arange(len(table))
        for one in variables:
            cells = table[one.name].combine_chunks()
            if one.is_category:
                columns[one.name], unlisted[one.name] = _numbered(cells, one.levels)
            else:
                columns[one.name] = cells.cast("float64").to_numpy(zero_copy_only=False)
        if unit:
            ids = table[unit].combine_chunks().cast("string").dictionary_encode()
            coded = ids.indices.to_numpy()
            units = np.where(coded == ids.dictionary.index("").as_py(), len(table) + units, coded)
        return cls(variables, columns, units, unlisted)

    @classmethod
    def empty(cls, variables: Sequence[Variable]) -> Self:
        """Its sums have the shapes that a site's must have."""
        return cls(variables, {one.name: np.zeros(0) for one in variables}, np.zeros(0, int))

    def __len__(self) -> int:
        return len(self.units)

    def __getitem__(self, name: str) -> Floats:
        return self.columns[name]

    @cached_property
    def unit_count(self) -> int:
        return len(np.unique(self.units))

    @cached_property
    def is_complete(self) -> Marks:
        gaps = np.zeros(len(self), bool)
        for column in self.columns.values():
            gaps |= np.isnan(column)
        return ~gaps

    def complete(self) -> "Frame":
        return self if self.is_complete.all() else self.only(self.is_complete)

    def only(self, rows: Any) -> "Frame":
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Frame(self.variables, columns, self.units[rows])

    def with_column(self, name: str, values: Floats) -> "Frame":
        return Frame(self.variables, {**self.columns, name: values}, self.units)

    def units_in(self, rows: Marks) -> int:
        has_repeats = self.unit_count < len(self)
        return len(np.unique(self.units[rows])) if has_repeats else int(rows.sum())

    def tally(self, cells: Floats, size: int) -> Floats:
        """The rows in each of `size` cells, and under them the units. NaN is in no cell."""
        known = ~np.isnan(cells)
        own = once = cells[known].astype(int)
        if self.unit_count < len(self):
            once = np.unique(self.units[known] * size + own) % size
        return np.array([np.bincount(one, minlength=size) for one in (own, once)], float)


def _numbered(cells: pa.Array, levels: Sequence[str]) -> tuple[Floats, Marks]:
    numbers = {name_key(level): number for number, level in reversed(list(enumerate(levels)))}
    coded = cells.cast("string").dictionary_encode()
    names, rows = coded.dictionary.to_pylist(), coded.indices.to_numpy()
    found = np.array([numbers.get(name_key(name), np.nan) for name in names], float)
    return found[rows], (np.isnan(found) & (np.array(names, object) != ""))[rows]
