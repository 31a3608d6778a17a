"""fedloom site KIT"""

from argparse import Namespace

from fedloom_api.daemons.site import run_site


def run(arguments: Namespace) -> None:
    run_site(arguments.kit, arguments.state)
