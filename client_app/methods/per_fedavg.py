"""Per-FedAvg (Fallah et al., 2020), first order, at the site: learn weights that adapt well.

A step adapts the weights on half of its batch, and applies the other half's gradient there to
the weights as they were. The site's predictor is the final global model, adapted in the same way.

Leaves the site: the same as in FedAvg.
"""

import math

from client_app.methods import steps
from client_app.site import Answer, Site
from client_app.training.loop import StepRule
from fedloom.messages import Request
from fedloom.tensors import Tensors
from fedloom.tensors.lora import trained_part


def train(site: Site, request: Request) -> Answer:
    def downhill(gradient: Tensors) -> Tensors:
        return {name: -site.recipe.method.adapt_rate * part for name, part in gradient.items()}

    return steps.train_from_global(site, request, StepRule(look_ahead=downhill, in_halves=True))


def _adapted(site: Site, request: Request) -> Tensors:
    method, weights = site.recipe.method, request.tensors
    if not (request.instructions.options.get("keep") and site.can_train):
        return weights
    plain = {"optimiser": "sgd", "learning_rate": method.adapt_rate, "momentum": 0.0}
    settings = site.recipe.train.model_copy(
        update=plain | {"weight_decay": 0.0, "clip_norm": math.inf}
    )
    trainable = trained_part(weights, site.recipe.lora.rule)
    return site.fit(weights, trainable, steps=method.adapt_steps, settings=settings).weights


ACTIONS = {"train": train} | steps.measuring(_adapted)
