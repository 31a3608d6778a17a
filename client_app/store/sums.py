"""What the site store keeps for masking. Every call is made within one of its transactions."""

import json
from collections.abc import Callable
from typing import Any

SCHEMA = (
    "CREATE TABLE IF NOT EXISTS masked (job TEXT, stage TEXT, round INTEGER, basis TEXT)",
    "CREATE UNIQUE INDEX IF NOT EXISTS masked_once ON masked (job, stage, round, basis)",
    "CREATE TABLE IF NOT EXISTS cohorts (data TEXT PRIMARY KEY, own_keys TEXT NOT NULL)",
    "CREATE TABLE IF NOT EXISTS peers (name TEXT PRIMARY KEY, own_key TEXT NOT NULL)",
    "CREATE TABLE IF NOT EXISTS rosters (serial INTEGER PRIMARY KEY)",
)


class Sums:
    """Needs no torch, so that commands can read it."""

    def __init__(self, query: Callable[..., list[Any]]) -> None:
        self._query = query

    @property
    def exists(self) -> bool:
        return bool(self._query("SELECT 1 FROM sqlite_master WHERE name = 'rosters'"))

    def claim(self, job: str, stage: str, round_number: int, basis: str) -> bool:
        """False if an update of that round has been masked already.

        A stage that follows rounds which were added later has another `basis`, and is a new one.
        """
        self._query(
            "INSERT OR IGNORE INTO masked VALUES (?, ?, ?, ?)", job, stage, round_number, basis
        )
        return self._query("SELECT changes()") == [(1,)]

    def cohorts(self) -> dict[str, dict[str, str]]:
        """For each data set that was used without privacy: its cohort's sites and own keys."""
        return {data: json.loads(text) for data, text in self._query("SELECT * FROM cohorts")}

    def fix_cohort(self, data: str, own_keys: dict[str, str]) -> None:
        self._query("INSERT OR IGNORE INTO cohorts VALUES (?, ?)", data, json.dumps(own_keys))

    def free(self, data: str) -> None:
        self._query("DELETE FROM cohorts WHERE data = ?", data)

    def latest_serial(self) -> int:
        return int(self._query("SELECT COALESCE(MAX(serial), 0) FROM rosters")[0][0])

    def peers(self) -> dict[str, str]:
        """The own keys that were last shown for the roster's sites, this one included."""
        return dict(self._query("SELECT * FROM peers ORDER BY name"))

    def note_roster(self, serial: int, peers: dict[str, str]) -> None:
        self._query("INSERT OR IGNORE INTO rosters VALUES (?)", serial)
        self._query("DELETE FROM peers")
        for peer in peers.items():
            self._query("INSERT INTO peers VALUES (?, ?)", *peer)
