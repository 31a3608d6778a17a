"""The site's half of each method: a module whose `ACTIONS` name all that it can be asked to do."""

from collections.abc import Callable
from importlib import import_module

from client_app.gate.errors import SiteError
from client_app.site import Answer, Site
from fedloom.messages import Failure, Request
from fedloom.recipe import MethodSettings
from fedloom.recipe.own_code import import_own_method

Action = Callable[[Site, Request], Answer]


def find_action(method: MethodSettings, name: str) -> Action:
    """Only for a method that the site's policy has admitted: it may import the method's module."""
    actions: dict[str, Action] = (
        import_own_method(method.name).actions
        if method.is_own
        else import_module(f"{__name__}.{method.traits.site_half}").ACTIONS
    )
    if name not in actions:
        raise SiteError(Failure.BAD_REQUEST, f"{method.name} has no action {name!r}")
    return actions[name]
