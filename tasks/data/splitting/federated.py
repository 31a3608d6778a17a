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
from tasks.data.reading import label_counts, labels_by_row, row_labels, row_languages, with_mapping
from tasks.data.sources import SITE_COLUMN, SourceRows, is_by_site, read_splits
from tasks.data.splitting import partitions, skews, splits
from tasks.data.splitting.partitions import Partition, Units, grouped
from tasks.data.splitting.small_sites import fill_splits, usable_rows
from tasks.data.splitting.splits import Numbers, SplitRows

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
        keys, held = self.divided.keys, self.sites.items()
        return {site: len({keys[r] for r in own[split] if self.usable[r]}) for site, own in held}

    def label_set(self) -> list[Label]:
        return sorted(self.given_labels or label_counts(self.rows, self.columns))

    def language_set(self) -> set[str]:
        """With "" if some rows have no language."""
        return set(row_languages(self.rows, self.columns))

    def composition(self) -> dict[str, dict[str, int]]:
        """Training rows by site and label, or by language if the task has no labels."""
        held = labels_by_row(self.rows, self.columns)
        held = held or [[(tag,)] for tag in row_languages(self.rows, self.columns)]

        def counted(rows: list[int]) -> dict[str, int]:
            counts = Counter(one for row in rows if self.usable[row] for one in held[row])
            return dict(sorted((", ".join(one), n) for one, n in counts.items() if any(one)))

        return {site: counted(own["train"]) for site, own in self.sites.items()}

    def pooled(self) -> dict[str, list[Row]]:
        """All sites' rows, by split."""
        numbers = {s: sorted(row for own in self.sites.values() for row in own[s]) for s in SPLITS}
        return {split: self.rows.select(rows).to_list() for split, rows in numbers.items()}

    def assignment(self) -> pa.Table:
        """Where each dealt row went. Rows count from 0, through the splits as they were given."""
        places: dict[str, list[object]] = {"row": [], "site": [], "split": []}
        for site, own in self.sites.items():
            for split, rows in own.items():
                places["row"] += rows
                places["site"] += [site] * len(rows)
                places["split"] += [split] * len(rows)
        types = {"row": pa.int64(), "site": pa.string(), "split": pa.string()}
        return pa.Table.from_pydict(places, pa.schema(types, {"format": "1"})).sort_by("row")

    def fingerprint(self) -> str:
        return splits.fingerprint(self.rows, self.sites)


def partition_data(
    recipe: Recipe, columns: Columns, terms: Terms | None = None, first_rules: bool = False
) -> FederatedData:
    """Splits first and partitions second, so every split of a site is mixed alike.

    Given `terms` settle the unit. A job that began under the `first_rules` keeps them: the hash
    alone decides its splits, and its unit is the row unless the recipe names another.
    """
    # The groups of a built-in data set are no people: they only keep like rows in one split.
    finds_unit = not (terms or first_rules or str(recipe.data.path).startswith(BUILT_IN_DATA))
    terms = terms or simulated_terms(recipe)
    site_column = recipe.partition.column if recipe.partition.kind == "column" else None
    is_by_file = (first_rules or not site_column) and is_by_site(recipe.data, columns)
    columns = with_mapping(columns.requiring(terms.unit), recipe.data.columns, "data.columns")
    columns = columns.requiring(None if is_by_file else site_column)
    given, notes = _read(recipe, columns)
    lacks_unit = finds_unit and recipe.privacy and not recipe.privacy.unit
    if lacks_unit and (unit := splits.group_unit(given, columns)):
        terms = terms.model_copy(update={"unit": unit})
        columns = columns.requiring(unit)
        given, notes = _read(recipe, columns)  # a row without one is now a bad row

    if recipe.privacy:
        divided = splits.split_units(given, columns, recipe, terms)
    else:
        divided = splits.split_rows(given, columns, recipe.data, recipe.seed, None, first_rules)
    if left_out := len(given.rows) - sum(map(len, divided.numbers.values())):
        notes.append(
            f"{left_out} rows of data.path share a group or their text with a row that was given "
            "for validation or testing, and are left out."
        )
    usable = usable_rows(given.rows, columns, recipe.task)
    listed = recipe.task.label_set if columns.labels else []
    result = FederatedData(divided, columns, terms, usable, is_by_file, listed, notes)
    result.sites = _partition(recipe, result, SITE_COLUMN if is_by_file else site_column)
    if not (recipe.privacy or first_rules):
        wanted = dict.fromkeys(divided.drawn, 1)
        fill_splits(result.sites, divided.keys, usable, wanted, recipe.seed)
    _keep_apart(recipe, result)
    labels = row_labels(given.rows, columns)
    for site, own in result.sites.items():
        own["train"] = splits.at_most(own["train"], labels, recipe.data, recipe.seed, site)
    return result


