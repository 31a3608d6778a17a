"""SDFed, and the other methods that learn a prompt. Their settings are the [prompt] table."""

from functools import partial
from typing import TYPE_CHECKING, Any

from fedloom.methods.base import Plan, built_in
from fedloom.methods.head import head_stage

if TYPE_CHECKING:
    from fedloom.recipe import Role, SiteRecipe

TOWER = "each row's own gradient would take a pass through the text tower"
_OF_BOTH_FORMS = {"words", "start", "length"}


def _chooses(recipe: "SiteRecipe") -> dict[str, Any]:
    """A recipe that speaks of local prompts is given the paper's form, which alone has them."""
    stated = recipe.train.model_dump(include={"standardise", "head_rounds"}, exclude_unset=True)
    is_papers = recipe.prompt.model_fields_set - _OF_BOTH_FORMS or recipe.task.site_models
    if not all(stated.values()) or (is_papers and not stated):
        return {}
    return {f"train.{key}": value for key, value in head_stage(recipe).items()}


def _check(recipe: "SiteRecipe") -> None:
    has_head = recipe.train.standardise or (_chooses(recipe) and not recipe.is_record)
    if has_head and recipe.task.site_models:
        raise ValueError(
            "train.head_rounds cannot be used with task.site_models: a label's vector suits the "
            "features of one image tower."
        )
    usual = type(recipe.prompt)()
    for key in sorted(recipe.prompt.model_fields_set - _OF_BOTH_FORMS) if has_head else ():
        if getattr(recipe.prompt, key) != getattr(usual, key):
            raise ValueError(
                f"prompt.{key} is for local prompts, which need train.head_rounds = 0."
            )
    if recipe.privacy and not has_head:
        raise ValueError(
            f"sdfed cannot be private in the paper's form: {TOWER}. Leave out train.head_rounds, "
            "task.site_models and the keys for local prompts."
        )


def _plan(recipe: "SiteRecipe", role: "Role") -> Plan:
    is_head_alone = recipe.privacy and recipe.train.standardise
    return Plan(fits_per_round=0, validates=False) if is_head_alone else Plan()


_baseline = partial(built_in, needs="prompts", fits_head=False, why_not_private=TOWER)

METHODS = {
    "sdfed": built_in(
        "prompts:sdfed",
        "prompts:SDFED",
        needs="prompts",
        role="personalised",
        plan=_plan,
        chooses=_chooses,
        check=_check,
    ),
    "coop": _baseline("shared_model:local", "prompts:COOP", role="alone"),
    "promptfl": _baseline("shared_model:fedavg", "shared_model:FEDAVG"),
    "zero-shot": _baseline("shared_model:zero_shot", "shared_model:FEDAVG", role="untrained"),
}
