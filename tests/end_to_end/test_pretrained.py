"""The main recipe, shortened, with its real model and built-in rows."""

from statistics import fmean

import pytest
import torch

from fedloom.errors import InputError
from fedloom.recipe.loading import load_recipe
from tasks.data.built_in.cldr import cldr_rows
from tasks.models.hub import find_model
from tests.support import reference
from tests.support.in_process import Outputs

pytestmark = [pytest.mark.end_to_end, pytest.mark.pretrained]


def test_smollm2_learns_and_stock_peft_agrees(start, tmp_path):
    try:
        model = find_model(load_recipe("multilingual").task.model)
    except InputError as error:
        pytest.skip(str(error))
    short = ["partition.sites=2", "method.rounds=1", "eval.max_rows=2", "data.test_share=0.006"]
    pool = ["simulation.workers=1", "simulation.threads=1"]  # loads the model once
    settings = [f"--set={setting}" for setting in short + pool]
    command = start("fedloom", "simulate", "multilingual", f"--out={tmp_path / 'out'}", *settings)
    assert command.wait() == 0, command.output

    outputs = Outputs(tmp_path / "out")
    assert load_recipe(outputs.path / "recipe.toml").task.revision == model.revision
    scores = outputs.summary["sites"]["site-0"]
    rows = outputs.rows(list(cldr_rows()), "site-0", "test")
    stock = reference.load(model.folder, outputs.path / "adapter")
    with torch.no_grad():
        loss = fmean(reference.loss(*stock, row).item() for row in rows)
    assert scores["after"]["loss"] == pytest.approx(loss, abs=1e-3)
    assert scores["after"]["loss"] < scores["before"]["loss"]
