"""Each method as a script of named stages: a function `(job, start) -> Result`."""

from dataclasses import dataclass, field
from typing import Any

from fedloom.tensors import Tensors


@dataclass(frozen=True)
class Result:
    rounds: int
    stopped_early: bool = False
    shared: Tensors | None = None  # the predictor, if all sites have the same
    last: Tensors | None = None  # the last global weights, if the method returned to earlier ones
    kept_at_sites: list[str] = field(default_factory=list)  # sites with a predictor of their own
    facts: dict[str, Any] = field(default_factory=dict)  # for summary.json
