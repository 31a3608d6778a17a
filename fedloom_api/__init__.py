"""Fedloom from Python: run a recipe, and use its result. Importing this imports no torch.

`fedloom_api.flower` has the LoRA strategy for a Flower app of one's own.
"""

from fedloom import __version__
from fedloom.errors import FedloomError, InputError, JobError
from fedloom_api.jobs import Result, load_result, simulate
from fedloom_api.predictors import Predictor, load_predictor
from server_app.rounds.progress import Event

__all__ = [
    "Event",
    "FedloomError",
    "InputError",
    "JobError",
    "Predictor",
    "Result",
    "__version__",
    "load_predictor",
    "load_result",
    "simulate",
]
