"""Training alone, the yardstick for every federated method.

The site does what it would do without a federation: it trains both factors, keeps its
optimiser's state from round to round, stops when its validation loss does not improve, and
ends with the weights of its best check. No weights leave the site.
"""

from client_app.methods import steps
from client_app.site import Answer, Site
from fedloom.messages import Request
from fedloom.methods.patience import Patience
from fedloom.tensors import Tensors
from tasks.predictor import with_plain_head


def train(site: Site, request: Request) -> Answer:
    if not site.can_train:
        return Answer("abstained")
    asked, kept = request.instructions, site.state.tensors
    weights = _latest(site, request)
    if asked.options["check"]:
        patience = check_latest(site, request, asked.round - 1)
        if patience.best_round == asked.round - 1:
            kept["best"] = weights
        if patience.exhausted:
            return Answer("paused", best_round=patience.best_round)
    settings = site.train_settings(int(asked.options["stands_for"]))
    fit = site.fit(weights, weights, settings=settings, moments=kept.get("moments"))
    kept |= {"latest": fit.weights, "moments": fit.moments}
    return Answer()


def check(site: Site, request: Request) -> Answer:
    return Answer(best_round=check_latest(site, request, request.instructions.round).best_round)


def keep(site: Site, request: Request) -> Answer:
    weights = _result(site, request)
    site.keep(weights)
    site.score(weights)
    return Answer()


def hand_over(site: Site, request: Request) -> Answer:
    return Answer(upload=with_plain_head(site.task, _result(site, request)))


def _result(site: Site, request: Request) -> Tensors:
    """The site forgets its closing check, so the option `latest` repeats that check's verdict."""
    return best_weights(site, request, is_latest=bool(request.instructions.options["latest"]))


def best_weights(site: Site, request: Request, is_latest: bool) -> Tensors:
    latest = _latest(site, request)
    return latest if is_latest else site.state.tensors.get("best", latest)


def forget(site: Site) -> None:
    for name in ("latest", "best", "moments"):
        site.state.tensors.pop(name, None)


def check_latest(site: Site, request: Request, checked_round: int) -> Patience:
    max_rows = site.recipe.eval.max_rows * int(request.instructions.options["stands_for"])
    return steps.check_with_patience(site, _latest(site, request), checked_round, max_rows)


def _latest(site: Site, request: Request) -> Tensors:
    return site.state.tensors.get("latest") or request.tensors


ACTIONS = {"train": train, "check": check, "keep": keep, "score": steps.score}
# For the site that holds the pooled rows. Every real site's policy refuses that method.
CENTRAL = {"train": train, "check": check, "hand_over": hand_over, "score": steps.score}
