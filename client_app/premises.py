"""Where a site's rows and model come from: its own files, or a simulation's folder."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from client_app.crew import Crew
from client_app.errors import SiteError
from client_app.policy import Policy
from client_app.privacy.units import Unit, encode_rows, encode_units
from client_app.site_file import SiteFile
from client_app.worker_cache import CACHE, Splits
from fedloom.errors import InputError
from fedloom.files import write_atomically
from fedloom.messages import Failure, Instructions
from fedloom.privacy.terms import Terms
from fedloom.recipe import Hardware, Role, SiteRecipe
from fedloom.site_folder import SPLITS, SiteFolder
from tasks.base import Placement, Reader, Row, Task
from tasks.data.formats import read_parquet
from tasks.data.languages import is_registered_language
from tasks.data.reading import read_rows, row_labels
from tasks.data.splits import SplitRows, at_most, fingerprint, split_rows, split_units
from tasks.devices import place
from tasks.hub import ModelFiles, find_model, find_own_model
from tasks.registry import columns_of


class Premises(Protocol):
    @property
    def folder(self) -> SiteFolder: ...

    def placement(self, asked: Instructions) -> Placement: ...

    def terms(self, asked: Instructions) -> Terms: ...

    def role(self, asked: Instructions) -> Role: ...

    def task(self, asked: Instructions) -> Task: ...

    def crew(self, task: Task) -> Crew | None: ...

    def at_home(self, recipe: SiteRecipe) -> SiteRecipe:
        """The recipe with its model named as this machine finds it."""

    def model_files(self, name: str, key: str) -> ModelFiles:
        """Of a model besides the task's, which the recipe names under `key`."""

    def examples(self, asked: Instructions, task: Reader) -> Splits: ...

    def subgroups(self, asked: Instructions, task: Reader, column: str) -> Splits:
        """The test rows, by the name under which their value in `column` may leave the site."""

    def language_label(self, tag: str) -> str:
        """The name under which scores for rows with this `lang` may leave the site."""


@dataclass(frozen=True)
class SimulatedPremises:
    folder: SiteFolder

    def placement(self, asked: Instructions) -> Placement:
        path, link = self.folder.hardware(asked.job), self.folder.features
        hardware = Hardware.model_validate_json(path.read_bytes() if path.exists() else "{}")
        return replace(place(hardware), feature_cache=link.resolve() if link.is_symlink() else None)

    def terms(self, asked: Instructions) -> Terms:
        path = self.folder.terms(asked.job)
        if not path.is_file():
            raise InputError(f"The site's rows and terms are missing from {path.parent}.")
        return Terms.model_validate_json(path.read_bytes())

    def task(self, asked: Instructions) -> Task:
        return CACHE.task(asked.job, asked.recipe, self.placement(asked))

    def crew(self, task: Task) -> Crew | None:
        return None  # further GPUs are of more use to further sites

    def role(self, asked: Instructions) -> Role:
        return "weak" if self.folder.weak_mark(asked.job).exists() else "strong"

    def at_home(self, recipe: SiteRecipe) -> SiteRecipe:
        return recipe

    def model_files(self, name: str, key: str) -> ModelFiles:
        return find_model(name, key=key)

    def examples(self, asked: Instructions, task: Reader) -> Splits:
        rows, terms = self.folder.rows(asked.job), self.terms(asked)

        def encode(split: str) -> list[Unit]:
            path = rows / f"{split}.parquet"
            return _encode(
                asked, terms, task, read_parquet(path).to_list() if path.exists() else []
            )

        if not rows.is_dir():
            raise InputError(f"The site's rows are missing from {rows}.")
        return CACHE.examples(
            (rows, type(task)), lambda: {split: encode(split) for split in SPLITS}
        )

    def subgroups(self, asked: Instructions, task: Reader, column: str) -> Splits:
        path = self.folder.rows(asked.job) / "test.parquet"

        def encode() -> Splits:
            rows = read_parquet(path).to_list()
            return _by_subgroup(asked, self.terms(asked), task, rows, column, bool)

        return CACHE.examples((path, type(task), column), encode)

    def language_label(self, tag: str) -> str:
        return tag


