"""The steps that the methods' site halves are composed of."""

from collections.abc import Callable, Collection
from dataclasses import asdict, replace

import torch

from client_app.methods import Action
from client_app.site import Answer, Site
from client_app.training.loop import PLAIN, StepRule, gradient_of
from fedloom.messages import Report, Request
from fedloom.methods.patience import Patience, watched
from fedloom.tensors import Tensors
from fedloom.tensors.lora import private_part, trained_part, uploaded_part


def received(site: Site, request: Request) -> Tensors:
    """What was sent, completed by the weights that stay at the site."""
    return request.tensors | site.state.tensors.get("private", {})


def fit(site: Site, weights: Tensors, step: StepRule = PLAIN) -> Tensors:
    """Trains all that the merging rule does not freeze."""
    return site.fit(weights, trained_part(weights, site.recipe.lora.rule), step).weights


def train_and_upload(
    site: Site, weights: Tensors, step: StepRule = PLAIN, private: Collection[str] = ()
) -> Answer:
    """The weights `private` stay at the site, as does a B that the merging rule keeps there."""
    if not site.can_train:
        return Answer("abstained")
    rule, trained = site.recipe.lora.rule, fit(site, weights, step)
    home = site.state.tensors["private"] = private_part(trained, rule) | {
        n: trained[n] for n in private
    }
    return Answer(upload={n: t for n, t in uploaded_part(trained, rule).items() if n not in home})


def train_from_global(
    site: Site, request: Request, step: StepRule = PLAIN, private: Collection[str] = ()
) -> Answer:
    """A round of FedAvg: check what was sent if that is due, train from it, upload the result."""
    weights = received(site, request)
    if request.instructions.options["check"]:
        site.check(weights)
    return train_and_upload(site, weights, step, private)


def pull_towards(anchor: Tensors, mu: float) -> StepRule:
    """Adds (mu / 2) |w - anchor|^2 to the loss, over the trained weights that `anchor` has."""

    @torch.no_grad()
    def add_its_gradient(trained: Tensors) -> None:
        for name, gradient in gradient_of(trained).items():
            if name in anchor:
                distance = trained[name] - anchor[name].to(gradient.device)
                trained[name].grad = gradient.add_(distance, alpha=mu)

    return StepRule(correct=add_its_gradient) if mu else PLAIN


def actions(
    train: Action = train_from_global, predictor: Callable[[Site, Request], Tensors] = received
) -> dict[str, Action]:
    """FedAvg's three, for a method that trains and makes its predictor in these ways."""

    def check(site: Site, request: Request) -> Answer:
        site.check(predictor(site, request))
        return Answer()

    def score(site: Site, request: Request) -> Answer:
        weights = predictor(site, request)
        site.score(weights)
        if not request.instructions.options.get("keep"):
            return Answer()
        site.keep(weights)
        return Answer(models=site.models)

    return {"train": train, "check": check, "score": score}


check, score = actions()["check"], actions()["score"]


def stored_patience(site: Site) -> Patience:
    return replace(Patience.of(site.recipe), **site.state.values.get("patience", {}))


def check_with_patience(
    site: Site, adapter: Tensors, checked_round: int, max_rows: int | None = None
) -> Patience:
    """A site without validation rows has nothing to judge by, and so never stops."""
    patience = stored_patience(site)
    loss = site.check(adapter, max_rows)
    if site.recipe.eval.keep_best:
        loss = watched(site.recipe)(Report(**site.measured))
    if loss is not None:
        doubt = site.recipe.method.noise_margin * site.check_noise
        patience = patience.after(loss, checked_round, doubt)
    site.state.values["patience"] = asdict(patience)
    return patience
