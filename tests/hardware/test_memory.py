"""Checkpointing, the size of a pass, and running out of memory."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from client_app.privacy.gradient_check import check_gradients
from client_app.privacy.unit_gradients import UnitGradients
from client_app.privacy.units import unit_losses
from client_app.training import memory
from client_app.training.loop import measure_losses
from client_app.training.memory import measure_capacity, pass_tokens
from fedloom.errors import JobError
from tasks.base import Placement
from tasks.models import devices, out_of_memory
from tasks.models.out_of_memory import in_passes
from tasks.registry import build_task
from tests.support import tiny
from tests.support.hardware import (
    ROWS,
    SGD,
    distance,
    plain_steps,
    private_steps,
    saved_bytes,
    update,
)
from tests.support.in_process import run_job
from tests.support.privacy import PRIVATE, ledger_of, moved_weights

ALL_STEPS = [plain_steps, private_steps, partial(private_steps, share_passes=False)]


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Of so many bytes, in which a pass takes what autograd keeps."""

    def install(size):
        monkeypatch.setattr(devices, "claim_memory", lambda device: size)
        monkeypatch.setattr(devices, "memory_use", lambda gpu, work: (0, saved_bytes(work)))

    return install


def bytes_of_longest_row(task):
    task.load(task.initial_weights(0), training=True)
    return saved_bytes(lambda: task.losses([task.longest_example()]))


def fail_beyond(rows, task, monkeypatch):
    """Late in the backward pass, when most parameters already hold a gradient."""
    monkeypatch.setattr(out_of_memory, "release_memory", lambda: None)  # takes a tenth of a second
    losses, failures = task.losses, []
    first = next(m for name, m in task.network.named_modules() if name.endswith("v_proj"))

    def fail(*_):
        failures.append(True)
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def limited(examples):
        if len(examples) <= rows:
            return losses(examples)
        if not torch.is_grad_enabled():
            fail()
        with first.register_forward_hook(lambda _, __, out: out.register_hook(fail) and None):
            return losses(examples)

    monkeypatch.setattr(task, "losses", limited)
    return failures


@pytest.mark.parametrize(
    ("architecture", "steps"),
    [("llama", plain_steps), ("llama", private_steps), ("gpt2", plain_steps)],  # gpt2 has dropout
)
def test_checkpointing_changes_no_update(recipe, device, tmp_path, architecture, steps):
    settings = recipe(*SGD, f"task.model={tiny.save_model(tmp_path, architecture)}")
    saving = build_task(settings, Placement(device, gradient_checkpointing=True))
    expected = update(build_task(settings, Placement(device)), settings, steps)
    assert distance(update(saving, settings, steps), expected) < 1e-5


def test_checkpointing_also_drops_what_the_per_example_hooks_hold(recipe, device):
    def held_at_the_end_of_the_forward_pass(task):
        trained, inputs, alive = task.load(moved_weights(task), training=False), [], []
        layer = next(m for n, m in task.network.named_modules() if n.endswith("down_proj"))
        weak = torch.multiprocessing.reductions.StorageWeakRef
        layer.register_forward_pre_hook(lambda _, x: inputs.append(weak(x[0].untyped_storage())))
        head = task.network.get_output_embeddings()
        head.register_forward_hook(lambda *_: alive.append(not inputs[0].expired()))
        UnitGradients(task, trained, None).of_rows(task.encode(ROWS[:3]))
        return alive == [True]

    saving = build_task(recipe(), Placement(device, gradient_checkpointing=True))
    assert held_at_the_end_of_the_forward_pass(build_task(recipe(), Placement(device)))
    assert not held_at_the_end_of_the_forward_pass(saving)
    check_gradients(saving, saving.initial_weights(0), saving.initial_weights(0))


@pytest.mark.parametrize("steps", ALL_STEPS[:2])
def test_running_out_of_memory_changes_no_update(recipe, device, monkeypatch, steps):
    settings = recipe(*SGD, "train.micro_batch_tokens=10000")
    task = build_task(settings, Placement(device))
    expected = update(task, settings, steps)
    failures = fail_beyond(1, task, monkeypatch)
    assert distance(update(task, settings, steps), expected) < 1e-4
    assert failures


