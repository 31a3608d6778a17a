"""What the tests of deploy/ share."""

import subprocess
from pathlib import Path
from types import SimpleNamespace

from fedloom_cli.main import fedloom
from tests.support.tools import require_tool

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def run(tool, *arguments, status=0, **options):
    command = [require_tool(tool), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def parse(command):
    """Reads a manifest's command line with the real parser, which raises if it is wrong."""
    assert Path(command[0]).name == "fedloom"
    name, *rest = command[1:]
    return SimpleNamespace(command=name, **fedloom.commands[name].make_context(name, rest).params)
