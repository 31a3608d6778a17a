"""Where a site's rows and model come from: its own files, or a simulation's."""

from client_app.premises.base import Premises
from client_app.premises.own import OwnPremises
from client_app.premises.simulated import SimulatedPremises

__all__ = ["OwnPremises", "Premises", "SimulatedPremises"]
