"""FedPer (Arivazhagan et al., 2019) at the site: share the body, and keep the last layer.

Leaves the site: the trained weights but for that layer.
"""

from client_app.methods import steps
from client_app.site import Answer, Site
from fedloom.messages import Request


def train(site: Site, request: Request) -> Answer:
    return steps.train_from_global(site, request, private=site.task.last_layer(request.tensors))


ACTIONS = {"train": train, "check": steps.check, "score": steps.score}
