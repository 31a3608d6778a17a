"""Two processes against one. On the CPU both are real, and talk as they do on GPUs."""

import signal
import time
from functools import partial

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from client_app.gate.errors import SiteError
from client_app.gate.gate import Gate
from client_app.gate.site_file import load_site_file
from client_app.local.cache import CACHE
from client_app.privacy import dp_sgd
from client_app.training import data_parallel
from client_app.training.data_parallel import ParallelWorkers, deal_evenly
from client_app.training.loop import StepRule
from fedloom.messages import Failure, Instructions, Request, wire
from tasks.base import Placement
from tasks.models.hub import find_model
from tasks.registry import build_task
from tests.support.hardware import SGD, distance, plain_steps, private_steps, update
from tests.support.privacy import PRIVATE, flat, ledger_of

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
PAIRS = [("cpu", "cpu"), pytest.param(("cuda:0", "cuda:1"), marks=[pytest.mark.gpu, two_gpus])]


@pytest.fixture(scope="module", params=PAIRS, ids="+".join)
def pair(request, recipe):
    settings = recipe(*SGD, "lora.rank=16")
    placement = Placement(request.param[0], other_devices=request.param[1:])
    workers = ParallelWorkers(settings, placement)
    yield build_task(settings, placement), settings, workers
    workers.stop()


def test_two_processes_equal_one(pair):
    """All in one test, since a helper takes ten seconds to start."""
    task, settings, workers = pair
    look_ahead = StepRule(look_ahead=lambda gradient: {n: 0.01 * g for n, g in gradient.items()})
    for steps, options in [
        (plain_steps, {}),
        (plain_steps, {"rule": look_ahead}),
        (private_steps, {}),
        (partial(private_steps, share_passes=False), {}),
    ]:
        alone = update(task, settings, steps, **options)
        assert distance(update(task, settings, steps, workers=workers, **options), alone) < 1e-4

    with pytest.MonkeyPatch.context() as patch:
        samples, seen, losses = [], [], task.losses
        patch.setattr(dp_sgd, "poisson_sample", lambda units, rate: samples.append(rate) or units)
        patch.setattr(task, "losses", lambda rows: seen.extend(rows) or losses(rows))
        update(task, settings, partial(private_steps, rate=0.5), workers=workers)
    assert samples == [0.5, 0.5]  # one for each step
    assert 8 <= len(seen) <= 16  # of the 24 rows

    noise = update(task, settings, partial(private_steps, noise=1.0, rate=0.0), workers=workers)
    assert noise.std() == pytest.approx(0.1 * 2**0.5 * 4.0 / 10, rel=0.05)  # added once a step

    assert psutil.Process(workers.helpers[0].process.pid).net_connections("inet") == []

    helper, started = workers.helpers[0].process, time.monotonic()
    with pytest.MonkeyPatch.context() as patch:  # in the middle of a step
        patch.setattr(task, "losses", lambda rows: helper.kill() or losses(rows))
        with pytest.raises(SiteError, match=r"helper on .* ended with status -9") as raised:
            update(task, settings, plain_steps, workers=workers)
    assert raised.value.failure is Failure.HELPER_LOST
    assert time.monotonic() - started < 20
    assert not workers.helpers


@pytest.mark.thorough
def test_a_silent_helper_is_given_up_and_replaced(pair, monkeypatch):
    task, settings, workers = pair
    workers.start()
    helper = workers.helpers[0].process
    with monkeypatch.context() as patch:
        patch.setattr(data_parallel, "_PATIENCE_SECONDS", 1)
        helper.send_signal(signal.SIGSTOP)
        with pytest.raises(SiteError, match="gave no answer in 1 s"):
            update(task, settings, plain_steps, workers=workers)
    assert helper.poll() is not None
    again = update(task, settings, plain_steps, workers=workers)
    assert distance(again, update(task, settings, plain_steps)) < 1e-4

    helper = workers.helpers[0]
    helper.connection.close()  # as when the leader dies
    assert helper.process.wait(60) == 0


@pytest.mark.thorough
@pytest.mark.parametrize("devices", PAIRS, ids="+".join)
def test_a_site_with_two_devices_answers_as_with_one(kits, recipe, model, devices, monkeypatch):
    start = build_task(recipe()).initial_weights(0)

    def ask(job, device, *overrides):
        kits.edit("north", device=device, precision="float32")
        site = load_site_file(kits.site("north"))
        site.state.mkdir(exist_ok=True)
        asked = Instructions(
            job=job,
            site="north",
            stage="train",
            round=1,
            action="train",
            recipe=recipe("method.name=fedavg", *SGD, *overrides).as_told_to_real_sites(),
            options={"check": False},
            model=find_model(str(model)).digests(),
        )
        content = wire.pack_request(Request(asked, start))
        return wire.unpack_reply(Gate.of_site(site).answer(content))

    one, two = ask("one", devices[0]), ask("two", list(devices))
    assert distance(flat(two.tensors) - flat(start), flat(one.tensors) - flat(start)) < 1e-4
    assert two.report.train_loss == pytest.approx(one.report.train_loss, 1e-5)

    def kill_the_helper(units, rate):
        CACHE._workers.helpers[0].process.kill()
        return units[:4]

    ledger = partial(ledger_of, kits.site("north") / "state")
    before = ledger()
    with monkeypatch.context() as patch:
        patch.setattr(dp_sgd, "poisson_sample", kill_the_helper)
        assert ask("private", list(devices), *PRIVATE).report.failure == "HELPER_LOST"
    assert ledger() == before
    assert ask("private", list(devices), *PRIVATE).report.state == "done"
    assert sum(event.steps for event in ledger() if event.sample_rate < 1) == 2
    CACHE._workers.stop()


@given(st.lists(st.integers(1, 50)), st.integers(1, 5))
def test_even_shares_hold_every_row_once(sizes, devices):
    shares = deal_evenly(range(len(sizes)), sizes, devices)
    assert sorted(row for share in shares for row in share) == list(range(len(sizes)))
    loads = [sum(sizes[row] for row in share) for share in shares]
    assert max(loads) - min(loads) <= max(sizes, default=0)
