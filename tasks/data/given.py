"""All the rows that a recipe or a site's file names, by the split that they were given for."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from datasets import Dataset, concatenate_datasets

from fedloom.errors import InputError
from fedloom.recipe import Label
from tasks.base import Columns
from tasks.data.folders import is_site_folder, site_files
from tasks.data.reading import read_rows

SITE_COLUMN = "__file__"  # in rows from a folder of per-site files: the site's name

_log = logging.getLogger(__name__)


class Files(Protocol):
    """A recipe's [data], or a data set of a site's file."""

    @property
    def path(self) -> str | Path | None: ...

    @property
    def test_path(self) -> str | Path | None: ...

    @property
    def columns(self) -> Mapping[str, str]: ...

    @property
    def encoding(self) -> str | None: ...

    @property
    def skip_bad_rows(self) -> bool: ...


@dataclass(frozen=True)
class GivenRows:
    train: Dataset  # all that is left for Fedloom to split
    validation: Dataset | None = None
    test: Dataset | None = None


def is_by_site(files: Files, columns: Columns) -> bool:
    """Whether the rows will have `SITE_COLUMN`."""
    return is_site_folder(str(files.path), columns.read_from(files.columns))


def read_splits(
    files: Files,
    columns: Columns,
    warn: Callable[[str], None] | None = None,
    labels: Sequence[Label] = (),
) -> GivenRows:
    """A label gets one spelling in all rows: that of `labels`, or else its commonest."""
    if files.path is None:
        raise InputError("data.path: a simulation needs this key. It says where the rows are.")
    columns, warn = columns.read_from(files.columns), warn or _log.warning
    by_site = is_by_site(files, columns)
    if files.test_path and by_site != is_site_folder(str(files.test_path), columns):
        raise InputError(
            "data.path and data.test_path must both be folders of per-site files, or neither."
        )

    def read(source: str | Path, split: str) -> Dataset:
        if not by_site:
            return read_rows(str(source), columns, split, warn)
        paths = site_files(Path(source), columns, warn)
        parts = {site: read_rows(str(path), columns, warn=warn) for site, path in paths.items()}
        return concatenate_datasets(
            [rows.add_column(SITE_COLUMN, [site] * len(rows)) for site, rows in parts.items()]
        )

    train = read(files.path, "train")
    return GivenRows(train, test=read(files.test_path, "test") if files.test_path else None)
