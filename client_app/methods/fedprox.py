"""FedProx (Li et al., 2020) at the site: FedAvg with (mu / 2) |w - w_global|^2 added to the loss.

The distance is between the LoRA factors. A private B has no global value, so it is left free.
Leaves the site: the same as in FedAvg.
"""

import torch

from client_app.methods import steps
from client_app.site import Answer, Site
from client_app.training import Parameters
from fedloom.lora import uploaded_part
from fedloom.messages import Request


def train(site: Site, request: Request) -> Answer:
    adapter = steps.received_adapter(site, request)
    if request.instructions.options["check"]:
        site.check(adapter)
    anchor = uploaded_part(adapter, site.recipe.lora.rule)

    def proximal_term(parameters: Parameters) -> torch.Tensor:
        pairs = [(parameters[name], value) for name, value in anchor.items()]
        distances = [(own - value.to(own.device)).square().sum() for own, value in pairs]
        return site.recipe.method.mu / 2 * torch.stack(distances).sum()

    return steps.train_and_upload(site, adapter, proximal_term)


ACTIONS = {"train": train, "check": steps.check, "score": steps.score}
