"""The sum of a batch's gradients, each unit's clipped by itself."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fedloom.errors import InputError
from fedloom.tensors import Tensors
from tasks.base import Example, Task
from tasks.batching import micro_batches

Unit = Sequence[Example]  # all rows of one patient, or a single row
Parameters = dict[str, torch.nn.Parameter]


class UnitGradients:
    """A unit's gradient is that of its rows' mean loss.

    Units of one row share length-sorted micro-batches, and Opacus's hooks tell their gradients
    apart. A unit of several rows fills micro-batches of its own, and needs no hooks.
    """

    def __init__(self, task: Task, trained: Parameters, micro_batch_tokens: int) -> None:
        self.trained = trained
        self._task = task
        self._micro_batch_tokens = micro_batch_tokens
        # With dropout, the mask that a row gets would depend on the rows before it. Evaluation
        # mode also makes a frozen batch normalisation use its stored statistics.
        task.network.eval()
        self._layers = _layers_of(task.network, trained)

    def clipped_sum(self, units: Sequence[Unit], clip_norm: float) -> Tensors:
        """A gradient that is not finite counts as zero, since an error would tell of the unit."""
        total = {name: torch.zeros_like(p, dtype=torch.float32) for name, p in self.trained.items()}
        rows = [unit[0] for unit in units if len(unit) == 1]
        alone = [unit for unit in units if len(unit) > 1]
        with self.hooked():
            for part in micro_batches([row.length for row in rows], self._micro_batch_tokens):
                together = [rows[index] for index in part]
                if not _add_clipped(total, self.of_rows(together), clip_norm):
                    # Padding may be the cause, and how a row is padded depends on other units.
                    alone += [[row] for row in together]
        for unit in alone:
            gradient = {name: value[None] for name, value in self.of_unit(unit).items()}
            _add_clipped(total, gradient, clip_norm)
        return total

    def of_rows(self, rows: Sequence[Example]) -> Tensors:
        """Each row's gradient, stacked along a new first dimension. Needs `hooked`."""
        self._task.losses(rows).sum().backward()
        gradients = {}
        for name, parameter in self.trained.items():
            marked: Any = parameter
            gradients[name] = marked.grad_sample
            if marked.grad_sample is None:  # the loss does not depend on it
                gradients[name] = parameter.new_zeros(len(rows), *parameter.shape)
            marked.grad = marked.grad_sample = None
        return gradients

    def of_unit(self, unit: Unit) -> Tensors:
        for part in micro_batches([row.length for row in unit], self._micro_batch_tokens):
            (self._task.losses([unit[index] for index in part]).sum() / len(unit)).backward()
        gradient = {}
        for name, parameter in self.trained.items():
            found, parameter.grad = parameter.grad, None
            gradient[name] = torch.zeros_like(parameter) if found is None else found
        return gradient

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Leaves no hook behind, as the model is shared with other sites' turns."""
        from opacus.grad_sample import GradSampleHooks  # takes a second, so only when needed

        hooks = GradSampleHooks(self._layers.train(), loss_reduction="sum")
        try:
            with warnings.catch_warnings():
                # The first adapted layer's input needs no gradient, which torch remarks on.
                warnings.filterwarnings("ignore", "Full backward hook is firing")
                yield
        finally:
            hooks.cleanup()
            for layer in self._layers.eval():  # left over if a pass was cut short
                vars(layer).pop("activations", None)
                vars(layer).pop("max_batch_len", None)


def _layers_of(network: torch.nn.Module, trained: Parameters) -> torch.nn.ModuleList:
    from opacus.grad_sample import GradSampleHooks

    wanted = set(trained.values())
    layers = torch.nn.ModuleList()
    for name, layer in network.named_modules():
        if wanted.isdisjoint(layer.parameters(recurse=False)):
            continue
        if type(layer) not in GradSampleHooks.GRAD_SAMPLERS or list(layer.buffers()):
            raise InputError(
                f"Private training cannot tune {name}: Opacus has no per-example gradient for "
                f"this {type(layer).__name__} layer."
            )
        layers.append(layer)
    return layers


def _add_clipped(total: Tensors, gradients: Tensors, clip_norm: float) -> bool:
    """Adds every stacked gradient, or none if one is not finite."""
    flat = {name: value.flatten(start_dim=1).float() for name, value in gradients.items()}
    norms = torch.stack([value.norm(dim=1) for value in flat.values()]).norm(dim=0)
    if not norms.isfinite().all():
        return False
    scales = clip_norm / norms.clamp(min=clip_norm)
    for name, value in flat.items():
        total[name].view(-1).addmv_(value.T, scales)
    return True
