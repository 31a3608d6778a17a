"""Standard errors and subgroups, and what a site's policy lets out of them."""

import json

import pytest
from scipy import stats

from fedloom.errors import InputError, JobError
from fedloom_cli.main import main
from tests.support import tiny
from tests.support.fleet import FleetGrid, run_federated
from tests.support.in_process import run_job

MARKER = "Zq7-patient-marker"
SHORT = ("method.name=fedavg", "method.rounds=1", "train.steps=1")
ROWS = [row | {"sex": ["f", "m", MARKER, ""][int(row["input"]) % 4]} for row in tiny.rows()]


def scored(outputs):
    return [record for record in outputs.records if record["stage"] == "after"]


@pytest.fixture
def simulate(recipe, tmp_path):
    def run(*overrides, rows=ROWS):
        data = f"data.path={tiny.save_rows(tmp_path / 'rows.jsonl', rows)}"
        return run_job(recipe(*SHORT, data, "partition.sites=1", *overrides), tmp_path / "out")

    return run


def test_the_standard_error_is_that_of_the_single_rows(simulate):
    rows = [row | {"id": str(n), "group": ""} for n, row in enumerate(tiny.rows(20))]
    [record] = scored(simulate("eval.subgroup=id", rows=rows))
    losses = [scores["means"]["loss"] for scores in record["subgroups"].values()]
    assert record["scores"]["rows"] == len(losses) > 2
    assert record["scores"]["errors"]["loss"] == pytest.approx(stats.sem(losses), rel=1e-4)


def test_a_subgroup_has_the_rows_of_its_value(simulate):
    [record] = scored(simulate("eval.subgroup=w", rows=[r | {"w": r["lang"]} for r in ROWS]))
    assert record["subgroups"].keys() == record["languages"].keys()
    for name, scores in record["languages"].items():
        assert record["subgroups"][name]["means"] == pytest.approx(scores["means"], rel=1e-5)


@pytest.mark.parametrize(("column", "message"), [("age", "no row has"), ("input", "content")])
def test_a_column_that_is_no_subgroup_is_refused(simulate, column, message):
    with pytest.raises(InputError, match=message):
        simulate(f"eval.subgroup={column}")


@pytest.mark.parametrize("public", ["validation", "test"])
def test_a_private_site_tells_neither_unless_its_test_rows_are_public(simulate, public, capsys):
    private = ("privacy.epsilon=8", f"simulation.public_splits={public}", "data.test_share=0.6")
    job = simulate("eval.subgroup=sex", *private)
    [record] = scored(job)
    assert ("subgroups" in record) == ("errors" in record["scores"]) == (public == "test")
    assert main(["verdict", str(job.path), "--gate=100"]) == 0
    assert ("are not checked at site-0" in capsys.readouterr().out) == (public != "test")
    assert main(["verdict", str(job.path), "--gate=100", "--strict"]) == (public != "test")


def test_a_real_site_names_only_what_it_lists_and_gets_its_verdict(recipe, kits, tmp_path, capsys):
    def run(name, *overrides):
        job = recipe(
            *SHORT, "federation.sites=south", "eval.subgroup=sex", "data.test_share=0.5", *overrides
        )
        return run_federated(job, FleetGrid(kits), tmp_path / name, False)

    path = str(tiny.save_rows(kits.data / "south.jsonl", ROWS))
    kits.edit("south", data={"default": {"path": path, "subgroups": {"sex": ["f", "m"]}}})
    with pytest.raises(JobError, match=r"south: its data set's subgroups do not include"):
        run("prying", "eval.subgroup=group")

    jobs = run("alone", "method.name=local"), run("shared")
    assert MARKER not in json.dumps([job.records for job in jobs])
    assert main(["verdict", *(str(job.path) for job in jobs), "--json"]) == 0
    [verdicts] = json.loads(capsys.readouterr().out)["verdicts"]
    found = {finding["subject"]["subgroup"]: finding for finding in verdicts["findings"]}
    assert {None, "sex f", "sex m", "sex other", "lang de"} <= found.keys()
    alone, shared = (job.summary["sites"]["south"]["after"]["loss"] for job in jobs)
    low, high = found[None]["gains"]["shared"]["interval"]
    assert low < found[None]["gains"]["shared"]["value"] == pytest.approx(alone - shared)
    assert high > alone - shared
