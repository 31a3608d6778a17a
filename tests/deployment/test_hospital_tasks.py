"""Entities, several labels, preferences, masks and external validation, masked on real daemons."""

import pyarrow as pa
import pytest
import tomli_w
import torch
from pyarrow import parquet

from fedloom.recipe.loading import load_recipe
from tests.support import labelled, tiny
from tests.support.extensions import EXAMPLES
from tests.support.federation import MARKS, Federation
from tests.support.in_process import run_job
from tests.support.masked import SITES
from tests.support.tools import require_tool

pytestmark = [*MARKS, pytest.mark.thorough]

ROWS = {
    "coded": labelled.coded_texts(60),
    "tagged": labelled.tagged(200),
    "pairs": labelled.pairs(60),
    "outlined": labelled.outlined(180),
}
ALLOW = {
    "methods": ["fedavg", "evaluate"],
    "tasks": ["segmentation:Segmentation"],
}


def weights(job):
    """With LoRA's factors multiplied: the merge may turn them another way."""
    stored = job.predictor()
    return {name: one for name, one in stored.items() if "lora_" not in name} | tiny.products(
        stored
    )


def test_each_task_ends_as_its_simulation_does(tmp_path, recipes, model, monkeypatch):
    require_tool("nginx")
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES), prepend=":")
    folders = {path.name: str(path) for path in (recipes.encoder, model)}
    allow = ALLOW | {"models": list(folders), "min_rows": 1}
    federation = Federation(tmp_path / "federation", model, languages=SITES, masked=True)
    for number, site in enumerate(SITES):
        data = {name: {"path": str(tmp_path / name / f"{site}.parquet")} for name in ROWS}
        for name, rows in ROWS.items():
            (tmp_path / name).mkdir(exist_ok=True)
            parquet.write_table(pa.Table.from_pylist(rows[number::4]), data[name]["path"])
        federation.kits.edit(site, data=data, allow=allow, model_folders=folders)

    def run(job, data, task, *more):
        tables = {"task": task, "data": {"name": data, "test_share": 0.3}, "method": {"rounds": 1}}
        tables["train"] = {"steps": 2, "optimiser": "sgd", "learning_rate": 0.05}
        (path := tmp_path / f"{job}.toml").write_text(tomli_w.dumps(tables))
        status, printed = federation.operate(
            "submit", path, f"--out={federation.folder / job}", *(f"--set={one}" for one in more)
        )
        assert status == 0, printed
        return federation.outputs(job), load_recipe(path, [f"data.path={tmp_path / data}", *more])

    encoder = {"model": str(recipes.encoder), "labels": list(labelled.TOPICS)}
    tasks = {
        "coded": encoder | {"kind": "text-classification", "multi_label": True},
        "tagged": encoder | {"kind": "token-classification"},
        "pairs": {"kind": "preference", "model": str(model)},
        "outlined": {"kind": labelled.SEGMENTATION, "side": 16},
    }
    with federation:
        federation.until_online()
        jobs = {name: run(name, name, task, "train.head_rounds=0") for name, task in tasks.items()}
        given = ("method.name=evaluate", "task.start_from=coded")
        scored, _ = run("scored", "coded", tasks["coded"], *given)
        private = ("privacy.epsilon=8", "federation.test_only=west")
        noised, _ = run("private", "tagged", tasks["tagged"], *private)

    for name, (real, recipe) in jobs.items():
        simulated = run_job(recipe, tmp_path / f"simulated-{name}")
        torch.testing.assert_close(weights(real), weights(simulated), atol=1e-4, rtol=0)
        pooled = simulated.summary["pooled"]["after"]
        assert real.summary["pooled"]["after"] == pytest.approx(pooled, abs=2e-3)
    trained = jobs["coded"][0].summary["pooled"]["after"]
    assert scored.summary["pooled"]["after"] == pytest.approx(trained, abs=1e-4)
    assert [site["steps"] for site in noised.summary["sites"].values()] == [2, 2, 2, 0]
