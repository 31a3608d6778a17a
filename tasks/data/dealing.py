"""From a recipe's [data] and [partition] to each simulated site's three splits."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from datasets import Dataset, concatenate_datasets

from fedloom.errors import InputError, suggestion
from fedloom.privacy.terms import simulated_terms
from fedloom.recipe import Label, Recipe
from fedloom.seeds import derive_seed
from fedloom.site_folder import SPLITS
from tasks.base import Columns, Row
from tasks.data import partitions
from tasks.data.folders import is_site_folder, site_files
from tasks.data.partitions import Partition
from tasks.data.reading import read_rows, row_labels, row_languages, with_mapping
from tasks.data.skews import SKEWED_KINDS, Counts, draw_skew, planted_groups, whole_rows
from tasks.data.splits import SplitKey, at_most, fingerprint, split_rows, split_units, unit_keys
from tasks.labels import lookalike_labels

_FILE_COLUMN = "__file__"
_MAX_SITE_NAME_BYTES = 80  # escaped, it must still fit a folder's name
_ASSUMED_LABEL_SIZE = 10**6  # in a private job, whose partition may not follow the real sizes


@dataclass
class Deal:
    rows: Dataset
    sites: dict[str, dict[str, list[int]]]  # site, split, row numbers
    columns: Columns
    given_labels: list[Label] = field(default_factory=list)  # the recipe's, if it has any
    groups: dict[str, list[int]] = field(default_factory=dict)  # planted, by site and tier
    shares: dict[Label, list[float]] = field(default_factory=dict)  # of a skewed kind, by site
    warnings: list[str] = field(default_factory=list)

    @property
    def is_by_file(self) -> bool:
        """Whether the sites are the files of a folder."""
        return _FILE_COLUMN in self.rows.column_names

    def label_set(self) -> list[Label]:
        return sorted(self.given_labels or set(row_labels(self.rows, self.columns)))

    def language_set(self) -> set[str]:
        """With "" if some rows have no language."""
        return set(row_languages(self.rows, self.columns))

    def composition(self) -> dict[str, dict[str, int]]:
        """Training rows by site and label, or by language if the task has no labels."""
        if not self.columns.labels:
            return self.languages()
        return self._count([", ".join(label) for label in row_labels(self.rows, self.columns)])

    def languages(self) -> dict[str, dict[str, int]]:
        """Training rows by site and language."""
        return self._count(row_languages(self.rows, self.columns))

    def pooled(self) -> dict[str, list[Row]]:
        """All sites' rows, by split."""
        numbers = {
            s: sorted(row for held in self.sites.values() for row in held[s]) for s in SPLITS
        }
        return {split: self.rows.select(rows).to_list() for split, rows in numbers.items()}

    def assignment(self) -> pa.Table:
        """Where each dealt row went. Rows count from 0, through data.path and then test_path."""
        places = sorted(
            (row, site, split)
            for site, splits in self.sites.items()
            for split, rows in splits.items()
            for row in rows
        )
        schema = pa.schema(
            {"row": pa.int64(), "site": pa.string(), "split": pa.string()}, {"format": "1"}
        )
        return pa.table([[place[n] for place in places] for n in range(len(schema))], schema=schema)

    def fingerprint(self) -> str:
        return fingerprint(self.rows, self.sites)

    def _count(self, names: list[str]) -> dict[str, dict[str, int]]:
        return {
            site: dict(sorted(Counter(names[row] for row in splits["train"] if names[row]).items()))
            for site, splits in self.sites.items()
        }


def deal(recipe: Recipe, columns: Columns) -> Deal:
    """Splits first and partitions second, so every split of a site is mixed alike."""
    data = recipe.data
    if data.path is None:
        raise InputError("data.path: a simulation needs this key. It says where the rows are.")
    columns = columns.requiring(recipe.privacy.unit if recipe.privacy else None)
    columns = with_mapping(columns, data.columns, "data.columns")
    site_column = _site_column(recipe, data.path, columns)
    notes: list[str] = []
    read = partial(_read, columns=columns, site_column=site_column, warn=notes.append)
    rows = read(data.path, "train")
    given = len(rows)
    tests = read(data.test_path, "test") if data.test_path else None
    if recipe.privacy:
        divided = split_units(rows, tests, columns, recipe, simulated_terms(recipe))
    else:
        divided = split_rows(rows, tests, columns, data, recipe.seed)
    rows, by_split = divided.rows, divided.numbers

    result = Deal(rows, {}, columns, recipe.task.label_set if columns.labels else [])
    sites = partitions.numbered_sites(recipe.partition.sites)
    if site_column:
        values = [value.strip() for value in rows[site_column][:]]
        sites = _named_sites(values[:given], values[given:])
        dealt = {split: partitions.deal_by_value(by_split[split], values) for split in SPLITS}
    elif recipe.partition.kind in SKEWED_KINDS:
        dealt = _deal_skewed(recipe, result, by_split, sites)
    else:
        dealt = {
            split: _deal_unskewed(recipe, rows, columns, by_split[split], sites, split)
            for split in SPLITS
        }

    result.sites = {s: {split: dealt[split].get(s, []) for split in SPLITS} for s in sites}
    labels = row_labels(rows, columns)
    for site, splits in result.sites.items():
        splits["train"] = at_most(splits["train"], labels, data, recipe.seed, site)
    if divided.left_out:
        notes.append(
            f"{divided.left_out} rows of data.path share a group or their text with a row of "
            "data.test_path, and are left out of training."
        )
    if not recipe.privacy:  # these tell of the rows, and would go into the outputs
        result.warnings += notes + lookalike_labels(set(labels))
    if recipe.partition.column and site_column != recipe.partition.column:
        result.warnings.append(
            'partition.column is not used: it needs partition.kind = "column" and one data file.'
        )
    return result


