"""A site's rows and model. Real and simulated sites differ only in where those come from."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path

import numpy as np
from datasets import Dataset

from client_app.gate.policy import Policy
from client_app.gate.site_file import SiteFile
from client_app.local.cache import CACHE, Splits
from client_app.privacy.units import Unit, encode_rows, encode_units
from client_app.training.data_parallel import ParallelWorkers
from fedloom.messages import Instructions
from fedloom.privacy.terms import Terms
from fedloom.recipe import SiteRecipe
from tasks.base import Placement, Row, Task
from tasks.data.splitting.splits import Numbers
from tasks.models.devices import place
from tasks.models.hub import ModelFiles, find_model
from tasks.registry import columns_of
from tasks.tables.frame import Frame
from tasks.tables.measures import measured

UNUSED = "unused"  # the training rows of a site that only tests, in a private job


class LocalData(ABC):
    def __init__(self, site: SiteFile, feature_cache: Path | None) -> None:
        self.site = site
        self.folder = site.folder
        self.policy = Policy(site)
        self._feature_cache = feature_cache

    def placement(self) -> Placement:
        return replace(place(self.site), feature_cache=self._feature_cache)

    @abstractmethod
    def terms(self, asked: Instructions) -> Terms:
        """With the `unit` that this job has, if the owner has left it to the ledger or the rows."""

    @abstractmethod
    def task(self, asked: Instructions) -> Task: ...

    def workers(self, task: Task) -> ParallelWorkers | None:
        return CACHE.workers(task)

    def at_home(self, recipe: SiteRecipe) -> SiteRecipe:
        """The recipe with its model named as this machine finds it."""
        return recipe

    def model_files(self, name: str, key: str) -> ModelFiles:
        """Of a model besides the task's, which the recipe names under `key`."""
        self.policy.require_model(name)
        return find_model(name, key=key, folders=self.site.model_folders)

    def examples(self, asked: Instructions, task: Task) -> Splits:
        def encode() -> Splits:
            rows, splits = self._rows(asked)
            return {
                name: self._encoded(asked, task, task.rows_of(rows, numbers))
                for name, numbers in _as_used(asked, splits).items()
            }

        return CACHE.examples(self._key(asked, task), encode)

    def frame(self, asked: Instructions) -> Frame:
        def measure() -> Frame:
            rows, splits = self._rows(asked)
            used, is_fitted = _as_used(asked, splits), asked.recipe.method.traits.uses_model
            numbers = np.array(used["train"] if is_fitted else [*chain(*used.values())], int)
            return measured(asked.recipe, rows.data.table.take(numbers), self._unit(asked))

        unscaled = asked.model_copy(update={"recipe": asked.recipe.with_task(scales={})})
        return CACHE.frame(self._key(unscaled, None), self.folder, asked.job, measure)

    def subgroups(self, asked: Instructions, task: Task, column: str) -> Splits:
        """The test rows, by the name under which their value in `column` may leave the site."""

        def encode() -> Splits:
            rows, splits = self._rows(asked)
            name_of = cache(partial(self.policy.subgroup_name, asked.recipe.data.name, column))
            groups = defaultdict(list)
            for row in task.rows_of(rows, _as_used(asked, splits)["test"]):
                groups[name_of(row[column])].append(row)
            return {name: self._encoded(asked, task, groups[name]) for name in sorted(groups)}

        return CACHE.examples((self._key(asked, task), column), encode)

    @abstractmethod
    def _rows(self, asked: Instructions) -> tuple[Dataset, Numbers]:
        """A table, and the numbers of the job's rows in it, by split."""

    def _encoded(self, asked: Instructions, task: Task, rows: Sequence[Row]) -> list[Unit]:
        return (encode_units if asked.recipe.privacy else encode_rows)(
            task, rows, self._unit(asked)
        )

    def _unit(self, asked: Instructions) -> str | None:
        unit = self.terms(asked).unit_for(asked.recipe)
        has_group = not asked.recipe.privacy and columns_of(asked.recipe).has_plain("group")
        return unit or ("group" if has_group else None)

    def _key(self, asked: Instructions, task: Task | None) -> Hashable:
        recipe = asked.recipe
        files = self.site.data[recipe.data.name]
        rules = (
            asked.test_only,
            recipe.seed,
            recipe.data,
            recipe.privacy,
            repr(recipe.task),
            repr(files),
        )
        # Another job's first charge may have settled the unit since.
        return (self.folder, asked.job, task and type(task), self.terms(asked).unit, *rules)


def _as_used(asked: Instructions, splits: Numbers) -> Numbers:
    """A site that only tests scores all its rows, unless its privacy terms tell them apart."""
    if not asked.test_only:
        return splits
    if asked.recipe.privacy:
        return {"train": [], "validation": [], "test": splits["test"], UNUSED: splits["train"]}
    return {"train": [], "validation": [], "test": sorted(chain(*splits.values()))}
