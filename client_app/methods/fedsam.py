"""FedSAM (Qu et al., 2022) at the site: each step takes its gradient at w + rho g / |g|.

Leaves the site: the same as in FedAvg.
"""

import torch

from client_app.methods import steps
from client_app.site import Answer, Site
from client_app.training.loop import StepRule
from fedloom.messages import Request
from fedloom.tensors import Tensors


def train(site: Site, request: Request) -> Answer:
    def uphill(gradient: Tensors) -> Tensors:
        norm = torch.nn.utils.get_total_norm(gradient.values()).clamp(min=1e-12)
        return {name: part * (site.recipe.method.rho / norm) for name, part in gradient.items()}

    return steps.train_from_global(site, request, StepRule(look_ahead=uphill))


ACTIONS = {"train": train, "check": steps.check, "score": steps.score}
