"""Image features on the site's disk, so that each image goes through a frozen model once.

They can always be computed again, so neither damage nor a full disk may stop a job.
"""

import hashlib
import logging
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

FORMAT = 1

_TABLE = "CREATE TABLE IF NOT EXISTS features (image BLOB PRIMARY KEY, value BLOB)"
_SEAL_BYTES = 8
_DAMAGED = ("SQLITE_CORRUPT", "SQLITE_NOTADB")

_log = logging.getLogger(__name__)


class FeatureCache:
    def __init__(self, folder: Path | None, maker: str) -> None:
        """`maker` must change whenever the model or its preprocessing does."""
        name = hashlib.sha256(maker.encode()).hexdigest()[:32]
        self._path = folder and folder / f"format-{FORMAT}-{name}.sqlite"
        self._has_warned = False

    def features(self, image: bytes, compute: Callable[[bytes], torch.Tensor]) -> torch.Tensor:
        key = hashlib.sha256(image).digest()
        for (value,) in self._query("SELECT value FROM features WHERE image = ?", key):
            if isinstance(value, bytes) and value == _sealed(value[_SEAL_BYTES:]):
                return torch.tensor(np.frombuffer(value[_SEAL_BYTES:], "<f4"))
        fresh = compute(image)
        value = _sealed(fresh.numpy().astype("<f4").tobytes())
        self._query("INSERT OR REPLACE INTO features VALUES (?, ?)", key, value)
        return fresh

    def _query(self, statement: str, *parameters: bytes) -> list[Any]:
        if self._path is None:
            return []
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path, 120, isolation_level=None)) as cache:
                cache.execute(_TABLE)
                return cache.execute(statement, parameters).fetchall()
        except (OSError, sqlite3.Error) as error:
            if not self._has_warned:
                self._has_warned = True
                _log.warning("Cannot use %s (%s), so features are computed.", self._path, error)
            if getattr(error, "sqlite_errorname", "").startswith(_DAMAGED):
                with suppress(OSError):
                    self._path.unlink()
            return []


def _sealed(values: bytes) -> bytes:
    """With a checksum, since SQLite does not notice damage within a value."""
    return hashlib.sha256(values).digest()[:_SEAL_BYTES] + values
