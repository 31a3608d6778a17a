"""Verdicts on output folders whose scores are planted."""

import json
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest

from fedloom.scores import COMMONEST, UNITS
from fedloom_api.studies import tracking
from fedloom_api.studies.folder import StudyFolder
from fedloom_cli.main import main
from server_app.outputs.folder import FORMAT, OutputFolder
from server_app.outputs.summary import summarise
from tests.support.pages import Page

TEXT = "text-classification"


def scores(accuracy, rows=1000, **others):
    return {"rows": rows, "means": {"loss": 2 - accuracy, "accuracy": accuracy}} | others


@pytest.fixture
def job(recipes, tmp_path):
    """Each site's accuracy is None, a number, or numbers by sex."""

    def write(folder, method, sites, *overrides, rows="same", kind=TEXT, commonest=None, **spread):
        settings = recipes(kind, f"method.name={method}", "eval.subgroup=sex", *overrides)
        records = []
        for site, value in sites.items():
            line = {"format": FORMAT, "site": site, "state": "done"}
            before = scores(0.1, **spread)
            before["means"] |= {COMMONEST.name: commonest} if commonest else {}
            records.append(line | {"stage": "before", "round": 0, "scores": before})
            trained = {"counted": True, "train_loss": 0.5, "validation_loss": len(site)}
            records.append(line | {"stage": "train", "round": 1} | trained)
            if value is not None:
                by_sex = value if isinstance(value, dict) else {}
                mean = sum(by_sex.values()) / 2 if by_sex else value
                subgroups = {sex: scores(accuracy, 500) for sex, accuracy in by_sex.items()}
                after = {"scores": scores(mean, **spread), "subgroups": subgroups}
                records.append(line | {"stage": "after", "round": 1} | after)
        output = OutputFolder(tmp_path / folder)
        output.path.mkdir(parents=True)
        output.write_recipe(settings)
        output.write_partition({"fingerprint": rows, "sites": {}})
        output.write_metrics(records)
        output.write_summary(summarise(settings, list(sites), records, "completed") | {"job": "j"})
        return str(output.path)

    return write


@pytest.fixture
def verdict(capsys):
    def run(*arguments):
        status = main(["verdict", *map(str, arguments), "--json"])
        printed = capsys.readouterr()
        return status, json.loads(printed.out) if printed.out else printed.err

    return run


def standings(answer, candidate):
    return {
        (f["subject"]["site"], f["subject"]["subgroup"]): f["verdicts"][candidate]
        for f in answer["verdicts"][0]["findings"]
    }


def test_each_site_is_judged_against_training_alone(job, verdict, tmp_path):
    alone = job("alone", "local", {"a": 0.7, "b": 0.7, "c": 0.7})
    shared = job("shared", "fedavg", {"a": 0.9, "b": 0.69, "c": 0.6})
    own = job("own", "ditto", {"a": 0.9, "b": 0.8, "c": 0.8})
    status, answer = verdict(own, shared, alone, f"--report={tmp_path / 'report.html'}")
    assert status == 0
    assert list(standings(answer, "shared").values()) == ["better", "unclear", "worse"]
    roles = ["starting model", "alone", "federated", "personalised"]
    assert list(answer["verdicts"][0]["roles"].values()) == roles
    assert "Under shared, some are clearly worse off than training alone." in Page(tmp_path).texts
    assert set(standings(verdict(shared)[1], "shared").values()) == {"better"}  # than the start

    assert verdict(alone, shared, "--gate=0.1")[0] == 0
    status, answer = verdict(alone, shared, "--gate=0.05")
    assert (status, answer["gate"]["breaches"]) == (
        1,
        ["shared: c is worse off than training alone, by 10.0 points of accuracy."],
    )
    assert verdict(alone, shared, "--gate=0.1", "--strict")[0] == 1
    assert verdict(alone, shared, "--gate=0.05", "--score=loss")[0] == 1
    assert verdict(alone, shared, own, "--gate=0", f"--baseline={shared}/", "--judge=own")[0] == 0


def test_a_subgroup_that_loses_closes_the_gate_though_its_site_gains(job, verdict):
    alone = job("alone", "local", {"a": {"f": 0.6, "m": 0.6}, "b": {"f": 0.6, "m": 0.6}})
    shared = job("shared", "fedavg", {"a": {"f": 0.5, "m": 0.9}, "b": {"f": 0.8, "m": 0.8}})
    status, answer = verdict(alone, shared, "--gate=0.02")
    found = standings(answer, "shared")
    assert (found["a", None], found[None, "sex f"], found["a", "sex f"]) == (
        "better",
        "better",
        "worse",
    )
    assert (status, len(answer["gate"]["breaches"])) == (1, 1)


def test_a_missing_score_closes_the_gate(job, verdict):
    alone = job("alone", "local", {"a": 0.5, "b": 0.5})
    status, answer = verdict(alone, job("shared", "fedavg", {"a": 0.9, "b": None}), "--gate=1")
    assert (status, answer["gate"]["breaches"]) == (1, ["shared: b has no accuracy to compare."])


