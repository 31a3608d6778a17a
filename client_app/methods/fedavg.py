"""FedAvg at the site: check the global adapter if asked, train from it, upload the result.

Leaves the site: the factors that the merging rule shares.
"""

from client_app.methods import steps
from client_app.site import Answer, Site
from fedloom.messages import Request


def train(site: Site, request: Request) -> Answer:
    adapter = steps.received_adapter(site, request)
    if request.instructions.options["check"]:
        site.check(adapter)
    return steps.train_and_upload(site, adapter)


ACTIONS = {"train": train, "check": steps.check, "score": steps.score}
