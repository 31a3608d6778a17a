"""The methods and LoRA merging rules that a recipe can name.

Methods are listed by module name, so that checking a recipe imports no torch and each side
imports only its own half.
"""

from dataclasses import dataclass
from typing import Literal

Weighting = Literal["size", "equal", "loss"]


@dataclass(frozen=True)
class Method:
    script: str  # module in server_app.methods
    site_half: str  # module in client_app.methods
    weighting: Weighting = "size"
    needs_validation: bool = False
    returns_to_best_global: bool = False
    pools_rows: bool = False  # trains on all sites' rows in one place: simulation only


METHODS = {
    "fedavg": Method("fedavg", "fedavg"),
    "fedprox": Method("fedavg", "fedprox"),
    "ldes": Method(
        "ldes", "ldes", weighting="equal", needs_validation=True, returns_to_best_global=True
    ),
    "early-stop": Method(
        "early_stop", "fedavg", needs_validation=True, returns_to_best_global=True
    ),
    "local": Method("local", "local"),
    "central": Method("central", "central", pools_rows=True),
}


@dataclass(frozen=True)
class MergeRule:
    """What a rule asks of a site. Its arithmetic is in `strategies.merging`."""

    trains_a: bool = True
    private_b: bool = False


MERGE_RULES = {
    "average": MergeRule(),
    "frozen-a": MergeRule(trains_a=False),
    "svd": MergeRule(),
    "fedsvd": MergeRule(trains_a=False),
    "shared-a": MergeRule(private_b=True),
}
