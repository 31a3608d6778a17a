"""DP-SGD (Abadi et al., 2016): the batches and gradients of private training."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from client_app.privacy.randomness import poisson_sample, with_noise
from client_app.privacy.unit_gradients import UnitGradients
from client_app.privacy.units import Unit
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

    def gradients(self, task: Task, trained: Tensors, micro_batch_tokens: int) -> Iterator[None]:
        """Sets the parameters' gradients once per step. An empty batch gives noise alone."""
        gradients = UnitGradients(task, trained, micro_batch_tokens)
        deviation = self.release.noise_multiplier * self.clip_norm
        for _ in range(self.release.steps):
            batch = poisson_sample(self.units, self.release.sample_rate)
            total = gradients.clipped_sum(batch, self.clip_norm, self.share_passes)
            for name, parameter in trained.items():
                noisy = with_noise(total.pop(name), deviation)
                parameter.grad = noisy.div_(self.divisor).to(parameter.dtype)
            yield
