"""From a recipe's [data] and [partition] to each simulated site's three splits."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
from datasets import Dataset

from fedloom.errors import InputError, suggestion
from fedloom.privacy.terms import Terms, simulated_terms
from fedloom.recipe import Label, Recipe
from fedloom.recipe.loading import BUILT_IN_DATA
from fedloom.recipe.seeds import derive_seed
from fedloom.storage.site_folder import SPLITS
from tasks.columns import Columns, Row
from tasks.data.reading import row_labels, row_languages, with_mapping
from tasks.data.sources import SITE_COLUMN, SourceRows, is_by_site, read_splits
from tasks.data.splitting import partitions
from tasks.data.splitting.partitions import Partition
from tasks.data.splitting.skews import SKEWED_KINDS, Counts, draw_skew, planted_groups, whole_rows
from tasks.data.splitting.small_sites import fill_splits, usable_rows
from tasks.data.splitting.splits import (
    Numbers,
    SplitKey,
    SplitRows,
    at_most,
    fingerprint,
    group_unit,
    split_rows,
    split_units,
    unit_keys,
)

_MAX_SITE_NAME_BYTES = 80  # escaped, it must still fit a folder's name
_ASSUMED_LABEL_SIZE = 10**6  # in a private job, whose partition may not follow the real sizes


@dataclass
class FederatedData:
    divided: SplitRows  # before the rows were dealt
    columns: Columns
    terms: Terms  # every site's
    usable: list[bool]  # by row: whether task.labels has its label
    is_by_file: bool  # whether the sites are the files of a folder
    given_labels: list[Label]  # the recipe's, if it has any
    notes: list[str]  # on what was left out
    sites: dict[str, Numbers] = field(default_factory=dict)
    groups: dict[str, list[int]] = field(default_factory=dict)  # planted, by site and tier
    shares: dict[Label, list[float]] = field(default_factory=dict)  # of a skewed kind, by site
    copies: list[Path] = field(default_factory=list)  # that `rows` are from, if not the source

    @property
    def rows(self) -> Dataset:
        return self.divided.rows

    @property
    def unit(self) -> str | None:
        return self.terms.unit

    def unit_counts(self, split: str) -> dict[str, int]:
        """By site: the privacy units, or in a job without any, the groups."""
        keys = self.divided.keys
        return {
            site: len({keys[row] for row in splits[split] if self.usable[row]})
            for site, splits in self.sites.items()
        }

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
        """Where each dealt row went. Rows count from 0, through the splits as they were given."""
        places = sorted(
            (row, site, split)
            for site, splits in self.sites.items()
            for split, rows in splits.items()
            for row in rows
        )
        arrow_schema = pa.schema(
            {"row": pa.int64(), "site": pa.string(), "split": pa.string()}, {"format": "1"}
        )
        return pa.table(
            [[place[n] for place in places] for n in range(len(arrow_schema))], schema=arrow_schema
        )

    def fingerprint(self) -> str:
        return fingerprint(self.rows, self.sites)

    def _count(self, names: list[str]) -> dict[str, dict[str, int]]:
        def counted(rows: list[int]) -> Counter[str]:
            return Counter(names[row] for row in rows if names[row] and self.usable[row])

        return {
            site: dict(sorted(counted(own["train"]).items())) for site, own in self.sites.items()
        }


def partition_data(
    recipe: Recipe, columns: Columns, terms: Terms | None = None, first_rules: bool = False
) -> FederatedData:
    """Splits first and partitions second, so every split of a site is mixed alike.

    Given `terms` settle the unit. A job that began under the `first_rules` keeps them: the hash
    alone decides its splits, and its unit is the row unless the recipe names another.
    """
    data = recipe.data
    finds_unit = terms is None and not first_rules
    terms = terms or simulated_terms(recipe)
    site_column = _site_column(recipe, columns, first_rules)
    columns = columns.requiring(terms.unit)
    columns = with_mapping(columns, data.columns, "data.columns")
    if site_column != SITE_COLUMN:
        columns = columns.requiring(site_column)
    given, notes = _read(recipe, columns)
    if finds_unit and (unit := _implied_unit(recipe, given, columns)):
        terms = terms.model_copy(update={"unit": unit})
        columns = columns.requiring(unit)
        given, notes = _read(recipe, columns)  # a row without one is now a bad row

    if recipe.privacy:
        divided = split_units(given, columns, recipe, terms)
    else:
        divided = split_rows(given, columns, data, recipe.seed, first_rules=first_rules)
    if divided.left_out:
        notes.append(
            f"{divided.left_out} rows of data.path share a group or their text with a row that "
            "was given for validation or testing, and are left out."
        )
    usable = usable_rows(divided.rows, columns, recipe.task)
    listed = recipe.task.label_set if columns.labels else []
    result = FederatedData(
        divided, columns, terms, usable, site_column == SITE_COLUMN, listed, notes
    )
    result.sites = _partition(recipe, result, site_column)
    if not (recipe.privacy or first_rules):
        fill_splits(
            result.sites, divided.keys, usable, dict.fromkeys(divided.drawn, 1), recipe.seed
        )
    labels = row_labels(result.rows, columns)
    for site, splits in result.sites.items():
        splits["train"] = at_most(splits["train"], labels, data, recipe.seed, site)
    return result


def _site_column(recipe: Recipe, columns: Columns, first_rules: bool) -> str | None:
    """The column that names each row's site, if the data decides that and not the recipe."""
    named = recipe.partition.column if recipe.partition.kind == "column" else None
    if (first_rules or not named) and is_by_site(recipe.data, columns):
        return SITE_COLUMN
    return named


