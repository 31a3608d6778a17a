"""A machine for the coordinator and one for each site: network namespaces, if they can be made.

They have no route to anywhere else, and are held by descriptors, so they go with this process.
"""

import ctypes
import os
import shutil
import subprocess
from contextlib import contextmanager

COORDINATOR = "coordinator"

_CLONE_NEWNET = 0x40000000
_CURRENT = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None)


class Hosts:
    """Without root, all hosts are this machine's loopback."""

    def __init__(self, sites):
        self._spaces = {}
        self.isolated = bool(shutil.which("ip")) and self._make(COORDINATOR)
        self.address = "10.77.0.1" if self.isolated else "127.0.0.1"
        if self.isolated:
            self._ip(COORDINATOR, f"address add {self.address}/32 dev lo")
            for number, site in enumerate(sites, start=1):
                self._connect(site, f"10.77.{number}")

    def close(self):
        for descriptor in self._spaces.values():
            os.close(descriptor)

    @contextmanager
    def on(self, host):
        """This thread's sockets, and the processes that it starts, belong to `host`."""
        if not self.isolated:
            yield
            return
        with _returning():
            assert _libc.setns(self._spaces[host], _CLONE_NEWNET) == 0
            yield

    def set_link(self, site, state):
        self._ip(COORDINATOR, f"link set {site} {state}")

    def _make(self, host):
        if os.geteuid() != 0:
            return False
        with _returning():
            if _libc.unshare(_CLONE_NEWNET) != 0:
                return False
            self._spaces[host] = os.open(_CURRENT, os.O_RDONLY)
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        return True

    def _connect(self, site, subnet):
        assert self._make(site)
        space = f"/proc/{os.getpid()}/fd/{self._spaces[site]}"
        self._ip(COORDINATOR, f"link add {site} type veth peer name uplink netns {space}")
        for host, device, last in ((COORDINATOR, site, 1), (site, "uplink", 2)):
            self._ip(host, f"address add {subnet}.{last}/24 dev {device}")
            self._ip(host, f"link set {device} up")
        self._ip(site, f"route add {self.address}/32 via {subnet}.1")

    def _ip(self, host, arguments):
        with self.on(host):
            subprocess.run(["ip", *arguments.split()], check=True)


@contextmanager
def _returning():
    home = os.open(_CURRENT, os.O_RDONLY)
    try:
        yield
    finally:
        _libc.setns(home, _CLONE_NEWNET)
        os.close(home)