def test_a_classifier_is_judged_against_the_commonest_label(job, verdict, capsys):
    classifier = partial(job, commonest=0.6)
    shared = classifier("shared", "fedavg", {"a": 0.6, "b": 0.58})
    answer = verdict(shared)[1]
    assert answer["verdicts"][0]["baseline"] == "commonest"
    assert set(standings(answer, "shared").values()) == {"unclear"}
    assert set(standings(verdict(shared, "--baseline=start")[1], "shared").values()) == {"better"}

    assert main(["verdict", classifier("alone", "local", {"a": 0.3, "b": 0.3}), shared]) == 0
    assert "shared: The classifier has learnt nothing" in capsys.readouterr().out
    earlier = classifier("earlier", "fedavg", {"a": 0.6}, commonest=None)
    assert "label's accuracy was not reported" in verdict(earlier)[1]["verdicts"][0]["notes"][0]
    assert verdict(earlier, "--baseline=commonest")[0] == 2


def test_all_sites_together_are_the_same_sites_on_both_sides(job, verdict):
    alone = job("alone", "local", {"easy": {"f": 0.9, "m": 0.9}, "hard": {"f": 0.3, "m": 0.3}})
    shared = job("shared", "fedavg", {"easy": {"f": 0.9, "m": 0.9}, "hard": None})
    answer = verdict(alone, shared)[1]
    assert answer["verdicts"][0]["overall"]["gains"]["shared"]["value"] == 0
    assert standings(answer, "shared")[None, "sex f"] == "unclear"

    output = OutputFolder(Path(alone))  # as if only one site were new enough to report it
    records = output.read_metrics()
    next(r for r in records if r["site"] == "hard")["scores"]["means"][COMMONEST.name] = 0.3
    output.write_metrics(records)
    [found] = verdict(alone, "--baseline=commonest")[1]["verdicts"]
    assert found["overall"]["gains"]["alone"]["value"] == 0


def test_a_verdict_rests_on_the_patients_and_not_on_their_rows(job, verdict):
    def found(name, **spread):
        alone = job(f"{name}/alone", "local", {"a": 0.6}, **spread)
        shared = job(f"{name}/shared", "fedavg", {"a": 0.7}, **spread)
        return [
            standings(verdict(alone, shared, f"--score={score}")[1], "shared")["a", None]
            for score in ("accuracy", "loss")
        ]

    assert found("rows", errors={"accuracy": 0.015, "loss": 0.015, UNITS: 1000}) == ["better"] * 2
    assert found("few", errors={"accuracy": 0.1, "loss": 0.1, UNITS: 20}) == ["unclear"] * 2


@pytest.mark.parametrize(
    ("noise", "words"),
    [
        # 1.96 * sqrt(0.25 / 2000 + 0.24 / 2000 + 0.005^2 / 2) is 3.1 points
        (0.005, "cost 10.0 points of accuracy (95% interval: 6.8 points to 13.1 points)"),
        (0.08, "has no measurable cost in accuracy"),
        (2.0, "has a cost that is not measurable"),
    ],
)
def test_a_private_and_a_plain_job_show_what_privacy_cost(job, capsys, tmp_path, noise, words):
    plain = job("plain", "fedavg", {"a": 0.6, "b": 0.6})
    noised = {"deviations": {"accuracy": noise, "loss": noise}}
    private = job("private", "fedavg", {"a": 0.5, "b": 0.5}, "privacy.epsilon=8", **noised)
    assert main(["verdict", private, plain, f"--report={tmp_path / 'report.html'}"]) == 0
    first, *others = capsys.readouterr().out.splitlines()
    assert first.startswith(f"Privacy at epsilon 8 (private against plain) {words}")
    assert first in Page(tmp_path).texts
    assert ("-10.0 points" in "".join(others)) == (noise == 0.005)
    assert main(["verdict", private, plain, "--baseline=private"]) == 0
    assert words in capsys.readouterr().out


def test_the_cost_of_privacy_is_not_taken_from_other_rows_or_settings(job, verdict):
    def pair(name, both, private):
        return verdict(
            job(f"{name}/plain", "fedavg", {"site-0": 0.6}, both),
            job(f"{name}/private", "fedavg", {"site-0": 0.5}, both, "privacy.epsilon=8", private),
        )

    assert pair("rows", "seed=0", "data.path=other.csv")[0] == 2
    [slower] = pair("steps", "partition.kind=iid", "train.steps=77")[1]["verdicts"]
    assert "the two also differ in train.steps." in slower["notes"][1]
    [drawn] = pair("drawn", "partition.kind=quantity", "seed=0")[1]["verdicts"]
    assert (len(slower["findings"]), drawn["findings"]) == (1, [])
    assert drawn["overall"]["verdicts"] == {"private": "worse"}