def _read(recipe: Recipe, columns: Columns) -> tuple[SourceRows, list[str]]:
    notes: list[str] = []
    labels, is_private = recipe.task.label_set, recipe.privacy is not None
    return read_splits(recipe.data, columns, notes.append, labels, is_private), notes


def _implied_unit(recipe: Recipe, given: SourceRows, columns: Columns) -> str | None:
    """The groups of a built-in data set are no people: they only keep like rows in one split."""
    if not recipe.privacy or recipe.privacy.unit or str(recipe.data.path).startswith(BUILT_IN_DATA):
        return None
    return group_unit(given, columns)


def _partition(
    recipe: Recipe, result: FederatedData, site_column: str | None
) -> dict[str, Numbers]:
    by_split, sites = result.divided.numbers, partitions.numbered_sites(recipe.partition.sites)
    if site_column:
        values = [value.strip() for value in result.rows[site_column][:]]
        given = len(result.divided.given["train"])
        sites = _named_sites(values[:given], values[given:])
        dealt = {split: partitions.deal_by_value(by_split[split], values) for split in SPLITS}
    elif recipe.partition.kind in SKEWED_KINDS:
        dealt = _deal_skewed(recipe, result, by_split, sites)
    else:
        dealt = {split: _deal_unskewed(recipe, result, sites, split) for split in SPLITS}
    return {site: {split: dealt[split].get(site, []) for split in SPLITS} for site in sites}


def _named_sites(names: list[str], held_out_names: list[str]) -> list[str]:
    sites = sorted(set(names))
    for site in sites:
        if not site or not site.isprintable() or len(site.encode()) > _MAX_SITE_NAME_BYTES:
            raise InputError(
                f"{site[:40]!r} cannot name a site: a name is one line of at most "
                f"{_MAX_SITE_NAME_BYTES} bytes."
            )
    if strangers := sorted(set(held_out_names) - set(sites)):
        raise InputError(
            f"The site {strangers[0][:40]!r} has validation or test rows, and no rows to train on. "
            f"{suggestion(strangers[0], sites)}"
        )
    return sites


def _deal_unskewed(
    recipe: Recipe, result: FederatedData, sites: list[str], split: str
) -> Partition:
    rows, columns, chosen = result.rows, result.columns, result.divided.numbers[split]
    seed = derive_seed(recipe.seed, "deal", split)
    by_language, own_share = recipe.partition.kind == "language", recipe.partition.own_share
    languages = [""] * len(rows)
    if by_language:  # a label named lang will do here
        languages = rows["lang"][:] if "lang" in columns.names else languages
    if recipe.privacy:
        units = _units(rows, columns, result.unit, [(tag,) for tag in languages])
        key = recipe.simulation.split_key
        return partitions.deal_by_hash(chosen, units, languages, sites, own_share, key)
    if by_language:
        return partitions.deal_by_language(chosen, languages, sites, own_share, seed)
    return partitions.deal_iid(chosen, sites, seed)


def _deal_skewed(
    recipe: Recipe, result: FederatedData, by_split: Numbers, sites: list[str]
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
        units = _units(result.rows, result.columns, result.unit, labels)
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


def _skewed_labels(recipe: Recipe, result: FederatedData) -> tuple[list[Label], list[Label]]:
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
