import subprocess
import sys

from fedloom import __version__

EVERY_HELP = """
import sys
before = set(sys.modules)
from fedloom_cli.main import fedloom, main
names = [[name] for name in fedloom.commands]
for arguments in (["--version"], *([*name, "--help"] for name in [[], *names])):
    assert main(arguments) == 0
added = {name.partition(".")[0] for name in sys.modules.keys() - before}
print(*sorted(added - sys.stdlib_module_names))
"""


def printed_by(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()


def test_help_imports_nothing_but_click():
    lines = printed_by(EVERY_HELP)
    assert lines[0] == f"fedloom {__version__}"
    assert any(line.startswith("Usage: fedloom simulate") for line in lines)
    assert lines[-1] == "click fedloom fedloom_api fedloom_cli"


def test_the_api_imports_torch_only_when_it_is_used():
    [modules] = printed_by(
        "import sys; from fedloom_api import simulate, load_result; print(*sys.modules)"
    )
    assert not {"torch", "flwr", "transformers"} & set(modules.split())
