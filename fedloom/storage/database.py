"""An SQLite file that holds snapshots beside its owner's tables, all under one transaction."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedloom.errors import InputError
from fedloom.storage.files import waits_for_disk
from fedloom.tensors import Snapshot, Tensors, from_bytes, packed_digest, to_bytes

_CHUNK_BYTES = 64 * 2**20  # SQLite refuses a single value of more than 1 GB

# Tensors are stored once per content: an adapter that is the best of eight sites for fifty
# rounds is written a single time.
_SCHEMA = (
    "CREATE TABLE snapshots (name TEXT PRIMARY KEY, json TEXT NOT NULL)",
    "CREATE TABLE parts (snapshot TEXT, label TEXT, digest TEXT, PRIMARY KEY (snapshot, label))",
    "CREATE TABLE chunks (digest TEXT, position INT, bytes BLOB, PRIMARY KEY (digest, position))",
)


class Database:
    def __init__(self, path: Path, schema: Sequence[str], format_number: int) -> None:
        # Flower runs the ServerApp on another thread than the one that prepared the job.
        self._connection = sqlite3.connect(
            path, timeout=120, isolation_level=None, check_same_thread=False
        )
        if self.query("PRAGMA page_count") == [(0,)]:
            self.query("PRAGMA page_size = 16384")  # fewer system calls for each adapter
            self.query("PRAGMA auto_vacuum = FULL")  # dropped adapters give their disk space back
        self.query(f"PRAGMA synchronous = {'FULL' if waits_for_disk() else 'OFF'}")
        with self.transaction():
            [(found,)] = self.query("PRAGMA user_version")
            if found == 0:
                for statement in (*_SCHEMA, *schema, f"PRAGMA user_version = {format_number}"):
                    self.query(statement)
            elif found != format_number:
                raise InputError(
                    f"{path} has format {found}, and this Fedloom reads format {format_number}. "
                    "Upgrade Fedloom to open it."
                )

    def close(self) -> None:
        self._connection.close()

    def query(self, statement: str, *parameters: object) -> list[Any]:
        return self._connection.execute(statement, parameters).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.query("BEGIN IMMEDIATE")
        with self._connection:  # commits, or rolls back on any exception
            yield
            self.query("DELETE FROM chunks WHERE digest NOT IN (SELECT digest FROM parts)")

    def put(self, name: str, snapshot: Snapshot) -> None:
        self.drop(name)
        self.query("INSERT INTO snapshots VALUES (?, ?)", name, json.dumps(snapshot.values))
        for label, tensors in snapshot.tensors.items():
            packed = to_bytes(tensors)
            digest = packed_digest(packed)
            self.query("INSERT INTO parts VALUES (?, ?, ?)", name, label, digest)
            if not self.query("SELECT 1 FROM chunks WHERE digest = ?", digest):
                self._write(digest, memoryview(packed))

    def get(self, name: str) -> Snapshot | None:
        rows = self.query("SELECT json FROM snapshots WHERE name = ?", name)
        if not rows:
            return None
        parts = dict(self.query("SELECT label, digest FROM parts WHERE snapshot = ?", name))
        loaded = {digest: self._read(digest) for digest in set(parts.values())}
        return Snapshot(json.loads(rows[0][0]), {label: loaded[d] for label, d in parts.items()})

    def drop(self, name: str) -> None:
        self.query("DELETE FROM snapshots WHERE name = ?", name)
        self.query("DELETE FROM parts WHERE snapshot = ?", name)

    def _write(self, digest: str, packed: memoryview) -> None:
        for start in range(0, len(packed), _CHUNK_BYTES):
            chunk = packed[start : start + _CHUNK_BYTES]
            self.query("INSERT INTO chunks VALUES (?, ?, ?)", digest, start, chunk)

    def _read(self, digest: str) -> Tensors:
        chunks = self.query("SELECT bytes FROM chunks WHERE digest = ? ORDER BY position", digest)
        return from_bytes(b"".join(chunk for (chunk,) in chunks))