def test_nor_does_it_change_a_loss(recipe, device, monkeypatch):
    task = build_task(recipe(), Placement(device))
    weights, rows = moved_weights(task), task.encode(ROWS)
    expected = measure_losses(task, weights, rows, 1)
    failures = fail_beyond(2, task, monkeypatch)
    assert measure_losses(task, weights, rows, 10_000) == pytest.approx(expected, 1e-4)
    by_unit = unit_losses(task, [rows[:5], rows[5:]], 10_000)
    assert torch.cat(by_unit).tolist() == pytest.approx(expected, 1e-4)
    assert failures


@pytest.mark.parametrize("steps", ALL_STEPS)
def test_a_row_that_does_not_fit_by_itself_is_never_skipped(recipe, monkeypatch, steps):
    task = build_task(recipe())
    fail_beyond(0, task, monkeypatch)
    with pytest.raises(torch.OutOfMemoryError):
        update(task, recipe(), steps)


@given(st.lists(st.integers(1, 20), max_size=5), st.integers(1, 20))
def test_halving_yields_every_row_once_and_in_order(sizes, room):
    def work(part):
        if len(part) > room:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")
        return list(part)

    parts = [range(sum(sizes[:n]), sum(sizes[: n + 1])) for n in range(len(sizes))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(out_of_memory, "release_memory", lambda: None)
        assert [row for _, rows in in_passes(parts, work) for row in rows] == [*range(sum(sizes))]


def test_a_batch_with_statistics_of_its_own_is_not_halved():
    def work(part):
        if len(part) > 1:
            raise MemoryError

    with pytest.raises(MemoryError):
        list(in_passes([[0, 1]], work, divisible=False))


def test_passes_are_sized_to_the_memory_and_never_beyond_the_recipes_limit(recipe, pretend_gpu):
    on_cpu, task = build_task(recipe()), build_task(recipe())
    measure_capacity(on_cpu)
    for is_plain, default in ((True, 768), (False, 320)):
        on_cpu.load(on_cpu.initial_weights(0), training=is_plain)
        assert (pass_tokens(on_cpu, None), pass_tokens(on_cpu, 5000)) == (default, 5000)
    pretend_gpu(7 * bytes_of_longest_row(on_cpu))  # room for five rows and a half
    measure_capacity(task)
    assert [pass_tokens(task, wish) for wish in (None, 5000, 100)] == [4 * 256, 4 * 256, 100]


@pytest.mark.parametrize(("wish", "expected"), [(None, True), (False, False)])
def test_checkpointing_starts_if_the_longest_row_needs_it(recipe, pretend_gpu, wish, expected):
    pretend_gpu(bytes_of_longest_row(build_task(recipe())))
    task = build_task(recipe(), Placement(gradient_checkpointing=wish))
    assert measure_capacity(task).holds_any_row == expected


def test_a_private_job_finds_memory_that_has_been_freed(recipe, pretend_gpu):
    task = build_task(recipe())
    pretend_gpu(1000)
    assert not measure_capacity(task, is_private=True).holds_any_row
    pretend_gpu(10**9)
    assert measure_capacity(task, is_private=True).holds_any_row


def test_without_room_for_the_longest_row_only_a_private_job_is_refused(
    recipe, pretend_gpu, tmp_path
):
    pretend_gpu(1000)
    with pytest.raises(JobError, match=r"out of memory.*task\.max_tokens"):
        run_job(recipe(*PRIVATE), tmp_path / "private")
    assert not ledger_of(tmp_path / "private" / "sites" / "site-0")
    assert update(build_task(recipe()), recipe(), plain_steps).any()


@pytest.mark.gpu
def test_a_real_gpu_that_runs_out_of_memory_recovers(recipe, monkeypatch):
    settings = recipe(*SGD, "train.micro_batch_tokens=10000")
    task = build_task(settings, Placement("cuda:0"))
    expected, losses = update(task, settings, private_steps), task.losses
    assert measure_capacity(task).tokens == memory._MOST_TOKENS

    def greedy(rows):
        torch.empty(len(rows) * devices.total_bytes("cuda:0") // 3, dtype=torch.uint8, device=0)
        return losses(rows)

    monkeypatch.setattr(task, "losses", greedy)
    assert distance(update(task, settings, private_steps), expected) < 1e-4
