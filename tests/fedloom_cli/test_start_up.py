import subprocess
import sys

from fedloom import __version__
from fedloom_cli import commands

EVERY_HELP = f"""
import pkgutil, sys
before = set(sys.modules)
from fedloom_cli.main import main
names = [[module.name] for module in pkgutil.iter_modules({commands.__path__!r})]
for arguments in (["--version"], *([*name, "--help"] for name in [[], *names])):
    try:
        main(arguments)
    except SystemExit as end:
        assert end.code == 0
added = {{name.partition(".")[0] for name in sys.modules.keys() - before}}
print(*sorted(added - sys.stdlib_module_names))
"""


def printed_by(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()


def test_help_imports_nothing_but_the_standard_library():
    lines = printed_by(EVERY_HELP)
    assert lines[0] == f"fedloom {__version__}"
    assert any(line.startswith("usage: fedloom simulate") for line in lines)
    assert lines[-1] == "fedloom fedloom_cli"


def test_the_api_imports_torch_only_when_it_is_used():
    [modules] = printed_by("import sys, fedloom_api; print(*sys.modules)")
    assert not {"torch", "flwr", "transformers"} & set(modules.split())
