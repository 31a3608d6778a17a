"""Chooses what a recipe leaves out, by its task, its model and whether it is private.

The schema's own defaults never change, since stored jobs and sites rely on them. What is chosen
here is written into the recipe before a job starts, so sites are told values and choose nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fedloom.methods.head import PRIVATE_HEAD_FIT, UNCHECKED_ROUNDS, head_fit, head_stage
from fedloom.recipe import Recipe
from fedloom.recipe.table import TABLE
from fedloom.recipe.toml_file import validated

Choices = dict[str, Any]  # by dotted key

_FROM_SCRATCH = {"optimiser": "sgd", "learning_rate": 0.05, "momentum": 0.8, "clip_norm": 5.0}
# By the built-in recipe femam, which had other values in the first release.
_RESTATED = {"method.rounds": 60, "train.learning_rate": 0.03, "train.schedule": "linear"}
_MOST_ROUNDS = 30
_NARROWEST = 384  # of the models on which the rates were tuned

# A rate suits one optimiser, and a cap one rule. Stating one key keeps all of its group.
_TOGETHER = (
    {"train.optimiser", "train.learning_rate", "train.momentum", "train.clip_norm"},
    {"train.steps", "train.passes", "train.epochs"},
    {"train.batch_size", "train.batch_by_rows"},
)
_BY_THEMSELVES = {
    "eval.clinical",
    "eval.main_score",
    "eval.max_rows",
    "eval.test_rows",
    "task.tune",
    "task.window",
    "task.pooling",
    "method.rounds",
    "method.best",
    "method.discount",
    "method.global_share",
    "method.label_prior",
    "method.noise_margin",
    "method.patience",
    "method.personal_share",
    "method.plateau",
    "method.server_momentum",
    "method.tiers",
    "train.standardise",
    "train.head_rounds",
    "train.weight_decay",
    "synthesis.word_share",
}


@dataclass(frozen=True)
class ModelFacts:
    """The defaults stand for a model that has not been opened, as in a dry run."""

    width: int = 768
    has_attention: bool = True
    prefers_mean: bool = False  # of its tokens, to the one that its usual classifier reads
    window: list[int] | None = None  # for its 16-bit images, if it may meet any


def with_choices(recipe: Recipe, model: ModelFacts) -> Recipe:
    if recipe.is_record or not recipe.method.traits.uses_model:
        return recipe
    free = left_out(recipe)
    suited = {} if recipe.task.is_own else _suited(recipe, model, free)
    so_far = _with_values(recipe, {key: value for key, value in suited.items() if key in free})
    suited |= recipe.method.traits.chooses(so_far) | _scoring(recipe)
    if model.window:
        suited["task.window"] = model.window
    if recipe.train.head_rounds:
        suited["train.standardise"] = True
    return _with_values(recipe, {key: value for key, value in suited.items() if key in free})


def as_chosen_for(earlier: Recipe, recipe: Recipe, is_first_release: bool = False) -> Recipe:
    """For resuming: what was chosen for a job holds, whatever a later release would choose."""
    given = as_first_stated(earlier, recipe) if is_first_release else recipe
    return _with_values(given, {key: _value(earlier, key) for key in left_out(recipe)})


def as_first_stated(earlier: Recipe, recipe: Recipe) -> Recipe:
    """The first release had no schedules, so beside its job one can only be the built-in's."""
    if recipe.train.schedule != "linear":
        return recipe
    restated = [key for key, now in _RESTATED.items() if _value(recipe, key) == now]
    return _with_values(recipe, {key: _value(earlier, key) for key in restated})


def left_out(recipe: Recipe) -> set[str]:
    stated = set(_stated(recipe))
    groups = [group for group in _TOGETHER if not group & stated]
    free = (_BY_THEMSELVES - stated).union(*groups)
    if "train.learning_rate" in free:  # a stated rate is meant as it is
        free |= {"train.schedule"} - stated
    return set() if recipe.is_record else free


def choices_in(chosen: Recipe, given: Recipe) -> Choices:
    return {key: _value(chosen, key) for key in sorted(left_out(given) & set(_stated(chosen)))}


