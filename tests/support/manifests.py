"""What the tests of deploy/ share."""

import subprocess
from pathlib import Path

from fedloom_cli import arguments as command_line
from tests.support.tools import require_tool

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def run(tool, *arguments, status=0, **options):
    command = [require_tool(tool), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def parse(command):
    """Reads a manifest's command line with the real parser, which exits if it is wrong."""
    assert Path(command[0]).name == "fedloom"
    return command_line.parse(command[1:])
