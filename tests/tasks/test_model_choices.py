"""What a checkpoint may bring along: decoding settings, towers, no padding token, odd templates."""

import json
import re

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoTokenizer, GenerationConfig

from fedloom.errors import InputError
from fedloom.tensors.levels import stacked
from fedloom_cli.main import main
from tasks.instruction.prompts import Prompter
from tasks.predictor import save_predictor
from tasks.registry import build_task
from tests.support import families, labelled, reference, tiny
from tests.support.families import FAMILIES, save_family

ROW = {"instruction": "Q", "output": "A"}
PENALTIES = {"repetition_penalty": 50.0, "no_repeat_ngram_size": 1, "num_beams": 2}


def trained(start):
    generator = torch.Generator().manual_seed(0)
    return {n: t + 0.1 * torch.randn(t.shape, generator=generator) for n, t in start.items()}


def saved(task, recipe, weights, folder):
    folder.mkdir()
    save_predictor(task, recipe, weights, folder)
    return folder


def test_a_checkpoints_decoding_settings_change_no_answer(recipe, tmp_path):
    base = tiny.save_model(tmp_path / "base")
    greedy = reference.respond(*reference.load(base), ROW, 40)
    GenerationConfig.from_pretrained(base, **PENALTIES).save_pretrained(base)
    assert reference.respond(*reference.load(base), ROW, 40) != greedy

    task = build_task(given := recipe(f"task.model={base}"))
    task.load(start := task.initial_weights(0), training=False)
    assert task.respond([ROW], 40) == [greedy]
    adapter = saved(task, given, start, tmp_path / "adapter")
    assert main(["export", str(adapter), "--merged", f"--out={tmp_path / 'merged'}"]) == 0
    assert reference.respond(*reference.load(tmp_path / "merged"), ROW, 40) == greedy


def test_a_checkpoints_decoding_settings_change_no_synthetic_text(recipes, tmp_path):
    base, texts = tiny.save_model(tmp_path), []
    given = recipes("text-generation", f"task.model={base}", "task.labels=cat,dog")
    given = given.model_copy(update={"task": given.task.model_copy(update={"max_tokens": 200})})
    for settings in ({}, PENALTIES):
        GenerationConfig.from_pretrained(base, **settings).save_pretrained(base)
        task = build_task(given)
        task.load(task.initial_weights(0), training=False)
        texts.append(task.write([0, 1] * 4, given.synthesis, seed=0))
    assert any(texts[0])
    assert texts[0] == texts[1]


def test_a_long_prompt_changes_no_other_answer_under_long_rope(recipe, tmp_path):
    task = build_task(recipe(f"task.model={save_family(tmp_path, FAMILIES['phi3.5-long-rope'])}"))
    task.load(task.initial_weights(0), training=False)
    rows = [{"instruction": "Q" * length} for length in (12, 21)]
    assert task.respond(rows, 6) == [task.respond([row], 6)[0] for row in rows]


def test_a_model_that_mixes_positions_outside_attention_is_not_packed(recipe, model, monkeypatch):
    def packs():
        task = build_task(recipe())
        task.load(task.initial_weights(0), training=True)
        return task.packs()

    assert packs()
    mlp = type(reference.load(model)[0].model.layers[0].mlp)
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, x.cumsum(dim=1)))
    assert not packs()


@pytest.mark.parametrize("kind", ["instruction", "text-classification"])
def test_factors_in_a_tower_come_back_as_they_came_and_are_not_exported(
    recipe, recipes, tmp_path, kind
):
    model = f"task.model={save_family(tmp_path / 'base', FAMILIES['medgemma'])}"
    given = recipe(model) if kind == "instruction" else recipes(kind, model, "task.labels=a,b")
    task = build_task(given)
    wide = trained(task.initial_weights_with_towers(0))
    narrow = {name: wide[name] for name in task.initial_weights(0)}
    assert all("vision_tower" in name for name in wide.keys() - narrow.keys())
    assert len(wide) > len(narrow)

    losses = []
    for weights in (narrow, wide):
        assert_close(task.load(stacked([weights], weights), training=False), weights)
        losses.append(task.losses(task.dummy_examples()))
    assert_close(*losses)
    files = [saved(task, given, w, tmp_path / str(len(w))) for w in (narrow, wide)]
    assert len({(folder / "adapter_model.safetensors").read_bytes() for folder in files}) == 1


def test_named_targets_stay_out_of_the_tower(recipe, tmp_path):
    model = f"task.model={save_family(tmp_path, FAMILIES['medgemma'])}"
    names = build_task(recipe(model, "lora.targets=q_proj")).initial_weights(0)
    assert len(names) == 2 * 2
    assert all("language_model" in name for name in names)
    with pytest.raises(InputError, match="none of these layers"):
        build_task(recipe(model, "lora.targets=fc1")).initial_weights(0)


