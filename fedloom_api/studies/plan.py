"""Reads a study file into its cells: one validated recipe per method, partition and replicate."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from fedloom.errors import InputError, suggestion
from fedloom.recipe import Recipe, Section, Text
from fedloom.recipe.built_in import built_in_recipes
from fedloom.recipe.defaults import ModelFacts, with_choices
from fedloom.recipe.loading import as_overrides, differences, load_recipe
from fedloom.recipe.toml_file import Table, read_toml, validated

_MAX_NAME_BYTES = 80  # escaped, it must still fit a folder's name

# These decide a site's rows, the rows that it is scored on, the starting weights or the workers.
_SAME_FOR_ALL_METHODS = (
    "seed",
    "data",
    "partition",
    "task",
    "lora.rank",
    "lora.targets",
    "prompt.length",
    "prompt.start",
    "prompt.words",
    "eval.test_rows",
    "eval.subgroup",
    "privacy.unit",
    "simulation",
)


def _usable_name(name: str) -> str:
    if not name.strip() or not name.isprintable() or len(name.encode()) > _MAX_NAME_BYTES:
        raise ValueError(f"a name is one line of at most {_MAX_NAME_BYTES} bytes")
    return name


Name = Annotated[str, AfterValidator(_usable_name)]


class StudyFile(Section):
    recipe: Text
    methods: list[Name] = Field(min_length=1)  # the first is the baseline
    replicates: int = Field(default=10, ge=1, le=1000)
    set: Table = Field(default_factory=dict)
    set_for: dict[str, Table] = Field(default_factory=dict)
    partitions: dict[Name, Table] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _names_agree(self) -> Self:
        for name, count in Counter(self.methods).items():
            if name == "start":
                raise ValueError('methods: "start" names the starting model. Choose another name.')
            if count > 1:
                raise ValueError(
                    f"methods lists {name} twice. For a second setting, list another name, and "
                    f'give it a [set_for.NAME] table with "method.name" = "{name}".'
                )
        for name in self.set_for:
            if name not in self.methods:
                raise ValueError(
                    f"set_for.{name}: methods does not list it. {suggestion(name, self.methods)} "
                    "A name that holds a dot needs quotes."
                )
        return self


class Cell(BaseModel, frozen=True):
    method: str  # as the study calls it, which for a variant is not method.name
    partition: str
    replicate: int
    recipe: Recipe

    def __str__(self) -> str:
        return f"{self.method} on {self.partition}, replicate {self.replicate}"


@dataclass(frozen=True)
class Study:
    name: str
    cells: list[Cell]  # replicate by replicate, so that a study that is cut short is still paired


def load_study(path: Path, overrides: Sequence[str] = (), replicates: int | None = None) -> Study:
    given = read_toml(path) | ({} if replicates is None else {"replicates": replicates})
    file = validated(StudyFile, given, f"The study {path}")
    partitions = file.partitions or {"default": {}}
    base = {
        partition: _tuning_alike(
            {one: _recipe_for(file, path.parent, one, partition, overrides) for one in file.methods}
        )
        for partition in partitions
    }
    for by_method in base.values():
        _require_paired(by_method)
    cells = [
        Cell(method=method, partition=partition, replicate=r, recipe=_replicate(recipe, r))
        for r in range(file.replicates)
        for partition, by_method in base.items()
        for method, recipe in by_method.items()
    ]
    return Study(path.stem, cells)


def _recipe_for(
    file: StudyFile, folder: Path, method: str, partition: str, overrides: Sequence[str]
) -> Recipe:
    for_all = as_overrides(file.set, folder)
    if any(item.partition("=")[0].strip() == "method.name" for item in [*for_all, *overrides]):
        raise InputError("method.name cannot be set for a whole study: `methods` lists them.")
    own = {"partition": file.partitions.get(partition, {}), "method": {"name": method}}
    tuned = as_overrides(file.set_for.get(method, {}), folder)
    is_built_in = file.recipe in built_in_recipes()
    source = file.recipe if is_built_in else folder / Path(file.recipe).expanduser()
    try:
        recipe = load_recipe(source, [*for_all, *as_overrides(own, folder), *tuned, *overrides])
        recipe.load_own_code()
    except InputError as error:
        raise InputError(f"{method} on {partition}: {error}") from None
    if recipe.simulation.site_root:
        raise InputError(
            "simulation.site_root cannot be used in a study: each run has sites of its own. "
            "Remove it from the recipe."
        )
    return recipe


def _tuning_alike(by_method: dict[str, Recipe]) -> dict[str, Recipe]:
    """All start from the same weights, so if one of them needs an adapter, all get one."""
    if len({with_choices(recipe, ModelFacts()).task.tune for recipe in by_method.values()}) == 1:
        return by_method
    return {
        name: recipe.model_copy(
            update={"task": recipe.task.model_copy(update={"tune": recipe.task.tune})}
        )
        for name, recipe in by_method.items()
    }


def _require_paired(by_method: dict[str, Recipe]) -> None:
    (baseline, first), *others = by_method.items()
    for method, recipe in others:
        if (recipe.privacy is None) != (first.privacy is None):
            raise InputError(
                f"Only one of {baseline} and {method} is private. A private job deals its rows by "
                "another rule, so the two would not share a partition. Run two studies, or compare "
                "with a large privacy.epsilon."
            )
        for key in differences(first, recipe):
            if any(f"{key}.".startswith(f"{shared}.") for shared in _SAME_FOR_ALL_METHODS):
                raise InputError(
                    f"{key} differs between {baseline} and {method}, but all methods must share "
                    "their rows, starting weights and workers. Move it from [set_for] to [set]."
                )


def _replicate(recipe: Recipe, number: int) -> Recipe:
    changes: dict[str, Any] = {"seed": recipe.seed + number}
    if recipe.privacy:  # its rows are dealt by this key, and never by the seed
        key = recipe.simulation.split_key + number
        changes["simulation"] = recipe.simulation.model_copy(update={"split_key": key})
    return recipe.model_copy(update=changes)
