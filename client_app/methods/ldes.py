"""LDES (arXiv 2603.24242) at the site: pause when the global adapter stops helping here.

At each check the site measures the new global adapter on its validation rows. After `patience`
checks without a new best it stops training, and it resumes when a check beats its best ever.

Leaves the site: the trained factors while active, the paused flag, and the round of the best
check. Departure: a tie is no improvement, or a constant loss would never pause.

That is the paper's form. Ours is in repeating.py.
"""

from dataclasses import replace

from client_app.methods import repeating, steps
from client_app.site import Answer, Site
from fedloom.messages import Request


def train(site: Site, request: Request) -> Answer:
    if not site.can_train:
        return Answer("abstained")
    if site.recipe.method.best == "update":
        return repeating.train(site, request)
    asked = request.instructions
    if asked.options["check"]:
        patience = steps.check_with_patience(site, request.tensors, asked.round - 1)
    else:
        patience = steps.stored_patience(site)
    if patience.exhausted:
        return Answer("paused", best_round=patience.best_round)
    return replace(steps.train_and_upload(site, request.tensors), best_round=patience.best_round)


def check(site: Site, request: Request) -> Answer:
    if not site.can_train:
        return Answer("abstained")
    patience = steps.check_with_patience(site, request.tensors, request.instructions.round)
    return Answer(best_round=patience.best_round)


ACTIONS = {"train": train, "check": check, "score": steps.score}
