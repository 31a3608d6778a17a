"""Which of a site's data sets hold the same people, and so share one budget. No torch.

The store keeps short hashes of the ids and rows that each name has ever offered, so that a file
which is renamed, copied, cut or exported again is still known.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

# Added to a store of format 1 when it is opened.
SCHEMA = (
    "CREATE TABLE IF NOT EXISTS people (data TEXT PRIMARY KEY, stamp TEXT, ids BLOB, rows BLOB)",
    "CREATE TABLE IF NOT EXISTS separate (one TEXT, other TEXT, PRIMARY KEY (one, other))",
)

# Of the smaller data set's distinct rows. Fewer may be stock phrases about different people.
_COMMON_ROWS = 0.01

Hashes = NDArray[np.uint64]


@dataclass(frozen=True)
class People:
    ids: Hashes  # of patients, and of whole files
    rows: Hashes

    @classmethod
    def of(cls, ids: Iterable[str], rows: Iterable[str]) -> Self:
        return cls(_hashed(ids), _hashed(rows))

    def __or__(self, other: "People") -> "People":
        return People(np.union1d(self.ids, other.ids), np.union1d(self.rows, other.rows))

    def overlaps(self, other: "People") -> bool:
        common = np.intersect1d(self.rows, other.rows, assume_unique=True).size
        is_copied = common > _COMMON_ROWS * min(self.rows.size, other.rows.size)
        return is_copied or np.intersect1d(self.ids, other.ids, assume_unique=True).size > 0


class KnownPeople:
    """The people behind each data set's name, and which names their owner has told apart."""

    def __init__(self, query: Callable[..., list[Any]]) -> None:
        self._query = query

    def by_name(self) -> dict[str, People]:
        return {
            name: People(np.frombuffer(ids, "<u8"), np.frombuffer(rows, "<u8"))
            for name, ids, rows in self._rows("people", "data, ids, rows")
        }

    def stamps(self) -> dict[str, str]:
        """What each data set's files were when they were last read."""
        return dict(self._rows("people", "data, stamp"))

    def add(self, name: str, stamp: str, people: People) -> None:
        """Nobody is taken off: what was spent on them stays spent."""
        if known := self.by_name().get(name):
            people |= known
        values = (name, stamp, people.ids.tobytes(), people.rows.tobytes())
        self._query("INSERT OR REPLACE INTO people VALUES (?, ?, ?, ?)", *values)

    def separate(self, one: str, other: str) -> None:
        self._query("INSERT OR IGNORE INTO separate VALUES (?, ?)", *sorted((one, other)))

    def sharing(
        self, name: str, offered: Collection[str] = (), people: Mapping[str, People] | None = None
    ) -> list[str]:
        """The other names on `name`'s budget, also by way of a third."""
        used = {data: (first, last) for data, first, last in self._spans()}
        others = {*used, *offered, *self.stamps()} - {name}
        if not others:
            return []
        known = self.by_name() if people is None else people
        apart = set(self._rows("separate", "one, other"))

        # A name whose rows were gone before they could be hashed goes with the next new name.
        successors = {}
        for old in used.keys() - {*known, *offered}:
            later = [new for new in used if used[new][0] > used[old][1]]
            successors[old] = min(
                later, key=used.__getitem__, default=None if name in used else name
            )

        def are_same(one: str, other: str) -> bool:
            if tuple(sorted((one, other))) in apart:
                return False
            if one in known and other in known:
                return known[one].overlaps(known[other])
            return any(
                successors.get(a) == b and b in known for a, b in [(one, other), (other, one)]
            )

        found = [name]
        for one in found:
            found += [other for other in sorted(others - {*found}) if are_same(one, other)]
        return sorted(found[1:])

    def _spans(self) -> list[Any]:
        return self._query("SELECT data, MIN(number), MAX(number) FROM ledger GROUP BY data")

    def _rows(self, table: str, columns: str) -> list[Any]:
        """A store that is only being looked at may not have the table yet."""
        exists = self._query("SELECT 1 FROM sqlite_master WHERE name = ?", table)
        return exists and self._query(f"SELECT {columns} FROM {table}")


def _hashed(texts: Iterable[str]) -> Hashes:
    digests = b"".join(blake2b(text.encode(), digest_size=8).digest() for text in texts)
    return np.unique(np.frombuffer(digests, "<u8"))
