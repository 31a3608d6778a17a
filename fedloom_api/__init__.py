"""Fedloom from Python. Each name is imported on first use, so importing this costs nothing.

`fedloom_api.extensions` is for a task, score or method of one's own, and `fedloom_api.flower` has
the LoRA strategy for a Flower app of one's own.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from fedloom import __version__ as __version__
from fedloom.errors import FedloomError as FedloomError
from fedloom.errors import InputError as InputError
from fedloom.errors import JobError as JobError
from fedloom_api.name_clashes import prefer_own_packages

prefer_own_packages()
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # the hub's client reads it on import

_HOMES = {
    "fedloom_api.at_home": ("OwnScores", "own_scores"),
    "fedloom_api.checks.dry_run": ("dry_run",),
    "fedloom_api.jobs": ("Result", "load_result", "simulate", "write_report"),
    "fedloom_api.ledgers": ("Ledger", "read_ledger"),
    "fedloom_api.prediction.predictor": ("Predictor", "load_predictor"),
    "fedloom_api.provisioning.kits": ("provision",),
    "fedloom_api.remote.jobs": ("RemoteJob", "find_job", "status", "submit"),
    "fedloom_api.studies.gate": ("Verdict", "judge"),
    "fedloom_api.studies.runner": ("StudyResult", "run_study"),
    "server_app.rounds.progress": ("Event",),
}
__all__ = ["FedloomError", "InputError", "JobError", "__version__"]
__all__ += [name for names in _HOMES.values() for name in names]

if TYPE_CHECKING:
    from fedloom_api.at_home import OwnScores as OwnScores
    from fedloom_api.at_home import own_scores as own_scores
    from fedloom_api.checks.dry_run import dry_run as dry_run
    from fedloom_api.jobs import Result as Result
    from fedloom_api.jobs import load_result as load_result
    from fedloom_api.jobs import simulate as simulate
    from fedloom_api.jobs import write_report as write_report
    from fedloom_api.ledgers import Ledger as Ledger
    from fedloom_api.ledgers import read_ledger as read_ledger
    from fedloom_api.prediction.predictor import Predictor as Predictor
    from fedloom_api.prediction.predictor import load_predictor as load_predictor
    from fedloom_api.provisioning.kits import provision as provision
    from fedloom_api.remote.jobs import RemoteJob as RemoteJob
    from fedloom_api.remote.jobs import find_job as find_job
    from fedloom_api.remote.jobs import status as status
    from fedloom_api.remote.jobs import submit as submit
    from fedloom_api.studies.gate import Verdict as Verdict
    from fedloom_api.studies.gate import judge as judge
    from fedloom_api.studies.runner import StudyResult as StudyResult
    from fedloom_api.studies.runner import run_study as run_study
    from server_app.rounds.progress import Event as Event
else:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(module), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
