"""Parses the command line. Each command imports what it needs, so `--help` answers at once."""

import argparse
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from fedloom import __version__
from fedloom.errors import FedloomError, first_line
from server_app.progress import printable

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    try:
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


def unexpected(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}\nRun again with --debug for details."


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    # Before Python 3.12, argparse loses an optional positional that comes after an option.
    if rest and getattr(arguments, "instruction", "") is None and not rest[0].startswith("--"):
        arguments.instruction = rest.pop(0)
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fedloom",
        description="Federated training for organisations that cannot pool their data.",
        epilog="Exit status: 0 done, 1 the job failed, 2 bad input, 130 interrupted.",
    )
    parser.add_argument("--version", action="version", version=f"fedloom {__version__}")
    debug_help = "show tracebacks and the libraries' own logs"
    parser.add_argument("--debug", action="store_true", help=debug_help)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        sub.add_argument("--debug", action="store_true", default=argparse.SUPPRESS, help=debug_help)
        return sub

    simulate = command("simulate", "run a recipe with all its sites on this machine")
    simulate.add_argument("recipe", metavar="RECIPE", help="a TOML file or a built-in name")
    simulate.add_argument(
        "--out", type=_path, metavar="DIR", help="the output folder (default: a new one in runs/)"
    )
    simulate.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a recipe key, as in method.rounds=5; may be repeated",
    )
    simulate.add_argument("--resume", action="store_true", help="continue the job in DIR")

    init = command("init", "write a built-in recipe as a commented file")
    init.add_argument("name", metavar="NAME", help="a built-in recipe, such as multilingual")
    init.add_argument("--out", type=_path, metavar="FILE", help="where (default: NAME.toml)")

    predict = command("predict", "generate text with a job's result")
    predict.add_argument("folder", type=_path, metavar="DIR", help="a job's output folder")
    predict.add_argument("instruction", nargs="?", help="what to ask the model")
    predict.add_argument("--file", type=_path, help="rows to answer; prints JSON Lines")
    predict.add_argument("--input", default="", help="the text that the instruction is about")
    predict.add_argument("--lang", default="", help="picks the prompt if there is no chat template")
    predict.add_argument("--site", help="whose adapter to use, if each site has its own")
    predict.add_argument("--base", action="store_true", help="use the model without the adapter")
    predict.add_argument("--max-new-tokens", type=_positive, default=128, metavar="N")

    report = command("report", "rebuild a job's report.html")
    report.add_argument("folder", type=_path, metavar="DIR", help="a job's output folder")
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
