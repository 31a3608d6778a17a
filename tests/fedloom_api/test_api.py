import json
import tomllib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import fedloom_api
from fedloom_api import InputError, flower
from tests.support import labelled, reference, tiny
from tests.support.in_process import run_job


@pytest.fixture(scope="module")
def result(recipe, tmp_path_factory):
    job = run_job(recipe("method.name=local", "method.rounds=1"), tmp_path_factory.mktemp("job"))
    return fedloom_api.load_result(str(job.path))


def test_a_result_gives_what_its_files_hold(result):
    sites = json.loads((result.path / "summary.json").read_text())["sites"]
    assert result.scores() == {name: site["after"] for name, site in sites.items()}
    assert (
        result.scores("before")["site-1"] == sites["site-1"]["before"] != sites["site-1"]["after"]
    )
    assert result.recipe.method.name == result.summary["method"] == "local"
    assert len(result.metrics) == (result.path / "metrics.jsonl").read_text().count("\n")


def test_a_site_without_test_rows_has_no_scores(recipe, tmp_path):
    job = run_job(recipe("method.rounds=1", "data.test_share=0"), tmp_path / "job")
    result = fedloom_api.load_result(job.path)
    assert result.summary["sites"]["site-0"]["after"] == {"loss": None}
    assert result.scores() == result.scores("before") == {}


def test_a_study_is_not_taken_for_a_job(tmp_path):
    (tmp_path / "summary.json").write_text(json.dumps({"format": 1, "study": "s", "cells": []}))
    with pytest.raises(InputError, match="holds a study"):
        fedloom_api.load_result(tmp_path)


def test_a_predictor_answers_texts_rows_and_files_as_stock_peft_does(result, model, tmp_path):
    stock = reference.load(model, result.path / "adapter" / "site-2")
    rows = [{"instruction": "de?"}, {"instruction": "es?", "input": "7"}]
    expected = [reference.respond(*stock, row, 6) for row in rows]
    predictor = result.predictor("site-2")
    lines = predictor.predict(["de?", {"instruction": "es?", "input": 7, "lang": np.nan}], 6)
    assert [line["prediction"] for line in lines] == expected
    assert (lines[0]["instruction"], lines[1]["input"]) == ("de?", 7)
    path = tiny.save_rows(tmp_path / "ask.jsonl", [{"frage": "de?"}])
    [line] = predictor.predict_file(path, {"instruction": "frage"}, 6)
    assert line == {"frage": "de?", "prediction": expected[0]}


def test_an_image_may_be_a_path_or_bytes(recipes, tmp_path):
    job = run_job(recipes("image-classification", "method.rounds=1"), tmp_path / "job")
    (path := tmp_path / "owl.png").write_bytes(labelled.png("owl", 0))
    predictor = fedloom_api.load_predictor(job.path / "model")
    lines = predictor.predict([path, {"image": str(path)}, {"image": path.read_bytes()}])
    assert len({(line["prediction"], line["probability"]) for line in lines}) == 1
    assert lines[0]["prediction"] in labelled.TOPICS
    for image, message in ((b"text", "Input 0: the image"), ("absent.png", "No such file")):
        with pytest.raises(InputError, match=message):
            predictor.predict([{"image": image}])


