"""The one training loop, used by every method and task."""

import math
import random
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice

import torch

from client_app.errors import SiteError
from client_app.privacy.dp_sgd import DpSgd
from fedloom.messages import Failure
from fedloom.recipe import TrainSettings
from fedloom.seeds import derive_seed
from fedloom.tensors import Tensors
from tasks.base import Example, Task
from tasks.batching import micro_batches

Parameters = dict[str, torch.nn.Parameter]
# A term on the weights alone. It is kept apart from the examples' losses, which are private.
Penalty = Callable[[Parameters], torch.Tensor]


@dataclass(frozen=True)
class Fit:
    weights: Tensors
    moments: Tensors  # the optimiser's state, for a method that carries on from here
    steps: int
    # None after private training, since each would tell of the rows.
    tokens: int | None = None
    loss: float | None = None
    seconds: float | None = None


def draw_batches(rows: int, batch_size: int, first: int, steps: int, seed: int) -> list[list[int]]:
    """Batches `first` to `first + steps` of an endless series of shuffled passes over the rows."""
    batch_size = min(batch_size, rows)
    first_pass, offset = divmod(first * batch_size, rows)

    def passes() -> Iterator[int]:
        for number in count(first_pass):
            yield from random.Random(derive_seed(seed, number)).sample(range(rows), rows)

    stream = islice(passes(), offset, None)
    return [list(islice(stream, batch_size)) for _ in range(steps)]


def train(
    task: Task,
    weights: Tensors,
    batches: Sequence[Sequence[Example]] | DpSgd,
    settings: TrainSettings,
    *,
    trainable: Collection[str],
    seed: int,
    penalty: Penalty | None = None,
    moments: Tensors | None = None,
) -> Fit:
    """One AdamW step per batch, on the mean of its examples' losses or on DP-SGD's estimate."""
    parameters = task.load(weights, training=not isinstance(batches, DpSgd))
    started = time.perf_counter()
    for name, parameter in parameters.items():
        parameter.requires_grad_(name in trainable)
    trained = {name: parameter for name, parameter in parameters.items() if name in trainable}
    optimiser = torch.optim.AdamW(
        trained.values(), settings.learning_rate, weight_decay=settings.weight_decay, fused=True
    )
    for label, value in (moments or {}).items():
        name, _, moment = label.rpartition("/")
        optimiser.state[trained[name]][moment] = value.to(trained[name].device, copy=True)

    losses: list[float] = []
    if isinstance(batches, DpSgd):
        gradients = batches.gradients(task, trained, settings.micro_batch_tokens)
    else:
        gradients = _plain_gradients(task, batches, settings.micro_batch_tokens, losses)

    gpus = {parameter.device for parameter in parameters.values() if parameter.is_cuda}
    with torch.random.fork_rng(devices=gpus):
        torch.manual_seed(seed)  # for dropout
        for _ in gradients:
            if penalty is not None:
                penalty(trained).backward()
            norm = torch.nn.utils.clip_grad_norm_(trained.values(), settings.clip_norm)
            if not norm.isfinite():
                raise SiteError(Failure.DIVERGED)
            optimiser.step()
            optimiser.zero_grad()

    fit = Fit(
        weights={name: value.detach().to("cpu", copy=True) for name, value in parameters.items()},
        moments={
            f"{name}/{moment}": value.cpu()
            for name, parameter in trained.items()
            for moment, value in optimiser.state[parameter].items()
        },
        steps=batches.release.steps if isinstance(batches, DpSgd) else len(batches),
    )
    if isinstance(batches, DpSgd):
        return fit
    return replace(
        fit,
        tokens=sum(example.length for batch in batches for example in batch),
        loss=sum(losses) / len(batches),
        seconds=time.perf_counter() - started,
    )


@torch.no_grad()
def measure_losses(
    task: Task, weights: Tensors, examples: Sequence[Example], micro_batch_tokens: int
) -> list[float]:
    task.load(weights, training=False)
    losses: dict[int, float] = {}
    for part in micro_batches([example.length for example in examples], micro_batch_tokens):
        losses.update(zip(part, task.losses([examples[i] for i in part]).tolist(), strict=True))
    if not all(map(math.isfinite, losses.values())):
        raise SiteError(Failure.DIVERGED)
    return [losses[index] for index in range(len(examples))]


def _plain_gradients(
    task: Task, batches: Sequence[Sequence[Example]], micro_batch_tokens: int, losses: list[float]
) -> Iterator[None]:
    """Sets the parameters' gradients once per batch, and adds the batch's loss to `losses`."""
    for batch in batches:
        loss = 0.0
        for part in micro_batches([example.length for example in batch], micro_batch_tokens):
            share = task.losses([batch[index] for index in part]).sum() / len(batch)
            share.backward()
            loss += share.item()
        if not math.isfinite(loss):
            raise SiteError(Failure.DIVERGED)
        losses.append(loss)
        yield
