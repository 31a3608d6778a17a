"""Central training: the site that holds the pooled rows trains alone, and hands over its result.

Every real site's policy refuses this method; it exists as a yardstick in simulation.
"""

from client_app.methods import local, steps
from client_app.site import Answer, Site
from fedloom.messages import Request


def hand_over(site: Site, request: Request) -> Answer:
    return Answer(upload=local.result(site, request))


ACTIONS = {"train": local.train, "check": local.check, "hand_over": hand_over, "score": steps.score}
