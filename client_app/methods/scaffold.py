"""SCAFFOLD (Karimireddy et al., 2020) at the site: step along g - c_i + c.

The site's next c_i is the mean of this round's gradients. Under plain SGD that is the paper's
second option, and unlike that formula it holds for any optimiser.

Leaves the site: the trained weights, and the change in c_i.
"""

from dataclasses import replace

import torch

from client_app.methods import steps
from client_app.site import Answer, Site
from client_app.training.loop import StepRule, gradient_of
from fedloom.messages import Request
from fedloom.recipe.catalog import CONTROL
from fedloom.tensors import Tensors, prefixed, under, without


def train(site: Site, request: Request) -> Answer:
    common = under(CONTROL, request.tensors)
    own = site.state.tensors.get("control") or {n: torch.zeros_like(c) for n, c in common.items()}
    mean = {name: torch.zeros_like(control) for name, control in common.items()}

    def correct(trained: Tensors) -> None:
        for name, gradient in gradient_of(trained).items():
            mean[name].add_(gradient.cpu(), alpha=1 / site.recipe.train.steps)
            trained[name].grad = gradient + (common[name] - own[name]).to(gradient.device)

    weights = replace(request, tensors=without(CONTROL, request.tensors))
    answer = steps.train_from_global(site, weights, StepRule(correct=correct, shows_steps=True))
    if answer.state != "done":
        return answer
    site.state.tensors["control"] = mean
    change = prefixed(CONTROL, {name: mean[name] - own[name] for name in mean})
    return replace(answer, upload=answer.upload | change)


ACTIONS = {"train": train, "check": steps.check, "score": steps.score}
