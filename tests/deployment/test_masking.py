"""A federation as provisioning leaves it, on real daemons."""

import pytest
import torch

import fedloom_api
from fedloom.recipe.loading import load_recipe
from tests.support import tiny
from tests.support.federation import MARKS, Federation
from tests.support.hosts import COORDINATOR
from tests.support.in_process import run_job
from tests.support.masked import SITES
from tests.support.tools import require_tool

pytestmark = [*MARKS, pytest.mark.thorough]

NO_WAKING = "method.patience=2"  # which a plain job does not need, and so would differ by


def test_four_sites_run_the_main_job_masked_through_crashes(tmp_path, model):
    require_tool("nginx")
    with Federation(tmp_path / "federation", model, languages=SITES, masked=True) as federation:
        kits = federation.kits
        federation.until_online()
        command = federation.submit("main", NO_WAKING)

        def masks(site):
            return sum(entry.get("action") == "mask" for entry in kits.audit(site))

        federation.until(lambda: masks("north") >= 2)
        federation.process("south", "client_app.worker").kill()
        federation.until(lambda: masks("north") >= 3)
        federation.process(COORDINATOR, "flwr-serverapp").kill()
        assert command.wait() == 0, command.output
        status, printed = federation.run("west", "scores", kits.site("west"))
        assert (status, "Test loss" in printed) == (0, True)

    def simulated(name, *overrides):
        given = (f"task.model={model}", f"data.path={kits.data}", NO_WAKING, *overrides)
        return run_job(load_recipe("multilingual", given), tmp_path / name)

    real = federation.outputs("main")
    masked = simulated(
        "masked", "federation.secure_aggregation=true", "simulation.share_scores=false"
    )
    assert real.outcome() == masked.outcome()
    # The factors themselves may be turned another way by the merge.
    ours, plain = (tiny.products(job.adapter()) for job in (real, simulated("plain")))
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=0)
    kept = b"".join(path.read_bytes() for path in federation.state.rglob("*") if path.is_file())
    for site in SITES:
        own = fedloom_api.own_scores(kits.site(site)).as_dict()["outcome"]["result"]["value"]
        assert str(own)[:9].encode() not in kept
    assert str(real.summary["outcome"]["result"]["value"])[:9].encode() in kept
