"""`fedloom doctor` against small servers on loopback. The key's checks need a real coordinator."""

import errno
import socket
import ssl
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from fedloom import __version__
from fedloom_api.checks import doctor
from fedloom_api.provisioning import certificates
from fedloom_cli.main import main
from tests.support.kits import Kits


@contextmanager
def stand_in(kits, kit=None, host="127.0.0.1", version=__version__, behind=0, tls=True):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403)
            if version:
                self.send_header("X-Fedloom-Version", version)
            self.end_headers()

        def date_time_string(self, timestamp=None):
            return super().date_time_string(time.time() - behind)

    with HTTPServer((host, 0), Handler) as server:
        if tls:
            context, kit = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), kit or kits.coordinator
            context.load_cert_chain(kit / "server.crt", kit / "server.key")
            server.socket = context.wrap_socket(server.socket, server_side=True)
        kits.edit("north", coordinator=f"{host}:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield
        finally:
            server.shutdown()


@pytest.fixture
def problems(kits, capsys, monkeypatch):
    monkeypatch.setattr(doctor, "present_key", lambda site, take_over: None)

    def run_doctor():
        capsys.readouterr()
        status = main(["doctor", str(kits.site("north"))])
        output = capsys.readouterr().out
        found = [line.split()[1] for line in output.splitlines() if line.startswith("failed")]
        assert status == bool(found)
        assert "stock flower-supernode" in output
        assert not (kits.site("north") / "state").exists()
        return found

    return run_doctor


@pytest.mark.parametrize(
    ("server", "expected"),
    [
        ({}, []),
        ({"host": "127.0.0.2"}, ["name"]),
        ({"tls": False}, ["tls"]),
        ({"version": None}, ["tls"]),
        ({"version": "9.0.0"}, ["version"]),
        ({"behind": 60}, ["clock"]),
        ({"behind": -60}, []),  # Flower tolerates a site that is a little behind
        ({"behind": -600}, ["clock"]),
    ],
)
def test_the_coordinators_faults_are_told_apart(kits, problems, server, expected):
    with stand_in(kits, **server):
        assert problems() == expected


def test_another_federations_coordinator(kits, problems, tmp_path, model):
    with stand_in(kits, kit=Kits(tmp_path / "other", model).coordinator):
        assert problems() == ["ca"]


def test_an_expired_certificate(kits, problems):
    ca = kits.out / "ca"
    authority = certificates.Authority(
        certificates.tls_key(ca / "ca.key"), certificates.read_certificate(ca / "ca.crt")
    )
    key = certificates.tls_key(kits.coordinator / "server.key").public_key()
    expired = authority.for_server(key, ["127.0.0.1"], days=-0.01)
    certificates.write_certificate(kits.coordinator / "server.crt", expired)
    with stand_in(kits):
        assert problems() == ["expiry"]


def test_a_closed_port(kits, problems):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        kits.edit("north", coordinator=f"127.0.0.1:{unheard.getsockname()[1]}")
        assert problems() == ["tcp"]


def test_a_name_that_does_not_resolve(kits, problems, monkeypatch):
    def no_such_name(*arguments, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", no_such_name)
    kits.edit("north", coordinator="coordinator.invalid:8443")
    assert problems() == ["dns"]


def test_an_old_sqlite(kits, problems, monkeypatch):
    monkeypatch.setattr("sqlite3.sqlite_version_info", (3, 7, 17))
    with stand_in(kits):
        assert problems() == ["sqlite"]


def test_a_disk_without_locks(kits, problems, monkeypatch):
    def no_locks(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.lockf", no_locks)
    with stand_in(kits):
        assert problems() == ["disk"]


def test_the_sites_own_faults_are_all_listed(kits, problems, model, monkeypatch):
    monkeypatch.setattr(doctor.shutil, "disk_usage", lambda path: SimpleNamespace(free=10**6))
    (kits.data / "north.jsonl").write_text('{"instruction": "no output"}\n')
    (kits.site("north") / "site.key").unlink()
    kits.edit("north", device="cuda:99", model_folders={model.name: str(kits.data)})
    with stand_in(kits):
        assert problems() == ["key", "disk", "device", "data", "model"]