def test_overrides_are_python_values(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(
        "fedloom_api.launcher.supervisor.simulate", lambda *a, **_: started.append(a)
    )
    monkeypatch.chdir(tmp_path)
    overrides = {
        "data.path": "rows.csv",
        "lora": {"targets": ("q_proj", "v_proj"), "alpha": np.float32(4)},
        "task.revision": "2024",
        "prompt.words": 'a "b"\nc = d',
        "privacy": False,
    }
    assert fedloom_api.simulate("private-lora", "out", overrides).path == tmp_path / "out"
    [(recipe, *_)] = started
    assert (recipe.data.path, recipe.privacy) == (str(tmp_path / "rows.csv"), None)
    assert (recipe.lora.targets, recipe.lora.alpha) == (["q_proj", "v_proj"], 4)
    assert (recipe.task.revision, recipe.prompt.words) == ("2024", 'a "b"\nc = d')


def test_a_recipe_may_be_a_dict(recipe_file, tmp_path, monkeypatch):
    def in_process(recipe, out, *_, **__):
        run_job(recipe, out)

    monkeypatch.setattr("fedloom_api.launcher.supervisor.simulate", in_process)
    monkeypatch.chdir(recipe_file.parent)
    table = tomllib.loads(recipe_file.read_text()) | {"seed": 5, "method.name": "fedavg"}
    result = fedloom_api.simulate(table, tmp_path / "out", {"method.rounds": 1})
    assert (result.summary["status"], result.summary["rounds"]) == ("completed", 1)
    assert (result.recipe.seed, result.recipe.method.name) == (5, "fedavg")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: fedloom_api.simulate({}), "task"),
        (lambda r: fedloom_api.simulate(["femam"]), "a file or a dict, not list"),
        (lambda r: fedloom_api.simulate("femam", {"seed": 1}), "as overrides"),
        (lambda r: fedloom_api.simulate("femam", overrides={"rounds": 1}), "method.rounds"),
        (lambda r: fedloom_api.simulate("femam", overrides={"seed": None}), "seed cannot be None"),
        (lambda r: fedloom_api.simulate("femam", resume=True), "resume needs --out"),
        (lambda r: fedloom_api.simulate("femam", r.path), "already holds a job"),
        (lambda r: fedloom_api.load_result(r.path / "sites"), "not a job's output folder"),
        (lambda r: r.scores("during"), "before"),
        (lambda r: r.predictor(), "Each site has its own"),
        (lambda r: r.predictor("site-0").predict("one text"), "takes a list"),
        (lambda r: r.predictor("site-0").predict([{"text": "a"}]), "has no 'instruction'"),
        (lambda r: r.predictor("site-0").predict([{"instruction": ["a"]}]), "must be text"),
        (lambda r: r.predictor("site-0").predict(pd.DataFrame({"instruction": ["a"]})), "to_dict"),
        (lambda r: r.predictor("site-0").predict(["a"], 0), "max_new_tokens must be"),
        (lambda r: r.predictor("site-0").save_merged(r.path), "not an empty folder"),
        (lambda r: r.predictor("site-0").save_merged(r.path / "new", "int8"), "dtype must be"),
        (lambda r: flower.lora_strategy("sdv"), "Did you mean svd"),
        (lambda r: flower.lora_strategy(weights="sizes"), "Did you mean size"),
    ],
)
def test_bad_input_is_explained(result, call, message):
    with pytest.raises(InputError, match=message):
        call(result)


@pytest.mark.thorough
@pytest.mark.end_to_end
def test_a_job_runs_from_another_thread(recipe_file, tmp_path):
    events = []
    with ThreadPoolExecutor() as pool:
        overrides = {"method.rounds": 1, "simulation.workers": 1}
        job = pool.submit(
            fedloom_api.simulate, recipe_file, tmp_path, overrides, watch=events.append
        )
    assert job.result().summary["status"] == "completed"
    assert {event.site for event in events} == {None, "site-0", "site-1", "site-2"}


def test_a_bare_text_is_the_instruction_whatever_the_job_called_its_columns(
    recipe, model, tmp_path
):
    """In many files the column named input holds the instruction."""
    rows = [{"input": r["instruction"] + r["input"], "output": r["output"]} for r in tiny.rows()]
    settings = [f"data.path={tiny.save_rows(tmp_path / 'rows.jsonl', rows)}", "method.rounds=1"]
    settings += ["data.columns={instruction='input', input=''}", "partition.kind=iid"]
    job = run_job(recipe(*settings), tmp_path / "job")
    predictor, stock = (
        fedloom_api.load_predictor(job.path),
        reference.load(model, job.path / "adapter"),
    )
    for about in ("", "12"):  # the command always passes its --input
        expected = reference.respond(*stock, {"instruction": "de?", "input": about}, 6)
        assert predictor.ask("de?", 6, input=about, lang="") == expected
