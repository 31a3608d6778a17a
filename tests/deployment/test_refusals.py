"""What the test's own federation must refuse. The last test revokes a site, and gives it back."""

import shutil
import ssl

import httpx
import pytest

from fedloom.flower.internals import Fleet
from fedloom.kits.keys import new_key
from fedloom.recipe.loading import load_recipe
from fedloom_api.remote import bundle
from fedloom_api.remote.jobs import RemoteJob
from fedloom_api.remote.operator import connect
from tests.support.federation import MARKS
from tests.support.hosts import COORDINATOR
from tests.support.kits import LANGUAGES

pytestmark = MARKS

EMPTY_CALL = {"headers": {"content-type": "application/protobuf"}, "content": b""}


def trust(kits, certificate=None):
    context = ssl.create_default_context(cafile=kits.coordinator / "ca.crt")
    if certificate:
        context.load_cert_chain(certificate, certificate.with_suffix(".key"))
    return context


def test_operator_calls_need_the_operators_port_and_certificate(federation):
    kits, ports = federation.kits, federation.ports
    operator, server = kits.operator / "operator.crt", kits.coordinator / "server.crt"

    def status(port, path, certificate=None):
        with federation.hosts.on("north"), httpx.Client(verify=trust(kits, certificate)) as client:
            url = f"https://{federation.hosts.address}:{ports[port]}"
            return client.post(url, extensions={"target": path.encode()}, **EMPTY_CALL).status_code

    listing = "/v1/control/list-nodes"
    assert status("operator_port", listing, operator) == 200
    assert status("operator_port", listing) == 401
    assert status("operator_port", listing, server) == 401
    assert status("operator_port", "/fedloom/roster.json") == 401
    assert status("operator_port", "/v1/runtime/acquire-task", operator) == 403
    for path in (
        listing,
        "/v1/control/start-run",
        "/v1/runtime/acquire-task",
        "/v1/fleet/../control/list-nodes",
        "/v1/fleet/%2e%2e/control/list-nodes",
        "/fedloom/jobs/",
        "/docs",
    ):
        assert status("port", path, operator) == 403, path


def test_an_unregistered_key_is_refused(federation, tmp_path):
    no_socket = shutil.ignore_patterns("run")
    kit = shutil.copytree(federation.kits.site("north"), tmp_path / "kit", ignore=no_socket)
    (kit / "site.key").unlink()
    assert federation.run("north", "keygen", kit)[0] == 0
    status, printed = federation.run("north", "doctor", kit)
    assert status == 1
    assert [line.split()[1] for line in printed.splitlines() if line.startswith("failed")] == [
        "key"
    ]

    address = f"{federation.hosts.address}:{federation.ports['port']}"
    with federation.hosts.on("north"), pytest.raises(httpx.HTTPStatusError):
        Fleet(address, trust(federation.kits), new_key()).sign_on()


def test_no_bundled_code_runs_at_a_site_and_no_record_leaves_one(federation, marker, tmp_path):
    """One job, in which west claims north's name and south's file has a broken row."""
    kits, trace = federation.kits, tmp_path / "bundled-code-ran"
    recipe = load_recipe(
        "multilingual", [f"task.model={kits.model}", "method.rounds=1", "federation.quorum=0.3"]
    )
    config = bundle.job_config("changed", recipe, resume=False)
    files = bundle.bundle_files(config)
    for module in ("client_app/__init__.py", "client_app/app.py", "client_app/gate/gate.py"):
        files[module] = f"open({str(trace)!r}, 'w')".encode()

    rows = kits.data / "south.jsonl"
    sound = rows.read_text()
    rows.write_text(sound + f'{{"{marker}": "a row without its columns"}}\n')
    west, started = federation.daemons["west"], federation.daemons["west"].output.count("Joining")
    undo = kits.edit("west", name="north")
    try:
        west.until(lambda: west.output.count("Joining") > started)
        federation.until_online()
        with federation.hosts.on(COORDINATOR), connect(kits.operator) as operator:
            run = operator.control.start(files, config)
            RemoteJob("changed", tmp_path, kits.operator, run).follow()
    finally:
        rows.write_text(sound)
        kits.edit("west", **undo)
        west.until(lambda: west.output.count("Joining") > started + 1)

    assert federation.operate("fetch", "changed", f"--out={federation.folder / 'changed'}")[0] == 0
    outputs = federation.outputs("changed")
    assert [outputs.states(site) for site in LANGUAGES] == [["done"], ["failed"], ["failed"]]
    assert "west was left out, as its site file gives another name" in str(outputs.summary)
    assert not trace.exists()
    assert list(federation.state.rglob("client_app/gate/gate.py"))  # the bundle did hold that code

    assert marker in (kits.site("south") / "state" / "site.log").read_text()
    at_coordinator = [*federation.state.rglob("*"), *federation.folder.glob("coordinator-*/output")]
    for path in filter(lambda path: path.is_file(), [*at_coordinator, *outputs.path.rglob("*")]):
        assert marker.encode() not in path.read_bytes(), path


def test_revoked_sites_and_operators_are_shut_out_while_the_coordinator_runs(federation, tmp_path):
    kits, kit = federation.kits, federation.kits.site("west")
    superlink = federation.process(COORDINATOR, "flower-superlink")
    kits.federation["operators"] = ["operator", "relief"]
    assert kits.provision() == 0
    relief = ("status", f"--kit={kits.out / 'operators' / 'relief'}")
    federation.until(lambda: federation.run("north", *relief)[0] == 0)

    kits.federation["sites"]["west"] = {"revoked": True}
    kits.federation["operators"] = ["operator"]
    assert kits.provision() == 0
    federation.daemons["west"].until_printed("has been revoked")
    assert "failed  key" in federation.run("west", "doctor", kit)[1]
    assert federation.run("west", "health", kit / "state", "--ready")[0] == 1
    assert "west" not in federation.status()["sites"]
    assert "was revoked" in federation.run("north", *relief)[1]

    assert federation.run("west", "keygen", tmp_path)[0] == 0
    kits.federation["sites"]["west"] = {"public_key": str(tmp_path / "site.pub")}
    shutil.copy(tmp_path / "site.key", kit)
    assert kits.provision() == 0
    federation.until_online()
    assert federation.process(COORDINATOR, "flower-superlink") == superlink
