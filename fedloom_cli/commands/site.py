"""fedloom site KIT"""

from argparse import Namespace

from fedloom_cli.daemons.site import run_site


def run(arguments: Namespace) -> None:
    run_site(arguments.kit, arguments.state)
