"""Ditto (Li et al., 2021) at the site: FedAvg, and beside it a model of the site's own.

The own model v trains with (personal_mu / 2) |v - w_global|^2 added to its loss, and is the
site's predictor. Leaves the site: the same as in FedAvg; v never does.
"""

from client_app.methods import steps
from client_app.site import Answer, Site
from fedloom.messages import Request
from fedloom.tensors import Tensors


def train(site: Site, request: Request) -> Answer:
    own = _own(site, request)
    if request.instructions.options["check"]:
        site.check(own)
    if site.can_train:
        pull = steps.pull_towards(request.tensors, site.recipe.method.personal_mu)
        site.state.tensors["own"] = steps.fit(site, own, pull)
    return steps.train_and_upload(site, request.tensors)


def _own(site: Site, request: Request) -> Tensors:
    return site.state.tensors.get("own", request.tensors)


ACTIONS = {"train": train} | steps.measuring(_own)
