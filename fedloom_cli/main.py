"""Runs a command. Each imports what it needs, so `--help` answers at once."""

import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from fedloom.errors import FedloomError, unexpected
from fedloom.report.wording import printable
from fedloom.runtime.environment import NO_OUTSIDE_CONNECTIONS
from fedloom.runtime.extras import require_extras
from fedloom_cli.arguments import parse

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    os.environ.update(NO_OUTSIDE_CONNECTIONS)
    try:
        require_extras(f"fedloom {arguments.command}", *arguments.extras)
        import_module(f"fedloom_cli.commands.{arguments.command}").run(arguments)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if arguments.debug:
            traceback.print_exc()
        known = isinstance(error, FedloomError)
        print(printable(f"Error: {error if known else unexpected(error)}"), file=sys.stderr)
        return error.exit_status if isinstance(error, FedloomError) else 1
    return 0
