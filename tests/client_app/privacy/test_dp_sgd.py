import pytest
import torch
from torch.testing import assert_close

from client_app.gate.errors import SiteError
from client_app.methods.steps import pull_towards
from client_app.privacy.dp_sgd import DpSgd
from client_app.privacy.gradient_check import check_gradients
from client_app.privacy.unit_gradients import UnitGradients
from client_app.training.loop import train
from fedloom.privacy.accounting import Release
from tasks.registry import build_task
from tests.support import reference, tiny
from tests.support.privacy import flat, moved_weights

ROWS = [row | {"output": row["output"] * (1 + n % 4)} for n, row in enumerate(tiny.rows(4))]
UNITS = [ROWS[:3], ROWS[3:5], *([row] for row in ROWS[5:])]


@pytest.fixture
def task(recipe):
    return build_task(recipe())


def clipped(task, weights, units, clip_norm, micro_batch_tokens=320):
    gradients = UnitGradients(task, task.load(weights, training=True), micro_batch_tokens)
    return flat(gradients.clipped_sum([task.encode(unit) for unit in units], clip_norm))


def layer(task, ending):
    return next(m for name, m in task.network.named_modules() if name.endswith(ending))


@pytest.mark.parametrize(
    ("architecture", "micro_batch_tokens"), [("llama", 1), ("llama", 10_000), ("gpt2", 120)]
)
def test_the_clipped_sum_equals_a_naive_loop_on_stock_peft(
    recipe, tmp_path, architecture, micro_batch_tokens
):
    model = tiny.save_model(tmp_path / "model", architecture)
    task = build_task(recipe(f"task.model={model}"))
    weights = moved_weights(task)
    task.export(weights, tmp_path)
    plain, tokenizer = reference.load(model, tmp_path)
    stock = [p.requires_grad_() for name, p in sorted(plain.named_parameters()) if "lora_" in name]
    gradients = []
    for unit in UNITS:
        loss = torch.stack([reference.loss(plain, tokenizer, row) for row in unit]).mean()
        gradients.append(torch.cat([g.flatten() for g in torch.autograd.grad(loss, stock)]))
    clip_norm = torch.stack(gradients).norm(dim=1).median().item()  # clips some and not others
    expected = sum(g * min(1, clip_norm / g.norm()) for g in gradients)
    found = clipped(task, weights, UNITS, clip_norm, micro_batch_tokens)
    assert (found - expected).norm() < 1e-4 * expected.norm()


def test_a_step_is_the_clipped_sum_plus_the_stated_noise_over_the_public_divisor(recipe):
    task = build_task(recipe("lora.rank=32"))
    weights = moved_weights(task)
    signal = clipped(task, weights, UNITS, 0.5)
    trained = task.load(weights, training=True)
    dp_sgd = DpSgd([task.encode(unit) for unit in UNITS], Release(0.01, 1.0, 4), 0.5, divisor=3)
    noises = [
        3 * flat({name: p.grad for name, p in trained.items()}) - signal
        for _ in dp_sgd.gradients(task, trained, 320)
    ]
    assert len(noises) == 4
    assert torch.cat(noises).std() == pytest.approx(0.01 * 0.5, rel=0.02)
    assert abs(torch.corrcoef(torch.stack(noises))[0, 1]) < 0.06


def test_steps_sample_units_at_the_rate_that_is_charged(task, monkeypatch):
    sizes, real = [], UnitGradients.clipped_sum

    def count(self, units, *settings):
        sizes.append(len(units))
        return real(self, [], *settings)

    monkeypatch.setattr(UnitGradients, "clipped_sum", count)
    dp_sgd = DpSgd([task.dummy_examples()] * 10_000, Release(1.0, 0.1, 10), 1.0, 1)
    list(dp_sgd.gradients(task, task.load(task.initial_weights(0), training=True), 320))
    assert sum(sizes) == pytest.approx(10_000, abs=600)
    assert len(set(sizes)) > 1


