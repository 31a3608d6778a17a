"""The site's half of each method: a dict of actions, which are all that it can be asked to do."""

from collections.abc import Callable

from client_app.gate.errors import SiteError
from client_app.methods import head
from client_app.methods.tables import survey
from client_app.site import Answer, Site
from fedloom.messages import Failure, Request
from fedloom.methods.base import resolved
from fedloom.recipe import SiteRecipe
from fedloom.recipe.table import TABLE

Action = Callable[[Site, Request], Answer]


def find_action(recipe: SiteRecipe, name: str) -> Action:
    """Only for a method that the site's policy has admitted: it imports the method's half."""
    method = recipe.method
    actions: dict[str, Action] = resolved(method.traits.actions)
    if recipe.train.standardise:
        actions = actions | head.actions(recipe)
    if recipe.task.kind == TABLE and not method.traits.only_scores:
        actions = survey.ACTIONS | actions
    if name not in actions:
        raise SiteError(Failure.BAD_REQUEST, f"{method.name} has no action {name!r}")
    return actions[name]
