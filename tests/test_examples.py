"""The examples, as a user would run them but over a grid in memory.

`.ci/check-install` and tests/end_to_end/test_flwr_run.py run the same files on Ray.
"""

import runpy
import sys
import tomllib

import pytest
import torch
from flwr.app import Context, RecordDict
from flwr.cli.config_utils import load_and_validate
from torch.testing import assert_close

from fedloom.errors import InputError, JobError
from fedloom.messages.wire import unpack_reply
from fedloom.recipe.loading import load_recipe
from tests.support import labelled, reference, tiny
from tests.support.extensions import EXAMPLES
from tests.support.fleet import FleetGrid, run_federated
from tests.support.in_process import MemoryGrid, run_job, serve
from tests.support.kits import LANGUAGES
from tests.support.processes import ROOT

OWN = (f"method.name={EXAMPLES}/own_method.py:SparseMomentum", "lora.merge=frozen-a")


class AppGrid:
    def __init__(self, client, config):
        self._client, self._config, self.uploads = client, config, []

    def get_node_ids(self):
        return [10, 11]

    def send_and_receive(self, messages, timeout):
        replies = []
        for number, message in enumerate(messages):
            context = Context(1, 1, {"partition-id": number}, RecordDict(), self._config)
            replies.append(self._client(message, context))
            self.uploads.append(replies[-1].content["arrays"].to_torch_state_dict())
        return replies


@pytest.mark.parametrize("rule", ["svd", "fedsvd"])
def test_the_flower_app_tunes_an_adapter_that_stock_peft_loads(model, tmp_path, rule):
    project = EXAMPLES / "flower_app" / "pyproject.toml"
    load_and_validate(project)
    config = tomllib.loads(project.read_text())["tool"]["flwr"]["app"]["config"]
    config |= {"model": str(model), "out": str(tmp_path), "rule": rule}
    app = runpy.run_path(str(project.with_name("lora_app.py")))
    grid = AppGrid(app["client"], config)
    app["server"](grid, Context(1, 0, {}, RecordDict(), config))

    def loss(adapter):
        network, tokenizer = reference.load(model, adapter)
        rows = [tokenizer(row, return_tensors="pt").input_ids for c in app["ROWS"] for row in c]
        return sum(network(input_ids=row, labels=row).loss.item() for row in rows)

    assert loss(tmp_path) < loss(None) - 0.1
    assert any("lora_A" in name for name in grid.uploads[0]) == (rule == "svd")


def test_the_api_example_runs(model, tmp_path, monkeypatch, capsys):
    def in_memory(recipe, out, resume, watcher, debug):
        run_job(recipe.model_copy(update={"train": recipe.train.model_copy(update=quick)}), out)

    quick = {"steps": 1}
    monkeypatch.setattr("fedloom_api.launcher.supervisor.simulate", in_memory)
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "job"), str(model)])
    runpy.run_path(str(EXAMPLES / "run_and_predict.py"), run_name="__main__")
    row = {"instruction": "Wie heißt dieses Land auf Deutsch?", "input": "Spain"}
    answer = reference.respond(*reference.load(tmp_path / "job" / "merged"), row, 16)
    printed = capsys.readouterr().out
    assert printed.count("test loss") == 2
    assert f"Answer: {answer!r}" in printed


def test_the_own_method_as_released_gives_the_same_adapter(recipe, tmp_path):
    released = f"method.name={ROOT}/tests/released/own_method.py:SparseMomentum"
    now, then = (
        run_job(recipe(*OWN, "method.rounds=2", method), tmp_path / name)
        for name, method in (("now", OWN[0]), ("then", released))
    )
    assert now.outcome() == then.outcome()


def test_the_own_task_as_released_gives_the_same_model(recipes, tmp_path):
    rows, released = labelled.points(), f"task.kind={ROOT}/tests/released/own_task.py:Points"
    now = run_job(recipes.on_points(rows), tmp_path / "now")
    assert now.outcome() == run_job(recipes.on_points(rows, released), tmp_path / "then").outcome()


def test_the_own_method_is_fedavg_without_its_two_ideas(recipe, tmp_path):
    own = run_job(recipe(*OWN, "method.options={share=1, momentum=0}"), tmp_path / "own")
    fedavg = run_job(recipe(*OWN, "method.name=fedavg"), tmp_path / "fedavg")
    assert_close(own.adapter(), fedavg.adapter(), atol=1e-5, rtol=0)


def test_the_own_method_uploads_few_changes_adds_momentum_and_resumes(recipe, tmp_path):
    changes = {1: [], 2: []}

    def note_changes(asked, message):
        sent, reply = grid.requests, serve(message)
        if asked.action == "train":
            [start] = [r.tensors for r in sent if r.instructions == asked]
            upload = unpack_reply(reply.content).tensors
            changes[asked.round].append({name: upload[name] - start[name] for name in upload})
        return reply

    settings = (*OWN, "method.options={share=0.25, momentum=0.5}", "method.weights=equal")
    grid = MemoryGrid(intercept=note_changes)
    whole = run_job(recipe(*settings, "method.rounds=2"), tmp_path / "whole", grid)
    for name, change in changes[2][0].items():
        assert change.count_nonzero() / change.numel() == pytest.approx(0.25, abs=0.02)
        first, second = (torch.stack([c[name] for c in changes[n]]).mean(0) for n in (1, 2))
        assert_close(whole.adapter()[name], 1.5 * first + second)  # B starts at zero

    run_job(recipe(*settings, "method.rounds=1"), tmp_path / "parts")
    parts = run_job(recipe(*settings, "method.rounds=2"), tmp_path / "parts", resume=True)
    assert_close(parts.adapter(), whole.adapter(), atol=0, rtol=0)


def test_the_own_method_is_private_like_any_other(recipe, tmp_path):
    job = run_job(recipe(*OWN, "method.rounds=1", "privacy.epsilon=8"), tmp_path / "job")
    assert all(0 < site["epsilon"] <= 8 for site in job.summary["sites"].values())


def test_real_sites_run_the_own_method_only_once_they_list_it(recipe, kits, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    job = recipe(*OWN, "method.rounds=1").without_simulation()
    assert job.method.name == "own_method:SparseMomentum"
    with pytest.raises(JobError, match="its policy does not allow the method"):
        run_federated(job, FleetGrid(kits), tmp_path / "refused")
    for site in LANGUAGES:
        allow = {"methods": [job.method.name], "models": [kits.model_name], "min_rows": 1}
        kits.edit(site, allow=allow)
    assert run_federated(job, FleetGrid(kits), tmp_path / "job").summary["status"] == "completed"


def test_an_own_method_is_found_beside_its_recipe_and_is_checked_before_any_output(model, tmp_path):
    path = tiny.save_recipe(tmp_path, model)
    path.write_text(
        path.read_text().replace('"ldes"', '"mine:Mine"').replace(', merge = "average"', "")
    )
    (tmp_path / "mine.py").write_text("class Mine: pass")
    job = load_recipe(path)
    assert (job.method.name, job.lora.merge) == (f"{tmp_path}/mine.py:Mine", "frozen-a")
    with pytest.raises(InputError, match=r"must have a static method run\(job, start\)"):
        run_job(job, tmp_path / "out")
    with pytest.raises(InputError, match="cannot import absent:Mine: ModuleNotFoundError"):
        run_job(load_recipe(path, ["method.name=absent:Mine"]), tmp_path / "out")
    assert not (tmp_path / "out").exists()
