import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from client_app.methods.steps import pull_towards
from client_app.training.loop import draw_batches, train
from tasks.registry import build_task
from tests.support import reference, tiny

BATCHES = [tiny.rows()[start : start + 5] for start in (0, 40, 80)]


def fit(task, settings, weights, batches=BATCHES, **options):
    encoded = [task.encode(batch) for batch in batches]
    return train(task, weights, encoded, settings, **{"trainable": weights, "seed": 0} | options)


@pytest.mark.parametrize("micro_batch_tokens", [1, 60, 10_000])
def test_training_equals_a_plain_loop_however_the_batch_is_cut(
    recipe, model, tmp_path, micro_batch_tokens
):
    settings = recipe(f"train.micro_batch_tokens={micro_batch_tokens}", "train.weight_decay=0.1")
    task = build_task(settings)
    start = task.initial_weights(0)
    task.export(start, tmp_path)
    plain, tokenizer = reference.load(model, tmp_path)
    stock = {n.replace(".default", ""): p for n, p in plain.named_parameters() if "lora_" in n}
    optimiser = torch.optim.AdamW(
        [p.requires_grad_() for p in stock.values()], 0.02, weight_decay=0.1
    )
    for batch in BATCHES:
        loss = torch.stack([reference.loss(plain, tokenizer, row) for row in batch]).mean()
        (loss + sum(0.05 * p.square().sum() for p in stock.values())).backward()
        torch.nn.utils.clip_grad_norm_(stock.values(), 1.0)
        optimiser.step()
        optimiser.zero_grad()

    origin = {name: torch.zeros_like(weight) for name, weight in start.items()}
    result = fit(task, settings.train, start, rule=pull_towards(origin, mu=0.1))
    assert_close(result.weights, {n: p.detach() for n, p in stock.items()}, atol=2e-4, rtol=0)
    rows = [row for batch in BATCHES for row in batch]
    text = sum(len((row["instruction"] + row["input"] + row["output"]).encode()) for row in rows)
    assert (result.steps, result.tokens) == (3, text + 11 * len(rows))  # 11 from the template


def test_nothing_of_another_sites_turn_reaches_the_next(recipe):
    settings = recipe("lora.dropout=0.3")
    task = build_task(settings)
    start = task.initial_weights(0)
    first = fit(task, settings.train, start).weights
    only_b = [name for name in start if "lora_B" in name]
    fit(task, settings.train, task.initial_weights(1), BATCHES[::-1], trainable=only_b, seed=5)
    assert_close(fit(task, settings.train, start).weights, first, rtol=0, atol=0)
    other_dropout = fit(task, settings.train, start, seed=1).weights
    assert not torch.equal(other_dropout[only_b[0]], first[only_b[0]])


def test_training_on_with_the_moments_equals_never_having_stopped(recipe):
    task, settings = build_task(recipe()), recipe().train
    start = task.initial_weights(0)
    part = fit(task, settings, start, BATCHES[:1])
    rest = fit(task, settings, part.weights, BATCHES[1:], moments=part.moments)
    assert_close(rest.weights, fit(task, settings, start).weights, rtol=0, atol=0)


@given(st.integers(1, 20), st.integers(1, 25), st.integers(1, 9))
def test_rounds_continue_one_series_in_which_no_row_repeats_within_a_pass(rows, size, steps):
    by_round = [b for r in range(4) for b in draw_batches(rows, size, r * steps, steps, seed=1)]
    assert by_round == draw_batches(rows, size, 0, 4 * steps, seed=1)
    series = [row for batch in by_round for row in batch]
    for start in range(0, len(series) - rows + 1, rows):
        assert sorted(series[start : start + rows]) == list(range(rows))
