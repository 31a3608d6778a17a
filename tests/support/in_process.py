"""Runs whole jobs without Ray: the real ServerApp code and ClientApp over a grid in memory."""

import json
import random
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import safetensors.torch
from flwr.app import Context, RecordDict
from pyarrow import parquet

from client_app.app import app as client_app
from fedloom.messages.wire import unpack_request
from server_app.federation.simulated import open_simulation

SIMULATED_NODE = {"partition-id": 0, "num-partitions": 1}


class Crash(BaseException):
    """Stands for the process dying: nothing in the product may catch it."""


def serve(message, node_config=SIMULATED_NODE):
    return client_app(message, Context(1, 1, node_config, RecordDict(), {}))


class MemoryGrid:
    """`intercept(asked, message)` replaces the ClientApp, and returns None for no reply."""

    def __init__(self, nodes=2, intercept=None, shuffle=None):
        self.requests = []
        self.replies = {}
        self._nodes = list(range(10, 10 + nodes))
        self._intercept = intercept or (lambda asked, message: serve(message))
        self._shuffle = None if shuffle is None else random.Random(shuffle)
        self._queue = []

    def get_node_ids(self):
        return self._nodes

    def push_messages(self, messages):
        [message] = messages
        self.requests.append(unpack_request(message.content))
        message.metadata.__dict__["_message_id"] = str(len(self.requests))
        self._queue.append((self.requests[-1].instructions, message))
        return [message.metadata.message_id]

    def pull_messages(self, message_ids):
        if self._shuffle:
            self._shuffle.shuffle(self._queue)
        # All at once unless shuffling, so that a slow machine cannot make a site late.
        due = 1 if self._shuffle else len(self._queue)
        served, self._queue = self._queue[:due], self._queue[due:]
        for asked, message in served:
            if (reply := self._intercept(asked, message)) is not None:
                self.replies[message.metadata.message_id] = reply
        return [self.replies.pop(number) for number in message_ids if number in self.replies]


@dataclass
class Outputs:
    path: Path
    events: list = None

    @property
    def summary(self):
        return json.loads((self.path / "summary.json").read_text())

    @property
    def records(self):
        return [json.loads(line) for line in (self.path / "metrics.jsonl").read_text().splitlines()]

    def adapter(self, folder="adapter"):
        return safetensors.torch.load_file(self.path / folder / "adapter_model.safetensors")

    def predictor(self, site=None):
        folder = self.path / ("model" if (self.path / "model").exists() else "adapter")
        [path] = (folder / (site or "")).glob("*.safetensors")
        return safetensors.torch.load_file(path)

    def rows(self, source, site, split):
        """Those of `source` that went to a site's split."""
        places = parquet.read_table(self.path / "partition.parquet").to_pylist()
        return [source[p["row"]] for p in places if (p["site"], p["split"]) == (site, split)]

    def states(self, site):
        return [r["state"] for r in self.records if r["stage"] == "train" and r["site"] == site]

    def outcome(self):
        """All that must be the same when a job is repeated: all weights, texts and records."""
        patterns = ("*adapter/**/*.safetensors", "*model/**/*.safetensors", "synthetic.jsonl")
        files = [file for pattern in patterns for file in self.path.glob(pattern)]
        assert files
        adapters = {str(file.relative_to(self.path)): file.read_bytes() for file in files}
        return adapters, [record | {"train_seconds": None} for record in self.records]


def run_job(recipe, out, grid=None, resume=False, report=False):
    """The report is left out unless asked for: plotting takes longer than a tiny job."""
    events = []
    with (
        nullcontext() if report else mock.patch("server_app.rounds.lifecycle.write_report"),
        open_simulation(recipe, out, resume, events.append) as simulation,
    ):
        simulation.run(grid or MemoryGrid())
    return Outputs(out, events)
