"""What the rest of a site asks of its premises, and how both kinds encode their rows."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol

from client_app.local.cache import Splits
from client_app.privacy.units import Unit, encode_rows, encode_units
from client_app.training.data_parallel import ParallelWorkers
from fedloom.messages import Instructions
from fedloom.privacy.terms import Terms
from fedloom.recipe import Role, SiteRecipe
from fedloom.storage.site_folder import SiteFolder
from tasks.base import Placement, Reader, Row, Task
from tasks.models.hub import ModelFiles
from tasks.registry import columns_of


class LocalData(Protocol):
    @property
    def folder(self) -> SiteFolder: ...

    def placement(self, asked: Instructions) -> Placement: ...

    def terms(self, asked: Instructions) -> Terms:
        """With the `unit` that this job has, if the owner has left it to the ledger or the rows."""

    def role(self, asked: Instructions) -> Role: ...

    def task(self, asked: Instructions) -> Task: ...

    def workers(self, task: Task) -> ParallelWorkers | None: ...

    def at_home(self, recipe: SiteRecipe) -> SiteRecipe:
        """The recipe with its model named as this machine finds it."""

    def model_files(self, name: str, key: str) -> ModelFiles:
        """Of a model besides the task's, which the recipe names under `key`."""

    def examples(self, asked: Instructions, task: Reader) -> Splits: ...

    def subgroups(self, asked: Instructions, task: Reader, column: str) -> Splits:
        """The test rows, by the name under which their value in `column` may leave the site."""

    def language_label(self, tag: str) -> str:
        """The name under which scores for rows with this `lang` may leave the site."""


def by_subgroup(
    asked: Instructions,
    terms: Terms,
    task: Reader,
    rows: Sequence[Row],
    column: str,
    name_of: Callable[[str], str | None],
) -> Splits:
    groups = defaultdict(list)
    for row in rows:
        groups[name_of(row[column]) or "other"].append(row)
    return {name: encoded(asked, terms, task, groups[name]) for name in sorted(groups)}


def encoded(asked: Instructions, terms: Terms, task: Reader, rows: Sequence[Row]) -> list[Unit]:
    unit = terms.unit_for(asked.recipe)
    if asked.recipe.privacy:
        return encode_units(task, rows, unit)
    group = "group" if columns_of(asked.recipe).has_plain("group") else None
    return encode_rows(task, rows, unit or group)
