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
from client_app.training.worker_link import Line, packed, unpacked
from fedloom.errors import first_line
from fedloom.messages import Failure
from fedloom.recipe import SiteRecipe
from fedloom.recipe.seeds import derive_seed
from fedloom.tensors import Tensors
from tasks.base import Placement, Task

Item = TypeVar("Item")
# From the model, its trained tensors and some rows or units. Helpers are sent it by its name.
Work = Callable[[Task, Tensors, Sequence[Any]], Sum]

_LOADING_SECONDS = 1800
_PATIENCE_SECONDS = 600  # for a helper's share of a step, beyond ten times the leader's own

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ParallelWorker:
    device: str
    process: subprocess.Popen[bytes]
    line: Line


class ParallelWorkers:
    """After any failure the helpers are ended, and the next request starts new ones."""

    def __init__(self, recipe: SiteRecipe, placement: Placement) -> None:
        self.size = len(placement.devices)
        self.helpers: list[ParallelWorker] = []
        self.holds_any_row = True  # on every helper's device
        self._recipe = recipe
        self._placement = placement
        weakref.finalize(self, _end, self.helpers)

    def assemble(self) -> None:
        if self.helpers and all(helper.process.poll() is None for helper in self.helpers):
            return
        self.dismiss()
        with self._dismissed_on_failure():
            devices = self._placement.devices
            for rank in range(1, self.size):
                own, *others = devices[rank:] + devices[:rank]
                placement = replace(self._placement, device=own, other_devices=tuple(others))
                self.helpers.append(_start(own))
                self.helpers[-1].line.send((self._recipe, placement, torch.get_num_threads()))
            self.holds_any_row = all(self._answers(_LOADING_SECONDS))
        _log.info("Training on %s.", ", ".join(devices))

    def dismiss(self) -> None:
        _end(self.helpers)

    def load(self, weights: Tensors, trainable: Sequence[str], training: bool, seed: int) -> None:
        self.assemble()
        with self._dismissed_on_failure():
            for rank, helper in enumerate(self.helpers, start=1):
                helper.line.send(("load", weights, trainable, training, derive_seed(seed, rank)))
            self._answers(_PATIENCE_SECONDS)

    def total(
        self, work: Work, task: Task, trained: Tensors, shares: Sequence[Sequence[Any]]
    ) -> Sum:
        """`work` on each device's share, the leader's first, at the leader's present weights."""
        with self._dismissed_on_failure():
            weights = packed(trained, like=trained)
            for helper, share in zip(self.helpers, shares[1:], strict=True):
                helper.line.send(("work", work, share, weights))
        started = time.monotonic()
        with self._dismissed_on_failure(by_a_helper=False):
            own = work(task, trained, shares[0])
        with self._dismissed_on_failure():
            answers = self._answers(_PATIENCE_SECONDS + 10 * (time.monotonic() - started))
            for helper in self.helpers:
                helper.line.send("your gradient")
            theirs = self._answers(_PATIENCE_SECONDS)
            summed = unpacked(sum(theirs, packed(own.gradient, like=trained)), like=trained)
        reached = set(own.gradient).union(*(names for names, _ in answers))
        return Sum(
            {name: value for name, value in summed.items() if name in reached},
            own.loss + sum(loss for _, loss in answers),
        )

    def _answers(self, seconds: float) -> list[Any]:
        answers = []
        for helper in self.helpers:
            try:
                failure, answer = helper.line.receive(seconds)
            except TimeoutError:
                silence = f"the helper on {helper.device} gave no answer in {seconds:.0f} s"
                raise SiteError(Failure.HELPER_LOST, silence) from None
            if failure is not None:
                raise SiteError(failure, f"on {helper.device}: {answer}")
            answers.append(answer)
        return answers

    @contextmanager
    def _dismissed_on_failure(self, by_a_helper: bool = True) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            is_broken = by_a_helper and isinstance(error, EOFError | OSError)
            cause = _death_among(self.helpers) if is_broken else None
            self.dismiss()
            if is_broken:
                raise SiteError(Failure.HELPER_LOST, cause or first_line(error)) from error
            raise


def deal_evenly(items: Sequence[Item], sizes: Sequence[int], hands: int) -> list[list[Item]]:
    """The largest first, each to the hand that holds least."""
    shares: list[list[Item]] = [[] for _ in range(hands)]
    held = [0] * hands
    for index in sorted(range(len(items)), key=lambda i: -sizes[i]):
        hand = held.index(min(held))
        shares[hand].append(items[index])
        held[hand] += sizes[index]
    return shares


def _start(device: str) -> ParallelWorker:
    """It ends by itself when its line closes, so it cannot outlive this process for long."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "client_app.training.parallel_worker",
                str(theirs.fileno()),
            ],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
    return ParallelWorker(device, process, Line(ours))


def _death_among(helpers: Sequence[ParallelWorker]) -> str | None:
    for helper in helpers:
        try:
            status = helper.process.wait(1)  # its sockets close a moment before it has a status
        except subprocess.TimeoutExpired:
            continue
        return f"the helper on {helper.device} ended with status {status}"
    return None


def _end(helpers: list[ParallelWorker]) -> None:
    while helpers:
        helper = helpers.pop()
        helper.process.kill()
        helper.process.wait()
        helper.line.close()
