import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import BertConfig

from fedloom.errors import InputError
from fedloom.tensors.lora import at_rank
from tasks.models import hub
from tasks.models.batching import micro_batches
from tasks.registry import build_task
from tests.support import reference, tiny

ROWS = [*tiny.rows(2), {"instruction": "A much longer question", "output": "and its answer"}]


def trained_looking(task):
    generator = torch.Generator().manual_seed(0)
    start = task.initial_weights(0)
    return {name: 0.1 * torch.randn(t.shape, generator=generator) for name, t in start.items()}


@pytest.mark.parametrize(
    ("architecture", "targets", "rank"),
    [
        *((architecture, "all-linear", 4) for architecture in tiny.ARCHITECTURES),
        ("llama", "all-linear", 3),
        ("llama", "q_proj,lm_head", 4),
        ("gemma2", "q_proj,lm_head", 4),  # a head tied to the embeddings
    ],
)
def test_the_fast_path_matches_stock_peft_on_the_export(
    recipe, tmp_path, architecture, targets, rank
):
    folder = tiny.save_model(tmp_path / "model", architecture)
    task = build_task(recipe(f"task.model={folder}", f"lora.targets={targets}"))
    weights = at_rank(trained_looking(task), rank)
    task.export(weights, tmp_path / "adapter")
    model, tokenizer = reference.load(folder, tmp_path / "adapter")
    stock = {n.replace(".default", ""): p for n, p in model.named_parameters() if "lora_" in n}
    for parameter in stock.values():
        parameter.requires_grad_()
    expected = torch.stack([reference.loss(model, tokenizer, row) for row in ROWS])
    expected.sum().backward()

    ours = task.load(weights, training=False)
    losses = task.losses(task.encode(ROWS))
    losses.sum().backward()

    assert_close(losses, expected, atol=1e-5, rtol=1e-5)
    gradients = [{name: p.grad for name, p in side.items()} for side in (ours, stock)]
    assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert task.respond(ROWS, 6) == [reference.respond(model, tokenizer, row, 6) for row in ROWS]


def test_the_head_runs_at_label_positions_only(recipe, monkeypatch):
    task = build_task(recipe())
    task.load(task.initial_weights(0), training=False)
    positions, linear = [], torch.nn.functional.linear

    def counting(inputs, weight, bias=None):
        if len(weight) == len(tiny.byte_tokenizer()):
            positions.append(inputs.shape[:-1].numel())
        return linear(inputs, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", counting)
    task.losses(task.encode(ROWS))
    assert positions == [sum(len(row["output"].encode()) + 1 for row in ROWS)]


def test_a_lower_rank_has_the_same_effect_as_its_zero_padded_form(recipe):
    task = build_task(recipe())
    narrow = at_rank(trained_looking(task), 1)
    losses = []
    for weights in (narrow, at_rank(narrow, 4), narrow):
        task.load(weights, training=False)
        losses.append(task.losses(task.encode(ROWS)))
    assert_close(losses[0], losses[1])
    assert torch.equal(losses[0], losses[2])


def test_the_starting_adapter_changes_nothing_and_bfloat16_loads_as_float32(recipe, tmp_path):
    folder = tiny.save_model(tmp_path)
    reference.load(folder)[0].bfloat16().save_pretrained(folder)
    task = build_task(recipe(f"task.model={folder}"))
    task.load(task.initial_weights(0), training=False)
    expected = reference.loss(*reference.load(folder), ROWS[0])
    assert_close(task.losses(task.encode(ROWS))[0], expected, atol=1e-5, rtol=1e-5)


@given(st.lists(st.integers(1, 300), max_size=30), st.integers(1, 600))
def test_micro_batches_cover_the_batch_with_little_padding(lengths, limit):
    batches = micro_batches(lengths, limit)
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    for batch in batches:
        sizes = [lengths[index] for index in batch]
        padded = max(sizes) * len(sizes)
        assert padded <= limit or len(batch) == 1
        assert sum(sizes) >= 0.8 * padded - 1e-9


def test_a_token_that_the_model_lacks_never_reaches_it(recipe, tmp_path):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(["<picture>"])
    tokenizer.save_pretrained(tiny.save_model(tmp_path))
    task = build_task(recipe(f"task.model={tmp_path}"))
    with pytest.raises(InputError, match="has the token '<picture>'"):
        task.encode([{"instruction": "a <picture>", "output": "b"}])


def test_rows_of_like_length_share_a_micro_batch():
    assert micro_batches([10, 100, 11, 95], 400) == [[1, 3], [2, 0]]


@pytest.mark.parametrize(
    ("targets", "message"),
    [("q_proj,vproj", "Did you mean v_proj"), ("embed_tokens", "plain linear")],
)
def test_bad_targets_are_refused(recipe, targets, message):
    with pytest.raises(InputError, match=message):
        build_task(recipe(f"lora.targets={targets}")).initial_weights(0)


@pytest.mark.parametrize(
    ("remove", "message"), [("*.safetensors", "lacks a model's"), ("tokenizer*", "tokenizer")]
)
def test_an_incomplete_model_folder_is_refused(recipe, tmp_path, remove, message):
    for path in tiny.save_model(tmp_path).glob(remove):
        path.unlink()
    with pytest.raises(InputError, match=message):
        build_task(recipe(f"task.model={tmp_path}")).check([])


def test_a_model_that_would_train_on_nonsense_is_refused(recipe, tmp_path):
    def refusal():
        with pytest.raises(InputError) as caught:
            build_task(recipe(f"task.model={tmp_path}")).check([])
        return str(caught.value)

    weights = tiny.save_model(tmp_path) / "model.safetensors"
    reference.load(tmp_path)[0].model.save_pretrained(tmp_path)
    assert "no weights for lm_head.weight" in refusal()
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "cannot load the weights" in refusal()
    BertConfig().save_pretrained(tmp_path)
    assert "is a bert model, not a causal language model" in refusal()


def test_the_hub_is_asked_only_for_a_model_that_is_not_cached_whole(tmp_path, monkeypatch):
    snapshot = tiny.save_model(tmp_path / "0123abc")
    config = str(snapshot / "config.json")
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_, **__: config)

    def unreachable(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(hub, "snapshot_download", unreachable)
    assert hub.find_model("org/model") == hub.ModelFiles(snapshot, "0123abc")
    (snapshot / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"task.model: 'org/model' is not a folder.*no route"):
        hub.find_model("org/model")
