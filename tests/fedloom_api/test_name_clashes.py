"""A user's own file may have the name of one of Fedloom's packages."""

import os
import subprocess
import sys

from tests.support.processes import ROOT

PACKAGES = ("client_app", "server_app", "strategies", "tasks")


def run_beside(folder, names, script):
    for name in names:
        (folder / f"{name}.py").write_text("IS_THE_USERS = True\n")
    (folder / "script.py").write_text(script)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "script.py"]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_the_api_works_beside_such_files_and_names_each(tmp_path):
    script = (
        "import recipes, fedloom_api\n"
        "import client_app.gate.site_file, strategies, tasks.columns\n"
        "assert recipes.IS_THE_USERS and not hasattr(strategies, 'IS_THE_USERS')\n"
        "print(fedloom_api.dry_run('multilingual'))\n"
    )
    done = run_beside(tmp_path, ["recipes", *PACKAGES], script)
    assert done.stdout.startswith("Dry run of"), done.stderr
    assert all(str(tmp_path / f"{name}.py") in done.stderr for name in PACKAGES)
    assert "recipes.py" not in done.stderr


def test_a_file_that_was_imported_first_is_named_in_the_error(tmp_path):
    done = run_beside(tmp_path, ["tasks"], "import tasks, fedloom_api")
    assert done.stderr.splitlines()[-1].startswith(f"ImportError: {tmp_path / 'tasks.py'} has")


def test_a_folder_of_data_is_passed_over_in_silence(tmp_path):
    (tmp_path / "tasks").mkdir()
    done = run_beside(tmp_path, [], "import fedloom_api, tasks.columns")
    assert (done.returncode, done.stderr) == (0, "")
