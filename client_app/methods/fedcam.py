"""FedCAM (Ma et al., 2023) at the site: train the cluster's model and the global one in turn.

Each is trained with the other, as it was received, frozen beneath it.
Leaves the site: both models.
"""

from dataclasses import replace

from client_app.methods import steps
from client_app.site import Answer, Site
from fedloom.messages import Request
from fedloom.recipe.catalog import CLUSTER
from fedloom.tensors import Tensors, prefixed, under, without


def train(site: Site, request: Request) -> Answer:
    answer = steps.train_from_global(site, replace(request, tensors=_global_on_top(site, request)))
    if answer.state != "done" or not (cluster := under(CLUSTER, request.tensors)):
        return answer  # there is no cluster's model during the warm-up
    site.build_on([without(CLUSTER, request.tensors)], lasting=False)
    trained = steps.train_and_upload(site, cluster).upload
    return replace(answer, upload=answer.upload | prefixed(CLUSTER, trained))


def _global_on_top(site: Site, request: Request) -> Tensors:
    if cluster := under(CLUSTER, request.tensors):
        site.build_on([cluster], lasting=False)
    return without(CLUSTER, request.tensors)


ACTIONS = {"train": train} | steps.measuring(_global_on_top)
