"""DP-SGD (Abadi et al., 2016): the batches and gradients of private training."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from client_app.privacy.randomness import deal_at_random, poisson_sample, with_noise
from client_app.privacy.unit_gradients import UnitGradients
from client_app.privacy.units import Unit
from client_app.training.data_parallel import ParallelWorkers, deal_evenly
from client_app.training.gradients import Sum
from fedloom.privacy.accounting import Release
from fedloom.tensors import Tensors
from tasks.base import Task


@dataclass(frozen=True)
class DpSgd:
    """Runs exactly the `release` that the ledger is charged with."""

    units: Sequence[Unit]
    release: Release
    clip_norm: float
    divisor: float  # public: dividing by the batch's real size would reveal it
    share_passes: bool = True

    def gradients(
        self,
        task: Task,
        trained: Tensors,
        micro_batch_tokens: int | None,
        workers: ParallelWorkers | None = None,
    ) -> Iterator[None]:
        """Sets the parameters' gradients once per step. An empty batch gives noise alone.

        With several devices too there is one sample and one draw of noise, both in this process.
        """
        work = partial(_clipped_sum, self.clip_norm, self.share_passes, micro_batch_tokens)
        deviation = self.release.noise_multiplier * self.clip_norm
        for _ in range(self.release.steps):
            batch = poisson_sample(self.units, self.release.sample_rate)
            if workers is None:
                total = work(task, trained, batch)
            else:
                total = workers.total(work, task, trained, self._shares(batch, workers.size))
            for name, parameter in trained.items():
                noisy = with_noise(total.gradient.pop(name), deviation)
                parameter.grad = noisy.div_(self.divisor).to(parameter.dtype)
            yield

    def _shares(self, batch: Sequence[Unit], devices: int) -> list[list[Unit]]:
        """Unlike GPUs round differently, and in even shares a unit's GPU depends on the others."""
        if not self.share_passes:
            return deal_at_random(batch, devices)
        return deal_evenly(batch, [sum(row.length for row in unit) for unit in batch], devices)


def _clipped_sum(
    clip_norm: float,
    share_passes: bool,
    micro_batch_tokens: int | None,
    task: Task,
    trained: Tensors,
    units: Sequence[Unit],
) -> Sum:
    gradients = UnitGradients(task, trained, micro_batch_tokens)
    return Sum(gradients.clipped_sum(units, clip_norm, share_passes))
