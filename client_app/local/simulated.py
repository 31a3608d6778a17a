"""A simulated site: its terms are in its folder, and its rows are read from the job's source."""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from datasets import Dataset

from client_app.gate.errors import SiteError
from client_app.local.base import by_subgroup, encoded
from client_app.local.cache import CACHE, Splits
from client_app.training.data_parallel import ParallelWorkers
from fedloom.errors import InputError
from fedloom.messages import Failure, Instructions
from fedloom.privacy.terms import Terms
from fedloom.recipe import Hardware, Role, SiteRecipe
from fedloom.storage.site_folder import SPLITS, SiteFolder
from tasks.base import Placement, Reader, Row, Task
from tasks.data.splitting.site_rows import SiteRows, Source, table_digest
from tasks.models.devices import place
from tasks.models.hub import ModelFiles, find_model


@dataclass(frozen=True)
class SimulatedLocalData:
    folder: SiteFolder
    site_rows: SiteRows

    def placement(self, asked: Instructions) -> Placement:
        path, features = self.folder.hardware(asked.job), self.site_rows.feature_cache
        hardware = Hardware.model_validate_json(path.read_bytes() if path.exists() else "{}")
        return replace(place(hardware), feature_cache=Path(features) if features else None)

    def terms(self, asked: Instructions) -> Terms:
        path = self.folder.terms(asked.job)
        if not path.is_file():
            raise InputError(f"The site's terms are missing from {path.parent}.")
        return Terms.model_validate_json(path.read_bytes())

    def task(self, asked: Instructions) -> Task:
        return CACHE.task(asked.job, asked.recipe, self.placement(asked))

    def workers(self, task: Task) -> ParallelWorkers | None:
        return None  # further GPUs are of more use to further sites

    def role(self, asked: Instructions) -> Role:
        return "weak" if self.folder.weak_mark(asked.job).exists() else "strong"

    def at_home(self, recipe: SiteRecipe) -> SiteRecipe:
        return recipe

    def model_files(self, name: str, key: str) -> ModelFiles:
        return find_model(name, key=key)

    def examples(self, asked: Instructions, task: Reader) -> Splits:
        def encode() -> Splits:
            terms = self.terms(asked)
            return {split: encoded(asked, terms, task, self._rows(split)) for split in SPLITS}

        return CACHE.examples((self.folder, asked.job, type(task)), encode)

    def subgroups(self, asked: Instructions, task: Reader, column: str) -> Splits:
        def encode() -> Splits:
            return by_subgroup(asked, self.terms(asked), task, self._rows("test"), column, str)

        return CACHE.examples((self.folder, asked.job, type(task), column), encode)

    def language_label(self, tag: str) -> str:
        return tag

    def _rows(self, split: str) -> list[Row]:
        rows: list[Row] = _read(self.site_rows.source).select(self.site_rows.rows(split)).to_list()
        return rows


@lru_cache(maxsize=1)
def _read(described: str) -> Dataset:
    """Once for all the sites that a worker serves."""
    source = Source.model_validate_json(described)
    rows = source.read()
    if table_digest(rows) != source.digest:
        raise SiteError(Failure.DATA_CHANGED, f"restore {source.data.path}")
    return rows
