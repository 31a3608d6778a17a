"""Chooses what a recipe leaves out, by its task, its model and whether it is private.

The schema's own defaults never change, since stored jobs and sites rely on them. What is chosen
here is written into the recipe before a job starts, so sites are told values and choose nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fedloom.methods.head import HEAD_BATCH, HEAD_FIT, HEAD_STEPS, PRIVATE_HEAD_FIT
from fedloom.recipe import Recipe

Choices = dict[str, Any]  # by dotted key

_FROM_SCRATCH = {"optimiser": "sgd", "learning_rate": 0.05, "momentum": 0.8, "clip_norm": 5.0}
_HEAD_ROUNDS = 10

# A rate suits one optimiser, and a count of passes one cap. Stating one key keeps all of its group.
_TOGETHER = (
    {"train.optimiser", "train.learning_rate", "train.momentum", "train.clip_norm"},
    {"train.steps", "train.passes"},
)
_MAY_BE_CHOSEN = frozenset({
    "task.tune", "task.pooling", "method.rounds", "method.check_every", "train.batch_size",
    "train.standardise", "train.head_rounds", "train.weight_decay", *_TOGETHER[0], *_TOGETHER[1],
})  # fmt: skip


@dataclass(frozen=True)
class ModelFacts:
    """The defaults stand for a model that has not been opened, as in a dry run."""

    width: int = 768
    has_attention: bool = True
    prefers_mean: bool = False  # of its tokens, to the one that its usual classifier reads


def with_choices(recipe: Recipe, model: ModelFacts) -> Recipe:
    if recipe.task.is_own or recipe.is_record:
        return recipe
    free = left_out(recipe)
    choices = {key: value for key, value in _suited(recipe, model, free).items() if key in free}
    return _with_values(recipe, choices)


def as_chosen_for(earlier: Recipe, recipe: Recipe) -> Recipe:
    """For resuming: what was chosen for a job holds, whatever a later release would choose."""
    return _with_values(recipe, {key: _value(earlier, key) for key in left_out(recipe)})


def left_out(recipe: Recipe) -> set[str]:
    stated = set(_stated(recipe))
    held = {key for group in _TOGETHER if group & stated for key in group}
    return set() if recipe.is_record else set(_MAY_BE_CHOSEN - stated - held)


def choices_in(chosen: Recipe, given: Recipe) -> Choices:
    return {key: _value(chosen, key) for key in sorted(left_out(given) & set(_stated(chosen)))}


def as_settings(choices: Choices) -> str:
    return ", ".join(f"{key}={str(value).lower()}" for key, value in choices.items())


def _suited(recipe: Recipe, model: ModelFacts, free: set[str]) -> Choices:
    task = recipe.task
    if "head" not in task.traits.offers:
        return _language_model(recipe, model) if task.uses_lora else {}
    if not task.is_pretrained:
        return _untrained_classifier(recipe)
    # Noise drowns an adapter long before a head, which has far fewer weights.
    wants_adapter = "train.learning_rate" not in free or recipe.lora.model_fields_set
    is_drowned = recipe.privacy and not wants_adapter and recipe.method.traits.needs != "head"
    tune = "head" if is_drowned or not model.has_attention else "lora"
    tune = tune if "task.tune" in free else task.tune
    pooled = (
        {"task.pooling": "mean"}
        if model.prefers_mean and "task.pooling" in task.traits.keys
        else {}
    )
    if tune == "head":
        return {"task.tune": tune} | _head_alone(recipe, "train.learning_rate" in free)
    return pooled | _adapted_classifier(recipe, model)


def _head_alone(recipe: Recipe, chooses_rate: bool) -> Choices:
    """A rate of the user's own was meant for the features as the model gives them."""
    standardise = chooses_rate and not recipe.method.is_own
    fit = PRIVATE_HEAD_FIT if recipe.privacy else HEAD_FIT
    train = {**(fit if standardise else {}), "standardise": standardise, "batch_size": HEAD_BATCH}
    train |= {"steps": 10, "passes": 5.0} if recipe.privacy else {"steps": HEAD_STEPS}
    return _choices(recipe, _HEAD_ROUNDS, train)


def _adapted_classifier(recipe: Recipe, model: ModelFacts) -> Choices:
    train = {"learning_rate": _lora_rate(recipe, model, 0.4), "batch_size": 8, **_passes(recipe)}
    if not recipe.method.is_own:
        train |= {"standardise": True, "head_rounds": _HEAD_ROUNDS}
    return _choices(recipe, 4, train)


def _untrained_classifier(recipe: Recipe) -> Choices:
    fit = {"learning_rate": 3e-3} if recipe.privacy else _FROM_SCRATCH
    return _choices(recipe, 30, {**fit, "batch_size": 32, **_passes(recipe)})


def _language_model(recipe: Recipe, model: ModelFacts) -> Choices:
    rate = _lora_rate(recipe, model, 1.7) * (5 if recipe.privacy else 1)
    return _choices(recipe, 3, {"learning_rate": rate, "batch_size": 8, **_passes(recipe)})


def _lora_rate(recipe: Recipe, model: ModelFacts, for_one_input: float) -> float:
    """Adam moves every weight alike, so a wider layer moves further, and so do two factors."""
    rate = for_one_input / model.width / (2 if recipe.lora.rule.trains_a else 1)
    return float(f"{rate:.2g}")


def _passes(recipe: Recipe) -> Choices:
    """One pass a round. A large site is capped, or it would drift far between averages."""
    return {"passes": 1.0, "steps": 10 if recipe.privacy else 200}


def _choices(recipe: Recipe, rounds: int, train: Choices) -> Choices:
    return {"method.rounds": rounds} | {f"train.{key}": value for key, value in train.items()}


def _stated(recipe: Recipe) -> Iterator[str]:
    for table in ("task", "method", "train"):
        yield from (f"{table}.{key}" for key in getattr(recipe, table).model_fields_set)


def _value(recipe: Recipe, key: str) -> Any:
    table, _, name = key.partition(".")
    return getattr(getattr(recipe, table), name)


def _with_values(recipe: Recipe, values: Choices) -> Recipe:
    tables = recipe.stated()
    for key, value in values.items():
        table, _, name = key.partition(".")
        tables.setdefault(table, {})[name] = value
    return Recipe.model_validate(tables).load_own_code()
