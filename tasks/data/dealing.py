"""From a recipe's [data] and [partition] to each simulated site's three splits."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from datasets import Dataset, concatenate_datasets

from fedloom.errors import InputError, suggestion
from fedloom.privacy.terms import simulated_terms
from fedloom.recipe import Recipe
from fedloom.seeds import derive_seed
from fedloom.site_folder import SPLITS
from tasks.base import Columns
from tasks.data import partitions
from tasks.data.partitions import Partition
from tasks.data.reading import read_rows, site_files
from tasks.data.splits import at_most, fingerprint, split_rows, split_units, unit_keys

_FILE_COLUMN = "__file__"
_MAX_SITE_NAME_BYTES = 80  # escaped, it must still fit a folder's name


@dataclass
class Deal:
    rows: Dataset
    sites: dict[str, dict[str, list[int]]]  # site, split, row numbers
    warnings: list[str] = field(default_factory=list)

    def languages(self) -> dict[str, dict[str, int]]:
        """Training rows by site and language."""
        tags = self.rows["lang"][:]
        return {
            site: dict(sorted(Counter(tags[row] for row in splits["train"] if tags[row]).items()))
            for site, splits in self.sites.items()
        }

    def fingerprint(self) -> str:
        return fingerprint(self.rows, self.sites)


def deal(recipe: Recipe, columns: Columns) -> Deal:
    """Splits first and partitions second, so every split of a site is mixed alike."""
    data = recipe.data
    if data.path is None:
        raise InputError("data.path: a simulation needs this key. It says where the rows are.")
    site_column = _site_column(recipe, data.path)
    columns = columns.requiring(recipe.privacy.unit if recipe.privacy else None)
    rows = _read(data.path, columns, site_column, "train")
    given = len(rows)
    tests = _read(data.test_path, columns, site_column, "test") if data.test_path else None
    if recipe.privacy:
        divided = split_units(rows, tests, columns, recipe, simulated_terms(recipe))
    else:
        divided = split_rows(rows, tests, columns, data, recipe.seed)
    rows, by_split = divided.rows, divided.numbers

    if site_column:
        values = [value.strip() for value in rows[site_column][:]]
        sites = _named_sites(values[:given], values[given:])
        dealt = {split: partitions.deal_by_value(by_split[split], values) for split in SPLITS}
    else:
        sites = partitions.numbered_sites(recipe.partition.sites)
        dealt = {
            split: _spread(recipe, rows, columns, by_split[split], sites, split) for split in SPLITS
        }

    result = Deal(rows, {s: {split: dealt[split].get(s, []) for split in SPLITS} for s in sites})
    for site, splits in result.sites.items():
        splits["train"] = at_most(splits["train"], data.max_train_rows, recipe.seed, site)
    if divided.left_out and not recipe.privacy:  # the count would go into the outputs
        result.warnings.append(
            f"{divided.left_out} rows of data.path share a group or their text with a row of "
            "data.test_path, and are left out of training."
        )
    if recipe.partition.column and site_column != recipe.partition.column:
        result.warnings.append(
            'partition.column is not used: it needs partition.kind = "column" and one data file.'
        )
    return result


def _site_column(recipe: Recipe, path: str) -> str | None:
    """The column that names each row's site, if the data decides that and not the recipe."""
    data = recipe.data
    if data.test_path and _is_folder(path) != _is_folder(data.test_path):
        raise InputError(
            "data.path and data.test_path must both be folders of per-site files, or neither."
        )
    if _is_folder(path):
        return _FILE_COLUMN
    return recipe.partition.column if recipe.partition.kind == "column" else None


def _is_folder(source: str) -> bool:
    return Path(source).is_absolute() and Path(source).is_dir()


def _read(source: str, columns: Columns, site_column: str | None, hub_split: str) -> Dataset:
    if site_column == _FILE_COLUMN:
        parts = {site: read_rows(str(p), columns) for site, p in site_files(Path(source)).items()}
        return concatenate_datasets(
            [rows.add_column(_FILE_COLUMN, [site] * len(rows)) for site, rows in parts.items()]
        )
    return read_rows(source, columns.requiring(site_column), hub_split)


def _named_sites(names: list[str], names_in_test_rows: list[str]) -> list[str]:
    sites = sorted(set(names))
    for site in sites:
        if not site or not site.isprintable() or len(site.encode()) > _MAX_SITE_NAME_BYTES:
            raise InputError(
                f"{site[:40]!r} cannot name a site: a name is one line of at most "
                f"{_MAX_SITE_NAME_BYTES} bytes."
            )
    if strangers := sorted(set(names_in_test_rows) - set(sites)):
        raise InputError(
            f"data.test_path has rows for the site {strangers[0]!r}, and data.path has none. "
            f"{suggestion(strangers[0], sites)}"
        )
    return sites


def _spread(
    recipe: Recipe, rows: Dataset, columns: Columns, chosen: list[int], sites: list[str], split: str
) -> Partition:
    seed = derive_seed(recipe.seed, "deal", split)
    by_language, own_share = recipe.partition.kind == "language", recipe.partition.own_share
    languages = rows["lang"][:] if by_language else [""] * len(rows)
    if by_language and "" in languages:
        raise InputError(
            f'partition.kind = "language" needs a lang in every row, and {languages.count("")} of '
            f"{len(languages)} rows have none. Add it, or set partition.kind=iid."
        )
    if recipe.privacy:
        units, key = unit_keys(rows, columns, recipe.privacy.unit), recipe.simulation.split_key
        if not recipe.privacy.unit:  # or a copy in another language could move a row's copies
            units = [(*unit, language) for unit, language in zip(units, languages, strict=True)]
        return partitions.deal_by_hash(chosen, units, languages, sites, own_share, key)
    if by_language:
        return partitions.deal_by_language(chosen, languages, sites, own_share, seed)
    return partitions.deal_iid(chosen, sites, seed)
