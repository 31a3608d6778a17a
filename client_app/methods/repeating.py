"""LDES as Fedloom runs it by default: a paused site repeats its last update.

One round's update is much like the next, so a site that gains little need not work it out again.
Left out or standing still, it would be forgotten. It trains again once its validation loss rises,
or has fallen so far that the update is out of date.

Leaves the site: the factors, trained or repeated, and whether it is paused.
"""

from dataclasses import asdict, dataclass, replace
from typing import Self

from client_app.methods import steps
from client_app.site import Answer, Site
from fedloom.messages import Request
from fedloom.messages.masking import WAKE
from fedloom.recipe import MethodSettings
from fedloom.tensors import is_statistic
from fedloom.tensors.lora import moved_alike, uploaded_part


@dataclass(frozen=True)
class Pace:
    mark: float | None = None  # the loss at the last clear gain, or on resuming
    last: float | None = None
    slow_checks: int = 0

    def after(self, loss: float, method: MethodSettings) -> Self:
        if self.mark is None or self.last is None:
            return replace(self, mark=loss, last=loss)
        has_gained = loss < self.mark - max(method.plateau * abs(self.mark), method.min_delta)
        if has_gained or (self.is_paused(method) and loss > self.last):
            return replace(self, mark=loss, last=loss, slow_checks=0)
        return replace(self, last=loss, slow_checks=self.slow_checks + 1)

    def is_paused(self, method: MethodSettings) -> bool:
        return self.slow_checks >= method.patience


def train(site: Site, request: Request) -> Answer:
    method, kept, received = site.recipe.method, site.state.tensors, request.tensors
    pace = Pace(**site.state.values.get("pace", {}))
    if request.instructions.options["check"] and (loss := site.check(received)) is not None:
        pace = pace.after(loss, method)
        site.state.values["pace"] = asdict(pace)
    if not pace.is_paused(method) or request.instructions.options.get(WAKE):
        answer = steps.train_and_upload(site, received)
        kept |= {"before": received, "after": received | answer.upload}
        return answer
    site.note_size()
    moved = moved_alike(received, kept["before"], kept["after"])
    # Moved on and on, a running variance could turn negative.
    moved |= {name: tensor for name, tensor in kept["after"].items() if is_statistic(name)}
    return Answer("paused", upload=uploaded_part(moved, site.recipe.lora.rule))
