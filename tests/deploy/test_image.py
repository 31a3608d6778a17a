"""What may enter the image, and whom it runs as. No image is built."""

import json
import re
import tomllib

from fedloom.runtime.extras import EXTRAS
from tests.support.manifests import DEPLOY, ROOT, run


def allowed(root):
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    first, *rest = (line for line in lines if line and line[0] != "#")
    assert first == "*"
    assert all(line[0] == "!" and "**" not in line for line in rest)
    found = {path for line in rest for path in root.glob(line[1:])}
    assert not any(path.is_dir() for path in found)  # Docker would take all that is in it
    return {path.relative_to(root).as_posix() for path in found}


def test_the_context_holds_every_file_of_the_packages():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["importlinter"]["root_packages"]
    tracked = run("git", "ls-files", "--", *packages, cwd=ROOT).stdout.splitlines()
    needed = {*tracked, "pyproject.toml", "constraints.txt", "LICENSE", "README.md"}
    assert needed - allowed(ROOT) == set(), "add these to .dockerignore"


def test_the_context_holds_no_data_kit_or_run(tmp_path):
    for name in (
        "rows.jsonl",
        "federation.toml",
        "kits/sites/north/site.key",
        "runs/mine/recipe.toml",
        "fedloom/recipe/built_in/rows.csv",
        "fedloom/recipe/built_in/kits/sites/north/site.toml",
        "tasks/data/patients.jsonl",
        "tasks/data/reading.py",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert allowed(tmp_path) == {"tasks/data/reading.py"}


def test_the_image_has_the_extras_for_any_real_job():
    given = re.search(r"(?m)^ARG EXTRAS=(.*)", (DEPLOY / "Dockerfile").read_text())[1].split(",")
    modules = {module for extra in given for module in EXTRAS[extra]}
    lacking = {extra for extra, needed in EXTRAS.items() if not modules.issuperset(needed)}
    assert lacking == {"simulation", "examples", "mlflow", "tensorboard"}


def test_the_image_runs_fedloom_as_the_user_that_the_chart_expects():
    last_stage = (DEPLOY / "Dockerfile").read_text().rpartition("\nFROM ")[2]
    last = dict(line.split(" ", 1) for line in last_stage.splitlines() if line[:1].isupper())
    assert last["USER"] == "10001:10001"
    assert json.loads(last["ENTRYPOINT"])[-1] == "fedloom"
