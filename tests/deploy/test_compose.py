"""What Compose makes of its files. No container is started."""

import json
from pathlib import Path

import pytest

from server_app.federation.coordinator_kit import Listening
from tests.support.manifests import DEPLOY, ROOT, parse, run

VARIABLES = {
    "FEDLOOM_USER": "1000:1000",
    "FEDLOOM_KIT": "/srv/kit",
    "FEDLOOM_STATE": "/srv/state",
    "FEDLOOM_DATA": "/srv/data",
    "FEDLOOM_MODELS": "/srv/models",
}
VARIANTS = ["coordinator", "coordinator coordinator.models", "site", "site site.cuda site.models"]


def config(names, variables=VARIABLES, status=0):
    files = [f"--file={DEPLOY / 'compose' / name}.yaml" for name in names.split()]
    return run("docker-compose", *files, "config", "--format=json", env=variables, status=status)


def service_of(names):
    result = config(names)
    assert not result.stderr
    [service] = json.loads(result.stdout)["services"].values()
    return service


def test_every_file_is_checked():
    assert {path.stem for path in DEPLOY.glob("compose/*.yaml")} == set(" ".join(VARIANTS).split())


@pytest.mark.parametrize("names", VARIANTS)
def test_the_container_is_unprivileged_and_writes_only_its_state(names):
    service = service_of(names)
    assert service["user"] == "1000:1000"
    assert service["read_only"]
    assert service["cap_drop"] == ["ALL"]
    assert service["tmpfs"] == ["/tmp:mode=1777"]
    for volume in service["volumes"]:
        assert (volume["type"], volume["source"]) == ("bind", f"/srv{volume['target']}")
        assert not volume["bind"].get("create_host_path", True)
        assert volume.get("read_only", False) == (volume["target"] != "/state")


@pytest.mark.parametrize("role", ["coordinator", "site"])
def test_the_container_runs_and_probes_the_real_commands(role):
    service = service_of(role)
    started = parse(["fedloom", *service["command"]])
    assert (started.command, started.kit, started.state) == (role, Path("/kit"), Path("/state"))
    asked = parse(service["healthcheck"]["test"][1:])
    assert (asked.command, asked.state, asked.ready) == ("health", started.state, True)
    assert service["stop_grace_period"] == "30s"


def test_the_image_is_built_from_the_checkout_and_never_pulled():
    for service in map(service_of, ("coordinator", "site")):
        assert service["pull_policy"] == "build"
        assert Path(service["build"]["context"]) == ROOT
        assert (ROOT / service["build"]["dockerfile"]).is_file()


def test_only_the_coordinator_publishes_ports():
    assert "ports" not in service_of("site")
    published = [(int(p["published"]), p["target"]) for p in service_of("coordinator")["ports"]]
    assert published == [(port, port) for port in (Listening().port, Listening().operator_port)]


def test_the_overlays_add_a_gpu_and_model_folders():
    service = service_of("site site.cuda site.models")
    [device] = service["deploy"]["resources"]["reservations"]["devices"]
    assert (device["capabilities"], device["device_ids"]) == (["gpu"], ["0"])
    assert service["build"]["args"] == {"DEVICE": "cuda"}
    assert {v["target"] for v in service["volumes"]} == {"/kit", "/state", "/data", "/models"}


def test_a_missing_state_folder_is_named():
    assert "FEDLOOM_STATE" in config("site", VARIABLES | {"FEDLOOM_STATE": ""}, status=1).stderr
