"""FedAvg at the site, and the methods that change how it takes a step.

Leaves the site: the trained factors that the merging rule shares. SCAFFOLD adds the change in c_i.
"""

from dataclasses import replace

import torch

from client_app.methods import steps
from client_app.site import Answer, Site
from client_app.training.loop import StepRule, gradient_of
from fedloom.messages import Request
from fedloom.tensors import Tensors, prefixed, under, without
from fedloom.tensors.lora import uploaded_part
from fedloom.tensors.rounding import CONTROL


def train_fedprox(site: Site, request: Request) -> Answer:
    """FedProx (Li et al., 2020): (mu / 2) |w - w_global|^2 is added to the loss.

    For LoRA the distance is between the factors. A private B has no global value, and is left free.
    """
    anchor = uploaded_part(request.tensors, site.recipe.lora.rule)
    return steps.train_from_global(site, request, steps.pull_towards(anchor, site.recipe.method.mu))


def _train_fedsam(site: Site, request: Request) -> Answer:
    """FedSAM (Qu et al., 2022): each step takes its gradient at w + rho g / |g|."""

    def uphill(gradient: Tensors) -> Tensors:
        norm = torch.nn.utils.get_total_norm(gradient.values()).clamp(min=1e-12)
        return {name: part * (site.recipe.method.rho / norm) for name, part in gradient.items()}

    return steps.train_from_global(site, request, StepRule(look_ahead=uphill))


def _train_scaffold(site: Site, request: Request) -> Answer:
    """SCAFFOLD (Karimireddy et al., 2020): step along g - c_i + c.

    The site's next c_i is the mean of this round's gradients. Under plain SGD that is the paper's
    second option, and unlike that formula it holds for any optimiser.
    """
    common = under(CONTROL, request.tensors)
    own = site.state.tensors.get("control") or {n: torch.zeros_like(c) for n, c in common.items()}
    mean = {name: torch.zeros_like(control) for name, control in common.items()}

    def correct(trained: Tensors) -> None:
        for name, gradient in gradient_of(trained).items():
            mean[name].add_(gradient.cpu(), alpha=1 / site.train_settings().steps)
            trained[name].grad = gradient + (common[name] - own[name]).to(gradient.device)

    weights = replace(request, tensors=without(CONTROL, request.tensors))
    answer = steps.train_from_global(site, weights, StepRule(correct=correct, shows_steps=True))
    if answer.state != "done":
        return answer
    site.state.tensors["control"] = mean
    change = prefixed(CONTROL, {name: mean[name] - own[name] for name in mean})
    return replace(answer, upload=answer.upload | change)


FEDAVG = steps.actions()
FEDPROX = steps.actions(train_fedprox)
FEDSAM = steps.actions(_train_fedsam)
SCAFFOLD = steps.actions(_train_scaffold)
