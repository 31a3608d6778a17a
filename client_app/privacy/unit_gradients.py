"""The sum of a batch's gradients, each unit's clipped by itself."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from client_app.gate.errors import SiteError
from client_app.privacy.units import Unit, or_none
from client_app.training.gradients import clear_gradients, loss_gradient
from client_app.training.memory import in_passes, pass_tokens
from fedloom.messages import Failure
from fedloom.tensors import Tensors
from tasks.base import Example, Task
from tasks.models.batching import micro_batches
from tasks.models.taps import tapping

Clipped = tuple[Tensors, torch.Tensor]  # a flat gradient in each row, and the scale for each


class UnitGradients:
    """A unit's gradient is that of its rows' mean loss.

    Units of one row share length-sorted micro-batches, and Opacus's gradient samplers tell their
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
            return _clipped(or_none(self.of_rows, [rows[index] for index in part]), clip_norm)

        parts = micro_batches([row.length for row in rows], self._micro_batch_tokens)
        for part, clipped in in_passes(parts, together):
            if clipped is None:
                # Padding may be the cause, and how a row is padded depends on other units.
                alone += [[rows[index]] for index in part]
            _add(total, clipped)
        for unit in alone:
            if gradient := or_none(self.of_unit, unit):
                _add(total, _clipped({name: g[None] for name, g in gradient.items()}, clip_norm))
        return total

    def of_rows(self, rows: Sequence[Example]) -> Tensors:
        """Each row's gradient, stacked along a new first dimension.

        The taps are our own: Opacus's `GradSampleModule` does the same with a further copy of
        every gradient, and made a step a fifth slower than a plain one.
        """
        found: dict[torch.Tensor, torch.Tensor] = {}

        def record(layer: torch.nn.Module, inputs: Any, backprops: torch.Tensor) -> None:
            if isinstance(layer, torch.nn.Linear) and len(backprops) != len(rows):
                # The model has laid its rows end to end. The self-test shows if it did otherwise.
                *inputs, backprops = (t.unflatten(0, (len(rows), -1)) for t in (*inputs, backprops))
            for parameter, value in self._samplers[layer](layer, inputs, backprops).items():
                found[parameter] = found[parameter] + value if parameter in found else value

        try:
            with tapping({layer: partial(record, layer) for layer in self._samplers}):
                self._task.losses(rows).sum().backward()  # a checkpointed layer runs again in there
        finally:
            clear_gradients(self._trained)
        return {
            name: found.pop(p) if p in found else p.new_zeros(len(rows), *p.shape)
            for name, p in self._trained.items()
        }

    def of_unit(self, unit: Unit) -> Tensors:
        tokens, trained = self._micro_batch_tokens, self._trained
        found = loss_gradient(
            self._task, trained, unit, divisor=len(unit), micro_batch_tokens=tokens
        ).gradient
        return {n: found[n] if n in found else torch.zeros_like(p) for n, p in trained.items()}


def _samplers_for(network: torch.nn.Module, trained: Tensors) -> dict[torch.nn.Module, Any]:
    """For each layer with a trained parameter, Opacus's function for its per-example gradients."""
    from opacus import GradSampleModule  # takes a second, so only when needed

    wanted, samplers = set(trained.values()), {}
    for name, layer in network.named_modules():
        if wanted.isdisjoint(layer.parameters(recurse=False)):
            continue
        if type(layer) not in GradSampleModule.GRAD_SAMPLERS or list(layer.buffers()):
            raise SiteError(
                Failure.SELF_TEST,
                f"Private training cannot tune {name or 'a bare parameter'}: Opacus has no "
                f"per-example gradient for this {type(layer).__name__} layer.",
            )
        samplers[layer] = GradSampleModule.GRAD_SAMPLERS[type(layer)]
    return samplers


def _clipped(gradients: Tensors | None, clip_norm: float) -> Clipped | None:
    """None if any of the stacked gradients is not finite."""
    if gradients is None:
        return None
    flat = {name: value.flatten(start_dim=1).float() for name, value in gradients.items()}
    norms = torch.stack([value.norm(dim=1) for value in flat.values()]).norm(dim=0)
    return (flat, clip_norm / norms.clamp(min=clip_norm)) if norms.isfinite().all() else None


def _add(total: Tensors, clipped: Clipped | None) -> None:
    if clipped is not None:
        flat, scales = clipped
        while flat:  # emptied, so that the next pass has the memory
            name, value = flat.popitem()
            total[name].view(-1).addmv_(value.T, scales)
