"""Partitions the rows among simulated sites, and checks that a job can train on the result."""

import math
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np

from fedloom.errors import InputError
from fedloom.privacy.terms import simulated_terms
from fedloom.recipe import Recipe
from fedloom.recipe.loading import load_recipe
from fedloom.recipe.seeds import derive_seed
from fedloom.recipe.table import needed_by
from fedloom.report.wording import counted, listed
from fedloom.storage.files import folder_name
from fedloom.storage.site_folder import POOL, SPLITS
from server_app.federation.partition_record import ledgers_terms
from server_app.outputs.folder import OutputFolder
from server_app.rounds.resume import Identity
from tasks.data.reading import row_labels
from tasks.data.rows.label_lists import looks_joined
from tasks.data.splitting.federated import FederatedData, partition_data
from tasks.data.splitting.site_rows import read_copies
from tasks.data.splitting.splits import Numbers, SplitRows
from tasks.registry import columns_of
from tasks.tables.frame import Frame


def partition_rows(recipe: Recipe, first_rules: bool = False) -> FederatedData:
    """By the unit of the ledgers in `simulation.site_root`, if it has any."""
    columns, terms = columns_of(recipe), ledgers_terms(recipe)
    unquoted = "The rows could not be read or dealt. The cause was shown on the terminal."
    try:
        data = partition_data(recipe, columns, terms, first_rules)
    except InputError as error:
        raise InputError(str(error), storable=unquoted) from error
    if not any(data.usable):
        held = sorted(set(row_labels(data.rows, data.columns)))
        others = listed([repr(", ".join(label)) for label in held])
        text = f"task.labels: no row has any of these labels. The rows have {others}."
        raise InputError(text, storable=unquoted)
    return data


def partition_or_copies(
    recipe: Recipe, first_rules: bool, saved: Identity | None, root: Path, out: Path
) -> tuple[FederatedData, str]:
    """The rows, and the fingerprint by which a resumed job is known to have the same.

    A job of the first release finishes on its own copies if its source now gives other rows.
    """
    sites, job = (saved.sites, saved.name) if saved else ([], "")
    folders = {site: root / folder_name(site) / "jobs" / job / "rows" for site in sites}
    if saved is None or not all(folder.is_dir() for folder in folders.values()):
        data = partition_rows(recipe, first_rules)
        return data, data.fingerprint()
    with suppress(InputError):
        if (data := partition_rows(recipe, first_rules)).fingerprint() == saved.data:
            return data, saved.data
    return _from_copies(recipe, folders, out), saved.data


def _from_copies(recipe: Recipe, folders: dict[str, Path], out: Path) -> FederatedData:
    sites: dict[str, Numbers] = {site: {split: [] for split in SPLITS} for site in folders}
    copies, count = [], 0
    for site, split in product(folders, SPLITS):
        if (path := folders[site] / f"{split}.parquet").exists():
            size = len(read_copies([path]))
            sites[site][split] += range(count, count + size)
            copies.append(path)
            count += size
    divided = SplitRows(read_copies(copies), {}, {}, [], [])
    labels = load_recipe(OutputFolder(out).recipe).task.label_set  # its outputs are in this order
    columns, terms = columns_of(recipe), simulated_terms(recipe)
    return FederatedData(
        divided, columns, terms, [True] * count, False, labels, [], sites, copies=copies
    )


def check_sites(recipe: Recipe, data: FederatedData) -> list[str]:
    """Refuses a partition that cannot be trained on, and returns warnings that quote no row."""

    def without(split: str) -> list[str]:
        idle = recipe.federation.test_only
        return [site for site, own in data.sites.items() if not own[split] and site not in idle]

    if (empty := without("train")) and not recipe.method.traits.only_scores:
        raise InputError(
            f"No training rows for {listed(empty)}: {len(data.rows)} rows were split and dealt "
            f"to {len(data.sites)} sites. Add rows, or use fewer sites."
            + "".join(f"\n{note}" for note in data.notes)
        )
    if recipe.method.traits.pools_rows and POOL in data.sites:
        raise InputError(f"Central training needs the site name {POOL!r}. Rename that site.")
    if recipe.method.traits.needs_validation and len(without("validation")) == len(data.sites):
        raise InputError(
            f"{recipe.method.name} stops by validation loss, but no site has validation rows. "
            "Add rows, or raise data.validation_share."
        )
    if (column := recipe.eval.subgroup) and not any(data.rows[column][:]):
        raise InputError(f"eval.subgroup: no row has a value in a column {column!r}.")
    warnings = list(data.notes)
    if data.columns.is_table:
        warnings += _unscored_rows(recipe, data)
    elif unlisted := data.usable.count(False):
        warnings.append(f"Left out, as task.labels lacks the label: {counted(unlisted, 'row')}.")
    if not (data.given_labels or "multi_label" in recipe.task.model_fields_set):
        names = [name for label in data.label_set() for name in label]
        if "task.multi_label" in recipe.task.traits.keys and any(map(looks_joined, names)):
            warnings.append(
                "Some labels have ; or | in them, and each is learnt as one label. If they are "
                "lists, set task.multi_label = true."
            )
    consequences = {"validation": "cannot tell when to stop", "test": "will have no scores"}
    if not recipe.method.traits.needs_validation:
        del consequences["validation"]
    for split, consequence in consequences.items():
        is_given = split in data.divided.given
        if without(split) and (is_given or split in data.divided.drawn):
            cause = f"The given {split} rows have none" if is_given else "There are too few groups"
            warnings.append(
                f"No {split} rows for {listed(without(split))}, which {consequence}. {cause}."
            )
    return warnings


def _unscored_rows(recipe: Recipe, data: FederatedData) -> list[str]:
    """A regression counts its incomplete training rows itself."""
    if not recipe.method.traits.uses_model:
        return []
    task, idle = recipe.task, recipe.federation.test_only
    is_counted = recipe.method.traits.only_sums or recipe.method.traits.only_scores
    rows = [
        row
        for site, own in data.sites.items()
        for split in (("test",) if is_counted and site not in idle else SPLITS)
        for row in own[split]
    ]
    frame = Frame.of(data.rows.data.table.take(np.array(rows, int)), needed_by(task))
    names = [name for name, column in frame.columns.items() if np.isnan(column).any()]
    count = counted(int((~frame.is_complete).sum()), "test row" if is_counted else "row")
    return [f"Left out for a missing or unknown value in {listed(names)}: {count}."] * bool(names)


def weak_sites(recipe: Recipe, sites: list[str]) -> set[str]:
    """Any share above zero leaves a strong site, and a larger one keeps those of a smaller."""
    share = recipe.simulation.strong_share if "weak" in recipe.method.traits.site_roles else 1.0
    strong = max(math.floor(share * len(sites) + 0.5), share > 0)
    return set(sorted(sites, key=lambda site: derive_seed(recipe.seed, "strong", site))[strong:])
