"""The coordinator's checkpoint: the job's identity, each stage's state, and what was measured."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedloom.recipe import SiteRecipe
from fedloom.recipe.wire_form import starting_form
from fedloom.storage.database import Database
from fedloom.tensors import Snapshot

FORMAT = 1

Record = dict[str, Any]

_SCHEMA = (
    "CREATE TABLE stages (position INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE)",
    "CREATE TABLE records (number INTEGER PRIMARY KEY, stage TEXT NOT NULL, json TEXT NOT NULL)",
)


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self._database = Database(path, _SCHEMA, FORMAT)
        self._read: dict[int, Record] = {}  # by number, so that each is parsed once

    def close(self) -> None:
        self._database.close()

    def identity(self) -> dict[str, Any] | None:
        saved = self._database.get("job")
        return saved.values if saved else None

    def save_identity(self, values: dict[str, Any]) -> None:
        with self._database.transaction():
            self._database.put("job", Snapshot(values))

    def fix_wire_form(self, told: SiteRecipe) -> SiteRecipe:
        """The recipe as sites were sent it when the job began, but for a raised last round."""
        with self._database.transaction():
            saved = self._database.get("wire form") or Snapshot(starting_form(told))
            saved.values["method"]["rounds"] = told.method.rounds
            self._database.put("wire form", saved)
        return told.model_validate(saved.values)

    def stage(self, name: str) -> Snapshot | None:
        return self._database.get(f"stage/{name}")

    def cohort(self, stage: str, number: int) -> dict[str, Any] | None:
        """Of the open round, once it is fixed. Its members will mask for no other."""
        saved = self._database.get("cohort")
        return saved.values if saved and saved.values["at"] == [stage, number] else None

    def save_cohort(self, stage: str, number: int, values: dict[str, Any]) -> None:
        with self._database.transaction():
            self._database.put("cohort", Snapshot(values | {"at": [stage, number]}))

    def save_stage(self, name: str, state: Snapshot, records: Sequence[Record]) -> None:
        """Saves a round atomically. Later stages, done before more rounds were added, are void."""
        database = self._database
        with database.transaction():
            database.query("INSERT OR IGNORE INTO stages (name) VALUES (?)", name)
            [(position,)] = database.query("SELECT position FROM stages WHERE name = ?", name)
            for (later,) in database.query("SELECT name FROM stages WHERE position > ?", position):
                database.query("DELETE FROM stages WHERE name = ?", later)
                self._forget(later)
            database.put(f"stage/{name}", state)
            database.drop("cohort")
            for record in records:
                database.query(
                    "INSERT INTO records (stage, json) VALUES (?, ?)", name, json.dumps(record)
                )

    def reopen_if_last(self, name: str) -> bool:
        with self._database.transaction():
            last = self._database.query("SELECT name FROM stages ORDER BY position DESC LIMIT 1")
            if last != [(name,)]:
                return False
            self._forget(name)
            return True

    def records(self) -> list[Record]:
        rows = self._database.query(
            "SELECT number, json FROM records WHERE number > ? ORDER BY number",
            next(reversed(self._read), 0),
        )
        self._read.update((number, json.loads(text)) for number, text in rows)
        return list(self._read.values())

    def _forget(self, name: str) -> None:
        self._read.clear()
        self._database.drop(f"stage/{name}")
        self._database.query("DELETE FROM records WHERE stage = ?", name)
