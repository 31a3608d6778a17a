"""Keeps one site root from giving the same people a second privacy budget.

Ledgers are per site and data set. If rows moved to another site between jobs, or came back under
another `data.name`, no ledger would show their whole spend.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from fedloom.errors import InputError
from fedloom.privacy.terms import Terms, simulated_terms
from fedloom.recipe import Recipe
from fedloom.recipe.seeds import derive_seed
from fedloom.storage.files import write_atomically
from server_app.rounds.resume import described
from tasks.data.splitting.federated import FederatedData
from tasks.data.splitting.splits import contents

FORMAT = 1

_PARTITIONS, _PEOPLE = ".partitions.json", ".patients"


class PartitionRecord:
    def __init__(self, recipe: Recipe, data: FederatedData, with_people: bool = False) -> None:
        """`with_people` adds hashes of the source, rows and ids. No output folder may hold them."""
        self._name = recipe.data.name
        self._facts = _describe(recipe, data)
        self._people = _hashes(recipe, data) if with_people else None

    def require_same(self, root: Path) -> None:
        mine, known = self._facts, _read(root)
        for earlier in known.pop(self._name, []):
            shared = sorted((mine.keys() & earlier.keys()) - {"private"})
            changes = {
                key: (earlier[key], mine[key]) for key in shared if earlier[key] != mine[key]
            }
            if changes and (mine["private"] or earlier["private"]):
                raise InputError(
                    f"{root} holds the privacy ledgers of the data set {self._name!r} under a "
                    f"different partition:{described(changes)}\nRestore it, or choose a new "
                    "simulation.site_root. If this is other data, give it another data.name."
                )
        if self._people is None:
            return
        for name, jobs in known.items():
            is_private = any(job["private"] for job in (mine, *jobs))
            if is_private and np.isin(self._people, _read_people(root, name)).any():
                raise InputError(
                    f"data.name: {root} knows this source, or some of its rows or patients, as the "
                    f"data set {name!r}, and a second name would be a second privacy budget. Set "
                    f"data.name={name}. If these are other patients, choose a new "
                    "simulation.site_root."
                )

    def add_to(self, root: Path) -> None:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / ".partitions.lock"):
            self.require_same(root)  # again: another job may have been faster
            if self._people is not None:  # those of earlier jobs stay, as their charges do
                (root / _PEOPLE).mkdir(mode=0o700, exist_ok=True)
                draft = root / _PEOPLE / ".draft.npy"
                np.save(draft, np.union1d(_read_people(root, self._name), self._people))
                draft.replace(root / _PEOPLE / f"{self._name}.npy")
            known = _read(root)
            if self._facts not in known.setdefault(self._name, []):
                known[self._name].append(self._facts)
                text = json.dumps({"format": FORMAT, "data": known}, indent=2)
                write_atomically(root / _PARTITIONS, text)


def ledgers_terms(recipe: Recipe) -> Terms | None:
    """With the unit that earlier private jobs on the site root had, if the recipe names none."""
    root = recipe.simulation.site_root
    if not (root and recipe.privacy) or recipe.privacy.unit:
        return None
    for earlier in _read(Path(root)).get(recipe.data.name, []):
        if earlier["private"]:
            return simulated_terms(recipe).model_copy(update={"unit": earlier["privacy.unit"]})
    return None


def _describe(recipe: Recipe, data: FederatedData) -> dict[str, Any]:
    """All that decides which site holds a unit, and whether the unit is public."""
    facts = {f"partition.{key}": value for key, value in recipe.partition.model_dump().items()}
    facts["data.path is a folder of sites"] = data.is_by_file
    if recipe.partition.kind == "language" and "lang" in data.columns.names:
        facts["the languages"] = sorted(data.rows.unique("lang"))  # they decide the homes
    if any(data.shares):
        facts["the label columns"] = list(data.columns.labels)
        facts["the labels"] = [", ".join(label) for label in data.shares]
    if recipe.privacy is None:
        return facts | {"private": False}
    public = sorted(set(recipe.simulation.public_splits))
    facts |= {
        "privacy.unit": data.unit,
        "simulation.split_key": recipe.simulation.split_key,
        "simulation.public_splits": public,
    }
    if data.shares:  # another version of NumPy may draw other shares from the same key
        drawn = [[round(share, 6) for share in line] for line in data.shares.values()]
        facts["the digest of the drawn shares"] = f"{derive_seed(drawn):x}"
    if public:
        shares = zip(("validation", "test"), data.terms.shares_for(recipe), strict=True)
        facts |= {f"data.{s}_share": 0.0 if s in data.divided.given else x for s, x in shares}
    return facts | {"private": True}


def _hashes(recipe: Recipe, data: FederatedData) -> NDArray[np.int64]:
    named = {data.unit, "group" if data.columns.has_plain("group") else None}
    ids = {value for column in named if column for value in data.rows[column][:] if value}
    facts = [
        ("source", recipe.data.path),
        *(("id", value) for value in ids),
        *(("content", *content) for content in contents(data.rows, data.columns)),
    ]
    return np.array([derive_seed(*fact) for fact in facts], np.int64)


def _read(root: Path) -> dict[str, list[dict[str, Any]]]:
    try:
        return dict(json.loads((root / _PARTITIONS).read_bytes())["data"])
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {root / _PARTITIONS}: {error}.") from error


def _read_people(root: Path, name: str) -> NDArray[np.int64]:
    path = root / _PEOPLE / f"{name}.npy"
    try:
        return np.asarray(np.load(path) if path.exists() else [], np.int64)
    except (EOFError, OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
