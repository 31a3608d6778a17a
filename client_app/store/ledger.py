"""The ledger: every release from each of a site's data sets, kept for good. Needs no torch.

It holds what happened and not epsilon, which is derived afresh at whatever delta is wanted. It is
a table in the site store, so an event commits together with the reply that it pays for.
"""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fedloom.errors import InputError
from fedloom.privacy.accounting import Release, epsilon_of
from fedloom.privacy.terms import Terms

RECOVERED = "recovered"  # the job and the purpose of an event that was put back

SCHEMA = (
    "CREATE TABLE ledger (number INTEGER PRIMARY KEY, data TEXT NOT NULL, event TEXT NOT NULL)",
    "CREATE INDEX ledger_by_data ON ledger (data)",
)


class Event(BaseModel, frozen=True, extra="forbid"):
    noise_multiplier: float  # 0: released without differential privacy
    sample_rate: float
    steps: int
    purpose: str
    unit: str | None  # None: each row by itself
    public_splits: list[str]
    delta: float  # the site's own at the time
    time: str
    job: str
    stage: str
    round: int
    result: float | None = None  # a released number that the job may have again for free
    plan: str | None = None  # a digest of the job's budget
    orders: dict[str, float] | None = None  # the privacy filter's, by cap
    whole_cap: float | None = None  # the cap, if the job was admitted as the only one under it
    # Where a cohort shared the noise: that of the sum, if so many of these sites added theirs.
    joint_noise: float | None = None
    honest: int | None = None
    cohort: list[str] | None = None

    @property
    def release(self) -> Release:
        return Release(self.noise_multiplier, self.sample_rate, self.steps)

    @property
    def joint(self) -> Release:
        return self.release._replace(noise_multiplier=self.joint_noise or self.noise_multiplier)

    def as_capped(self, terms: Terms) -> Release:
        return self.joint if terms.trusts_cohort else self.release

    def as_dict(self) -> dict[str, Any]:
        """Format 1's keys, and the later ones that it has."""
        return {"result": None} | self.model_dump(exclude_defaults=True)

    @property
    def private(self) -> bool:
        return self.noise_multiplier > 0


class Total(BaseModel, frozen=True):
    """All of a data set's releases of one kind. Of those without privacy, only that there were."""

    data: str
    noise_multiplier: float = 0.0
    sample_rate: float = 1.0
    unit: str | None = None
    public_splits: list[str] = []
    delta: float = 1e-5
    steps: int = 1

    @property
    def kind(self) -> str:
        return self.model_dump_json(exclude={"steps"})


class Ledger:
    """Keyed by the data set's name, so that editing or replacing its file resets nothing."""

    def __init__(self, query: Callable[..., list[Any]]) -> None:
        self.query = query

    def data_sets(self) -> list[str]:
        return [name for (name,) in self.query("SELECT DISTINCT data FROM ledger ORDER BY data")]

    def events(self, data: str) -> list[Event]:
        rows = self.query("SELECT event FROM ledger WHERE data = ? ORDER BY number", data)
        return [Event.model_validate_json(text) for (text,) in rows]

    def totals(self) -> list[Total]:
        """In the order of their first events."""
        found: dict[str, Total] = {}
        for data, text, _ in self.query(
            """SELECT data, event, MIN(number) AS first FROM ledger
            GROUP BY data, CASE WHEN json_extract(event, '$.noise_multiplier') THEN number END
            ORDER BY first"""
        ):
            event = Event.model_validate_json(text)
            total = Total(data=data, **event.model_dump() if event.private else {})
            steps = total.steps + (found[total.kind].steps if total.kind in found else 0)
            found[total.kind] = total.model_copy(update={"steps": steps})
        return list(found.values())

    def append(self, data: str, event: Event) -> None:
        self.query(
            "INSERT INTO ledger (data, event) VALUES (?, ?)", data, json.dumps(event.as_dict())
        )


def spent(events: Iterable[Event], delta: float) -> float:
    return epsilon_of((event.release for event in events), delta)


def read_ledgers(store: Path) -> dict[str, list[Event]]:
    """The events of every data set in a site store."""
    with reading(store) as ledger:
        return {name: ledger.events(name) for name in ledger.data_sets()}


@contextmanager
def reading(store: Path, missing_ok: bool = False) -> Iterator[Ledger]:
    """The ledger of a store that may be in use. With `missing_ok`, an empty one if it has none."""
    is_empty = missing_ok and not (store.exists() and store.stat().st_size)
    # Not read-only: after a crash, SQLite must be able to roll back the open transaction.
    address = ":memory:" if is_empty else f"{store.resolve().as_uri()}?mode=rw"
    try:
        with closing(sqlite3.connect(address, 120, uri=True)) as file:
            for statement in SCHEMA if is_empty else ():
                file.execute(statement)
            yield Ledger(lambda statement, *values: file.execute(statement, values).fetchall())
    except sqlite3.Error as error:
        raise InputError(f"Cannot read the ledger in {store}: {error}.") from error
