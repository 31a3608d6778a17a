"""fedloom health STATE"""

from argparse import Namespace

from fedloom.errors import JobError
from fedloom_api.daemons.service import Service


def run(arguments: Namespace) -> None:
    service = Service(arguments.state)
    if not service.is_alive():
        raise JobError(f"No coordinator or site is running on {arguments.state}.")
    if arguments.ready and not service.is_ready():
        raise JobError(
            "It is running, but one of its processes is down, or the SuperLink has not answered "
            "it for a minute. See its log."
        )
    print("Ready." if service.is_ready() else "Running, but not ready.")
