"""The steps that the methods' site halves are composed of."""

from dataclasses import asdict

from client_app.site import Answer, Site
from client_app.training import Penalty
from fedloom.lora import private_part, trained_part, uploaded_part
from fedloom.messages import Request
from fedloom.patience import Patience
from fedloom.tensors import Tensors


def received_adapter(site: Site, request: Request) -> Tensors:
    """What was sent, completed by the site's private B if the merging rule has one."""
    return request.tensors | site.state.tensors.get("private", {})


def train_and_upload(site: Site, adapter: Tensors, penalty: Penalty | None = None) -> Answer:
    if not site.can_train:
        return Answer("abstained")
    rule = site.recipe.lora.rule
    trained = site.fit(adapter, trained_part(adapter, rule), penalty=penalty).weights
    site.state.tensors["private"] = private_part(trained, rule)
    return Answer(upload=uploaded_part(trained, rule))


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