def as_settings(choices: Choices) -> str:
    return ", ".join(f"{key}={str(value).lower()}" for key, value in choices.items())


def _scoring(recipe: Recipe) -> Choices:
    """A label costs one pass to score, and a rare one needs every row that there is."""
    task, found = recipe.task.traits, Choices()
    if (task.labelled and "codes" not in task.offers) or recipe.task.kind == TABLE:
        found["eval.test_rows"] = "all"
    if recipe.privacy and recipe.task.outcome[1:]:  # the c_index cannot be noised
        found["eval.main_score"] = "loss"
    if task.classifies:
        found["eval.clinical"] = True
    # Always giving the commonest labels beats a new head's F1, but not its AUROC.
    if recipe.task.multi_label and (recipe.eval.clinical or "eval.clinical" in left_out(recipe)):
        found["eval.main_score"] = "auroc"
    return found | ({"eval.max_rows": 512} if recipe.eval.keep_best else {})


def _suited(recipe: Recipe, model: ModelFacts, free: set[str]) -> Choices:
    task = recipe.task
    if "prompts" in task.traits.offers:
        return _prompts(recipe)
    if task.kind == TABLE:
        return _table(recipe, free) if recipe.plan().trains else {}
    if task.kind == "token-classification":
        return _tagger(recipe, model)
    if "head" not in task.traits.offers:
        return _language_model(recipe, model) if task.uses_lora else {}
    if not task.is_pretrained:
        return _untrained_classifier(recipe)
    chooses_rate, fits_head = "train.learning_rate" in free, recipe.method.traits.fits_head
    # Noise drowns an adapter long before a head, which has far fewer weights.
    is_drowned = recipe.privacy and chooses_rate and fits_head
    may_choose = "task.tune" in free and not _states_lora(recipe)
    if task.tune == "lora" and not (may_choose and (is_drowned or not model.has_attention)):
        return _adapted_classifier(recipe, model)
    if task.tune == "head" and not chooses_rate:  # it is meant for the features as they come
        return _choices(_cap(recipe, 3), _passes(recipe))
    is_alone = chooses_rate and fits_head
    rest = _head_alone(recipe) if is_alone else _adapted_classifier(recipe, model)
    return rest | {"task.tune": "head"}


def _states_lora(recipe: Recipe) -> bool:
    """Validation itself fills in the rule for a method that needs a fixed basis."""
    filled_in = {"merge"} if recipe.lora.merge == "frozen-a" else set()
    return bool(recipe.lora.model_fields_set - filled_in)


def _cap(recipe: Recipe, rounds: int) -> int:
    """A method that stops by itself gets room to. With privacy, each round would add noise."""
    stops = recipe.method.traits.needs_validation and not recipe.privacy
    return max(rounds, _MOST_ROUNDS) if stops else rounds


def _head_alone(recipe: Recipe) -> Choices:
    if recipe.privacy:
        train = {**PRIVATE_HEAD_FIT, **_passes(recipe, if_private=5.0), "standardise": True}
        return _choices(UNCHECKED_ROUNDS, train)
    train = {**head_fit(1), **_passes(recipe), **_head_stage(recipe)}
    is_standardised = train.get("standardise")  # only then does one rate suit every model
    if is_standardised and recipe.method.traits.role == "personalised":
        train["learning_rate"] = 0.1  # a site's head has further to go than the shared one
    return _choices(_cap(recipe, 3), train)


def _adapted_classifier(recipe: Recipe, model: ModelFacts) -> Choices:
    train = {"learning_rate": _lora_rate(recipe, model, 1.15), **_passes(recipe)}
    pooling = {"task.pooling": "mean"} if model.prefers_mean else {}
    opening = _head_stage(recipe)
    return pooling | _choices(_cap(recipe, 4 if opening else 10), train | opening)


def _head_stage(recipe: Recipe) -> Choices:
    is_declined = "standardise" in recipe.train.model_fields_set and not recipe.train.standardise
    if is_declined or not recipe.method.traits.fits_head:
        return {}
    if recipe.task.start_from:  # which brings a head
        return {"standardise": True}
    return head_stage(recipe)


