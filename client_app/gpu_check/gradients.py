"""Some rows' losses and gradients, by stock PEFT one by one and by a site's own code together."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from client_app.gpu_check.models import padded, trained
from client_app.privacy.row_gradients import add_clipped, clip, of_linear, row_gradients
from tasks.causal import packing
from tasks.causal.loss import Prompted, response_losses
from tasks.models.out_of_memory import in_passes, release_memory


@dataclass(frozen=True)
class Step:
    losses: Tensor
    plain: Tensor  # the sum of the rows' gradients
    private: Tensor  # the same with each clipped, before any noise
    clip_norm: float


def stock_step(model: Any, rows: Sequence[Prompted], clip_norm: float | None = None) -> Step:
    """By default it clips half of the rows."""
    losses, gradients = [], []
    for row in rows:
        batch = {name: values.to(model.device) for name, values in padded([row]).items()}
        with torch.autocast(model.device.type, torch.bfloat16, model.dtype == torch.bfloat16):
            loss = model(**batch, use_cache=False).loss
        losses.append(loss.detach())
        gradients.append(_gradient(model, loss))
    by_row = torch.stack(gradients)
    norms = by_row.norm(dim=1)
    clip_norm = clip_norm or norms.median().item()
    private = (clip_norm / norms).clamp(max=1) @ by_row
    return Step(torch.stack(losses), by_row.sum(dim=0), private, clip_norm)


def site_step(model: Any, rows: Sequence[Prompted], clip_norm: float) -> Step:
    losses, own = _packed_losses(model, rows), trained(model)
    plain = _gradient(model, losses.sum())
    factors = [m for m in model.modules() if isinstance(m, nn.Linear) and m.weight.requires_grad]
    samplers = dict.fromkeys(factors, of_linear)
    by_row = row_gradients(lambda: response_losses(model, rows), len(rows), own, samplers)
    total = {name: torch.zeros_like(parameter) for name, parameter in own.items()}
    add_clipped(total, clip(by_row, clip_norm))
    return Step(losses.detach(), plain, torch.cat([*map(torch.flatten, total.values())]), clip_norm)


def without_room(model: Any, rows: Sequence[Prompted]) -> tuple[Tensor, int]:
    """The plain gradient where the rows do not fit together, and the passes that it took."""

    def gradient(part: Sequence[int]) -> Tensor:
        return _gradient(model, _packed_losses(model, [rows[index] for index in part]).sum()).cpu()

    everything = range(len(rows))
    with _too_little_memory(model, lambda: gradient(everything)):
        found = [one for _, one in in_passes([everything], gradient)]
    return torch.stack(found).sum(dim=0).to(model.device), len(found)


@contextmanager
def _too_little_memory(model: Any, work: Callable[[], object]) -> Iterator[None]:
    if (device := model.device).type == "cpu":  # where the system would end the process instead
        sizes = iter([2**60])
        with model.register_forward_hook(lambda *_: torch.empty(next(sizes, 0)).grad):
            yield
        return
    release_memory()
    torch.cuda.reset_peak_memory_stats(device)
    reserved, before = torch.cuda.memory_reserved(device), torch.cuda.memory_allocated(device)
    work()
    limit = max(reserved, before + 0.7 * (torch.cuda.max_memory_allocated(device) - before))
    release_memory()
    share = torch.cuda.get_per_process_memory_fraction(device)
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info(device)[1], device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(share, device)


def _packed_losses(model: Any, rows: Sequence[Prompted]) -> Tensor:
    return response_losses(model, rows, packing.is_allowed(model))


def _gradient(model: Any, loss: Tensor) -> Tensor:
    parts = torch.autograd.grad(loss, list(trained(model).values()))
    return torch.cat([part.flatten() for part in parts])
