"""LDES with repeated updates, and its pauses under noise. The paper's rule is in test_patience."""

import random

import pytest
import torch
from torch.testing import assert_close

from client_app.methods.repeating import Pace
from fedloom.errors import InputError
from fedloom.messages import wire
from fedloom.methods.patience import NOISE_MARGIN, Patience
from fedloom.recipe import MethodSettings
from fedloom.tensors.lora import moved_alike
from tests.support import labelled, tiny
from tests.support.in_process import MemoryGrid, run_job, serve


def test_a_site_pauses_on_a_small_gain_and_resumes_on_a_rise_or_once_the_gains_add_up():
    pace, method, paused = Pace(), MethodSettings(plateau=0.1), []
    for loss in [10, 8, 7.9, 7.5, 7.1, 7.0, 7.05, 7.06]:
        paused.append((pace := pace.after(loss, method)).is_paused(method))
    assert paused == [False, False, True, True, False, True, False, True]


def test_a_repeated_update_is_the_same_product_in_another_basis():
    before, other = tiny.random_adapter(0), tiny.random_adapter(1)
    after = before | {name: b for name, b in other.items() if "lora_B" in name}
    turn = torch.tensor([[0.6, 1.6], [-0.8, 1.2]])
    now = {n: turn @ t if "lora_A" in n else 2 * t for n, t in before.items()}
    moved = tiny.products(moved_alike(now, before, after))
    now, before, after = map(tiny.products, (now, before, after))
    assert_close(moved, {n: now[n] + after[n] - before[n] for n in now}, atol=1e-4, rtol=0)


def test_a_paused_site_takes_no_step_and_sends_its_last_update_again(recipes, tmp_path):
    changes = []

    def record(asked, message):
        reply, sent = serve(message), wire.unpack_request(message.content).tensors
        if (asked.site, asked.action) == ("site-0", "train"):
            answer = wire.unpack_reply(reply.content)
            change = {name: tensor - sent[name] for name, tensor in answer.tensors.items()}
            changes.append((answer.report.state, answer.report.steps, change))
        return reply

    recipe = recipes.on_points(labelled.points(), "method={name='ldes', rounds=4, plateau=0.9}")
    job = run_job(recipe, tmp_path, MemoryGrid(intercept=record))
    assert [one[:2] for one in changes] == [("done", 2)] * 2 + [("paused", None)] * 2
    assert_close([changes[2][2], changes[3][2]], [changes[1][2]] * 2)
    assert job.summary["cost"]["steps_saved"] == 2 * 2 * 2


def test_the_job_ends_with_the_model_of_its_lowest_mean_loss(recipes, tmp_path):
    recipe = recipes.on_points(
        labelled.points(), "method={name='ldes', rounds=99, plateau=0.5}", "train.learning_rate=1"
    )
    job = run_job(recipe, tmp_path / "whole")
    checks = [r for r in job.records if "validation_loss" in r]
    best = min(
        {r["round"] for r in checks},
        key=lambda n: sum(r["validation_loss"] for r in checks if r["round"] == n),
    )
    assert job.summary["rounds"] == best + 1 < 99
    shorter = recipe.method.model_copy(update={"rounds": best - 1})
    cut = run_job(recipe.model_copy(update={"method": shorter}), tmp_path / "cut")
    assert_close(job.predictor(), cut.predictor())


def test_noise_alone_seldom_pauses_a_site_and_a_true_rise_does():
    def pauses(losses, doubt):
        patience = Patience()
        return [(patience := patience.after(x, n, doubt)).exhausted for n, x in enumerate(losses)]

    chooser = random.Random(0)
    flat = [[chooser.gauss(0, 1) for _ in range(20)] for _ in range(200)]
    assert sum(sum(pauses(losses, 0)) for losses in flat) > 3000
    assert sum(sum(pauses(losses, NOISE_MARGIN)) for losses in flat) < 20
    assert pauses([0, 1, 9], NOISE_MARGIN) == [False, False, True]


def test_a_private_job_whose_checks_are_all_noise_trains_to_its_cap(recipes, tmp_path):
    private = ("privacy={epsilon=2, sample_rate=0.2}", "method={name='ldes', rounds=8}")
    job = run_job(recipes.on_points(labelled.points(), *private), tmp_path)
    assert (job.summary["rounds"], job.summary["cost"]["steps_saved"]) == (8, 0)


@pytest.mark.parametrize("setting", ["privacy.epsilon=1", "federation.participation=0.5"])
def test_updates_are_not_repeated_with_noise_or_a_sample_of_the_sites(recipes, tmp_path, setting):
    with pytest.raises(InputError, match='best = "update"'):
        run_job(recipes("instruction", "method={name='ldes', best='update'}", setting), tmp_path)
