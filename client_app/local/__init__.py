"""Where a site's rows and model come from: its own files, or a simulation's."""

from client_app.local.base import LocalData
from client_app.local.real import RealLocalData
from client_app.local.simulated import SimulatedLocalData

__all__ = ["LocalData", "RealLocalData", "SimulatedLocalData"]
