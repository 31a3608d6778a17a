import json
import shlex
import sys
import tomllib
from importlib.metadata import PathDistribution

import pytest
from packaging.requirements import Requirement

from fedloom import __version__
from fedloom.runtime.extras import EXTRAS, install_command
from fedloom_cli.main import main
from tests.support.processes import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
MODULES = {
    "flwr": "ray",
    "mauve-text": "mauve",
    "mlflow-skinny": "mlflow",
    "scikit-learn": "sklearn",
}
WITH_FLOWER = {"alembic", "sqlalchemy"}


def modules_of(extra):
    found = set()
    for wanted in map(Requirement, PROJECT["optional-dependencies"][extra]):
        if wanted.name == "fedloom":
            found = found.union(*map(modules_of, wanted.extras))
        else:
            found.add(MODULES.get(wanted.name, wanted.name.replace("-", "_")))
    return found - WITH_FLOWER


def test_the_code_and_the_metadata_agree():
    assert PROJECT["version"] == __version__
    declared = PROJECT["optional-dependencies"].keys() - {"all", "dev"}
    assert {extra: modules_of(extra) for extra in declared} == {
        e: set(m) for e, m in EXTRAS.items()
    }
    assert modules_of("all") == set().union(*EXTRAS.values()) - set(EXTRAS["four-bit"])


@pytest.mark.parametrize(
    ("absent", "arguments", "extras"),
    [
        ("ray", "simulate multilingual --out out", "simulation"),
        ("sklearn", "simulate synthetic-text --out out", "simulation,synthetic-text"),
        ("simple_icd_10_cm", "simulate synthetic-text --out out", "examples"),
        ("rouge_score", "simulate multilingual --set eval.metrics=rougeL --out out", "rouge"),
        ("sklearn", "check builtin:digits --task image-classification", "coordinator"),
        ("ray", "study study.toml --out out", "simulation"),
        ("matplotlib", "coordinator kit", "coordinator"),
        ("matplotlib", "report job", "report"),
        ("matplotlib", "verdict job --report page.html", "report"),
        ("mauve", "evaluate job", "synthetic-text"),
    ],
)
def test_a_missing_extra_is_one_line_before_any_work(
    tmp_path, monkeypatch, capsys, absent, arguments, extras
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, absent, None)
    assert main(arguments.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.endswith(f". Run: {install_command(extras.split(','))}")
    assert not list(tmp_path.iterdir())


def test_a_weak_site_does_not_start_without_its_extra(kits, monkeypatch, capsys):
    kits.edit("north", role="weak")
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    assert main(["site", str(kits.site("north"))]) == 2
    assert "A weak site needs the extra 'votes'" in capsys.readouterr().err


def test_the_command_follows_the_way_of_installing(tmp_path, monkeypatch):
    def command(origin, installer="pip"):
        (tmp_path / "METADATA").write_text("Name: fedloom\nVersion: 1.2\n")
        (tmp_path / "INSTALLER").write_text(f"{installer}\n")
        (tmp_path / "direct_url.json").write_text(json.dumps(origin))
        return shlex.split(install_command(["votes", "rouge"]))

    monkeypatch.setattr(
        "importlib.metadata.distributions", lambda name: [PathDistribution(tmp_path)]
    )
    pip = [sys.executable, "-m", "pip", "install"]
    (clone := tmp_path / "my clone").mkdir()
    local, git = {"url": clone.as_uri()}, {"vcs_info": {"vcs": "git", "commit_id": "abc"}}
    assert command(local) == [*pip, f"{clone}[votes,rouge]"]
    assert command(local | {"dir_info": {"editable": True}})[4] == "--editable"
    for url, address in [
        ("https://git.example/fedloom", "https://git.example/fedloom"),
        ("file:///srv/my%20clone", "file://localhost/srv/my%20clone"),
        ("file://localhost/srv/clone", "file://localhost/srv/clone"),
    ]:
        assert command(git | {"url": url}) == [*pip, f"fedloom[votes,rouge] @ git+{address}@abc"]
    assert command({"url": "file:///gone.whl"}) == [*pip, "fedloom[votes,rouge]==1.2"]
    assert command(local, "uv")[:5] == ["uv", "pip", "install", "--python", sys.executable]
