"""The stage before any method in which a pretrained classifier gets a head that works.

An adapter under a random head spends its first rounds undoing that head. So the sites first add up
their features, to standardise them, and then fit the head alone, with one pass through the model.
"""

import math
from typing import TYPE_CHECKING

from fedloom.methods.base import Plan, Statistic

if TYPE_CHECKING:
    from fedloom.recipe import SiteRecipe

HEAD = "head"  # the stage
FEATURES = "features"  # the statistic
GIVEN = "given"  # an option: the head that is sent is trained already

HEAD_STEPS, HEAD_BATCH = 30, 32  # of a round
HEAD_PATIENCE = 2
UNCHECKED_ROUNDS = 10  # the most, where no validation rows tell when to stop
# RMSprop divides by the noise, so a site moves as far as its rows stand out from that. Momentum
# would all but ignore a round's last gradients, which cost as much privacy as its first.
PRIVATE_HEAD_FIT = {"optimiser": "rmsprop", "learning_rate": 0.1}

SIDE_WEIGHT = 0.3  # in a private sum: of a row's length and of the count, beside its direction
_PRIVATE_BOUND, _NO_BOUND = math.sqrt(1 + 2 * SIDE_WEIGHT**2), 1e30
_SHARE = 0.04


def head_fit(round_number: int) -> dict[str, str | float]:
    """The rate grows, so the rounds pass from a cautious head to a close fit, and checks choose.

    Standardised features have one norm for every model, so these numbers suit them all.
    """
    rate = min(0.02 * 1.5 ** (round_number - 1), 1.0)
    return {"optimiser": "sgd", "learning_rate": rate, "momentum": 0.9}


def head_stage(recipe: "SiteRecipe") -> dict[str, int]:
    """The keys of [train] that are chosen for it."""
    return {"standardise": True, "head_rounds": UNCHECKED_ROUNDS * (1 if recipe.privacy else 2)}


def with_head_stage(plan: Plan, recipe: "SiteRecipe") -> Plan:
    if not recipe.train.standardise:
        return plan
    features = Statistic(
        meaning="moments of the rows' features",
        share=_SHARE,
        bound=_PRIVATE_BOUND if recipe.privacy else _NO_BOUND,
    )
    changes = {"statistics": {**plan.statistics, FEATURES: features}}
    if rounds := recipe.train.head_rounds:
        # In a private job they have train.steps, since all its steps share one noise level.
        steps = {} if recipe.privacy else {"most_steps": max(plan.most_steps, HEAD_STEPS)}
        return plan.model_copy(update={**changes, **steps, "extra_fits": plan.extra_fits + rounds})
    return plan.model_copy(update=changes)