@dataclass(frozen=True)
class OwnPremises:
    """The coordinator gives names. Only the site's own file turns them into paths."""

    site: SiteFile

    @property
    def folder(self) -> SiteFolder:
        return self.site.folder

    def placement(self, asked: Instructions) -> Placement:
        return replace(place(self.site), feature_cache=self.folder.features)

    def crew(self, task: Task) -> Crew | None:
        return CACHE.crew(task)

    def role(self, asked: Instructions) -> Role:
        return self.site.role

    def at_home(self, recipe: SiteRecipe) -> SiteRecipe:
        folders = self.site.model_folders
        here = find_own_model(recipe.task.model, recipe.task.revision, folders)
        named = recipe.with_model_names(lambda name: str(folders.get(name, name)))
        return named.at_revision(here.revision)

    def model_files(self, name: str, key: str) -> ModelFiles:
        Policy.of_site(self.site).require_model(name)
        return find_model(name, key=key, folders=self.site.model_folders)

    def terms(self, asked: Instructions) -> Terms:
        return self.site.data[asked.recipe.data.name].privacy

    def task(self, asked: Instructions) -> Task:
        settings, folders = asked.recipe.task, self.site.model_folders
        here = find_own_model(settings.model, settings.revision, folders)
        placement = replace(
            self.placement(asked), model_folders=folders | {settings.model: here.folder}
        )
        digests = here.digests()
        if asked.model is None or digests.weights != asked.model.weights:
            raise SiteError(Failure.OTHER_MODEL, f"its copy is in {here.folder}")
        if digests.tokenizer != asked.model.tokenizer:
            raise SiteError(Failure.OTHER_TOKENIZER, f"its copy is in {here.folder}")
        return CACHE.task(digests, asked.recipe, placement)

    def examples(self, asked: Instructions, task: Reader) -> Splits:
        return CACHE.examples(self._key(asked, task), lambda: self._read(asked, task))

    def subgroups(self, asked: Instructions, task: Reader, column: str) -> Splits:
        listed = self.site.data[asked.recipe.data.name].subgroups[column]

        def encode() -> Splits:
            split = self._unchanged_split(asked)
            rows = split.rows.select(split.numbers["test"]).to_list()
            return _by_subgroup(asked, self.terms(asked), task, rows, column, listed.__contains__)

        return CACHE.examples((self._key(asked, task), column), encode)

    def language_label(self, tag: str) -> str:
        """In a file whose columns have slipped, `lang` holds a record's text."""
        return tag if is_registered_language(tag) else "other"

    def split(self, recipe: SiteRecipe) -> SplitRows:
        if (files := self.site.data.get(recipe.data.name)) is None:
            raise InputError(f"The site offers no data set {recipe.data.name!r}.")
        terms = files.privacy
        unit = terms.unit_for(recipe) if recipe.privacy else None
        columns = columns_of(recipe).requiring(unit).read_from(files.columns)
        rows = read_rows(str(files.path), columns)
        tests = read_rows(str(files.test_path), columns) if files.test_path else None
        if recipe.privacy:
            return split_units(rows, tests, columns, recipe, terms)
        return split_rows(rows, tests, columns, recipe.data, recipe.seed)

    def _key(self, asked: Instructions, task: Reader) -> Hashable:
        recipe = asked.recipe
        files = self.site.data[recipe.data.name]
        rules = (recipe.seed, recipe.data, recipe.privacy, repr(recipe.task), repr(files))
        return (self.folder, asked.job, type(task), *rules)

    def _unchanged_split(self, asked: Instructions) -> SplitRows:
        split = self.split(asked.recipe)
        # Not of the splits: by varying the shares, a coordinator could then probe for single rows.
        self._require_same_rows(asked.job, fingerprint(split.rows, split.given))
        return split

    def _read(self, asked: Instructions, task: Reader) -> Splits:
        recipe, terms, split = asked.recipe, self.terms(asked), self._unchanged_split(asked)
        labels = row_labels(split.rows, columns_of(recipe))
        kept = at_most(split.numbers["train"], labels, recipe.data, recipe.seed, asked.site)
        chosen = split.numbers | {"train": kept}
        return {
            name: _encode(asked, terms, task, split.rows.select(n).to_list())
            for name, n in chosen.items()
        }

    def _require_same_rows(self, job: str, digest: str) -> None:
        """A digest, since a copy for each job would outlive the deletion of a record."""
        noted = self.folder.rows_digest(job)
        if not noted.exists():
            noted.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(noted, digest)
        elif noted.read_text(encoding="utf-8") != digest:
            raise SiteError(Failure.DATA_CHANGED, f"to go on with the new rows, delete {noted}")


def _by_subgroup(
    asked: Instructions,
    terms: Terms,
    task: Reader,
    rows: Sequence[Row],
    column: str,
    may_be_named: Callable[[str], bool],
) -> Splits:
    groups = defaultdict(list)
    for row in rows:
        groups[row[column] if may_be_named(row[column]) else "other"].append(row)
    return {name: _encode(asked, terms, task, groups[name]) for name in sorted(groups)}


def _encode(asked: Instructions, terms: Terms, task: Reader, rows: Sequence[Row]) -> list[Unit]:
    if asked.recipe.privacy:
        return encode_units(task, rows, terms.unit_for(asked.recipe))
    return encode_rows(task, rows, terms.unit_for(asked.recipe))
