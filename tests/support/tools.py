"""Finds the programs that some tests run, such as nginx and helm."""

import os
import shutil
import sys
from pathlib import Path

import pytest

_ALSO_SEARCHED = (
    Path(sys.executable).parent,  # the virtual environment need not be activated
    Path(__file__).parents[2] / "build" / "tools" / "bin",  # filled by .ci/install-tools
    Path("/usr/sbin"),  # not on an ordinary user's PATH on Debian
)


def require_tool(name):
    """The program's path. Without it the test skips, or fails if FEDLOOM_REQUIRE_TOOLS=1."""
    folders = [*os.get_exec_path(), *map(str, _ALSO_SEARCHED)]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return Path(found)
    if os.environ.get("FEDLOOM_REQUIRE_TOOLS") == "1":
        pytest.fail(f"{name} is not installed, and FEDLOOM_REQUIRE_TOOLS=1", pytrace=False)
    pytest.skip(f"{name} is not installed")
