"""FeMAM's baselines at the site. Each ends with a predictor that never leaves it."""

import math
from dataclasses import replace

from client_app.methods import local, steps
from client_app.site import Answer, Site
from client_app.training.loop import StepRule
from fedloom.messages import Request
from fedloom.methods.personalised import CLUSTER, OWN
from fedloom.tensors import Tensors, prefixed, under, without
from fedloom.tensors.lora import trained_part
from tasks.models.mixture import second_expert


def _train_ditto(site: Site, request: Request) -> Answer:
    """Ditto (Li et al., 2021): FedAvg, and beside it a model v that is the site's predictor.

    v trains with (personal_mu / 2) |v - w_global|^2 added to its loss, and never leaves the site.
    """
    own = _own(site, request)
    if request.instructions.options["check"]:
        site.check(own)
    if site.can_train:
        pull = steps.pull_towards(request.tensors, site.recipe.method.personal_mu)
        site.state.tensors["own"] = steps.fit(site, own, pull)
    return steps.train_and_upload(site, request.tensors)


def _own(site: Site, request: Request) -> Tensors:
    return site.state.tensors.get("own", request.tensors)


def _train_per_fedavg(site: Site, request: Request) -> Answer:
    """Per-FedAvg (Fallah et al., 2020), first order: FedAvg on weights that are to adapt well.

    A step adapts the weights on half of its batch, and applies the other half's gradient there to
    the weights as they were. The predictor is the final global model, adapted in the same way.
    """

    def downhill(gradient: Tensors) -> Tensors:
        return {name: -site.recipe.method.adapt_rate * part for name, part in gradient.items()}

    return steps.train_from_global(site, request, StepRule(look_ahead=downhill, in_halves=True))


def _adapted(site: Site, request: Request) -> Tensors:
    method, weights = site.recipe.method, request.tensors
    if not (request.instructions.options.get("keep") and site.can_train):
        return weights
    plain = {"optimiser": "sgd", "learning_rate": method.adapt_rate, "momentum": 0.0}
    settings = site.train_settings().model_copy(
        update=plain
        | {"weight_decay": 0.0, "clip_norm": math.inf, "schedule": "constant", "warmup": 0.0}
    )
    trainable = trained_part(weights, site.recipe.lora.rule)
    return site.fit(weights, trainable, steps=method.adapt_steps, settings=settings).weights


def _train_fedper(site: Site, request: Request) -> Answer:
    """FedPer (Arivazhagan et al., 2019): the body leaves the site, and the last layer stays."""
    return steps.train_from_global(site, request, private=site.task.last_layer(request.tensors))


def _train_pfedmoe(site: Site, request: Request) -> Answer:
    """pFedMoE (Yi et al., 2024): a gate mixes a shared and a private expert for each row.

    Leaves the site: the shared expert's body. The private expert, the gate and the last layer stay.
    Departures: both experts have the task's architecture, and the gate reads their features and not
    the raw input, so that it suits any task.
    """
    last = site.task.last_layer(request.tensors)
    own = second_expert(request.tensors, last)  # until the site has trained its own
    mixed = replace(request, tensors=request.tensors | own)
    return steps.train_from_global(site, mixed, private=[*last, *own])


def _score_experts(site: Site, request: Request) -> Answer:
    return replace(steps.score(site, request), models=2 if "private" in site.state.tensors else 1)


def _train_fedcam(site: Site, request: Request) -> Answer:
    """FedCAM (Ma et al., 2023): trains the global model and the cluster's, and uploads both.

    Each is trained with the other, as it was received, frozen beneath it.
    """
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


DITTO = steps.actions(_train_ditto, _own)
PER_FEDAVG = steps.actions(_train_per_fedavg, _adapted)
FEDPER = steps.actions(_train_fedper)
PFEDMOE = steps.actions(_train_pfedmoe) | {"score": _score_experts}
FEDCAM = steps.actions(_train_fedcam, _global_on_top)
FEDAVG_TUNE = steps.actions() | prefixed(OWN, local.ACTIONS)
