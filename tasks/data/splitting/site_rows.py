"""A simulated site's rows, as their numbers in the source. No copy of a row is ever written."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset
from pyarrow import parquet
from pydantic import BaseModel

from fedloom.errors import InputError, first_line
from fedloom.recipe import Label
from fedloom.recipe.data import DataSettings
from fedloom.storage.site_folder import SPLITS
from tasks.columns import Columns
from tasks.data.sources import read_splits
from tasks.data.splitting.splits import Numbers

_NUMBER = "<u4"


class Source(BaseModel, frozen=True):
    """How a worker reads the rows that the coordinator has dealt, and knows them for the same."""

    data: DataSettings
    columns: Columns
    labels: list[Label]
    private: bool
    digest: str
    copies: list[Path]  # to be read instead, which the first release made

    def read(self) -> Dataset:
        """Its remarks have been heard from the coordinator."""
        if self.copies:
            return read_copies(self.copies)
        return read_splits(self.data, self.columns, lambda _: None, self.labels, self.private).rows


def pack_numbers(numbers: Numbers) -> dict[str, bytes]:
    return {split: np.array(numbers.get(split, ()), _NUMBER).tobytes() for split in SPLITS}


def unpack_numbers(packed: Mapping[str, Any]) -> Numbers:
    return {split: np.frombuffer(packed[split], _NUMBER).tolist() for split in SPLITS}


def read_copies(paths: Sequence[Path]) -> Dataset:
    try:
        tables = [parquet.ParquetFile(path).read() for path in paths]
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read the job's rows: {first_line(error)}") from error
    return Dataset(pa.concat_tables(tables), fingerprint="rows")


def table_digest(rows: Dataset) -> str:
    """Far quicker than a fingerprint, but good only between processes of one installation."""
    digest = hashlib.sha256()
    for batch in rows.data.table.to_batches():
        digest.update(batch.serialize())
    return digest.hexdigest()
