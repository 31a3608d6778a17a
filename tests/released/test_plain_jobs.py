"""Jobs without privacy that stopped in round 2. Their rows have groups, and the real sites a `unit`
that is coarser than those. A row that changed its split on resuming would change the result."""

from pathlib import Path

import pytest
from safetensors.torch import load_file

import fedloom_api
from tests.released.support import assert_holds, assert_same_metrics, fedloom, ledger, resume_job


@pytest.mark.parametrize("name", ["plain_simulation", "plain_federation"])
def test_the_resumed_job_equals_its_unbroken_twin(released, name):
    expected = released(name)
    resume_job()

    result, twin = fedloom_api.load_result("job"), expected["twin"]
    weights = load_file("job/adapter/adapter_model.safetensors")
    assert weights.keys() == twin["weights"].keys()
    assert_holds({name: tensor.tolist() for name, tensor in weights.items()}, twin["weights"])
    assert_same_metrics(result.metrics, twin["metrics"])
    for key in ("job", "status", "rounds", "cost", "sites", "languages"):
        assert_holds(result.summary[key], twin["summary"][key], key)
    for site, state in expected["states"].items():
        assert_holds(ledger(state), twin["sites"][site]["ledger"], site)


@pytest.mark.thorough
def test_the_report_of_a_stopped_job_is_built(released):
    expected = released("plain_simulation")
    fedloom("report", "job")
    page = Path("job/report.html").read_text(encoding="utf-8")
    for site in expected["states"]:
        assert site in page


@pytest.mark.thorough
@pytest.mark.end_to_end
@pytest.mark.parametrize("name", ["plain_simulation", "private_simulation"])
def test_the_job_resumes_on_flower_s_engine(released, name):
    expected = released(name)
    result = fedloom_api.simulate("job/recipe.toml", "job", resume=True, watch=None)

    assert result.summary["status"] == "completed"
    for site, state in expected["states"].items():
        assert len(ledger(state)["events"]) == len(
            expected["twin"]["sites"][site]["ledger"]["events"]
        )
