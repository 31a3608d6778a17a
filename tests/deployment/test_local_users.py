"""What another user on the coordinator's machine, or on a site's, can reach."""

import os
import re
import subprocess
import sys

import httpx
import pytest

from fedloom.flower.internals import socket_address
from fedloom_api.daemons.service import Service
from tests.support.federation import MARKS
from tests.support.hosts import COORDINATOR

pytestmark = MARKS

# It starts as root, since the interpreter itself may be closed to other users.
STRANGER = """
import os, socket, sys
os.chdir(sys.argv[1])  # past the closed folders of the test itself
os.setgroups([]), os.setgid(65534), os.setuid(65534)
for path in sys.argv[2:]:
    try:
        socket.socket(socket.AF_UNIX).connect(path) if path.endswith(".sock") else open(path)
    except PermissionError:
        continue
    print(path)
"""


def within_a_strangers_reach(kit, paths):
    """In a kit whose own folder is open, as a careless copy's is."""
    kit.chmod(0o755)
    command = [sys.executable, "-I", "-c", STRANGER, kit, *(p.relative_to(kit) for p in paths)]
    return subprocess.check_output(command, text=True).splitlines()


def test_no_port_is_open_but_nginxs_two(federation):
    listening = set()
    for host, daemon in federation.daemons.items():
        with federation.hosts.on(host):
            table = subprocess.check_output(["ss", "-Hltunp"], text=True).splitlines()
        ours = {str(process.pid) for process in daemon.alive()}
        lines = [line for line in table if ours.intersection(re.findall(r"pid=(\d+)", line))]
        listening |= {(host, line.split()[4]) for line in lines}
    address = federation.hosts.address
    assert listening == {(COORDINATOR, f"{address}:{port}") for port in federation.ports.values()}


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")
@pytest.mark.parametrize(
    ("host", "calls"),
    [
        (COORDINATOR, ["control/list-nodes", "runtime/acquire-task", "fleet/activate-node"]),
        ("north", ["runtime/acquire-task"]),
    ],
)
def test_flowers_routes_and_the_state_are_for_the_services_own_user(federation, host, calls):
    kit = federation.kits.coordinator if host == COORDINATOR else federation.kits.site(host)
    socket = Service(kit / "state").socket
    with httpx.Client(transport=httpx.HTTPTransport(uds=socket_address(socket))) as owner:
        for call in calls:
            headers = {"content-type": "application/protobuf"}
            status = owner.post(f"http://localhost/v1/{call}", headers=headers).status_code
            assert status == (401 if call.startswith("fleet") else 200)  # a site signs its calls

    kept = [*kit.glob("*.key"), *filter(os.path.isfile, (kit / "state").rglob("*"))]
    assert within_a_strangers_reach(kit, [socket, *kept, kit / "ca.crt"]) == ["ca.crt"]
