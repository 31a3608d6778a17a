"""A job's label set, which is public, and the rows that fall within it."""

import logging
import re
import unicodedata
from collections.abc import Sequence

from fedloom.errors import InputError
from fedloom.recipe import Label, TaskSettings
from tasks.columns import Row

_IDLE_ENDING = re.compile(r"^([+-]?\d+)\.0*$|(?<=\w)\.$")  # as in "1.0" and "yes.", not "E11.0"

_log = logging.getLogger(__name__)


def name_key(name: str) -> str:
    """What the spellings of one label or id have in common: Yes and yes, or 1 and 1.0."""
    words = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    return _IDLE_ENDING.sub(r"\1", words) if "." in words else words


def label_key(label: Sequence[str]) -> Label:
    return tuple(map(name_key, label))


class Labels:
    """A model has an output for each listed label. If two are one label, the first stands."""

    def __init__(self, settings: TaskSettings) -> None:
        self.columns = settings.label_columns
        self._numbers: dict[Label, int] = {}
        given = settings.label_set
        firsts = [self._numbers.setdefault(label_key(one), n) for n, one in enumerate(given)]
        self.values: list[Label] = [given[first] for first in firsts]
        self.names = [", ".join(label) for label in self.values]
        self._has_warned = False

    def __len__(self) -> int:
        return len(self.values)

    def require_choice(self) -> None:
        if (count := len(self._numbers)) < 2:
            raise InputError(f"task.labels: a classifier needs two or more, not {count}.")

    def name(self, number: int) -> str:
        return self.names[number]

    def cells(self, number: int) -> dict[str, str]:
        return dict(zip(self.columns, self.values[number], strict=True))

    def find(self, label: Sequence[str]) -> int | None:
        return self._numbers.get(label_key(label))

    def merged(self, probabilities: Sequence[float]) -> dict[str, float]:
        """Each label's probability by its name, from those of the model's outputs."""
        summed: dict[str, float] = {}
        for number, probability in enumerate(probabilities):
            summed[self.name(number)] = summed.get(self.name(number), 0.0) + float(probability)
        return summed

    def known(self, rows: Sequence[Row]) -> list[tuple[Row, int]]:
        """Each row with its label's number. Only the site's own log hears of any other row."""
        found = ((row, self.find([row[column] for column in self.columns])) for row in rows)
        numbered = [(row, number) for row, number in found if number is not None]
        if len(numbered) < len(rows):
            self._warn("Rows whose label task.labels does not list are left out")
        return numbered

    def among(self, names: Sequence[str]) -> list[int]:
        """The numbers of those of a row's several labels that are listed."""
        numbers = [number for name in names if (number := self.find([name])) is not None]
        if len(numbers) < len(names):
            self._warn("Labels that task.labels does not list are passed over")
        return numbers

    def _warn(self, text: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            # It names none: in a file whose columns have slipped, a label is a record.
            _log.warning("%s. fedloom check shows the file's labels.", text)
