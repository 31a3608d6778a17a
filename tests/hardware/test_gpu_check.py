"""`fedloom doctor --gpu`, at the tiny size that it takes without a GPU."""

import subprocess
import sys

import pytest
import torch

from client_app.gpu_check import gradients, models
from fedloom_cli.main import main
from tests.support.processes import ROOT

ONLY_ITS_THREE_LIBRARIES = """
import runpy, sys
import peft, transformers.trainer
for name in ("pydantic", "flwr", "opacus", "datasets", "click", "cryptography"):
    sys.modules[name] = None
runpy.run_module("client_app.gpu_check", run_name="__main__")
"""


def verdicts(capsys):
    return [line.split()[:2] for line in capsys.readouterr().out.splitlines()[1:]]


@pytest.fixture
def doctor(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return lambda: main(["doctor", "--gpu", "--shape=tiny" if device == "cpu" else "--shape=135m"])


def test_sound_code_passes_every_check(doctor, capsys):
    assert doctor() == 0
    checks = ["float32"] * 3 + ["memory"] + ["bfloat16"] * 3 + ["speed"] * 2
    assert verdicts(capsys) == [["ok", check] for check in checks]


@pytest.mark.thorough
def test_a_fault_in_the_adapters_or_the_clipping_fails_it(doctor, capsys, monkeypatch):
    def fuse_at_another_scale(model):
        for layer in model.modules():
            if hasattr(layer, "lora_A"):
                layer.scaling["default"] *= 1.5

    clip = gradients.clip
    with monkeypatch.context() as patch:
        patch.setattr(gradients, "clip", lambda found, norm: clip(found, 2 * norm))
        assert doctor() == 1
    assert [n for n, (verdict, _) in enumerate(verdicts(capsys)) if verdict == "failed"] == [2, 6]
    monkeypatch.setattr(models, "fuse", fuse_at_another_scale)
    assert doctor() == 1
    assert verdicts(capsys)[1] == ["failed", "float32"]


@pytest.mark.thorough
def test_it_runs_without_fedlooms_other_dependencies():
    command = [sys.executable, "-c", ONLY_ITS_THREE_LIBRARIES]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Fedloom: " in done.stdout
