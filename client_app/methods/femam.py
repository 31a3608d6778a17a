"""FeMAM (arXiv 2405.16472) at the site: train the open level on the kept ones, then judge it.

A level is kept if it brings the validation loss below that of the levels kept so far, and is
deleted otherwise. The first is always kept, and so is any at a site without validation rows.
With `method.noise_margin`, a cluster's level is deleted only if it is clearly worse, since many
sites' rows stand behind it, and the site's own is kept only if it is clearly better. With
`method.discount`, the site's own is trained on kept levels that are scaled down, and is judged
with both sides calibrated.

Leaves the site: the open level if it is global or a cluster's, and whether each level is kept.
The personal level never does, and no kept level is sent again.
"""

from dataclasses import replace

from client_app.methods import Action, local, steps
from client_app.methods.prior import train_with_prior, with_own_prior, with_withheld_prior
from client_app.methods.shared_model import train_fedprox
from client_app.site import Answer, Site
from fedloom.messages import Request
from fedloom.methods.personalised import OWN
from fedloom.tensors import Tensors
from fedloom.tensors.discount import scaled, try_calibrated
from fedloom.tensors.levels import blank_level, is_gain


def train(site: Site, request: Request) -> Answer:
    if _kept(site):
        return train_fedprox(site, request)
    return train_with_prior(train_fedprox, site, request)


def judge(site: Site, request: Request) -> Answer:
    level = request.tensors if _kept(site) else with_own_prior(site, request.tensors)
    loss, doubt = site.check(level), 0.0
    if loss is not None and _kept(site) and (margin := site.recipe.method.noise_margin):
        doubt = margin * site.gain_error(blank_level(level, site.task.last_layer(level)), level)
    return _keep_if_it_helps(site, level, loss, doubt)


def judge_own(site: Site, request: Request) -> Answer:
    if _discount(site):
        return _judge_discounted(site, request)
    patience, last_round = steps.stored_patience(site), request.instructions.round
    if not patience.exhausted:
        patience = local.check_latest(site, request, last_round)
    level = local.best_weights(site, request, is_latest=patience.best_round in (None, last_round))
    local.forget(site)
    loss = site.measured["validation_loss"] = patience.best_loss
    # The best of several checks on a few rows looks like a gain even where there is none.
    if loss is not None and (margin := site.recipe.method.noise_margin):
        loss += margin * site.gain_error(request.tensors, level)
    return _keep_if_it_helps(site, level, loss)


def keep(site: Site, request: Request) -> Answer:
    *below, top = _kept(site)
    site.build_on(below)
    site.score(top)
    site.keep(with_withheld_prior(site, top))
    return Answer(models=site.models)


def _judge_discounted(site: Site, request: Request) -> Answer:
    """Its last weights, since the check with the lowest loss may just be the least sure one."""
    level, discount = local.best_weights(site, request, is_latest=True), _discount(site)
    local.forget(site)
    site.build_on([])

    def loss_of(weights: Tensors) -> float:
        loss = site.check(weights)
        assert loss is not None  # or there would be no discount
        return loss

    trial = try_calibrated(_kept(site), level, discount, site.task.last_layer(level), loss_of)
    site.state.values["loss"] = trial.loss_without
    answer = _keep_if_it_helps(site, trial.levels[-1], trial.loss)
    if answer.kept:
        site.state.tensors |= {f"level-{number}": one for number, one in enumerate(trial.levels)}
    return answer


def _keep_if_it_helps(site: Site, level: Tensors, loss: float | None, doubt: float = 0.0) -> Answer:
    kept, hoped = _kept(site), None if loss is None else loss - doubt
    # An untrained level could win by rounding or by noise alone.
    is_trained = any(level[name].any() for name in site.task.last_layer(level))
    helps = is_trained and is_gain(
        site.state.values.get("loss"), hoped, site.recipe.method.min_gain
    )
    if helps or not kept:
        site.state.tensors[f"level-{len(kept)}"] = level
        site.state.values["loss"] = loss
    return Answer(kept=helps or not kept)


def _kept(site: Site) -> list[Tensors]:
    held = site.state.tensors
    return [held[name] for number in range(len(held)) if (name := f"level-{number}") in held]


def _discount(site: Site) -> float:
    """Zero without validation rows, since such a site could not tell when to undo it."""
    return 0.0 if site.state.values["loss"] is None else float(site.recipe.method.discount)


def _on_kept_levels(action: Action) -> Action:
    def run(site: Site, request: Request) -> Answer:
        site.build_on(_kept(site))
        return action(site, request)

    return run


def _on_own_level(action: Action) -> Action:
    """It starts as a blank copy of the first level, so the coordinator sends nothing."""

    def run(site: Site, request: Request) -> Answer:
        kept = _kept(site)
        last_layer = site.task.last_layer(kept[0])
        site.build_on(scaled(kept, last_layer, 1 - _discount(site)))
        return action(site, replace(request, tensors=blank_level(kept[0], last_layer)))

    return run


ACTIONS = {
    "score": steps.score,
    "train": _on_kept_levels(train),
    "judge": _on_kept_levels(judge),
    f"{OWN}train": _on_own_level(local.train),
    f"{OWN}judge": _on_own_level(judge_own),
    "keep": keep,
}
