"""FedProx (Li et al., 2020) at the site: FedAvg with (mu / 2) |w - w_global|^2 added to the loss.

For LoRA the distance is between the factors. A private B has no global value, so it is left free.
Leaves the site: the same as in FedAvg.
"""

from client_app.methods import steps
from client_app.site import Answer, Site
from fedloom.messages import Request
from fedloom.tensors.lora import uploaded_part


def train(site: Site, request: Request) -> Answer:
    anchor = uploaded_part(request.tensors, site.recipe.lora.rule)
    return steps.train_from_global(site, request, steps.pull_towards(anchor, site.recipe.method.mu))


ACTIONS = {"train": train, "check": steps.check, "score": steps.score}
