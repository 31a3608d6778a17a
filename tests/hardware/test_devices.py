"""Choosing devices, and sharing them among workers. GPUs are described here, and none is used."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from client_app.gate.site_file import load_site_file
from fedloom.errors import InputError
from fedloom.recipe import Hardware, SimulationSettings
from fedloom_api.checks import doctor
from fedloom_api.launcher.pool import Gpus, Machine, size_cluster_pool, size_pool
from server_app.federation.coordinator_kit import load_coordinator_kit
from tasks.base import Placement
from tasks.models import devices
from tests.support.kits import Kits

GB = 10**9


@pytest.mark.parametrize(
    ("gpus", "wish", "expected"),
    [
        (0, "auto", ("cpu",)),
        (2, "auto", ("cuda:0",)),
        (2, "cpu", ("cpu",)),
        (2, "cuda", ("cuda:0",)),
        (2, ["cuda:1"], ("cuda:1",)),
        (3, ["cuda:2", "cuda:0"], ("cuda:2", "cuda:0")),
    ],
)
def test_the_owners_wish_becomes_devices(monkeypatch, gpus, wish, expected):
    monkeypatch.setattr(devices, "gpu_count", lambda: gpus)
    assert devices.place(Hardware(device=wish)).devices == expected


@pytest.mark.parametrize(("gpus", "wish"), [(0, "cuda"), (2, "cuda:2"), (1, ["cuda:0", "cuda:1"])])
def test_a_missing_gpu_is_never_replaced_by_the_cpu(monkeypatch, gpus, wish):
    monkeypatch.setattr(devices, "gpu_count", lambda: gpus)
    with pytest.raises(InputError, match="cannot use cuda"):
        devices.place(Hardware(device=wish))


@pytest.mark.parametrize(
    "wish", ["", "cuda:", "cuda:01", 0, [], ["cuda:0"] * 2, ["cuda", "cuda:1"], ["cpu", "cuda:0"]]
)
def test_a_malformed_device_is_refused(wish):
    with pytest.raises(ValidationError, match="cuda:1"):
        Hardware(device=wish)


@pytest.mark.parametrize(
    ("placement", "native", "parameters", "expected"),
    [
        (Placement("cuda:0", precision="auto"), {"cuda:0"}, 1e8, torch.bfloat16),
        (Placement("cuda:0", precision="auto"), {"cpu"}, 7e9, torch.float32),
        (Placement("cuda:0", precision="float32"), {"cuda:0"}, 7e9, torch.float32),
        (Placement("cuda:0", {}, None, ("cuda:1",), "auto"), {"cuda:0"}, 7e9, torch.float32),
        (Placement(precision="auto"), set(), 7e9, torch.float32),
        (Placement(precision="auto"), {"cpu"}, 7e9, torch.bfloat16),
        (Placement(precision="auto"), {"cpu"}, 1e8, torch.float32),
        (Placement(precision="bfloat16"), set(), 1e8, torch.bfloat16),
    ],
)
def test_bfloat16_is_chosen_where_every_device_has_it(
    monkeypatch, placement, native, parameters, expected
):
    monkeypatch.setattr(devices, "has_bfloat16", native.__contains__)
    assert devices.base_dtype(placement, lambda: parameters) == expected


@pytest.mark.parametrize(
    ("gpus", "parameters", "wish", "workers", "share"),
    [
        (Gpus(1, 80 * GB), 135e6, {}, 8, 0.125),
        (Gpus(4, 80 * GB), 135e6, {}, 8, 0.5),
        (Gpus(2, 80 * GB), 7e9, {}, 4, 0.5),  # 27.5 GB each
        (Gpus(2, 80 * GB), 7e9, {"four_bit": True}, 8, 0.25),  # 18.75 GB
        (Gpus(2, 80 * GB, has_bfloat16=False), 7e9, {}, 2, 1.0),  # 41.5 GB
        (Gpus(1, 16 * GB), 7e9, {}, 1, 1.0),
        (Gpus(1, 80 * GB), 7e9, {"workers": 3}, 3, 0.3333),
        (Gpus(2, 80 * GB), 135e6, {"device": "cpu"}, 8, 0.0),
    ],
)
def test_eight_sites_share_the_gpus_as_memory_allows(gpus, parameters, wish, workers, share):
    pool = size_pool(Machine(32, 256 * GB, gpus), 8, int(parameters), SimulationSettings(**wish))
    assert (pool.workers, pool.gpu_share) == (workers, share)
    assert pool.environment()[devices.SHARE_VARIABLE] == str(share)


@given(st.integers(1, 8), st.integers(1, 200))
def test_ray_and_flower_find_room_for_every_worker(gpus, workers):
    machine = Machine(64, 512 * GB, Gpus(gpus, 80 * GB))
    pool = size_pool(machine, 1000, 10**6, SimulationSettings(workers=workers))
    assert int(gpus / pool.gpu_share) >= workers  # Flower's count
    assert gpus * (10_000 // math.floor(pool.gpu_share * 10_000 + 1e-6)) >= workers  # Ray's


def test_on_a_cluster_the_workers_go_to_the_nodes_with_gpus():
    nodes = [Machine(64, 256 * GB), *[Machine(16, 256 * GB, Gpus(4))] * 2]
    pool = size_cluster_pool(nodes, 100, 10**9, SimulationSettings())
    assert (pool.workers, pool.share, pool.gpu_share) == (8, 4, 1.0)
    pool = size_cluster_pool(nodes, 100, 10**9, SimulationSettings(workers=16))
    assert (pool.workers, pool.share, pool.gpu_share) == (16, 2, 0.5)
    assert size_cluster_pool(nodes, 100, 10**9, SimulationSettings(device="cpu")).gpu_share == 0
    with pytest.raises(InputError, match=r"no node .* offers a GPU"):
        size_cluster_pool(nodes[:1], 100, 10**9, SimulationSettings(device="cuda"))


def test_the_doctor_names_the_device_that_auto_means(kits, device, monkeypatch, tmp_path):
    monkeypatch.setattr(doctor, "_NVIDIA_DRIVER", tmp_path / "driver")
    site = load_site_file(kits.site("north"))
    [finding] = doctor._devices(site)
    assert finding.verdict == "ok"
    assert finding.text.startswith(f"{device} (")
    (tmp_path / "driver").touch()
    warnings = [f.text for f in doctor._devices(site) if f.verdict == "warning"]
    assert len(warnings) == (device == "cpu")


def test_the_coordinators_hardware_reaches_its_kit(tmp_path, model):
    kit = load_coordinator_kit(
        Kits(tmp_path / "f", model, device="cuda:1", four_bit=True).coordinator
    )
    assert (kit.devices, kit.four_bit, kit.gradient_checkpointing) == (["cuda:1"], True, None)
