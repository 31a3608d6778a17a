"""Studies that stopped inside a cell, with cells of the same replicate done and not yet begun."""

import json
from pathlib import Path
from unittest import mock

import tomli_w
from bench import archive, printed, rewinding, saved_recipe
from fedloom_cli.study.worker import DirectCourier
from jobs import PRIVATE

from tests.support import labelled, tiny
from tests.support.studies import run_study

# A study compares hashes of its starting weights. With layers of 4 and 16 inputs, those are drawn
# between powers of two, which no processor rounds.
TASK = """\
import torch
from torch import nn

from tasks.classification.classifier import Classifier


class Plane(Classifier):
    inputs = ("x", "y")

    def build(self, classes):
        return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, classes))

    def prepare(self, row):
        x, y = float(row["x"]), float(row["y"])
        return torch.tensor([x, y, x + y, x - y])
"""


@archive
def plain_study():
    train = {"steps": 4, "batch_size": 8, "optimiser": "sgd", "learning_rate": 0.1}
    skewed = {"kind": "dirichlet", "sites": 3, "alpha": 1.0}
    partitions = {"even": {"kind": "iid", "sites": 3}, "skewed": skewed}
    return study({"method": {"rounds": 2}, "train": train}, replicates=2, partitions=partitions)


@archive
def private_study():
    tables = {key: PRIVATE[key] for key in ("method", "train", "privacy")}
    return study(tables, replicates=1, partitions={"even": {"kind": "iid", "sites": 2}})


def study(tables, **content):
    Path("plane.py").write_text(TASK)
    points = labelled.points(sites=3, count=80)
    grouped = [row | {"group": f"patient-{number // 2}"} for number, row in enumerate(points)]
    tiny.save_rows(Path("rows.jsonl"), grouped)
    data = {"path": "rows.jsonl", "test_share": 0.25}
    saved_recipe("recipe", task={"kind": "plane:Plane", "model": "none"}, data=data, **tables)
    content |= {"recipe": "recipe.toml", "methods": ["local", "fedavg", "fedprox"]}
    Path("study.toml").write_text(tomli_w.dumps(content))

    exchange, seen = DirectCourier.exchange, []
    last_fedavg = content["replicates"] * len(content["partitions"])

    def watching(courier, requests, *others, **named):
        asked = next(iter(requests.values())).instructions
        if (asked.recipe.method.name, asked.stage, asked.round) == ("fedavg", "train", 2):
            seen.append(asked)
            if len(seen) == last_fedavg:
                mark()
        return exchange(courier, requests, *others, **named)

    with rewinding("study") as mark, mock.patch.object(DirectCourier, "exchange", watching):
        assert run_study("study.toml", "study")[0] == 0
        twin = tables_of_study()
    return {"stopped": tables_of_study(), "twin": twin}


def tables_of_study():
    return {
        "results": Path("study/results.csv").read_text(),
        "summary": json.loads(Path("study/summary.json").read_text()),
        "verdict": json.loads(printed("verdict", "study", "--json")),
    }
