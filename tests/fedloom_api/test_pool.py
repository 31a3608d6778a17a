import pytest

from fedloom.errors import JobError
from fedloom.recipe import SimulationSettings
from fedloom_api.launcher import pool
from fedloom_api.launcher.pool import Machine, Pool, size_pool
from fedloom_api.launcher.workers import start_ray

GB = 10**9


@pytest.mark.parametrize(
    ("machine", "parameters", "wish", "expected"),
    [
        (Machine(2, 24 * GB), 135e6, {}, Pool(2, 1)),
        (Machine(128, 512 * GB), 135e6, {}, Pool(8, 16)),  # no more workers than sites
        (Machine(8, 8 * GB), 135e6, {}, Pool(2, 4)),
        (Machine(16, 16 * GB), 7e9, {}, Pool(1, 16)),
        (Machine(8, 64 * GB), 135e6, {"workers": 2}, Pool(2, 4)),
        (Machine(8, 64 * GB), 135e6, {"threads": 4}, Pool(2, 4)),
    ],
)
def test_the_pool_fits_cores_memory_and_eight_sites(machine, parameters, wish, expected):
    assert size_pool(machine, 8, int(parameters), SimulationSettings(**wish)) == expected


def test_a_containers_memory_limit_is_honoured(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("max")
    assert Machine.detect().memory > GB
    (tmp_path / "memory.max").write_text(str(GB))
    assert Machine.detect().memory == GB


def test_a_ray_that_does_not_start_is_explained(monkeypatch):
    def time_out(*arguments, **options):
        raise Exception("The current node timed out during startup.")

    monkeypatch.setattr("ray.init", time_out)
    monkeypatch.setattr("os.environ", {})
    with pytest.raises(JobError, match=r"Ray did not start: The current node timed out.*less busy"):
        start_ray(Pool(1, 1))