def _keep_apart(recipe: Recipe, result: FederatedData) -> None:
    """A site that only tests scores all its rows, so none may share a group with a trained one."""
    only_test, keys = recipe.federation.test_only, result.divided.keys
    if recipe.privacy or not only_test:
        return
    others = [own for site, own in result.sites.items() if site not in only_test]
    seen = {keys[row] for own in others for row in (*own["train"], *own["validation"])}
    for own in (own for site, own in result.sites.items() if site in only_test):
        own.update({split: [row for row in own[split] if keys[row] not in seen] for split in own})


def _read(recipe: Recipe, columns: Columns) -> tuple[SourceRows, list[str]]:
    notes: list[str] = []
    labels, is_private = recipe.task.label_set, recipe.privacy is not None
    return read_splits(recipe.data, columns, notes.append, labels, is_private), notes


def _partition(recipe: Recipe, result: FederatedData, column: str | None) -> dict[str, Numbers]:
    """`column` names each row's site, if the data decides that and not the recipe."""
    sites = [f"site-{number}" for number in range(recipe.partition.sites)]
    if column:
        values = [value.strip() for value in result.rows[column][:]]
        given = len(result.divided.given["train"])
        sites = _named_sites(values[:given], values[given:])
        dealt = {split: grouped(rows, values) for split, rows in result.divided.numbers.items()}
    elif recipe.partition.kind in skews.SKEWED_KINDS:
        dealt = _deal_skewed(recipe, result, sites)
    else:
        dealt = _deal_unskewed(recipe, result, sites)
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


def _deal_unskewed(recipe: Recipe, result: FederatedData, sites: list[str]) -> dict[str, Partition]:
    by_language, own_share = recipe.partition.kind == "language", recipe.partition.own_share
    has_tags = by_language and "lang" in result.columns.names  # a label named lang will do here
    tags = result.rows["lang"][:] if has_tags else [""] * len(result.rows)
    if recipe.privacy:
        key = recipe.simulation.split_key
        return {
            split: partitions.deal_by_hash(units, tags, sites, own_share, key)
            for split, units in _units(result, [(tag,) for tag in tags]).items()
        }
    dealt = {}
    for split, rows in result.divided.numbers.items():
        seed = derive_seed(recipe.seed, "deal", split)
        if by_language:
            dealt[split] = partitions.deal_by_language(rows, tags, sites, own_share, seed)
        else:
            dealt[split] = partitions.deal_iid(rows, sites, seed)
    return dealt


def _deal_skewed(recipe: Recipe, result: FederatedData, sites: list[str]) -> dict[str, Partition]:
    """Deals by a drawn table of shares, and notes the table and its groups in `result`."""
    labels, known = _skewed_labels(recipe, result)
    line_of = {label: line for line, label in enumerate(known)}
    lines = [line_of.get(label, len(known)) for label in labels]  # unlisted labels share the last

    def sizes(split: str) -> skews.Counts:
        found = np.array([lines[row] for row in result.divided.numbers[split]], np.int64)
        return np.bincount(found, minlength=len(known) + 1)

    key = recipe.simulation.split_key if recipe.privacy else recipe.seed
    planned = np.full(len(known), _ASSUMED_LABEL_SIZE) if recipe.privacy else sizes("train")[:-1]
    drawn, trained = skews.draw_skew(recipe.partition, planned, derive_seed(key, "skew"))
    result.shares = dict(zip(known, drawn.tolist(), strict=True))
    planted = skews.planted_groups(recipe.partition, len(known))
    result.groups = dict(zip(sites, planted, strict=False))
    shares = np.vstack([drawn, np.full(len(sites), 1 / len(sites))])
    if recipe.privacy:
        return {
            split: partitions.deal_by_hashed_shares(units, lines, sites, shares, key)
            for split, units in _units(result, labels).items()
        }

    # Held-out rows follow the training rows as they were dealt, and not as they were drawn.
    is_trained = np.flatnonzero(planned)
    shares[is_trained] = trained[is_trained] / planned[is_trained, None]
    dealt = {}
    for split, rows in result.divided.numbers.items():
        seed = derive_seed(key, "deal", split)
        counts = skews.whole_rows(shares, sizes(split), np.random.default_rng(seed))
        if split == "train":
            counts[:-1] = trained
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


def _units(result: FederatedData, labels: list[Label]) -> dict[str, Units]:
    keys = splits.unit_keys(result.rows, result.columns, result.unit)
    if not result.unit:  # with the label, or a copy that has another one could move a row's copies
        keys = [(*key, *label) for key, label in zip(keys, labels, strict=True)]
    return {split: grouped(rows, keys) for split, rows in result.divided.numbers.items()}
