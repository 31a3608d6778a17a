"""Rows with any number of labels."""

import json

import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import fedloom_api
from fedloom.errors import InputError
from fedloom.recipe.loading import load_recipe
from tasks.data.rows.label_lists import as_label_list
from tests.support import labelled, tiny
from tests.support.in_process import run_job


@pytest.mark.parametrize(
    ("cell", "labels"),
    [
        (["I10", "E11.9", "i10"], ["E11.9", "I10"]),
        ("I10; E11.9;", ["E11.9", "I10"]),
        ("I10|E11.9", ["E11.9", "I10"]),
        ("I10, E11.9", ["E11.9", "I10"]),
        ("I10\nE11.9", ["E11.9", "I10"]),
        ("['I10', \"Crohn's\"]", ["Crohn's", "I10"]),
        ("['I10' 'E11.9']", ["E11.9", "I10"]),
        ('["Diabetes, type 2", 250.10]', ["250.10", "Diabetes, type 2"]),
        ("Diabetes, type 2;", ["Diabetes, type 2"]),
        ("heart failure", ["heart failure"]),
        (7, ["7"]),
        *(
            (printed, ["E11", "I10"])
            for printed in ('c("I10", "E11")', "{I10,E11}", "('I10', 'E11')", "[I10, E11]")
        ),
        ("[3 7 12]", ["12", "3", "7"]),
        ("character(0)", []),
        *((empty, []) for empty in ("", " ", None, float("nan"), [], "[]")),
    ],
)
def test_a_cell_gives_its_labels(cell, labels):
    assert json.loads(as_label_list(cell, "label")) == labels


@pytest.mark.parametrize(
    ("cell", "cause"), [("Diabetes, type 2", "cannot tell"), ([0, 1], "a mark for each")]
)
def test_a_cell_that_could_mean_two_things_is_refused(cell, cause):
    with pytest.raises(ValueError, match=cause):
        as_label_list(cell, "label")


def test_lists_are_recognised_and_give_the_same_model_in_stock_transformers(recipes, tmp_path):
    rows = [{"text": row["text"], "labels": row["label"]} for row in labelled.coded_texts()]
    path = tiny.save_rows(tmp_path / "rows.jsonl", rows)
    recipe = recipes("text-classification", f"data.path={path}", "partition.kind=dirichlet")
    job = run_job(recipe, tmp_path / "out")
    assert job.summary["outcome"]["score"] == "auroc"
    again = run_job(load_recipe(job.path / "recipe.toml"), job.path, resume=True)
    assert again.summary["pooled"]["after"]["auroc"] > 0.7

    predictor = fedloom_api.load_predictor(job.path)
    folder = predictor.save_merged(tmp_path / "merged")
    stock = AutoModelForSequenceClassification.from_pretrained(folder)
    assert stock.config.problem_type == "multi_label_classification"
    [line] = predictor.predict(["ab mn"])
    logits = stock(**AutoTokenizer.from_pretrained(folder)("ab mn", return_tensors="pt")).logits
    chances = dict(zip(stock.config.id2label.values(), logits[0].sigmoid().tolist(), strict=True))
    assert line["probabilities"] == pytest.approx(chances, abs=1e-4)
    assert line["prediction"] == [label for label, chance in chances.items() if chance > 0.5]


def test_images_take_lists_too(recipes, tmp_path):
    for number, row in enumerate(rows := labelled.images()):
        (tmp_path / f"{number}.png").write_bytes(row["image"])
        row |= {
            "image": f"{number}.png",
            "label": [row["label"], *["pet"] * (row["label"] != "owl")],
        }
    path = tiny.save_rows(tmp_path / "rows.jsonl", rows)
    recipe = recipes(
        "image-classification", f"data.path={path}", "train={steps=15, learning_rate=3e-3}"
    )
    run_job(recipe, tmp_path / "out")
    assert fedloom_api.load_predictor(tmp_path / "out").ask(str(tmp_path / "1.png")) == [
        "dog",
        "pet",
    ]


def test_joined_labels_without_the_key_are_pointed_out(recipes, tmp_path):
    rows = [row | {"label": "; ".join(row["label"]) or "none"} for row in labelled.coded_texts()]
    path = tiny.save_rows(tmp_path / "rows.jsonl", rows)
    job = run_job(recipes("text-classification", f"data.path={path}"), tmp_path / "out")
    assert any("task.multi_label = true" in warning for warning in job.summary["warnings"])
    with pytest.raises(InputError, match=r"set task\.multi_label = true"):
        run_job(recipes("multi-label", "task.multi_label=false"), tmp_path / "lists")