def test_zero_shot_is_not_training_alone(job, verdict):
    plain, alone, shared = (
        job(method, method, {"a": accuracy}, kind="vision-language")
        for method, accuracy in (("zero-shot", 0.4), ("coop", 0.9), ("promptfl", 0.7))
    )
    assert standings(verdict(plain, alone, shared)[1], "promptfl") == {("a", None): "worse"}
    assert verdict(plain, shared)[1]["verdicts"][0]["baseline"] == "start"


def test_accuracies_among_other_labels_are_not_compared(job, verdict):
    two, same, three = (
        job(labels, "fedavg", {"a": 0.5}, f"task.labels={labels}")
        for labels in ("cat,dog", "dog,cat", "cat,dog,owl")
    )
    assert (verdict(two, same)[0], verdict(two, three)[0]) == (0, 2)


@pytest.mark.parametrize(
    ("kind", "second", "status"), [("iid", 0.6, 1), ("language", 0.6, 0), ("language", None, 1)]
)
def test_replicates_are_averaged_only_for_the_same_sites_and_never_hide_a_missing_score(
    job, verdict, tmp_path, kind, second, status
):
    cells = []
    for method, accuracies in (("local", (0.7, 0.7)), ("fedavg", (0.9, second))):
        for r, accuracy in enumerate(accuracies):
            folder = f"cells/p/{method}/{r}"
            job(folder, method, {"site-0": accuracy, "site-1": 0.5}, f"partition.kind={kind}")
            place = {"partition": "p", "method": method, "replicate": r, "folder": folder}
            place["sites_missing"] = [] if accuracy else ["site-0"]
            cells.append(place | {"status": "completed", "scores": {"accuracy": {}}})
    StudyFolder(tmp_path).write_summary({"format": FORMAT, "cells": cells})
    found, answer = verdict(tmp_path, "--gate=0.02")
    assert found == status
    assert second or "no score for site-0" in answer


@pytest.mark.parametrize(
    ("rows", "option", "message"),
    [
        ("other", "--gate=0", "did not run on the same task and sites"),
        ("same", "--baseline=alon", "Did you mean alone?"),
        ("same", "--score=acuracy", "Did you mean accuracy?"),
        ("same", "--gate=nan", "a margin of 0 or more"),
        ("same", "--strict", "needs --gate"),
    ],
)
def test_bad_questions_exit_with_2(job, verdict, rows, option, message):
    jobs = job("alone", "local", {"a": 0.5}), job("shared", "fedavg", {"a": 0.5}, rows=rows)
    status, error = verdict(*jobs, option)
    assert status == 2
    assert message in error


def test_tracking_names_the_missing_extra(job, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert main(["track", job("a", "fedavg", {"a": 0.5}), f"--tensorboard={tmp_path}"]) == 2
    assert "needs the extra 'tensorboard'. Run: " in capsys.readouterr().err


def test_following_copies_what_is_new_until_the_job_ends(job, tmp_path, monkeypatch):
    monkeypatch.setattr("fedloom.runtime.extras.find_spec", lambda module: True)
    output = OutputFolder(Path(job("run", "fedavg", {"a": 0.5})))
    records = output.read_metrics()
    output.write_metrics(records[:1])
    output.note_end("running")

    def finish(seconds):
        output.write_metrics(records)
        output.note_end("completed")

    with mock.patch.object(tracking, "TensorBoard") as board, mock.patch("time.sleep", finish):
        assert main(["track", str(output.path), "--tensorboard=logs", "--follow"]) == 0
    first, second = (call.args[2] for call in board.return_value.add.call_args_list)
    assert (first["test_accuracy/mean", 0], second["test_accuracy/mean", 1]) == (0.1, 0.5)
    assert not first.keys() & second.keys()


def test_tensorboard_gets_each_value_once(job, tmp_path):
    reading = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")
    folder = job("run", "fedavg", {"a": 0.5, "../b": 0.75})
    for _ in range(2):
        assert main(["track", folder, f"--tensorboard={tmp_path / 'logs'}"]) == 0
    events = reading.EventAccumulator(str(tmp_path / "logs" / "run" / "j")).Reload()
    as_array = import_module("tensorboard.util.tensor_util").make_ndarray

    def values(tag):
        return [(event.step, as_array(event.tensor_proto).item()) for event in events.Tensors(tag)]

    assert values("validation_loss") == [(0, 2.5)]
    assert values("test_accuracy/mean") == [(0, pytest.approx(0.1)), (1, 0.625)]


@pytest.mark.thorough
def test_mlflow_gets_each_job_once(job, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow")
    folder = job("run", "fedavg", {"<a>": 0.5, "../a=": 0.75})
    for _ in range(2):
        assert main(["track", folder, f"--mlflow={tmp_path / 'mlflow.db'}"]) == 0
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path / 'mlflow.db'}")
    [run] = client.search_runs([client.get_experiment_by_name("fedloom").experiment_id])
    assert (run.info.status, run.data.params["method.name"]) == ("FINISHED", "fedavg")
    by_site = [v for key, v in run.data.metrics.items() if key.startswith("test_accuracy_by_site")]
    assert sorted(by_site) == [0.5, 0.75]
