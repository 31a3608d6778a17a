"""Keeps a process's sockets on loopback. Every process of FLARE's environment imports this.

FLARE has no setting for either of two habits: it learns its own address by connecting a UDP
socket to 10.255.255.255, and it finds free ports by listening on every interface. Refused the
first, it takes 127.0.0.1.
"""

import socket
from typing import Any

_EVERY_INTERFACE = ("", "0", "0.0.0.0")
_bind, _connect = socket.socket.bind, socket.socket.connect


def _bind_loopback(self: socket.socket, address: Any) -> None:
    if self.family == socket.AF_INET and address[0] in _EVERY_INTERFACE:
        address = ("127.0.0.1", address[1])
    _bind(self, address)


def _connect_loopback(self: socket.socket, address: Any) -> None:
    if isinstance(address, tuple) and address[0] not in ("localhost", "127.0.0.1", "::1"):
        raise PermissionError(f"{address[0]} is not on loopback")
    _connect(self, address)


socket.socket.bind = _bind_loopback  # type: ignore[method-assign, assignment]
socket.socket.connect = _connect_loopback  # type: ignore[method-assign, assignment]
