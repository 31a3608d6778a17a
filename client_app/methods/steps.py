"""The steps that the methods' site halves are composed of."""

from dataclasses import asdict

import torch

from client_app.site import Answer, Site
from client_app.training import PLAIN, StepRule
from fedloom.lora import private_part, trained_part, uploaded_part
from fedloom.messages import Request
from fedloom.patience import Patience
from fedloom.tensors import Tensors


def received_adapter(site: Site, request: Request) -> Tensors:
    """What was sent, completed by the site's private B if the merging rule has one."""
    return request.tensors | site.state.tensors.get("private", {})


def train_and_upload(site: Site, adapter: Tensors, step: StepRule = PLAIN) -> Answer:
    if not site.can_train:
        return Answer("abstained")
    rule = site.recipe.lora.rule
    trained = site.fit(adapter, trained_part(adapter, rule), step).weights
    site.state.tensors["private"] = private_part(trained, rule)
    return Answer(upload=uploaded_part(trained, rule))


def train_from_global(site: Site, request: Request, step: StepRule = PLAIN) -> Answer:
    """A round of FedAvg: check what was sent if that is due, train from it, upload the result."""
    adapter = received_adapter(site, request)
    if request.instructions.options["check"]:
        site.check(adapter)
    return train_and_upload(site, adapter, step)


def pull_towards(anchor: Tensors, mu: float) -> StepRule:
    """Adds (mu / 2) |w - anchor|^2 to the loss, over the trained weights that `anchor` has."""

    def penalty(trained: Tensors) -> torch.Tensor:
        pairs = [(own, anchor[name]) for name, own in trained.items() if name in anchor]
        distances = [(own - value.to(own.device)).square().sum() for own, value in pairs]
        return mu / 2 * torch.stack(distances).sum()

    return StepRule(penalty) if mu else PLAIN


def check(site: Site, request: Request) -> Answer:
    site.check(received_adapter(site, request))
    return Answer()


def score(site: Site, request: Request) -> Answer:
    adapter = received_adapter(site, request)
    site.score(adapter)
    if request.instructions.options.get("keep"):
        site.keep(adapter)
    return Answer()


def stored_patience(site: Site) -> Patience:
    method = site.recipe.method
    fresh = asdict(Patience(method.patience, method.min_delta))
    return Patience(**site.state.values.get("patience", fresh))


def check_with_patience(
    site: Site, adapter: Tensors, checked_round: int, max_rows: int | None = None
) -> Patience:
    """A site without validation rows has nothing to judge by, and so never stops."""
    patience = stored_patience(site)
    if (loss := site.check(adapter, max_rows)) is not None:
        patience = patience.after(loss, checked_round)
    site.state.values["patience"] = asdict(patience)
    return patience
