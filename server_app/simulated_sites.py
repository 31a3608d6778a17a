"""Stands in for the sites' owners: checks the partition and gives each site a folder of rows.

In simulation only: the coordinator of a real federation never holds a row.
"""

import math
from pathlib import Path

from datasets import Dataset
from pyarrow import parquet

from fedloom.errors import InputError, suggestion
from fedloom.files import folder_name, replacing_folder, write_atomically
from fedloom.privacy.terms import simulated_terms
from fedloom.recipe import Hardware, Recipe
from fedloom.seeds import derive_seed
from fedloom.site_folder import POOL, SiteFolder
from fedloom.wording import listed
from tasks.data.dealing import Deal
from tasks.data.reading import row_labels

_ROWS_AT_ONCE = 1000


def check_sites(recipe: Recipe, deal: Deal) -> list[str]:
    """Refuses a partition that cannot be trained on, and returns warnings about a thin one."""

    def without(split: str) -> list[str]:
        return [site for site, splits in deal.sites.items() if not splits[split]]

    if empty := without("train"):
        raise InputError(
            f"No training rows for {listed(empty)}: {len(deal.rows)} rows were split and dealt "
            f"to {len(deal.sites)} sites. Add rows, or use fewer sites."
        )
    for key, named in recipe.named_sites().items():
        for site in named:
            if site not in deal.sites:
                raise InputError(
                    f"{key}: there is no site {site!r}. {suggestion(site, deal.sites)}"
                )
    if recipe.method.traits.pools_rows and POOL in deal.sites:
        raise InputError(f"Central training needs the site name {POOL!r}. Rename that site.")
    if recipe.method.traits.needs_validation and len(without("validation")) == len(deal.sites):
        raise InputError(
            f"{recipe.method.name} stops by validation loss, but no site has validation rows. "
            "Add rows, or raise data.validation_share."
        )
    if (column := recipe.eval.subgroup) and not any(deal.rows[column][:]):
        raise InputError(f"eval.subgroup: no row has a value in a column {column!r}.")
    strangers = _strangers(recipe, deal)
    if recipe.privacy:
        return []  # they would go into the outputs, and tell of the rows
    consequences = {"validation": "cannot tell when to stop", "test": "will have no scores"}
    if recipe.method.traits.votes:
        del consequences["validation"]
    return strangers + [
        f"No {split} rows for {listed(without(split))}, which {consequence}."
        for split, consequence in consequences.items()
        if without(split)
    ]


def weak_sites(recipe: Recipe, sites: list[str]) -> set[str]:
    """Any share above zero leaves a strong site, and a larger one keeps those of a smaller."""
    share = recipe.simulation.strong_share if recipe.method.traits.votes else 1.0
    strong = max(math.floor(share * len(sites) + 0.5), share > 0)
    return set(sorted(sites, key=lambda site: derive_seed(recipe.seed, "strong", site))[strong:])


def set_up_sites(recipe: Recipe, deal: Deal, root: Path, job: str) -> dict[str, SiteFolder]:
    rows_by_site = dict(deal.sites)
    if recipe.method.traits.pools_rows:
        rows_by_site[POOL] = {
            split: [row for splits in deal.sites.values() for row in splits[split]]
            for split in ("train", "validation")
        }
    folders = {site: SiteFolder(root / folder_name(site)) for site in rows_by_site}
    terms = simulated_terms(recipe).model_dump_json(exclude_unset=True)
    weak, all_rows = weak_sites(recipe, list(deal.sites)), deal.rows.with_format("arrow")
    for site, splits in rows_by_site.items():
        folders[site].terms(job).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folders[site].terms(job), terms)
        _write_hardware(recipe, folders[site].hardware(job))
        if "prompts" in recipe.task.traits.offers:
            folders[site].features.unlink(missing_ok=True)
            folders[site].features.symlink_to(
                recipe.simulation.feature_cache or Path("..", ".features")
            )
        if site in weak:
            write_atomically(folders[site].weak_mark(job), "")
        if folders[site].rows(job).is_dir():
            continue
        with replacing_folder(folders[site].rows(job)) as folder:
            for split, rows in splits.items():
                if rows:
                    _write_rows(all_rows, rows, folder / f"{split}.parquet")
    return folders


def _write_hardware(recipe: Recipe, path: Path) -> None:
    """A resumed job may have other settings."""
    if (hardware := recipe.simulation.hardware) == Hardware():
        path.unlink(missing_ok=True)
    else:
        write_atomically(path, hardware.model_dump_json())


def _write_rows(rows: Dataset, numbers: list[int], path: Path) -> None:
    """`Dataset.to_parquet` hashes, measures and chunks the rows, and takes longer."""
    with parquet.ParquetWriter(path, rows.data.schema) as file:
        for start in range(0, len(numbers), _ROWS_AT_ONCE):
            file.write_table(rows[numbers[start : start + _ROWS_AT_ONCE]])


def _strangers(recipe: Recipe, deal: Deal) -> list[str]:
    """A real site drops such rows in silence. Here their owner is listening."""
    if not (recipe.task.labels and deal.columns.labels):
        return []
    held = set(row_labels(deal.rows, deal.columns))
    others = listed([repr(", ".join(one)) for one in sorted(held - set(recipe.task.label_set))])
    if held.isdisjoint(recipe.task.label_set):
        raise InputError(f"task.labels: no row has any of these labels. The rows have {others}.")
    return [f"Rows labelled {others} are left out, as task.labels lacks them."] if others else []
