"""Each method as a script of named stages: a module with `run(job, start) -> Result`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from fedloom.recipe import MethodSettings
from fedloom.recipe.own_code import import_own_method
from fedloom.tensors import Tensors
from server_app.job import Job


@dataclass(frozen=True)
class Result:
    rounds: int
    stopped_early: bool = False
    shared: Tensors | None = None  # the predictor, if all sites have the same
    last: Tensors | None = None  # the last global weights, if the method returned to earlier ones
    kept_at_sites: list[str] = field(default_factory=list)  # sites with a predictor of their own
    facts: dict[str, Any] = field(default_factory=dict)  # for summary.json


def find_script(method: MethodSettings) -> Callable[[Job, Tensors], Result]:
    if method.is_own:
        source = import_own_method(method.name)
    else:
        source = import_module(f"{__name__}.{method.traits.script}")
    script: Callable[[Job, Tensors], Result] = source.run
    return script
