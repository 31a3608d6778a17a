import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from sklearn.metrics import f1_score
from torch.testing import assert_close
from transformers import (
    AutoImageProcessor,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from client_app.training.loop import train
from fedloom.errors import InputError
from fedloom.tensors.levels import blank_level, stacked
from fedloom_cli.main import main
from tasks.classification.targets import macro_f1
from tasks.data.images import open_image
from tasks.registry import build_task
from tests.support import labelled, reference, tiny
from tests.support.in_process import run_job
from tests.support.privacy import moved_weights

LABELS = "task.labels=cat,dog,owl"


@pytest.mark.parametrize("architecture", ["bert", "roberta"])
def test_a_text_classifier_loads_with_stock_peft(recipes, tmp_path, architecture):
    folder = labelled.save_encoder(tmp_path / "model", architecture, max_position_embeddings=512)
    recipe = recipes("text-classification", LABELS, f"task.model={folder}")
    task, rows = build_task(recipe), [{"text": "ab"}, {"text": "a far longer text"}]
    task.load(weights := moved_weights(task), training=False)
    task.export(weights, tmp_path)
    base = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    stock, tokenizer = (
        PeftModel.from_pretrained(base, tmp_path),
        AutoTokenizer.from_pretrained(folder),
    )
    expected = [stock(**tokenizer(row["text"], return_tensors="pt")).logits for row in rows]
    assert_close(task.classify(rows), torch.cat(expected).softmax(dim=1))


@pytest.mark.parametrize("tune", ["lora", "head"])
def test_a_pretrained_image_classifier_is_the_stock_model(recipes, tmp_path, tune):
    folder, rows = recipes.vision_model, labelled.images(1)
    task = build_task(
        recipes("image-classification", LABELS, f"task.model={folder}", f"task.tune={tune}")
    )
    task.load(weights := moved_weights(task), training=False)
    stock = AutoModelForImageClassification.from_pretrained(folder, num_labels=3)
    if tune == "lora":
        task.export(weights, tmp_path)
        stock = PeftModel.from_pretrained(stock, tmp_path)
    else:
        stock.classifier.load_state_dict(weights)
    pixels = AutoImageProcessor.from_pretrained(folder)(
        [open_image(r["image"]) for r in rows], return_tensors="pt"
    )
    assert_close(task.classify(rows), stock(**pixels).logits.softmax(dim=1))


def test_levels_add_their_logits_and_a_frozen_one_keeps_its_statistics(recipes):
    recipe = recipes("image-classification", LABELS, "task.model=resnet18-bn")
    task, rows = build_task(recipe), labelled.images(1)

    def log_chances(weights):
        task.load(weights, training=False)
        return task.classify(rows).log()

    first = task.initial_weights(0)
    blank = blank_level(first, task.last_layer(first))
    assert_close(log_chances(stacked([first], blank)), log_chances(first))
    before = {name: tensor.clone() for name, tensor in first.items()}
    second = train(
        task, stacked([first], blank), [task.encode(rows)], recipe.train, trainable=blank, seed=0
    ).weights
    assert_close(first, before, atol=0, rtol=0)
    assert all((second[name] != first[name]).any() for name in first if "running_mean" in name)
    summed = (log_chances(first) + log_chances(second)).log_softmax(dim=1)
    assert_close(log_chances(stacked([first], second)), summed)


def test_lora_levels_add_up_in_the_weights(recipe, model, tmp_path):
    task, row = build_task(recipe()), tiny.rows()[0]

    def loss(weights):
        task.load(weights, training=False)
        return task.losses(task.encode([row]))[0]

    levels = [moved_weights(task, seed) for seed in range(3)]
    alone = loss(levels[0]).item()
    assert loss(
        stacked(levels[:1], blank_level(levels[0], task.last_layer(levels[0])))
    ).item() == pytest.approx(alone)
    dense = AutoModelForCausalLM.from_pretrained(model)
    for name, update in (pair for level in levels for pair in tiny.products(level).items()):
        layer = name.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
        dense.get_submodule(layer).weight.data += 2 * update.float()  # alpha / rank
    tokenizer, three = AutoTokenizer.from_pretrained(model), stacked(levels[:2], levels[2])
    expected = reference.loss(dense, tokenizer, row).item()
    assert loss(three).item() == pytest.approx(expected, rel=1e-4)
    task.export(three, tmp_path)
    stock = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), tmp_path)
    assert reference.loss(stock, tokenizer, row).item() == pytest.approx(expected, rel=1e-4)
    assert loss(levels[0]).item() == alone  # a rejected level leaves no trace


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1))
def test_macro_f1_is_scikit_learns_over_the_labels_held(pairs):
    truth, guesses = zip(*pairs, strict=True)
    expected = f1_score(truth, guesses, labels=sorted(set(truth)), average="macro")
    assert macro_f1(torch.eye(5)[list(guesses)], torch.tensor(truth)) == pytest.approx(expected)


def test_a_folder_of_images_is_learnt_and_new_ones_are_classified(recipes, tmp_path, capsys):
    for number, row in enumerate(labelled.images(20)):
        (tmp_path / "rows" / row["label"]).mkdir(parents=True, exist_ok=True)
        (tmp_path / "rows" / row["label"] / f"{number}.PNG").write_bytes(row["image"])
    settings = (
        f"data.path={tmp_path / 'rows'}",
        "train={steps=10, batch_size=8, learning_rate=0.003}",
    )
    job = run_job(recipes("image-classification", *settings), tmp_path / "out")
    assert job.summary["sites"]["site-0"]["after"]["accuracy"] == 1
    (tmp_path / "new").mkdir()
    (tmp_path / "new" / "a.png").write_bytes(labelled.png("owl", seed=999))
    assert main(["predict", str(job.path), str(tmp_path / "new" / "a.png")]) == 0
    assert capsys.readouterr().out == "owl\n"
    assert main(["predict", str(job.path), f"--file={tmp_path / 'new'}"]) == 0
    line = json.loads(capsys.readouterr().out)
    assert (line["file"], line["prediction"]) == ("a.png", "owl")


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("class Points(Classifier)", "class Points", "must be a subclass"),
        ("def prepare", "def prepared", "must define prepare"),
        ("import torch\n", "import torch_typo\n", "No module named 'torch_typo'"),
        ("classes))", "classes), nn.Softmax(1))", "such as a softmax"),
    ],
)
def test_a_faulty_task_of_ones_own_is_refused_with_the_cause(recipes, tmp_path, old, new, reason):
    (tmp_path / "mine.py").write_text(labelled.OWN_TASK.read_text().replace(old, new))
    overrides = (f"task.kind={tmp_path}/mine.py:Points", "method.name=fedper")
    with pytest.raises(InputError, match=reason):
        run_job(recipes.on_points(labelled.points(), *overrides), tmp_path / "out")
