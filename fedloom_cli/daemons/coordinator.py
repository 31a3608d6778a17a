"""Keeps the SuperLink, its executor and nginx running for one federation."""

import logging
import os
import signal
import socket
import ssl
from contextlib import closing
from pathlib import Path

import httpx

from fedloom.errors import InputError, JobError
from fedloom.files import write_atomically
from fedloom.flower_internals import Control
from fedloom.kit import address_of, kit_file
from fedloom.wording import counted
from fedloom_cli.daemons import nginx
from fedloom_cli.daemons.children import Child, flower_program
from fedloom_cli.daemons.service import Service
from fedloom_cli.daemons.upkeep import JobKeeper, register_roster
from fedloom_cli.provisioning.certificates import days_left, read_certificate
from fedloom_cli.remote.link import explain, trusting
from server_app.coordinator_kit import (
    FILE_NAME,
    KIT_VARIABLE,
    STATE_VARIABLE,
    CoordinatorKit,
    CoordinatorState,
    Roster,
    load_coordinator_kit,
)

_log = logging.getLogger(__name__)


def run_coordinator(kit_folder: Path, state_folder: Path | None) -> None:
    kit = _checked_kit(kit_folder)
    state = CoordinatorState(state_folder or kit.folder / "state")
    nginx.configuration(kit, state, kit.roster())
    service = Service(state.root)
    with service.held():
        for folder in (state.jobs, state.runs):
            folder.mkdir(exist_ok=True)
        if os.geteuid() == 0:
            _log.warning("Running as root, and so is nginx. Give the coordinator its own user.")
        while not service.stopping:
            _Coordinator(kit_file(kit_folder, FILE_NAME), state, service).serve()


def _checked_kit(kit_folder: Path) -> CoordinatorKit:
    kit = load_coordinator_kit(kit_folder)
    nginx.find_nginx()
    trusting(kit.ca)
    if days_left(read_certificate(kit.certificate)) <= 0:
        raise InputError(f"{kit.certificate} has expired. Run `fedloom provision --renew`.")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(kit.certificate, kit.key)
    except OSError as error:
        raise InputError(f"Cannot use {kit.certificate} with {kit.key}: {error}") from None
    return kit


class _Coordinator:
    def __init__(self, file: Path, state: CoordinatorState, service: Service) -> None:
        self._file, self._state, self._service = file, state, service
        self._kit = kit = _checked_kit(file)
        self._address = f"127.0.0.1:{kit.superlink_port}"
        self._roster: Roster | None = None  # as last put into effect
        secret = ("--superexec-auth-secret-file", service.secret_file)
        superlink = [
            flower_program("flower-superlink"),
            *("--host", "127.0.0.1", "--port", kit.superlink_port),
            *("--ssl-ca-certfile", kit.ca, "--ssl-certfile", kit.certificate),
            *("--ssl-keyfile", kit.key, "--enable-supernode-auth"),
            *("--database", state.root / "superlink.sqlite"),
            "--disable-runtime-dependency-installation",
            *("--isolation", "process", *secret),  # so that jobs outlive a SuperLink
        ]
        executor = [
            flower_program("flower-superexec"),
            *("--root-certificates", kit.ca, "--runtime-api-address", self._address, *secret),
        ]
        places = {KIT_VARIABLE: str(file), STATE_VARIABLE: str(state.root)}
        proxy = [nginx.find_nginx(), "-p", service.folder, "-c", "nginx.conf", "-e", "stderr"]
        self._superlink = Child("The SuperLink", superlink, service.folder)
        self._executor = Child("The executor", executor, service.folder, places)
        self._nginx = Child("nginx", proxy, service.folder)

    def serve(self) -> None:
        kit, children = self._kit, (self._executor, self._nginx, self._superlink)
        for host, port in (
            (kit.bind, kit.port),
            (kit.bind, kit.operator_port),
            ("127.0.0.1", kit.superlink_port),
        ):
            _require_free(host, port)
        try:
            with closing(Control(self._address, trusting(kit.ca))) as control:
                keeper = JobKeeper(control, self._state)
                for _ in self._service.ticks([self._file, kit.ca, kit.certificate, kit.key]):
                    if self._superlink.keep_running():
                        self._roster = None
                    self._tend(control, keeper)
                    is_up = all(child.running for child in children)
                    self._service.show(ready=is_up and self._roster is not None)
        finally:
            for child in children:
                child.stop()

    def _tend(self, control: Control, keeper: JobKeeper) -> None:
        try:
            self._apply_roster(control)
            keeper.look()
            self._service.report(None)
        except httpx.HTTPError as error:
            if (problem := explain(error, self._address)).check != "tcp":  # else it is starting
                self._service.report(str(problem))
        except (InputError, OSError) as error:
            self._service.report(str(error))
        if self._roster is not None:  # no door opens before the revocations hold
            self._executor.keep_running()
            self._nginx.keep_running()

    def _apply_roster(self, control: Control) -> None:
        roster = self._kit.roster()
        if roster == self._roster:
            return
        register_roster(control, roster)
        text = nginx.configuration(self._kit, self._state, roster)
        write_atomically(self._service.folder / "nginx.conf", text)
        self._nginx.send(signal.SIGHUP)
        self._roster = roster
        _log.info(
            "Serving %s on %s, and operators on port %d. The certificate has %d days left.",
            *(counted(len(roster.sites), "site"), address_of(self._kit.bind, self._kit.port)),
            *(self._kit.operator_port, days_left(read_certificate(self._kit.certificate))),
        )


def _require_free(host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        # Not bad input: the last coordinator's processes may still be on their way out.
        raise JobError(
            f"Cannot listen on {address_of(host, port)}: {os.strerror(error.errno or 0)}. Free "
            "the port, or change it in the federation file."
        ) from None
