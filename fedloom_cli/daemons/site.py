"""Keeps a SuperNode and the resident worker running for one site."""

import logging
import socket
import sys
import time
from pathlib import Path

from client_app.site_file import FILE_NAME, SiteFile, load_site_file
from fedloom import __version__, is_compatible
from fedloom.extras import require_extras
from fedloom.keys import read_private_key
from fedloom.kit import kit_file
from fedloom_cli.daemons.children import Child, flower_program
from fedloom_cli.daemons.service import Service
from fedloom_cli.remote.joining import greet, present_key
from fedloom_cli.remote.link import LinkError, trusting

_RETRY_SECONDS = 3

_log = logging.getLogger(__name__)


def run_site(kit: Path, state: Path | None) -> None:
    """A site file that stops being valid ends the service: an outdated policy must not bind."""
    site = _checked_site(kit, state)
    service = Service(site.state)
    with service.held():
        while not service.stopping:
            _serve(kit_file(kit, FILE_NAME), _checked_site(kit, site.state), service)


def _checked_site(kit: Path, state: Path | None) -> SiteFile:
    site = load_site_file(kit, state)
    read_private_key(site.key)
    trusting(site.ca)
    if site.role == "weak":
        require_extras("A weak site", "votes")
    return site


def _serve(file: Path, site: SiteFile, service: Service) -> None:
    port = _free_port()
    worker_command = [sys.executable, "-m", "client_app.worker", file, site.state, port]
    worker = Child("The worker", [*worker_command, service.secret_file], service.folder)
    node_command = [
        flower_program("flower-supernode"),
        *("--superlink", site.coordinator, "--root-certificates", site.ca),
        *("--auth-supernode-private-key", site.key),
        # The node then runs nothing itself, and hands its messages only to our worker.
        *("--isolation", "process", "--superexec-auth-secret-file", service.secret_file),
        *("--host", "127.0.0.1", "--port", port),
    ]
    node = Child("The SuperNode", node_command, service.folder)
    next_try = 0.0
    try:
        for _ in service.ticks([file, site.ca, site.key]):
            if worker.keep_running():
                node.stop()  # it would wait a minute for the reply that the last worker owed it
            if node.is_due() and time.monotonic() >= next_try:
                if _may_join(site, service):
                    node.start()
                next_try = time.monotonic() + _RETRY_SECONDS
            service.show(ready=worker.running and node.running)
    finally:
        node.stop()
        worker.stop()


def _may_join(site: SiteFile, service: Service) -> bool:
    try:
        version = greet(site).version
        present_key(site, take_over=True)
    except LinkError as error:
        service.report(str(error))
        return False
    service.report(None)
    _log.info("Joining %s as %s.", site.coordinator, site.name)
    if not is_compatible(version):  # it joins all the same, so that operators are told why
        _log.warning(
            "The coordinator runs Fedloom %r and this site %s, so every request will be refused.",
            *(version, __version__),
        )
    return True


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