def _untrained_classifier(recipe: Recipe) -> Choices:
    if recipe.privacy:
        return _choices(_MOST_ROUNDS, {"learning_rate": 3e-3, **_passes(recipe)})
    # At this rate, a small site's batches must be full, or its steps are too noisy.
    full = {"passes": 2.0, "batch_by_rows": False}
    # Such a network learns in spurts, between which its validation loss stalls or rises.
    rounds = recipe.method.rounds if "rounds" in recipe.method.model_fields_set else _MOST_ROUNDS
    patience = {"method.patience": max(3, rounds // recipe.method.check_every // 3)}
    train, method = _FROM_SCRATCH | _passes(recipe) | full, recipe.method.traits
    if method.staged or method.role == "alone":  # less of the steps' noise is averaged out
        train["learning_rate"] = 0.03
    # A falling rate would forbid more rounds, which only a job in stages cannot be given anyway.
    if method.staged:
        train["schedule"] = "linear"
    return patience | _choices(_MOST_ROUNDS, train)


def _table(recipe: Recipe, free: set[str]) -> Choices:
    """A table has few rows for a network's weights, so the decay matters more than the rounds."""
    if recipe.privacy:
        return _choices(_cap(recipe, 10), {"learning_rate": 1e-2, **_passes(recipe)})
    fit = _FROM_SCRATCH | {"learning_rate": 0.03}
    decay = {"weight_decay": 0.01} if "train.optimiser" in free else {}
    return _choices(_MOST_ROUNDS, {**fit, **decay, **_passes(recipe)})


def _prompts(recipe: Recipe) -> Choices:
    """A step costs the text tower's pass whatever its batch, so there are few and large ones."""
    if recipe.privacy:
        return _choices(1, _passes(recipe, if_private=5.0))
    return _choices(3, {"learning_rate": 0.02, "steps": 4, "batch_size": 128})


def _language_model(recipe: Recipe, model: ModelFacts) -> Choices:
    rate = _lora_rate(recipe, model, 0.7) * (5 if recipe.privacy else 1)
    return _choices(_cap(recipe, 3), {"learning_rate": rate, **_passes(recipe)})


def _tagger(recipe: Recipe, model: ModelFacts) -> Choices:
    rate = _lora_rate(recipe, model, 2.3) * (5 if recipe.privacy else 1)
    return _choices(_cap(recipe, 10), {"learning_rate": rate, **_passes(recipe)})


def _lora_rate(recipe: Recipe, model: ModelFacts, for_one_input: float) -> float:
    """Adam moves every weight alike, so a wider layer moves further, and so do two factors."""
    trains_a = recipe.lora.rule.trains_a or recipe.method.traits.role in ("alone", "pooled")
    rate = for_one_input / max(model.width, _NARROWEST) / (2 if trains_a else 1)
    return float(f"{rate:.2g}")


def _passes(recipe: Recipe, if_private: float = 1.0) -> Choices:
    """One pass a round. A large site is capped, or it would drift far between averages."""
    if recipe.privacy:
        has_rate = recipe.privacy.sample_rate or "batch_size" in recipe.train.model_fields_set
        return {} if has_rate or recipe.train.epochs else {"passes": if_private, "steps": 10}
    return {"passes": 1.0, "steps": 200, "batch_size": 32, "batch_by_rows": True}


def _choices(rounds: int, train: Choices) -> Choices:
    return {"method.rounds": rounds} | {f"train.{key}": value for key, value in train.items()}


def _stated(recipe: Recipe) -> Iterator[str]:
    for table in ("task", "method", "train", "synthesis", "eval"):
        yield from (f"{table}.{key}" for key in getattr(recipe, table).model_fields_set)


def _value(recipe: Recipe, key: str) -> Any:
    table, _, name = key.partition(".")
    return getattr(getattr(recipe, table), name)


def _with_values(recipe: Recipe, values: Choices) -> Recipe:
    tables = recipe.stated()
    for key, value in values.items():
        table, _, name = key.partition(".")
        tables.setdefault(table, {})[name] = value
    return validated(Recipe, tables, "The recipe").load_own_code()
