"""Keeps one site root from giving the same patients a second budget under a second `data.name`."""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedloom.errors import InputError
from fedloom.recipe import Recipe
from fedloom.recipe.seeds import derive_seed
from tasks.data.splitting.federated import FederatedData
from tasks.data.splitting.splits import contents

Hashes = NDArray[np.int64]


class KnownPatients:
    """Hashes of each data set's source, rows and ids. They belong in no output folder."""

    def __init__(self, recipe: Recipe, deal: FederatedData, root: Path) -> None:
        self._data = recipe.data
        self._deal = deal
        self._folder = root / ".patients"

    def require_apart_from(self, names: Collection[str]) -> None:
        for name in names:
            if np.isin(self._hashes, self._read(name)).any():
                raise InputError(
                    f"data.name: {self._folder.parent} knows this source, or some of its rows or "
                    f"patients, as the data set {name!r}, and a second name would be a second "
                    f"privacy budget. Set data.name={name}. If these are other patients, choose a "
                    "new simulation.site_root."
                )

    def add(self) -> None:
        """Those of earlier jobs stay, as their charges do."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        draft = self._folder / ".draft.npy"
        np.save(draft, np.union1d(self._read(self._data.name), self._hashes))
        draft.replace(self._path(self._data.name))

    @cached_property
    def _hashes(self) -> Hashes:
        rows, columns = self._deal.rows, self._deal.columns
        named = {self._deal.unit, "group" if columns.has_plain("group") else None}
        ids = {value for column in named if column for value in rows[column][:] if value}
        facts = [
            ("source", self._data.path),
            *(("id", value) for value in ids),
            *(("content", *content) for content in contents(rows, columns)),
        ]
        return np.array([derive_seed(*fact) for fact in facts], np.int64)

    def _read(self, name: str) -> Hashes:
        try:
            hashes: Hashes = np.load(self._path(name))
        except FileNotFoundError:
            return np.array([], np.int64)
        except (EOFError, OSError, ValueError) as error:
            raise InputError(f"Cannot read {self._path(name)}: {error}.") from error
        return hashes

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.npy"
