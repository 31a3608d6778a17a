"""The built-in recipes for labelled rows, on real SuperLink and SuperNode processes."""

import pyarrow as pa
import pytest
from pyarrow import parquet

from fedloom.recipe.loading import load_recipe
from fedloom.tensors import from_bytes
from tasks.data.built_in.digits import digit_rows
from tasks.data.built_in.icd10 import icd10_rows
from tasks.models.hub import find_model
from tests.support import labelled, tiny
from tests.support.federation import MARKS, Federation
from tests.support.in_process import run_job
from tests.support.kits import LANGUAGES
from tests.support.tools import require_tool

pytestmark = [*MARKS, pytest.mark.thorough]


@pytest.mark.pretrained
def test_synthetic_text_with_one_strong_and_two_weak_sites(tmp_path):
    require_tool("nginx")
    recipe, rows = load_recipe("synthetic-text"), list(icd10_rows())
    federation = Federation(tmp_path, recipe.task.model)
    kits = federation.kits
    for turn, site in enumerate(LANGUAGES):
        role, model = ("weak", recipe.synthesis.embedder) if turn else ("strong", recipe.task.model)
        find_model(model)
        kits.furnish(site, tiny.save_rows(kits.data / f"{site}.jsonl", rows[turn::8]))
        kits.edit(site, role=role, allow={"methods": ["dp-vote"], "models": [model]})
    with federation:
        federation.until_online()
        command = federation.submit(
            "text", "synthesis.pool=250", "train.steps=4", recipe="synthetic-text"
        )
        assert command.process.wait(timeout=1800) == 0, command.output
    job = federation.outputs("text")
    assert sorted(job.summary["synthetic"]["roles"].values()) == ["strong", "weak", "weak"]
    assert len((job.path / "synthetic.jsonl").read_bytes().splitlines()) == 50
    assert all(7.9 < site["epsilon"] <= 8 for site in job.summary["sites"].values())


def test_femam_with_a_site_that_is_killed_after_its_first_level(tmp_path):
    require_tool("nginx")
    federation = Federation(tmp_path, "cnn")
    kits, held = federation.kits, tmp_path / "held"
    held.mkdir()
    for turn, site in enumerate(LANGUAGES):
        own = [row for row in digit_rows() if int(row["label"]) % 3 == turn]
        parquet.write_table(pa.Table.from_pylist(own), held / f"{site}.parquet")
        kits.furnish(site, held / f"{site}.parquet")
    with federation:
        federation.until_online()
        command, later = federation.submit("levels", recipe="femam"), ("level-2", "level-5")
        federation.until(lambda: any(e.get("stage") in later for e in kits.audit("south")))
        federation.daemons["south"].end()
        federation.start("south")
        assert command.process.wait(timeout=900) == 0, command.output
    simulated = run_job(load_recipe("femam", [f"data.path={held}"]), tmp_path / "simulated")
    assert federation.outputs("levels").summary["sites"] == simulated.summary["sites"]
    [kept] = (kits.site("south") / "state").glob("jobs/*/model/model.safetensors")
    assert kept.read_bytes() == (simulated.path / "model/south/model.safetensors").read_bytes()


def test_sdfed_with_a_site_that_is_killed_between_rounds(tmp_path):
    require_tool("nginx")
    model = labelled.save_two_towers(tmp_path / "towers")
    federation = Federation(tmp_path, model)
    kits, held = federation.kits, tmp_path / "held"
    held.mkdir()
    for site, absent in zip(LANGUAGES, labelled.TOPICS, strict=True):
        own = [row for row in labelled.images() if row["label"] != absent]
        parquet.write_table(pa.Table.from_pylist(own), held / f"{site}.parquet")
        kits.furnish(site, held / f"{site}.parquet")
    settings = ("task.labels=cat,dog,owl", "method.rounds=4")

    def rounds_asked():
        return {e["round"] for e in kits.audit("south") if e.get("action") == "train"}

    with federation:
        federation.until_online()
        command = federation.submit("prompts", *settings, recipe="sdfed")
        federation.until(lambda: 2 in rounds_asked())
        federation.daemons["south"].end()
        assert 4 not in rounds_asked()  # so it has a trained prompt, and more training to do
        federation.start("south")
        assert command.process.wait(timeout=900) == 0, command.output
    recipe = load_recipe("sdfed", [f"task.model={model}", f"data.path={held}", *settings])
    simulated = run_job(recipe, tmp_path / "simulated")
    assert federation.outputs("prompts").summary["sites"] == simulated.summary["sites"]
    [kept] = (kits.site("south") / "state").glob("jobs/*/model/model.safetensors")
    assert kept.read_bytes() == (simulated.path / "model/south/model.safetensors").read_bytes()
    assert from_bytes(kept.read_bytes())["weight"].shape == (3, 16)
