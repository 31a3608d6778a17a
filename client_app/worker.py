"""The resident worker: answers a SuperNode's messages with the installed Fedloom alone.

Flower's own executor starts a process for each message and runs the coordinator's code in it.
This one stays, so the model stays loaded, and the site's policy binds.
"""

import logging
import sys
import time
from collections.abc import Callable
from pathlib import Path

import httpx
import torch
from flwr.app import RecordDict

from client_app.gate import Gate
from client_app.site_file import load_site_file
from fedloom.flower_internals import NodeTasks

_IDLE_SECONDS = 0.5

_log = logging.getLogger("client_app.worker")


def serve(tasks: NodeTasks, answer: Callable[[RecordDict], RecordDict]) -> None:
    """Outlives the node. What a lost task achieved is in the store for when it is sent again."""
    while True:
        try:
            if tasks.serve_one(answer):
                continue
        except httpx.ConnectError:
            pass  # the node is starting
        except Exception as error:  # Flower's transfer helpers share no error type
            _log.warning("A message was lost between the SuperNode and the worker: %r", error)
        time.sleep(_IDLE_SECONDS)


def main(kit: str, state: str, port: str, secret_file: str) -> None:
    logging.basicConfig(format="%(message)s", stream=sys.stdout)
    logging.getLogger("client_app").setLevel(logging.INFO)
    site = load_site_file(Path(kit), Path(state))
    if site.threads:
        torch.set_num_threads(site.threads)
    gate = Gate.of_site(site)
    _log.info("The worker is ready, on %s.", site.device)
    serve(NodeTasks(int(port), Path(secret_file).read_bytes()), gate.answer)


if __name__ == "__main__":
    main(*sys.argv[1:])
