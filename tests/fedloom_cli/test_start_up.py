import subprocess
import sys

import pytest

from fedloom import __version__
from fedloom.recipe.task_kinds import TASKS
from tasks.registry import build_task, columns_of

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


def test_checking_a_file_imports_no_model_code(recipes):
    checks = [("text-classification", recipes.texts), ("image-classification", recipes.images)]
    calls = "".join(f"assert main(['check', '{p}', '--task={k}']) == 0; " for k, p in checks)
    modules = printed_by(
        f"import sys; from fedloom_cli.main import main; {calls}print(*sys.modules)"
    )
    assert not {"torch", "flwr", "transformers"} & set(modules[-1].split())


@pytest.mark.parametrize("kind", [*TASKS, "multi-label"])
def test_the_columns_that_are_checked_are_those_that_the_task_reads(recipes, kind):
    assert columns_of(recipes(kind)) == build_task(recipes(kind)).columns
