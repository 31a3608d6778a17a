"""FedAvg at the site: check the global adapter if asked, train from it, upload the result.

Leaves the site: the factors that the merging rule shares.
"""

from client_app.methods import steps

ACTIONS = {"train": steps.train_from_global, "check": steps.check, "score": steps.score}
