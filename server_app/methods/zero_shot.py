"""The yardstick for learning a prompt at all: the frozen model, prompted with plain words."""

from fedloom.tensors import Tensors
from server_app.job import Job
from server_app.methods import Result, stages


def run(job: Job, start: Tensors) -> Result:
    job.ask("before", "Scoring the plain words", stages.to_all(job, "score", {}))
    stages.score_after(job, 0, stages.to_all(job, "score", {}))
    return Result(0, shared={})
