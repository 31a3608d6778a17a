"""FedAvg followed by local tuning, at the site. The tuned weights never leave it."""

from client_app.methods import fedavg, local
from fedloom.recipe.catalog import OWN

ACTIONS = fedavg.ACTIONS | {OWN + name: action for name, action in local.ACTIONS.items()}
