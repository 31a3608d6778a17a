"""Times the same steps under the stock Trainer and under a site's own code."""

import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from client_app.gpu_check.models import as_at_a_site, padded, trained
from tasks.causal import packing
from tasks.causal.loss import Prompted, response_losses
from tasks.models.out_of_memory import release_memory

Batches = Sequence[Sequence[Prompted]]
Train = Callable[[Any, Batches, Callable[[], None]], None]  # calls back after each step

_WARM_UP_STEPS = 2
_RATE = 1e-4


@dataclass(frozen=True)
class Speed:
    tokens: float  # real ones, a second
    operations: float  # a second, in the linear layers and for real tokens alone
    peak_bytes: int | None


def by_trainer(model: Any, batches: Batches, on_step: Callable[[], None]) -> None:
    class Stepping(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            on_step()

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=1,  # each of its items is a whole batch
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            learning_rate=_RATE,
            bf16=model.dtype == torch.bfloat16,
            use_cpu=model.device.type == "cpu",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            remove_unused_columns=False,
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # or it would use every GPU that it sees
        trainer = Trainer(model, arguments, lambda items: padded(items[0]), batches)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(Stepping())
        trainer.train()


def by_site(model: Any, batches: Batches, on_step: Callable[[], None]) -> None:
    as_at_a_site(model)
    factors = list(trained(model).values())
    optimiser = torch.optim.AdamW(factors, _RATE, weight_decay=0, fused=True)
    for rows in batches:
        response_losses(model, rows, packing.is_allowed(model)).mean().backward()
        torch.nn.utils.clip_grad_norm_(factors, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        on_step()


def measure(train: Train, model: Any, batches: Batches) -> Speed:
    device, ends = model.device, []
    is_gpu = device.type == "cuda"
    release_memory()
    if is_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    train(model.train(), batches, lambda: ends.append(_now(device)))
    seconds = ends[-1] - ends[_WARM_UP_STEPS - 1]
    rows = [row for batch in batches[_WARM_UP_STEPS:] for row in batch]
    tokens, labels = sum(r.length for r in rows), sum(r.length - r.prompt_length for r in rows)
    peak = torch.cuda.max_memory_allocated(device) if is_gpu else None
    return Speed(tokens / seconds, _operations(model, tokens, labels) / seconds, peak)


def peak_operations(device: torch.device, dtype: torch.dtype) -> float:
    """A second, in the best of a few large matrix products."""
    size = 8192 if device.type == "cuda" else 1024
    matrix, times = torch.randn(size, size, device=device, dtype=dtype), []
    for _ in range(8):
        started = _now(device)
        torch.mm(matrix, matrix)
        times.append(_now(device) - started)
    return 2 * size**3 / min(times)


def _operations(model: Any, tokens: int, labels: int) -> int:
    """Frozen weights take two products, and trained ones three."""
    head = model.get_output_embeddings()
    layers = [m for m in model.modules() if type(m) is torch.nn.Linear and m is not head]
    each = sum(m.weight.numel() * (6 if m.weight.requires_grad else 4) for m in layers)
    return int(each * tokens + 4 * head.weight.numel() * labels)


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
