"""Image features on the site's disk, so that each image goes through the image tower once."""

import hashlib
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

FORMAT = 1


class FeatureCache:
    def __init__(self, folder: Path | None, maker: str) -> None:
        """`maker` must change whenever the model or its preprocessing does."""
        name = hashlib.sha256(maker.encode()).hexdigest()[:32]
        self._path = folder and folder / f"format-{FORMAT}-{name}.sqlite"

    def features(
        self, images: Sequence[bytes], compute: Callable[[bytes], torch.Tensor]
    ) -> list[torch.Tensor]:
        if self._path:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = []
        with closing(sqlite3.connect(self._path or ":memory:", 120, isolation_level=None)) as cache:
            cache.execute(
                "CREATE TABLE IF NOT EXISTS features (image BLOB PRIMARY KEY, value BLOB)"
            )
            for image in images:
                key = hashlib.sha256(image).digest()
                row = cache.execute("SELECT value FROM features WHERE image = ?", [key]).fetchone()
                if row is None:
                    row = [compute(image).numpy().astype("<f4").tobytes()]
                    cache.execute("INSERT OR IGNORE INTO features VALUES (?, ?)", [key, row[0]])
                found.append(torch.tensor(np.frombuffer(row[0], "<f4")))
        return found
