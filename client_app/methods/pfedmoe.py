"""pFedMoE (Yi et al., 2024) at the site: a gate mixes a shared and a private expert for each row.

Leaves the site: the shared expert's body. The private expert, the gate and the last layer stay.
Departures: both experts have the task's architecture, and the gate reads their features and not
the raw input, so that it suits any task.
"""

from dataclasses import replace

from client_app.methods import steps
from client_app.site import Answer, Site
from fedloom.messages import Request
from tasks.models.mixture import second_expert


def train(site: Site, request: Request) -> Answer:
    last = site.task.last_layer(request.tensors)
    own = second_expert(request.tensors, last)  # until the site has trained its own
    mixed = replace(request, tensors=request.tensors | own)
    return steps.train_from_global(site, mixed, private=[*last, *own])


def score(site: Site, request: Request) -> Answer:
    return replace(steps.score(site, request), models=2 if "private" in site.state.tensors else 1)


ACTIONS = {"train": train, "check": steps.check, "score": score}