def test_empty_batches_are_steps_of_noise_that_one_seed_does_not_repeat(task, recipe):
    start, nothing = task.initial_weights(0), DpSgd([], Release(1.0, 0.1, 3), 1.0, 4)
    first, second = (
        train(task, start, nothing, recipe().train, trainable=start, seed=0) for _ in range(2)
    )
    assert (first.steps, first.tokens, first.loss, first.seconds) == (3, None, None, None)
    assert (flat(first.weights) != flat(start)).float().mean() > 0.99
    assert (flat(first.weights) != flat(second.weights)).float().mean() > 0.99


def test_without_noise_or_clipping_it_is_plain_training_with_the_penalty_kept(task, recipe):
    weights, batch = moved_weights(task), task.encode(ROWS)

    def fit(batches, strength):
        pull = pull_towards({n: torch.zeros_like(w) for n, w in weights.items()}, 2 * strength)
        return train(task, weights, batches, recipe().train, trainable=weights, seed=0, rule=pull)

    private = DpSgd([[row] for row in batch], Release(0.0, 1.0, 3), 1e6, len(batch))
    result = fit(private, 0.5).weights
    assert_close(result, fit([batch] * 3, 0.5).weights, atol=1e-3, rtol=0)
    assert (flat(result) - flat(fit(private, 0).weights)).abs().max() > 0.05


def test_a_row_that_turns_to_nan_drops_out_alone_even_if_padding_does_too(task):
    weights = moved_weights(task)
    poisoned = {"instruction": "de?", "input": "1", "output": "null ~wei"}
    sound = [[row] for row in ROWS]
    expected = clipped(task, weights, sound, 1.0)
    tilde = task.encode([poisoned])[0].tokens[-5]
    with torch.no_grad():
        layer(task, "embed_tokens").weight[[0, int(tilde)]] = torch.nan  # 0 is the padding
    found = clipped(task, weights, [[poisoned], *sound, [ROWS[0], poisoned]], 1.0)
    assert_close(found, expected, atol=1e-5, rtol=0)


def test_no_hook_outlives_a_step_that_fails(task, monkeypatch):
    weights, losses = moved_weights(task), task.losses
    expected = clipped(task, weights, UNITS, 1.0)
    with monkeypatch.context() as patch:
        patch.setattr(task, "losses", lambda rows: (losses(rows), 1 / 0))
        assert not clipped(task, weights, [[ROWS[0]]], 1.0).any()
    assert not any(module._forward_hooks for module in task.network.modules())
    assert_close(clipped(task, weights, UNITS, 1.0), expected)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_the_self_test_passes_sound_models(recipe, tmp_path, architecture):
    task = build_task(recipe(f"task.model={tiny.save_model(tmp_path, architecture)}"))
    start = task.initial_weights(0)
    check_gradients(task, start, start)


def test_the_self_test_refuses_a_model_that_mixes_rows(task):
    layer(task, "mlp").register_forward_hook(lambda _, __, out: out + out.mean(dim=0))
    start = task.initial_weights(0)
    with pytest.raises(SiteError, match=r"cannot tune .*down_proj.*one-by-one loop"):
        check_gradients(task, start, start)


def test_the_self_test_refuses_a_layer_that_sees_tokens_in_place_of_rows(task):
    mlp = layer(task, "mlp")
    forward = mlp.forward
    start = task.initial_weights(0)
    mlp.forward = lambda x: forward(x.flatten(0, 1)).view_as(x)  # row after row, as OPT does
    check_gradients(task, start, start)
    # In another order, as an expert gets them.
    mlp.forward = lambda x: forward(x.flatten(0, 1).flip(0)).flip(0).view_as(x)
    with pytest.raises(SiteError, match=r"cannot tune .*mlp"):
        check_gradients(task, start, start)
    attention = [name for name in start if "self_attn" in name]
    check_gradients(task, start, attention)


def test_the_self_test_names_a_layer_that_opacus_does_not_know(task):
    class Homemade(torch.nn.Linear):
        pass

    layer(task, "q_proj.lora_B.rank_4").__class__ = Homemade
    start = task.initial_weights(0)
    with pytest.raises(SiteError, match=r"q_proj.*this Homemade layer"):
        check_gradients(task, start, start)
