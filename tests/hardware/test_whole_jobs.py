"""Every method on every task, on a GPU against the same job on the CPU."""

import json

import pytest
import torch

from client_app.local.cache import CACHE
from fedloom.methods.catalog import METHODS
from fedloom.recipe.task_kinds import TASKS
from fedloom_cli.main import main
from tests.support.in_process import run_job

pytestmark = pytest.mark.gpu

TRAINING_METHODS = [
    name for name, method in METHODS.items() if not (method.only_scores or method.only_sums)
]
PAIRS = [(m, k) for m in TRAINING_METHODS for k in TASKS if METHODS[m].needs in TASKS[k].offers]
PAIRS += [("fedavg", "multi-label")]
ENCODERS = ("text-classification", "multi-label", "token-classification")
# AdamW would blow up the rounding of a gradient that is nearly zero.
SHORT = (
    "method={rounds=3, levels=3, clusters=2, patience=9}",
    "train={steps=2, optimiser='sgd', learning_rate=0.05}",
    "eval.test_rows=8",
    "simulation.precision=float32",
)


def losses(job):
    return [site["after"]["loss"] for site in job.summary["sites"].values()]


def was_on_the_gpu():
    return all(parameter.is_cuda for parameter in CACHE._task.network.parameters())


@pytest.mark.parametrize(("method", "kind"), [p for p in PAIRS if p[0] != "dp-vote"])
def test_a_job_ends_where_it_does_on_the_cpu(recipes, tmp_path, monkeypatch, method, kind):
    # The two devices draw different masks from one seed.
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda values, *_, **__: values)
    settings = (kind, *SHORT, f"method.name={method}")
    expected = run_job(recipes(*settings, "simulation.device=cpu"), tmp_path / "cpu")
    found = run_job(recipes(*settings), tmp_path / "gpu")
    assert was_on_the_gpu()
    assert losses(found) == pytest.approx(losses(expected), rel=_tolerance(kind))


def _tolerance(kind):
    return 0.1 if kind in ENCODERS else 2e-3  # their attention has dropout of its own


@pytest.mark.parametrize("kind", sorted(TASKS.keys() - {"vision-language"}))
def test_a_private_job_runs_and_its_result_predicts(recipes, tmp_path, capsys, kind):
    method = "dp-vote" if kind == "text-generation" else "fedavg"
    private = ("privacy={epsilon=2, sample_rate=0.2}", "method.rounds=2", f"method.name={method}")
    recipe = recipes(kind, *private)
    job = run_job(recipe, tmp_path)
    assert was_on_the_gpu()
    assert all(0 < site["epsilon"] <= 2 for site in job.summary["sites"].values())
    if method == "dp-vote":
        assert len((tmp_path / "synthetic.jsonl").read_text().splitlines()) == 12
    else:
        capsys.readouterr()
        assert main(["predict", str(tmp_path), "--file", recipe.data.path]) == 0
        answers = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
        assert len(answers) >= 90
        assert all(isinstance(answer["prediction"], str | list) for answer in answers)


def test_responses_are_generated_and_scored(recipes, tmp_path):
    scored = ("eval.metrics=bertscore", f"eval.bertscore_model={recipes.encoder}")
    settings = ("instruction", *SHORT, *scored, "eval.bertscore_layer=1", "eval.max_new_tokens=4")
    expected = run_job(recipes(*settings, "simulation.device=cpu"), tmp_path / "cpu")
    found = run_job(recipes(*settings), tmp_path / "gpu")
    for site, facts in found.summary["sites"].items():
        assert facts["after"] == pytest.approx(expected.summary["sites"][site]["after"], abs=0.02)
