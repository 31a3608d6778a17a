"""The checks in turn, each against stock PEFT in float32."""

import logging
from collections.abc import Callable, Iterator
from typing import Literal

import torch
from torch import Tensor

from client_app.gpu_check import speed
from client_app.gpu_check.gradients import Step, site_step, stock_step, without_room
from client_app.gpu_check.models import as_at_a_site, random_rows, stock_model
from tasks.models import out_of_memory
from tasks.models.kernels import choose_kernels

Finding = tuple[Literal["ok", "warning", "failed"], str, str]  # with the check's name, and a text

_ROWS, _BATCH, _STEPS = 8, 16, 12
_TOLERANCE = 1e-3  # in float32. A fault gives about 1
_TIMES_STOCKS_ERROR = 3  # in bfloat16, where stock PEFT is itself off by a few per cent
_PARTS = {"losses": "losses", "plain": "gradient", "private": "clipped gradients"}


def run(shape: str | None, say: Callable[[str], None]) -> list[str]:
    """Holds a site's training code against stock PEFT on the first GPU, and times both."""
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    shape = shape or ("tiny" if device == "cpu" else "1b")
    name = "the CPU, as torch sees no GPU" if device == "cpu" else torch.cuda.get_device_name(0)
    say(f"A random {shape} model on {name}, with torch {torch.__version__}.")
    logging.getLogger(out_of_memory.__name__).setLevel(logging.ERROR)  # it is meant to happen
    failed = []
    try:
        for verdict, check, text in _findings(shape, device):
            say(f"{verdict:<8}{check:<10}{text}")
            failed += [check] * (verdict == "failed")
    except torch.OutOfMemoryError:
        say(f"{'failed':<8}{'memory':<10}This GPU has no room for it. Choose a smaller --shape.")
        failed.append("memory")
    return failed


def _findings(shape: str, device: str) -> Iterator[Finding]:
    choose_kernels()
    rows = random_rows(shape, _ROWS)
    model = stock_model(shape, device, torch.float32)
    exact = stock_step(model, rows)
    as_at_a_site(model)
    yield from _compared("float32", site_step(model, rows, exact.clip_norm), exact)

    gradient, passes = without_room(model, rows)
    error = _error(gradient, exact.plain)
    text = f"With too little, a step took {passes} passes. Its gradient is off by {error:.1e}."
    yield _verdict(passes > 1 and error <= _TOLERANCE), "memory", text

    del model
    out_of_memory.release_memory()
    model = stock_model(shape, device, torch.bfloat16)
    stock = stock_step(model, rows, exact.clip_norm)
    as_at_a_site(model)
    yield from _compared("bfloat16", site_step(model, rows, exact.clip_norm), exact, stock)

    del model, exact, stock, gradient
    out_of_memory.release_memory()
    yield _speed("The stock Trainer", speed.by_trainer, shape, device)
    yield _speed("Fedloom", speed.by_site, shape, device)


def _compared(name: str, found: Step, exact: Step, stock: Step | None = None) -> Iterator[Finding]:
    for part, words in _PARTS.items():
        error, allowed = _error(getattr(found, part), getattr(exact, part)), _TOLERANCE
        text = f"The {words}: off by {error:.1e}"
        if stock:
            stocks = _error(getattr(stock, part), getattr(exact, part))
            allowed, text = (
                allowed + _TIMES_STOCKS_ERROR * stocks,
                f"{text}, stock PEFT's by {stocks:.1e}",
            )
        yield _verdict(error <= allowed), name, f"{text}."


def _speed(name: str, train: speed.Train, shape: str, device: str) -> Finding:
    rows = random_rows(shape, _BATCH * _STEPS)
    batches = [rows[start : start + _BATCH] for start in range(0, len(rows), _BATCH)]
    is_native = device != "cpu" and torch.cuda.is_bf16_supported(including_emulation=False)
    model = stock_model(shape, device, torch.bfloat16 if is_native else torch.float32)
    peak = speed.peak_operations(model.device, model.dtype)
    try:
        one = speed.measure(train, model, batches)
    except torch.OutOfMemoryError:
        return "warning", "speed", f"{name} runs out of memory with {_BATCH} rows in a pass."
    memory = f", in {one.peak_bytes / 1e9:.1f} GB" if one.peak_bytes else ""
    share = f"{one.operations / peak:.0%} of {peak / 1e12:.3g} TFLOP/s"
    return "ok", "speed", f"{name}: {one.tokens:,.0f} tokens a second, {share}{memory}."


def _error(found: Tensor, exact: Tensor) -> float:
    return float((found - exact).norm() / exact.norm())


def _verdict(is_sound: bool) -> Literal["ok", "failed"]:
    return "ok" if is_sound else "failed"