@pytest.mark.parametrize(
    ("user", "answer", "options", "label"),
    [
        ("'<u>' ~ said", "'<turn>' ~ said", {}, "A<u>"),
        ("'User: ' ~ said", "'<turn>' ~ said ~ '\n'", {}, "A<end>"),
        ("'<u>' ~ said", "'<turn>' ~ said ~ '<done><end>'", {}, "A<done><end>"),
        ("'<u>' ~ said", "'<turn>' ~ said ~ '<done>'", {"ending": "'<turn>'"}, "A<done>"),
        ("'<u>' ~ said[0].text", "'<turn>' ~ said[0].text ~ '<done>'", {}, "A<done>"),
    ],
    ids=["ends as the next opens", "has no end", "has two", "always asks", "takes parts"],
)
def test_where_a_turn_ends(user, answer, options, label):
    tokenizer = tiny.byte_tokenizer(families.shape(user, answer, "'<turn>'", **options))
    tokenizer.add_tokens(["<u>", "<done>"])
    prompter = Prompter(tokenizer, {}, 100)
    example = prompter.encode(ROW)
    response = example.tokens[example.prompt_length :].tolist()
    assert "Q" in tokenizer.decode(prompter.prompt(ROW))
    assert tokenizer.decode(response) == label
    assert [token in prompter.stop_tokens() for token in response].index(True) == len(response) - 1
    assert prompter.answer_in(response[:-1]) == "A"


def test_a_template_that_loses_the_request_is_refused():
    with pytest.raises(InputError, match="leaves out the text"):
        Prompter(tiny.byte_tokenizer("<turn>"), {}, 100)


def test_a_template_that_only_the_processor_has_is_used(recipe, tmp_path):
    tiny.save_model(tmp_path, chat_template=None)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHAT_TEMPLATE}))
    [example] = build_task(recipe(f"task.model={tmp_path}")).encode([ROW])
    assert tiny.byte_tokenizer().decode(example.tokens.tolist()) == "<turn>u:Q<end>\n<turn>a:A<end>"


def run_card(folder, monkeypatch):
    monkeypatch.chdir(folder)
    card, names = (folder / "README.md").read_text(encoding="utf-8"), {}
    exec("".join(re.findall(r"^```python\n(.*?)^```$", card, re.DOTALL | re.MULTILINE)), names)
    return names


@pytest.mark.parametrize("architecture", ["bert", "gpt2"])
def test_a_text_classifiers_card_loads_it_with_its_labels(
    recipes, tmp_path, monkeypatch, capsys, architecture
):
    save = labelled.save_encoder if architecture == "bert" else tiny.save_model
    labels = ["cat", 'a "dog"\n```\n{x}', "owl"]
    given = recipes("text-classification", f"task.model={save(tmp_path / 'base', architecture)}")
    task = build_task(given := given.with_labels([(label,) for label in labels]))
    task.load(weights := trained(task.initial_weights(0)), training=False)
    expected = task.classify([{"text": "A text."}, {"text": "One that pads the other."}])[0]

    names = run_card(saved(task, given, weights, tmp_path / "adapter"), monkeypatch)
    assert_close(names["probabilities"], expected)
    assert names["model"].config.id2label == dict(enumerate(labels))
    assert capsys.readouterr().out == labels[expected.argmax()] + "\n"


def test_an_image_classifiers_card_loads_it(recipes, tmp_path, monkeypatch):
    model = f"task.model={labelled.save_vision_model(tmp_path / 'base')}"
    task = build_task(given := recipes("image-classification", model, "task.labels=cat,dog,owl"))
    task.load(weights := trained(task.initial_weights(0)), training=False)
    adapter = saved(task, given, weights, tmp_path / "adapter")
    (adapter / "image.png").write_bytes(image := labelled.png("dog", 0))
    [expected] = task.classify([{"image": image}])
    assert_close(run_card(adapter, monkeypatch)["probabilities"], expected)


def test_a_decoder_without_a_padding_token_classifies_each_text_by_itself(recipes, tmp_path):
    base = tiny.save_model(tmp_path / "base", "gpt2")
    assert AutoTokenizer.from_pretrained(base).pad_token is None
    task = build_task(recipes("text-classification", f"task.model={base}", "task.labels=a,b,c"))
    task.check([])
    task.load(trained(task.initial_weights(0)), training=False)
    examples = task.encode([{"text": text, "label": "b"} for text in ("x", "y <end>", "z" * 9)])
    assert_close(task.losses(examples), torch.cat([task.losses([one]) for one in examples]))


def test_batch_normalisation_trains_on_one_image_of_eight_pixels(recipes):
    settings = ("task.model=resnet18-bn", "task.image_size=8", "task.labels=cat,dog,owl")
    task = build_task(recipes("image-classification", *settings))
    tensors = task.load(task.initial_weights(0), training=True)
    task.losses(task.encode(labelled.images(1)[:1])).sum().backward()
    assert all(t.grad.isfinite().all() for t in tensors.values() if t.requires_grad)
    assert tensors["body.embedder.embedder.convolution.weight"].grad.any()
