"""All that a task, a score or a method of your own imports from Fedloom."""

from client_app.methods import Action, steps
from client_app.site import Answer, Site
from fedloom.messages import Reply, Request
from fedloom.recipe import Section
from fedloom.scores import ACCURACY, Mean, Ratio
from fedloom.scores.histogram import Histogram
from fedloom.tensors import Snapshot, Tensors
from server_app.job import Job
from server_app.methods import Result, stages
from strategies.base import RoundResult
from strategies.fedavg import LoraFedAvg
from strategies.merger import Merger
from tasks.base import Columns, Row, Task
from tasks.classification.classifier import Classifier

__all__ = [
    "ACCURACY",
    "Action",
    "Answer",
    "Classifier",
    "Columns",
    "Histogram",
    "Job",
    "LoraFedAvg",
    "Mean",
    "Merger",
    "Ratio",
    "Reply",
    "Request",
    "Result",
    "RoundResult",
    "Row",
    "Section",
    "Site",
    "Snapshot",
    "Task",
    "Tensors",
    "stages",
    "steps",
]