def _site_column(recipe: Recipe, path: str, columns: Columns) -> str | None:
    """The column that names each row's site, if the data decides that and not the recipe."""
    test_path, is_by_file = recipe.data.test_path, is_site_folder(path, columns)
    if test_path and is_by_file != is_site_folder(test_path, columns):
        raise InputError(
            "data.path and data.test_path must both be folders of per-site files, or neither."
        )
    if is_by_file:
        return _FILE_COLUMN
    return recipe.partition.column if recipe.partition.kind == "column" else None


def _read(
    source: str,
    hub_split: str,
    columns: Columns,
    site_column: str | None,
    warn: Callable[[str], None],
) -> Dataset:
    if site_column == _FILE_COLUMN:
        files = site_files(Path(source), columns, warn)
        parts = {site: read_rows(str(path), columns, warn=warn) for site, path in files.items()}
        return concatenate_datasets(
            [rows.add_column(_FILE_COLUMN, [site] * len(rows)) for site, rows in parts.items()]
        )
    return read_rows(source, columns.requiring(site_column), hub_split, warn)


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


def _deal_unskewed(
    recipe: Recipe, rows: Dataset, columns: Columns, chosen: list[int], sites: list[str], split: str
) -> Partition:
    seed = derive_seed(recipe.seed, "deal", split)
    by_language, own_share = recipe.partition.kind == "language", recipe.partition.own_share
    languages = [""] * len(rows)
    if by_language:  # a label named lang will do here
        languages = rows["lang"][:] if "lang" in columns.names else languages
    if by_language and "" in languages:
        raise InputError(
            f'partition.kind = "language" needs a lang in every row, and {languages.count("")} of '
            f"{len(languages)} rows have none. Add it, or set partition.kind=iid."
        )
    if recipe.privacy:
        units = _units(rows, columns, recipe.privacy.unit, [(tag,) for tag in languages])
        key = recipe.simulation.split_key
        return partitions.deal_by_hash(chosen, units, languages, sites, own_share, key)
    if by_language:
        return partitions.deal_by_language(chosen, languages, sites, own_share, seed)
    return partitions.deal_iid(chosen, sites, seed)


def _deal_skewed(
    recipe: Recipe, result: Deal, by_split: dict[str, list[int]], sites: list[str]
) -> dict[str, Partition]:
    """Deals by a drawn table of shares, and notes the table and its groups in `result`."""
    labels, known = _skewed_labels(recipe, result)
    line_of = {label: line for line, label in enumerate(known)}
    lines = [line_of.get(label, len(known)) for label in labels]  # unlisted labels share the last

    def sizes(split: str) -> Counts:
        found = np.array([lines[row] for row in by_split[split]], np.int64)
        return np.bincount(found, minlength=len(known) + 1)

    key = recipe.simulation.split_key if recipe.privacy else recipe.seed
    planned = np.full(len(known), _ASSUMED_LABEL_SIZE) if recipe.privacy else sizes("train")[:-1]
    skew = draw_skew(recipe.partition, planned, derive_seed(key, "skew"))
    result.shares = dict(zip(known, skew.shares.tolist(), strict=True))
    result.groups = dict(zip(sites, planted_groups(recipe.partition, len(known)), strict=False))
    shares = np.vstack([skew.shares, np.full(len(sites), 1 / len(sites))])
    if recipe.privacy:
        units = _units(result.rows, result.columns, recipe.privacy.unit, labels)
        return {
            split: partitions.deal_by_hashed_shares(rows, units, lines, sites, shares, key)
            for split, rows in by_split.items()
        }

    # Held-out rows follow the training rows as they were dealt, and not as they were drawn.
    is_trained = np.flatnonzero(planned)
    shares[is_trained] = skew.counts[is_trained] / planned[is_trained, None]
    dealt = {}
    for split, rows in by_split.items():
        seed = derive_seed(key, "deal", split)
        counts = whole_rows(shares, sizes(split), np.random.default_rng(seed))
        if split == "train":
            counts[:-1] = skew.counts
        dealt[split] = partitions.deal_by_counts(rows, lines, sites, counts, seed)
    return dealt


def _skewed_labels(recipe: Recipe, result: Deal) -> tuple[list[Label], list[Label]]:
    """What the partition takes for each row's label, and for the set of labels."""
    rows, columns = result.rows, result.columns
    if recipe.partition.kind == "quantity":
        return [()] * len(rows), [()]
    if columns.labels:
        return row_labels(rows, columns), result.label_set()
    languages = row_languages(rows, columns)
    if "" in languages:
        raise InputError(
            f'partition.kind = "{recipe.partition.kind}" deals by label, or by lang if the task '
            f"has no labels, and {languages.count('')} of {len(languages)} rows have no lang. Add "
            "it, or set partition.kind to iid or quantity."
        )
    return [(tag,) for tag in languages], [(tag,) for tag in sorted(set(languages))]


def _units(
    rows: Dataset, columns: Columns, unit: str | None, labels: list[Label]
) -> list[SplitKey]:
    keys = unit_keys(rows, columns, unit)
    if unit:
        return keys
    # With the label, or a copy that has another one could move a row's copies.
    return [(*key, *label) for key, label in zip(keys, labels, strict=True)]
