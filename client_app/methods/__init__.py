"""The site's half of each method: a dict of actions, which are all that it can be asked to do."""

from collections.abc import Callable

from client_app.gate.errors import SiteError
from client_app.site import Answer, Site
from fedloom.messages import Failure, Request
from fedloom.methods.base import resolved
from fedloom.recipe import MethodSettings

Action = Callable[[Site, Request], Answer]


def find_action(method: MethodSettings, name: str) -> Action:
    """Only for a method that the site's policy has admitted: it imports the method's half."""
    actions: dict[str, Action] = resolved(method.traits.actions)
    if name not in actions:
        raise SiteError(Failure.BAD_REQUEST, f"{method.name} has no action {name!r}")
    return actions[name]
