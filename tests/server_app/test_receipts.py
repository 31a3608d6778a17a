import shutil

import pytest

from fedloom.errors import JobError
from tests.support.fleet import FleetGrid, run_federated
from tests.support.privacy import PRIVATE


def test_the_coordinator_tells_a_site_whose_whole_kit_was_rolled_back(kits, recipe, tmp_path):
    job, kit = recipe(*PRIVATE, "federation.sites=north"), kits.site("north")
    shutil.copytree(kit, tmp_path / "backup")
    run_federated(job, FleetGrid(kits), tmp_path / "jobs" / "first")
    shutil.rmtree(kit)
    shutil.copytree(tmp_path / "backup", kit)
    with pytest.raises(JobError, match="north: its privacy ledger was deleted or restored"):
        run_federated(job, FleetGrid(kits), tmp_path / "jobs" / "second")
