"""From a method's name to its declaration, and from that to what the recipe must be."""

from typing import TYPE_CHECKING

from fedloom.errors import InputError
from fedloom.methods import dp_vote, personalised, prompts, shared_model, tables
from fedloom.methods.base import Method
from fedloom.privacy.budget import check_statistics
from fedloom.recipe.merge_rules import MERGE_RULES
from fedloom.recipe.own_code import imported, is_imported
from fedloom.recipe.task_kinds import ABILITIES, TASKS

if TYPE_CHECKING:
    from fedloom.recipe import SiteRecipe

METHODS = shared_model.METHODS | dp_vote.METHODS | personalised.METHODS | prompts.METHODS
METHODS |= tables.METHODS


def declaration_of(name: str) -> Method:
    if not is_imported(name):  # a reader of results imports no own code, and gets the defaults
        return METHODS.get(name) or Method(run="", actions={})
    if isinstance(found := imported(name), Method):
        return found
    run, actions = getattr(found, "run", None), getattr(found, "actions", None)
    if not (callable(run) and isinstance(actions, dict)):
        raise InputError(
            f"method.name: {name} must be a fedloom_api.extensions.Method, or else must have a "
            "static method run(job, start) for the coordinator and a dict of actions for the sites."
        )
    return Method(run=run, actions=actions)


def check_method(recipe: "SiteRecipe") -> None:
    """Raises ValueError if the recipe's other tables do not suit its method."""
    method, named = recipe.method.traits, f'method.name = "{recipe.method.name}"'
    recipe.method.own_settings(method.settings)
    if (needed := method.needs) and needed not in recipe.task.traits.offers:
        suited = [kind for kind, traits in TASKS.items() if needed in traits.offers]
        raise ValueError(
            f'{named} needs {ABILITIES[needed]}, which task.kind = "{recipe.task.kind}" does not '
            f"offer. These do: {', '.join(suited)}."
        )
    method.check(recipe)
    has_own_factor = recipe.task.uses_lora and recipe.lora.rule.private_b
    if (
        recipe.eval.keep_best
        and not method.only_scores
        and (has_own_factor or not method.keeps_best)
    ):
        raise ValueError(
            f"eval.keep_best: {named} {'with a private B ' * has_own_factor}has no best round to "
            "go back to. Leave it out, or choose fedavg."
        )
    if recipe.task.uses_lora:
        _check_merge_rule(recipe, named)
    if recipe.privacy and method.why_not_private:
        raise ValueError(f"{named} cannot be private: {method.why_not_private}.")
    if recipe.privacy and "prompts" in recipe.task.traits.offers and needed != "prompts":
        raise ValueError(f"{named} cannot be private on a prompt: {prompts.TOWER}. Choose sdfed.")
    for role in method.site_roles:
        check_statistics(recipe, role)


def _check_merge_rule(recipe: "SiteRecipe", named: str) -> None:
    rule, method = recipe.lora.rule, recipe.method.traits
    pair = f'lora.merge = "{recipe.lora.merge}" cannot be used with {named}'
    if rule.private_b and method.needs_global_adapter:
        raise ValueError(
            f"{pair}: the method needs a global adapter, and with a private B there is none. "
            "Choose another rule."
        )
    if method.fixed_basis and not rule.fixed_basis:
        suited = [name for name, other in MERGE_RULES.items() if other.fixed_basis]
        raise ValueError(
            f"{pair}: the method adds and compares weights across sites and rounds, so the "
            f"factors must be merged as they are. Choose {' or '.join(suited)}."
        )
    if method.fixed_basis and recipe.lora.site_ranks:
        raise ValueError(
            f"lora.site_ranks cannot be used with {named}, which needs weights of one shape at "
            "every site."
        )
