"""The head stage at the site: add up the features, and fit the last layer on them.

Leaves the site: the sums and the head. A site that trains alone keeps both.
"""

from collections.abc import Callable, Sequence
from typing import cast

import torch

from client_app.site import Answer, Site
from fedloom.messages import Request
from fedloom.methods.head import FEATURES, HEAD_BATCH, HEAD_FIT, HEAD_STEPS, PRIVATE_HEAD_FIT
from fedloom.recipe import SiteRecipe, TrainSettings
from fedloom.tensors import Tensors
from fedloom.tensors.standardising import bounded_moments, exact_moments
from tasks.classification.classifier import Classifier
from tasks.classification.head import blank_head, usual_length, with_head
from tasks.models.examples import Prepared


def actions(recipe: SiteRecipe) -> dict[str, Callable[[Site, Request], Answer]]:
    if recipe.method.traits.role in ("alone", "pooled"):
        return {"head-alone": _fit_alone}
    return {"head-features": _add_up, "head-train": _train}


def _add_up(site: Site, request: Request) -> Answer:
    head = site.head_alone()
    return Answer(upload={FEATURES: _moments(head)}) if head.can_train else Answer("abstained")


def _train(site: Site, request: Request) -> Answer:
    head = site.head_alone()
    return Answer(upload=_fit(head, request.tensors)) if head.can_train else Answer("abstained")


def _fit_alone(site: Site, request: Request) -> Answer:
    """The result is where training alone goes on from."""
    head = site.head_alone()
    if not head.can_train:
        return Answer("abstained")
    weights = blank_head(cast(Classifier, head.task), site.recipe, _moments(head), sites=1)
    if rounds := site.recipe.train.head_rounds:
        weights = _fit(head, weights, rounds, int(request.instructions.options["stands_for"]))
    last = site.task.last_layer(request.tensors)
    site.state.tensors["latest"] = with_head(request.tensors, last, weights)
    return Answer()


def _moments(head: Site) -> torch.Tensor:
    task = cast(Classifier, head.task)
    length = usual_length(task)

    def of_row(row: Prepared) -> torch.Tensor:
        return (
            bounded_moments(row.input, length) if head.recipe.privacy else exact_moments(row.input)
        )

    def of_unit(unit: Sequence[Prepared]) -> torch.Tensor:
        return torch.stack(list(map(of_row, unit))).mean(dim=0)

    return head.noisy_sum(FEATURES, of_unit, len(of_unit(task.dummy_examples())))


def _fit(head: Site, weights: Tensors, rounds: int = 1, stands_for: int = 1) -> Tensors:
    is_private = head.recipe.privacy is not None
    fit = PRIVATE_HEAD_FIT if is_private else HEAD_FIT
    settings = TrainSettings.model_validate({**fit, "batch_size": HEAD_BATCH * stands_for})
    steps = rounds * (head.recipe.train.steps if is_private else HEAD_STEPS)
    return head.fit(weights, weights, steps=steps, settings=settings).weights
