"""A method with a statistic of its own: FedAvg, from a classifier that knows how rare labels are.

    fedloom simulate femam --set method.name=examples/label_prior.py:LabelPrior

Leaves the site: its number of training units with each label, once, and then what FedAvg sends.
"""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import PositiveFloat

from fedloom_api import extensions as fl

LABELS = fl.Statistic(meaning="units with each label", share=0.05)


class Settings(fl.Section):
    smoothing: PositiveFloat = 1.0  # units that are added to each label, so that none has zero


def count(site: fl.Site, request: fl.Request) -> fl.Answer:
    size = len(site.recipe.task.label_set)

    def shares(unit: Sequence[Any]) -> torch.Tensor:
        """They add up to 1, so a unit stays within the statistic's bound."""
        labels = torch.tensor([example.label for example in unit])
        return labels.bincount(minlength=size) / len(unit)

    return fl.Answer(upload={"counts": site.noisy_sum("labels", shares, size)})


def run(job: fl.Job, start: fl.Tensors) -> fl.Result:
    fl.stages.score_before(job, start)
    [bias] = [name for name in job.task.last_layer(start) if name.endswith("bias")]
    order = fl.Order("count", expected=fl.layout_of({"counts": start[bias]}))
    replies = job.ask("count", "Counting the labels", dict.fromkeys(job.sites, order))
    total = torch.stack([reply.tensors["counts"] for reply in replies.values()]).sum(dim=0)
    counts = total.clamp(min=0) + job.recipe.method.smoothing  # noise can make a count negative
    strategy = fl.stages.fedavg(job, start | {bias: (counts / counts.sum()).log()})
    rounds = job.run_rounds("train", strategy)
    return fl.stages.end_together(job, rounds, strategy.model)


LabelPrior = fl.Method(
    run=run,
    actions=fl.steps.actions() | {"count": count},
    settings=Settings,
    plan=lambda recipe, role: fl.Plan(statistics={"labels": LABELS}),
    needs="head",
)
