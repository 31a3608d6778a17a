"""What systemd's own checks say about the units. No unit is started."""

import shlex
import sys
from pathlib import Path

import pytest

from tests.support.manifests import DEPLOY, parse, run

pytestmark = pytest.mark.parametrize("role", ["coordinator", "site"])


def unit_of(role):
    return DEPLOY / "systemd" / f"fedloom-{role}.service"


def settings_of(role):
    lines = unit_of(role).read_text().splitlines()
    return dict(line.split("=", 1) for line in lines if "=" in line and line[0] != "#")


def test_systemd_has_no_complaint(role, tmp_path):
    unit = tmp_path / unit_of(role).name
    installed_here = str(Path(sys.executable).parent)  # the program has to exist
    unit.write_text(unit_of(role).read_text().replace("/opt/fedloom/bin", installed_here))
    result = run("systemd-analyze", "verify", "--recursive-errors=no", unit)
    assert unit.name not in result.stdout + result.stderr


def test_the_sandbox_is_tight(role):
    run("systemd-analyze", "security", "--offline=true", "--threshold=25", unit_of(role))


def test_the_unit_runs_the_real_command_on_its_own_state(role):
    settings = settings_of(role)
    started = parse(shlex.split(settings["ExecStart"]))
    assert (started.command, started.kit) == (role, Path("/etc/fedloom", role))
    assert started.state == Path("/var/lib", settings["StateDirectory"])
    assert (settings["Restart"], settings["RestartPreventExitStatus"]) == ("on-failure", "2")
    assert int(settings["TimeoutStopSec"]) > 15


def test_the_units_user_is_declared(role, tmp_path):
    users = DEPLOY / "systemd" / "sysusers.conf"
    result = run("systemd-sysusers", "--dry-run", f"--root={tmp_path}", users)
    assert f"Creating user '{settings_of(role)['User']}'" in result.stderr
