"""Finished jobs without `sites/` and `checkpoints/`, as they are handed on."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import fedloom_api
from tests.released.support import assert_holds, cases, fedloom, json_lines

MERGED = [
    *("instruction", "no-chat-template", "per-site-adapters", "instruction-levels"),
    *("text-lora", "lookalike-labels", "image-lora", "image-head"),
]
KINDS = [
    *MERGED,
    *("text-levels", "image-network", "soft-prompt", "per-site-prompts"),
    *("own-task", "own-task-levels", "own-task-mixture"),
]


def predict(folder, file, *options):
    return json_lines(fedloom("predict", folder, "--file", file, "--max-new-tokens=10", *options))


def assert_predicts(now, then):
    """Probabilities are printed to four places."""
    answers = [
        {key: row[key] for key in row.keys() & {"prediction", "probability"}} for row in then
    ]
    assert_holds(now, answers, tolerance=2e-4)
    for new, old in zip(now, then, strict=True):
        assert old.keys() <= new.keys()


def merged(folder, *options):
    fedloom("export", folder, "--merged", "--out", "merged", *options)
    return {
        name: float(one.flatten().double() @ torch.arange(one.numel()).double().cos())
        for name, one in load_file("merged/model.safetensors").items()
    }


def at_site(expected):
    return ("--site", expected["site"]) if expected["site"] else ()


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "lookalike-labels"])
def test_a_result_predicts_and_scores_as_it_did(released, kind):
    expected = released("predictors")[kind]
    assert_predicts(predict(kind, expected["file"], *at_site(expected)), expected["predictions"])

    result = fedloom_api.load_result(kind)
    scored = {site: own for site, own in expected["scores"].items() if own["loss"] is not None}
    assert_holds(result.scores(), scored, tolerance=0)
    predictor = result.predictor(expected["site"])
    assert_predicts(predictor.predict_file(expected["file"], None, 10), expected["predictions"])


def test_outputs_for_two_spellings_of_a_label_are_added_up(released):
    """The released code gave `1` and `1.0`, and `Yes` and `yes`, an output each."""
    expected = released("predictors")["lookalike-labels"]
    base = AutoModelForSequenceClassification.from_pretrained("models/bert", num_labels=6)
    model = PeftModel.from_pretrained(base, "lookalike-labels/adapter")
    tokenizer = AutoTokenizer.from_pretrained("models/bert")

    now = predict("lookalike-labels", expected["file"])
    for row, then in zip(now, expected["predictions"], strict=True):
        [outputs] = model(**tokenizer(then["text"], return_tensors="pt")).logits.softmax(1).tolist()
        assert max(outputs) == pytest.approx(then["probability"], abs=1e-4)
        minus, one, one_point, na, upper, lower = outputs
        summed = {"-1": minus, "1": one + one_point, "NA": na, "Yes": upper + lower}
        assert row["probabilities"] == pytest.approx(summed, abs=2e-4)
        assert row["prediction"] == max(summed, key=summed.get)


@pytest.mark.parametrize("kind", cases(MERGED, in_ci=["instruction", "text-lora"]))
def test_a_result_merges_into_the_same_model(released, kind):
    expected = released("predictors")[kind]
    assert_holds(merged(kind, *at_site(expected)), expected["merged"])


@pytest.mark.thorough
@pytest.mark.parametrize("kind", KINDS)
def test_a_result_gets_its_report_and_verdict(released, kind):
    expected = released("predictors")[kind]
    fedloom("report", kind)
    assert all(site in Path(kind, "report.html").read_text("utf-8") for site in expected["scores"])

    [verdict] = json.loads(fedloom("verdict", kind, "--score=loss", "--json"))["verdicts"]
    found = {
        finding["subject"]["site"]: finding["scores"][verdict["candidates"][0]]["value"]
        for finding in verdict["findings"]
        if finding["subject"]["subgroup"] is None
    }
    assert found == {site: scores["loss"] for site, scores in expected["scores"].items()}


def test_a_copied_predictor_works_with_a_moved_model(released):
    expected = released("predictors")["text-lora"]
    fedloom("export", "text-lora", "--out", "copy")
    Path("models/bert").rename("moved")
    assert_predicts(predict("copy", expected["file"], "--model", "moved"), expected["predictions"])


def test_a_newcomer_adopts_the_same_levels(released):
    expected = released("predictors")["adopted"]
    fedloom("adopt", "own-task-levels", "--rows", "newcomer.jsonl", "--no-training", "--out", "own")
    assert_predicts(predict("own", "new-points.jsonl"), expected)


def test_a_real_site_exports_the_adapter_that_it_kept(released):
    expected = released("site_predictor")
    fedloom("export", "kits/sites/south", "--job", expected["job"], "--out", "own")
    assert_predicts(predict("own", "questions.jsonl"), expected["predictions"])


def test_synthetic_text_is_judged_as_it_was(released):
    expected = released("synthetic_text")
    assert_holds(json.loads(fedloom("evaluate", "job", "--json")), expected["evaluation"])


def test_the_generator_of_synthetic_text_writes_and_merges(released):
    expected = released("synthetic_text")
    written = fedloom_api.load_predictor("job").predict(["cat", "dog", "owl"] * 10)
    assert [row["label"] for row in written] == ["cat", "dog", "owl"] * 10
    assert any(row["prediction"] for row in written)  # it samples, and a text may fail to end
    assert_holds(merged("job"), expected["merged"])
