"""Keeps one site root from holding two partitions of a data set that has a privacy ledger.

Ledgers are per site. If rows moved between jobs, a row could be charged at several sites, and no
ledger would show its whole spend.
"""

import fcntl
import json
from pathlib import Path
from typing import Any

from fedloom.errors import InputError
from fedloom.privacy.terms import Terms, simulated_terms
from fedloom.recipe import Recipe
from fedloom.recipe.seeds import derive_seed
from fedloom.storage.files import write_atomically
from server_app.federation.known_patients import KnownPatients
from tasks.data.splitting.federated import FederatedData

FORMAT = 1


class PartitionRecord:
    def __init__(
        self, recipe: Recipe, deal: FederatedData, patients: KnownPatients | None = None
    ) -> None:
        self._name = recipe.data.name
        self._patients = patients
        self._facts = _describe(recipe, deal)

    def require_same(self, root: Path) -> None:
        mine, known = self._facts, _read(root)
        for earlier in known.pop(self._name, []):
            shared = sorted((mine.keys() & earlier.keys()) - {"private"})
            changes = "".join(
                f"\n  {key}: was {earlier[key]!r}, is now {mine[key]!r}"
                for key in shared
                if mine[key] != earlier[key]
            )
            if changes and (mine["private"] or earlier["private"]):
                raise InputError(
                    f"{root} holds the privacy ledgers of the data set {self._name!r} under a "
                    f"different partition:{changes}\nRestore it, or choose a new "
                    "simulation.site_root. If this is other data, give it another data.name."
                )
        if self._patients:
            self._patients.require_apart_from(
                [name for name, jobs in known.items() if any(j["private"] for j in (mine, *jobs))]
            )

    def add_to(self, root: Path) -> None:
        root.mkdir(parents=True, exist_ok=True)
        with (root / ".partitions.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.require_same(root)  # again: another job may have been faster
            if self._patients:
                self._patients.add()
            known = _read(root)
            if self._facts not in known.setdefault(self._name, []):
                known[self._name].append(self._facts)
                text = json.dumps({"format": FORMAT, "data": known}, indent=2)
                write_atomically(_path(root), text)


def ledgers_terms(recipe: Recipe) -> Terms | None:
    """With the unit that earlier private jobs on the site root had, if the recipe names none."""
    root = recipe.simulation.site_root
    if not (root and recipe.privacy) or recipe.privacy.unit:
        return None
    for earlier in _read(Path(root)).get(recipe.data.name, []):
        if earlier["private"]:
            return simulated_terms(recipe).model_copy(update={"unit": earlier["privacy.unit"]})
    return None


def _describe(recipe: Recipe, deal: FederatedData) -> dict[str, Any]:
    """All that decides which site holds a unit, and whether the unit is public."""
    facts = {f"partition.{key}": value for key, value in recipe.partition.model_dump().items()}
    facts["data.path is a folder of sites"] = deal.is_by_file
    if recipe.partition.kind == "language" and "lang" in deal.columns.names:
        facts["the languages"] = sorted(deal.rows.unique("lang"))  # they decide the homes
    if any(deal.shares):
        facts["the label columns"] = list(deal.columns.labels)
        facts["the labels"] = [", ".join(label) for label in deal.shares]
    if recipe.privacy is None:
        return facts | {"private": False}
    public = sorted(set(recipe.simulation.public_splits))
    facts |= {
        "privacy.unit": deal.unit,
        "simulation.split_key": recipe.simulation.split_key,
        "simulation.public_splits": public,
    }
    if deal.shares:  # another version of NumPy may draw other shares from the same key
        drawn = [[round(share, 6) for share in line] for line in deal.shares.values()]
        facts["the digest of the drawn shares"] = f"{derive_seed(drawn):x}"
    if public:
        shares = zip(("validation", "test"), deal.terms.shares_for(recipe), strict=True)
        facts |= {f"data.{s}_share": 0.0 if s in deal.divided.given else x for s, x in shares}
    return facts | {"private": True}


def _read(root: Path) -> dict[str, list[dict[str, Any]]]:
    try:
        content = json.loads(_path(root).read_text(encoding="utf-8"))
        return dict(content["data"])
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {_path(root)}: {error}.") from error


def _path(root: Path) -> Path:
    return root / ".partitions.json"
