"""The sum of a batch's gradients, each unit's clipped by itself."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from client_app.errors import SiteError
from client_app.privacy.units import Unit, or_none
from fedloom.messages import Failure
from fedloom.tensors import Tensors
from tasks.base import Example, Task
from tasks.batching import micro_batches


class UnitGradients:
    """A unit's gradient is that of its rows' mean loss.

    Units of one row share length-sorted micro-batches, and Opacus's gradient samplers tell their
    gradients apart. A unit of several rows fills micro-batches of its own, and needs none.
    """

    def __init__(self, task: Task, trained: Tensors, micro_batch_tokens: int) -> None:
        self._trained = trained
        self._task = task
        self._micro_batch_tokens = micro_batch_tokens
        self._samplers = _samplers_for(task.network, trained)
        # With dropout, the mask that a row gets would depend on the rows before it. Evaluation
        # mode also makes a frozen batch normalisation use its stored statistics.
        if task.network.training:
            task.network.eval()

    def clipped_sum(
        self, units: Sequence[Unit], clip_norm: float, share_passes: bool = True
    ) -> Tensors:
        """A gradient that is not finite counts as zero, since an error would tell of the unit."""
        total = {
            name: p.new_zeros(p.shape, dtype=torch.float32) for name, p in self._trained.items()
        }
        rows = [unit[0] for unit in units if len(unit) == 1 and share_passes]
        alone = [unit for unit in units if len(unit) > 1 or not share_passes]
        for part in micro_batches([row.length for row in rows], self._micro_batch_tokens):
            together = [rows[index] for index in part]
            stacked = or_none(self.of_rows, together)
            if stacked is None or not _add_clipped(total, stacked, clip_norm):
                # Padding may be the cause, and how a row is padded depends on other units.
                alone += [[row] for row in together]
        for unit in alone:
            if gradient := or_none(self.of_unit, unit):
                _add_clipped(total, {name: g[None] for name, g in gradient.items()}, clip_norm)
        return total

    def of_rows(self, rows: Sequence[Example]) -> Tensors:
        """Each row's gradient, stacked along a new first dimension.

        The hooks are our own: Opacus's `GradSampleModule` does the same with a further copy of
        every gradient, and made a step a fifth slower than a plain one.
        """
        found: dict[torch.Tensor, torch.Tensor] = {}

        def on_forward(layer: torch.nn.Module, inputs: Any, output: torch.Tensor) -> None:
            if not output.requires_grad:
                return  # a frozen level's pass through the same layer
            held = [[value.detach() for value in inputs]]  # let go of as soon as they are used

            def on_backward(backprops: torch.Tensor) -> None:
                for parameter, value in self._samplers[layer](layer, held.pop(), backprops).items():
                    found[parameter] = found[parameter] + value if parameter in found else value

            output.register_hook(on_backward)

        with ExitStack() as hooks:  # none may remain, as the model serves other sites' turns too
            for layer in self._samplers:
                hooks.enter_context(layer.register_forward_hook(on_forward))
            losses = self._task.losses(rows)
        losses.sum().backward()

        gradients = {}
        for name, parameter in self._trained.items():
            parameter.grad = None
            unused = parameter not in found
            gradients[name] = (
                parameter.new_zeros(len(rows), *parameter.shape) if unused else found.pop(parameter)
            )
        return gradients

    def of_unit(self, unit: Unit) -> Tensors:
        for parameter in self._trained.values():
            parameter.grad = None  # a pass that raised may have left another unit's
        for part in micro_batches([row.length for row in unit], self._micro_batch_tokens):
            (self._task.losses([unit[index] for index in part]).sum() / len(unit)).backward()
        gradient = {}
        for name, parameter in self._trained.items():
            found, parameter.grad = parameter.grad, None
            gradient[name] = torch.zeros_like(parameter) if found is None else found
        return gradient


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
                f"Private training cannot tune {name}: Opacus has no per-example gradient for "
                f"this {type(layer).__name__} layer.",
            )
        samplers[layer] = GradSampleModule.GRAD_SAMPLERS[type(layer)]
    return samplers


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
