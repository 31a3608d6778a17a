"""Loaded into every Python process of an end-to-end test.

Stops any connection or look-up beyond loopback before it happens, and notes it in a file.
"""

import os
import socket
import sys

_LOG = os.environ.get("NETWORK_GUARD_LOG")
_OWN = {None, "", "localhost", "::1", "::", "0.0.0.0", socket.gethostname()}
_OWN.add(os.environ.get("NETWORK_GUARD_ALLOW"))  # an address in the test's own namespaces


def _guard(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    if host not in _OWN and not host.startswith("127."):
        with open(_LOG, "a") as log:  # noqa: PTH123
            log.write(f"{sys.argv[0]}: {event} {host}\n")
        raise PermissionError(f"{host} is outside this machine")


if _LOG:
    sys.addaudithook(_guard)
