"""A method of one's own: sites change few weights, and the coordinator adds momentum.

    fedloom simulate multilingual --set method.name=examples/own_method.py:SparseMomentum \\
        --set method.options.share=0.2

Leaves the site: the same tensors as in FedAvg, with most entries as they were received.
"""

from collections.abc import Mapping

import torch

from fedloom_api.extensions import (
    Answer,
    Job,
    LoraFedAvg,
    Merger,
    Method,
    Reply,
    Request,
    Result,
    RoundResult,
    Site,
    Snapshot,
    Tensors,
    stages,
    steps,
)


def train_sparsely(site: Site, request: Request) -> Answer:
    """Uploads the largest changes of each tensor, and keeps the others for the next round."""
    share = float(site.recipe.method.options.get("share", 0.1))
    answer = steps.train_from_global(site, request)
    held = site.state.tensors.setdefault("held back", {})  # saved with the reply
    for name, trained in answer.upload.items():
        change = trained - request.tensors[name] + held.get(name, 0)
        least = change.abs().flatten().topk(max(1, round(share * change.numel()))).values[-1]
        sent = torch.where(change.abs() >= least, change, 0)
        answer.upload[name], held[name] = request.tensors[name] + sent, change - sent
    return answer


class Momentum(LoraFedAvg):
    """FedAvgM (Hsu et al., 2019): each round's mean change adds to a decaying velocity."""

    def __init__(
        self, merger: Merger, model: Tensors, check_every: int, *, momentum: float
    ) -> None:
        super().__init__(merger, model, check_every)
        self._momentum = momentum
        self._velocity = {name: torch.zeros_like(tensor) for name, tensor in model.items()}

    def apply(self, round_number: int, replies: Mapping[str, Reply]) -> RoundResult:
        old, result = self.model, super().apply(round_number, replies)
        if result.weights:
            self._velocity = {
                name: self._momentum * velocity + self.model[name] - old[name]
                for name, velocity in self._velocity.items()
            }
            self.model = {name: old[name] + self._velocity[name] for name in old}
        return result

    # With these two, a job that is stopped and resumed equals an unbroken one.
    def save(self) -> Snapshot:
        return super().save().holding("momentum", Snapshot({}, {"velocity": self._velocity}))

    def restore(self, snapshot: Snapshot) -> None:
        super().restore(snapshot)
        self._velocity = snapshot.part("momentum").tensors["velocity"]


def run(job: Job, start: Tensors) -> Result:
    stages.score_before(job, start)
    momentum = float(job.recipe.method.options.get("momentum", 0.5))
    strategy = stages.variant(Momentum, job, start, momentum=momentum)
    rounds = job.run_rounds("train", strategy)
    return stages.end_together(job, rounds, strategy.model)


SparseMomentum = Method(run=run, actions=steps.actions(train_sparsely), fixed_basis=True)
