"""A simulated site: its site file is generated, and its rows are a part of the job's source."""

import sys
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from datasets import Dataset
from pydantic import Field, field_validator

from client_app.gate.errors import SiteError
from client_app.gate.site_file import Allowed, SiteFile
from client_app.local.base import LocalData
from client_app.local.cache import CACHE
from fedloom.messages import Failure, Instructions
from fedloom.privacy.terms import Terms
from fedloom.recipe.toml_file import read_toml, validated
from tasks.base import Task
from tasks.data.splitting.site_rows import Source, table_digest, unpack_numbers
from tasks.data.splitting.splits import Numbers

_NO_BOUNDS = {key: sys.maxsize for key in Allowed.model_fields if key.startswith("max_")}


class SimulatedSiteFile(SiteFile):
    is_simulated = True

    name: str  # it may come from a column of the data
    coordinator: str = ""
    allow: Allowed = Field(default={}, validate_default=True)

    @field_validator("allow", mode="before")
    @classmethod
    def _has_no_lists_or_bounds(cls, stated: dict[str, Any]) -> dict[str, Any]:
        return {"methods": [], "models": [], "min_rows": 1, **_NO_BOUNDS, **stated}


class SimulatedLocalData(LocalData):
    def __init__(self, route: Mapping[str, Any], source: Dataset | None = None) -> None:
        """`route` comes with each request, and names the site's folder, file and rows.

        The `source` is given where the process has read it already.
        """
        file = Path(route["site_file"])
        site = validated(SimulatedSiteFile, read_toml(file), str(file), {"folder": file.parent})
        site = site.model_copy(update={"state": Path(route["folder"])})
        super().__init__(site, Path(route["feature_cache"]) if route["feature_cache"] else None)
        self._route, self._source = route, source

    def terms(self, asked: Instructions) -> Terms:
        return self.site.data[asked.recipe.data.name].privacy

    def task(self, asked: Instructions) -> Task:
        return CACHE.task(asked.job, asked.recipe, self.placement())

    def _rows(self, asked: Instructions) -> tuple[Dataset, Numbers]:
        source = _read(self._route["source"]) if self._source is None else self._source
        return source, unpack_numbers(self._route)


@lru_cache(maxsize=1)
def _read(described: str) -> Dataset:
    """Once for all the sites that a worker serves."""
    source = Source.model_validate_json(described)
    rows = source.read()
    if table_digest(rows) != source.digest:
        raise SiteError(Failure.DATA_CHANGED, f"restore {source.data.path}")
    return rows
