"""Stands in for the sites' owners: checks the partition, and gives each site its file and rows.

In simulation only: the coordinator of a real federation never holds a row.
"""

import math
import tempfile
from collections.abc import Mapping
from functools import cache

import tomli_w

from fedloom.errors import InputError, suggestion
from fedloom.recipe import Recipe
from fedloom.recipe.seeds import derive_seed
from fedloom.report.wording import counted, listed
from fedloom.storage.files import write_atomically
from fedloom.storage.site_folder import POOL, SiteFolder
from server_app.federation.partition_record import ledgers_terms
from tasks.data.reading import row_labels
from tasks.data.splitting.federated import FederatedData, partition_data
from tasks.data.splitting.site_rows import SiteRows, Source, table_digest
from tasks.data.splitting.splits import Numbers
from tasks.registry import columns_of


def deal_rows(recipe: Recipe, first_rules: bool = False) -> FederatedData:
    """By the unit of the ledgers in `simulation.site_root`, if it has any."""
    columns, terms = columns_of(recipe), ledgers_terms(recipe)
    try:
        dealt = partition_data(recipe, columns, terms, first_rules)
        _require_listed_labels(dealt)
    except InputError as error:
        unquoted = "The rows could not be read or dealt. The cause was shown on the terminal."
        raise InputError(str(error), storable=unquoted) from error
    return dealt


def check_sites(recipe: Recipe, deal: FederatedData) -> list[str]:
    """Refuses a partition that cannot be trained on, and returns warnings that quote no row."""

    def without(split: str) -> list[str]:
        return [site for site, splits in deal.sites.items() if not splits[split]]

    if empty := without("train"):
        raise InputError(
            f"No training rows for {listed(empty)}: {len(deal.rows)} rows were split and dealt "
            f"to {len(deal.sites)} sites. Add rows, or use fewer sites."
            + "".join(f"\n{note}" for note in deal.notes)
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
    warnings = list(deal.notes)
    if unlisted := deal.usable.count(False):
        warnings.append(f"Left out, as task.labels lacks the label: {counted(unlisted, 'row')}.")
    consequences = {"validation": "cannot tell when to stop", "test": "will have no scores"}
    if not recipe.method.traits.needs_validation:
        del consequences["validation"]
    for split, consequence in consequences.items():
        is_given = split in deal.divided.given
        if without(split) and (is_given or split in deal.divided.drawn):
            cause = f"The given {split} rows have none" if is_given else "There are too few groups"
            warnings.append(
                f"No {split} rows for {listed(without(split))}, which {consequence}. {cause}."
            )
    return warnings


def weak_sites(recipe: Recipe, sites: list[str]) -> set[str]:
    """Any share above zero leaves a strong site, and a larger one keeps those of a smaller."""
    share = recipe.simulation.strong_share if recipe.method.traits.votes else 1.0
    strong = max(math.floor(share * len(sites) + 0.5), share > 0)
    return set(sorted(sites, key=lambda site: derive_seed(recipe.seed, "strong", site))[strong:])


def allot_rows(recipe: Recipe, deal: FederatedData) -> dict[str, SiteRows]:
    rows_by_site: dict[str, Numbers] = dict(deal.sites)
    if recipe.method.traits.pools_rows:
        rows_by_site[POOL] = {
            split: [row for splits in deal.sites.values() for row in splits[split]]
            for split in ("train", "validation")
        }
    source = Source(
        data=recipe.data,
        columns=deal.columns,
        labels=recipe.task.label_set,
        private=recipe.privacy is not None,
        digest=table_digest(deal.rows),
        copies=deal.copies,
    )
    described, features = source.model_dump_json(), _feature_cache(recipe)
    return {site: SiteRows.of(described, rows, features) for site, rows in rows_by_site.items()}


def write_site_files(
    recipe: Recipe, deal: FederatedData, folders: Mapping[str, SiteFolder], job: str
) -> None:
    """At every start, since a resumed job may have other hardware."""
    terms = deal.terms.model_dump(exclude_unset=True, exclude_none=True)
    common = recipe.simulation.hardware.model_dump(exclude_defaults=True)
    common["data"] = {recipe.data.name: {"path": str(recipe.data.path), "privacy": terms}}
    weak = weak_sites(recipe, list(deal.sites))
    for site, folder in folders.items():
        own = {"name": site, "role": "weak" if site in weak else "strong"}
        folder.site_file(job).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folder.site_file(job), tomli_w.dumps(own | common))


def _feature_cache(recipe: Recipe) -> str:
    """On a cluster nothing could remove a temporary folder, so there each worker has its memory."""
    wish = recipe.simulation
    if wish.feature_cache or wish.ray_address != "local":
        return wish.feature_cache or ""
    return _temporary_folder().name if "prompts" in recipe.task.traits.offers else ""


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """It lasts as long as the process, so the cells that one worker of a study runs share it."""
    return tempfile.TemporaryDirectory(prefix="fedloom-features-")


def _require_listed_labels(deal: FederatedData) -> None:
    if not any(deal.usable):
        held = sorted(set(row_labels(deal.rows, deal.columns)))
        others = listed([repr(", ".join(label)) for label in held])
        raise InputError(f"task.labels: no row has any of these labels. The rows have {others}.")
