"""Several GPUs at one site: a helper process with a copy of the model for each further device.

The site's own process leads. It alone draws the batch, adds the noise and holds the optimiser;
a helper only works out the gradient of the rows that it is dealt. So the method, the ledger and
the result are those of one process.
"""

import logging
import os
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from client_app.gate.errors import SiteError
from client_app.training.gradients import Sum
from client_app.training.parallel_worker import Connection, packed, unpacked
from fedloom.errors import first_line
from fedloom.messages import Failure
from fedloom.recipe import SiteRecipe
from fedloom.recipe.seeds import derive_seed
from fedloom.tensors import Tensors
from tasks.base import Placement, Task
from tasks.models.batching import even_shares

Item = TypeVar("Item")
# From the model, its trained tensors and some rows or units. Helpers are sent it by its name.
Work = Callable[[Task, Tensors, Sequence[Any]], Sum]

_LOADING_SECONDS = 1800
_SEND_SECONDS = 120  # much is sent only to a helper that is waiting for it
_PATIENCE_SECONDS = 600  # for a helper's share of a step, beyond ten times the leader's own

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Helper:
    device: str
    process: subprocess.Popen[bytes]
    connection: Connection


class ParallelWorkers:
    """After any failure the helpers are ended, and the next request starts new ones."""

    def __init__(self, recipe: SiteRecipe, placement: Placement) -> None:
        self.size = len(placement.devices)
        self.helpers: list[Helper] = []
        self.holds_any_row = True  # on every helper's device
        self._recipe = recipe
        self._placement = placement
        weakref.finalize(self, _end, self.helpers)

    def start(self) -> None:
        if self.helpers and all(helper.process.poll() is None for helper in self.helpers):
            return
        self.stop()
        with self._stopped_on_failure():
            devices = self._placement.devices
            for rank in range(1, self.size):
                own, *others = devices[rank:] + devices[:rank]
                placement = replace(self._placement, device=own, other_devices=tuple(others))
                self.helpers.append(_start(own))
                self.helpers[-1].connection.send((self._recipe, placement, torch.get_num_threads()))
            self.holds_any_row = all(self._answers(_LOADING_SECONDS))
        _log.info("Training on %s.", ", ".join(devices))

    def stop(self) -> None:
        _end(self.helpers)

    def load(self, weights: Tensors, trainable: Sequence[str], training: bool, seed: int) -> None:
        self.start()
        with self._stopped_on_failure():
            for rank, helper in enumerate(self.helpers, start=1):
                helper.connection.send(
                    ("load", weights, trainable, training, derive_seed(seed, rank))
                )
            self._answers(_PATIENCE_SECONDS)

    def total(
        self, work: Work, task: Task, trained: Tensors, shares: Sequence[Sequence[Any]]
    ) -> Sum:
        """`work` on each device's share, the leader's first, at the leader's present weights."""
        with self._stopped_on_failure():
            weights = packed(trained, like=trained)
            for helper, share in zip(self.helpers, shares[1:], strict=True):
                helper.connection.send(("work", work, share, weights))
        started = time.monotonic()
        with self._stopped_on_failure(by_a_helper=False):
            own = work(task, trained, shares[0])
        with self._stopped_on_failure():
            answers = self._answers(_PATIENCE_SECONDS + 10 * (time.monotonic() - started))
            names, losses, gradients = zip(*answers, strict=True)
            summed = unpacked(sum(gradients, packed(own.gradient, like=trained)), like=trained)
        reached = set(own.gradient).union(*names)
        return Sum({n: g for n, g in summed.items() if n in reached}, own.loss + sum(losses))

    def _answers(self, seconds: float) -> list[Any]:
        answers = []
        for helper in self.helpers:
            try:
                failure, answer = helper.connection.receive(seconds)
            except TimeoutError:
                silence = f"the helper on {helper.device} gave no answer in {seconds:.0f} s"
                raise SiteError(Failure.HELPER_LOST, silence) from None
            if failure is not None:
                raise SiteError(failure, f"on {helper.device}: {answer}")
            answers.append(answer)
        return answers

    @contextmanager
    def _stopped_on_failure(self, by_a_helper: bool = True) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            is_broken = by_a_helper and isinstance(error, EOFError | OSError)
            cause = _death_among(self.helpers) if is_broken else None
            self.stop()
            if is_broken:
                raise SiteError(Failure.HELPER_LOST, cause or first_line(error)) from error
            raise


def deal_evenly(items: Sequence[Item], sizes: Sequence[int], devices: int) -> list[list[Item]]:
    return [[items[index] for index in share] for share in even_shares(sizes, devices)]


def _start(device: str) -> Helper:
    """It ends by itself when its connection closes, so it cannot outlive this process for long."""
    ours, theirs = socket.socketpair()
    module = "client_app.training.parallel_worker"
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
    return Helper(device, process, Connection(ours, _SEND_SECONDS))


def _death_among(helpers: Sequence[Helper]) -> str | None:
    for helper in helpers:
        try:
            status = helper.process.wait(1)  # its sockets close a moment before it has a status
        except subprocess.TimeoutExpired:
            continue
        return f"the helper on {helper.device} ended with status {status}"
    return None


def _end(helpers: list[Helper]) -> None:
    while helpers:
        helper = helpers.pop()
        helper.process.kill()
        helper.process.wait()
        helper.connection.close()
