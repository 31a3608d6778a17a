"""A job's label set, which is public, and the rows that fall within it."""

import logging
from collections.abc import Sequence

from fedloom.errors import InputError
from fedloom.recipe import Label, TaskSettings
from tasks.base import Row

_log = logging.getLogger(__name__)


class Labels:
    def __init__(self, settings: TaskSettings) -> None:
        self.columns = settings.label_columns
        self.values: list[Label] = settings.label_set
        self._numbers = {label: number for number, label in enumerate(self.values)}
        self._has_warned = False

    def __len__(self) -> int:
        return len(self.values)

    def require_choice(self) -> None:
        if len(self) < 2:
            raise InputError(f"task.labels: a classifier needs two or more, not {len(self)}.")

    def name(self, number: int) -> str:
        return ", ".join(self.values[number])

    def cells(self, number: int) -> dict[str, str]:
        return dict(zip(self.columns, self.values[number], strict=True))

    def known(self, rows: Sequence[Row]) -> list[tuple[Row, int]]:
        """Each row with its label's number. Only the site's own log hears of any other row."""
        found = [
            (row, self._numbers.get(tuple(row[c].strip() for c in self.columns))) for row in rows
        ]
        numbered = [(row, number) for row, number in found if number is not None]
        if len(numbered) < len(rows) and not self._has_warned:
            self._has_warned = True
            _log.warning("Some rows have a label that task.labels does not list, and are left out.")
        return numbered
