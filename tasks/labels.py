"""A job's label set, which is public, and the rows that fall within it."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from fedloom.errors import InputError
from fedloom.recipe import Label, TaskSettings
from tasks.base import Row

_IDLE_ENDING = re.compile(r"\.0*$")  # as in "1.0" and "yes."
_WARNINGS_KEPT = 20

_log = logging.getLogger(__name__)


class Labels:
    def __init__(self, settings: TaskSettings) -> None:
        self.columns = settings.label_columns
        self.values: list[Label] = settings.label_set
        self._numbers = {label: number for number, label in enumerate(self.values)}
        self._by_spelling = {_plain(label): label for label in self.values}
        self._warnings: set[str] = set()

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
        numbered = []
        for row in rows:
            label = tuple(row[column].strip() for column in self.columns)
            if label in self._numbers:
                numbered.append((row, self._numbers[label]))
            elif len(self._warnings) < _WARNINGS_KEPT:
                self._warn_of(label)
        return numbered

    def _warn_of(self, label: Label) -> None:
        """Names only a near miss: in a file whose columns have slipped, a label is a record."""
        meant = self._by_spelling.get(_plain(label))
        hint = _apart([label, meant]) if meant else "fedloom check shows the file's labels."
        if hint not in self._warnings:
            self._warnings.add(hint)
            _log.warning("Rows whose label task.labels does not list are left out. %s", hint)


def lookalike_labels(labels: Iterable[Sequence[str]]) -> list[str]:
    """A warning for labels that differ only as two people's typing would."""
    alike = defaultdict(list)
    for label in sorted(map(tuple, labels)):
        alike[_plain(label)].append(label)
    return [_apart(same) for same in alike.values() if len(same) > 1][:_WARNINGS_KEPT]


def _plain(label: Label) -> Label:
    parts = (unicodedata.normalize("NFKC", part).casefold().split() for part in label)
    return tuple(_IDLE_ENDING.sub("", " ".join(words)) for words in parts)


def _apart(labels: list[Label]) -> str:
    return f"{' and '.join(repr(', '.join(label)) for label in labels)} count as different labels."
