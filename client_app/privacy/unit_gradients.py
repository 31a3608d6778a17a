"""The sum of a batch's gradients, each unit's clipped by itself."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from client_app.gate.errors import SiteError
from client_app.privacy.row_gradients import (
    Clipped,
    Sampler,
    add_clipped,
    clip,
    of_linear,
    row_gradients,
)
from client_app.privacy.units import Unit, or_none
from client_app.training.gradients import loss_gradient
from client_app.training.memory import pass_tokens
from fedloom.messages import Failure
from fedloom.tensors import Tensors
from tasks.base import Example, Task
from tasks.models.batching import micro_batches
from tasks.models.out_of_memory import in_passes


class UnitGradients:
    """A unit's gradient is that of its rows' mean loss.

    Units of one row share length-sorted micro-batches, and gradient samplers tell their
    gradients apart. A unit of several rows fills micro-batches of its own, and needs none.
    """

    def __init__(self, task: Task, trained: Tensors, micro_batch_tokens: int | None) -> None:
        self._trained = trained
        self._task = task
        self._samplers = _samplers_for(task.network, trained)
        # With dropout, the mask that a row gets would depend on the rows before it. Evaluation
        # mode also makes a frozen batch normalisation use its stored statistics.
        if task.network.training:
            task.network.eval()
        self._micro_batch_tokens = pass_tokens(task, micro_batch_tokens)

    def clipped_sum(
        self, units: Sequence[Unit], clip_norm: float, share_passes: bool = True
    ) -> Tensors:
        """A gradient that is not finite counts as zero, since an error would tell of the unit.

        A pass that runs out of memory has added nothing yet, so each unit still counts once.
        """
        total = {
            name: p.new_zeros(p.shape, dtype=torch.float32) for name, p in self._trained.items()
        }
        rows = [unit[0] for unit in units if len(unit) == 1 and share_passes]
        alone = [unit for unit in units if len(unit) > 1 or not share_passes]

        def together(part: Sequence[int]) -> Clipped | None:
            return clip(or_none(self.of_rows, [rows[index] for index in part]), clip_norm)

        parts = micro_batches([row.length for row in rows], self._micro_batch_tokens)
        for part, clipped in in_passes(parts, together):
            if clipped is None:
                # Padding may be the cause, and how a row is padded depends on other units.
                alone += [[rows[index]] for index in part]
            add_clipped(total, clipped)
        for unit in alone:
            if gradient := or_none(self.of_unit, unit):
                add_clipped(total, clip({name: g[None] for name, g in gradient.items()}, clip_norm))
        return total

    def of_rows(self, rows: Sequence[Example]) -> Tensors:
        """Each row's gradient, stacked along a new first dimension."""
        losses = partial(self._task.losses, rows)
        return row_gradients(losses, len(rows), self._trained, self._samplers)

    def of_unit(self, unit: Unit) -> Tensors:
        tokens, trained = self._micro_batch_tokens, self._trained
        found = loss_gradient(
            self._task, trained, unit, divisor=len(unit), micro_batch_tokens=tokens
        ).gradient
        return {n: found[n] if n in found else torch.zeros_like(p) for n, p in trained.items()}


def _samplers_for(network: nn.Module, trained: Tensors) -> dict[nn.Module, Sampler]:
    """For each layer with a trained parameter."""
    wanted = set(trained.values())
    return {
        layer: _sampler_for(name, layer)
        for name, layer in network.named_modules()
        if not wanted.isdisjoint(layer.parameters(recurse=False))
    }


def _sampler_for(name: str, layer: nn.Module) -> Sampler:
    has_state = bool(list(layer.buffers()))
    if type(layer) is nn.Linear and not has_state:
        return of_linear
    from opacus import GradSampleModule  # takes a second, so only when needed

    if type(layer) not in GradSampleModule.GRAD_SAMPLERS or has_state:
        raise SiteError(
            Failure.SELF_TEST,
            f"Private training cannot tune {name or 'a bare parameter'}: Opacus has no "
            f"per-example gradient for this {type(layer).__name__} layer.",
        )
    found: Sampler = GradSampleModule.GRAD_SAMPLERS[type(layer)]
    return found
