import pytest

from fedloom.recipe.loading import load_recipe
from tests.support import tiny
from tests.support.federation import Federation
from tests.support.in_process import run_job
from tests.support.tools import require_tool


@pytest.fixture(scope="package")
def marker():
    return "Zq7-patient-marker"


@pytest.fixture(scope="package")
def running(tmp_path_factory, model, marker):
    require_tool("nginx")
    rows = [row | {"output": f"{row['output']} {marker}"} for row in tiny.rows()]
    with Federation(tmp_path_factory.mktemp("federation"), model, rows) as federation:
        yield federation


@pytest.fixture
def federation(running):
    """Shared, since it takes half a minute to start. A test puts back what it breaks."""
    running.until_online()
    yield running
    for job, facts in running.status()["jobs"].items():
        if facts["status"] in ("starting", "running"):
            running.operate("stop", job)


@pytest.fixture
def simulated(running, tmp_path):
    """The same job on the same files, in simulation."""

    def simulate(*overrides):
        given = (f"task.model={running.kits.model}", f"data.path={running.kits.data}", *overrides)
        return run_job(load_recipe("multilingual", given), tmp_path / "simulated")

    return simulate
