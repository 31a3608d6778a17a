"""fedloom coordinator KIT"""

from argparse import Namespace

from fedloom_api.daemons.coordinator import run_coordinator


def run(arguments: Namespace) -> None:
    run_coordinator(arguments.kit, arguments.state)
