import re
import subprocess
import sys

import pytest

from client_app.gate.disclosure import WEIGHTS, disclosed
from fedloom.messages import Report
from fedloom.privacy.budget import DEFAULT_SAMPLE_RATE, TRAINING, plan_budget
from fedloom.privacy.terms import Terms
from fedloom_cli.main import main
from tests.support.in_process import run_job
from tests.support.privacy import PRIVATE, ledger_of


def options(*overrides):
    return [f"--set={override}" for override in overrides]


def test_a_dry_run_needs_no_data_model_or_torch_and_writes_nothing(tmp_path, pytestconfig):
    missing = options("data.path=missing.jsonl", "task.model=./missing", "privacy.epsilon=1")
    script = (
        f"import sys; sys.path.insert(0, {str(pytestconfig.rootpath)!r});"
        "from fedloom_cli.main import main;"
        f"assert main({['simulate', 'private-lora', '--dry-run', *missing]!r}) == 0;"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert re.search(rb"at most epsilon (0\.99\d|1\.000) at delta 1e-05", done.stdout)
    assert list(tmp_path.iterdir()) == []


def test_a_dry_run_foretells_the_charges_the_values_and_a_refusal(
    recipe, recipe_file, tmp_path, capsys
):
    settings = (*PRIVATE, f"simulation.site_root={tmp_path}/sites", "simulation.epsilon_cap=2.5")
    command = ["simulate", str(recipe_file), "--dry-run", *options(*settings)]
    assert main(command) == 0
    plan = capsys.readouterr().out
    assert "refuse" not in plan

    job = run_job(recipe(*settings), tmp_path / "out")
    events = ledger_of(tmp_path / "sites" / "site-0")
    for event in events:
        steps = sum(other.steps for other in events if other.purpose == event.purpose)
        line = f"{event.purpose} {steps} {event.sample_rate:g} {event.noise_multiplier:g} "
        assert line in " ".join(plan.split())
    leaving = plan[plan.index("Leaves each site") : plan.index("Withheld")]
    for name in {key for record in job.records for key in record} & set(Report.model_fields):
        assert f"\n  {name} " in leaving

    main(command)
    spent = job.summary["sites"]["site-1"]["epsilon"]
    assert re.search(f"site-1  {spent:.3f} so far, .* would refuse it", capsys.readouterr().out)
    assert main(["ledger", str(tmp_path / "sites" / "site-1")]) == 0
    assert f"epsilon {spent:.3f} at delta 1e-05" in capsys.readouterr().out
    assert main(["ledger", str(tmp_path / "sites")]) == 2
    assert f"such as {tmp_path}/sites/site-0" in capsys.readouterr().err
    assert main(["ledger", str(tmp_path / "sites" / "site-1"), "--data", "defualt"]) == 2
    assert "Did you mean default?" in capsys.readouterr().err


def test_a_dry_run_of_a_submission_needs_no_coordinator(recipe, recipe_file, capsys):
    assert main(["submit", str(recipe_file), "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert "there is no epsilon" in printed
    assert "the job is masked" in printed
    assert main(["submit", str(recipe_file), "--dry-run", "--set=method.name=krum"]) == 0
    assert "without allow.plain_updates will refuse it" in capsys.readouterr().out
    of_other_jobs = {"privacy", "role", "kept", "statement", "table"}
    assert (
        disclosed(recipe("eval={subgroup='sex', keep_best='loss'}"), Terms()).keys()
        == {*Report.model_fields, WEIGHTS} - of_other_jobs
    )


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("privacy.epsilon=0", "privacy.epsilon"),
        ("privacy.delta=0.5", "privacy.delta"),
        ("privacy.sample_rate=2", "privacy.sample_rate"),
        ("privacy.epsilom=1", "Did you mean privacy.epsilon?"),
        ("method.name=central", "cannot be private"),
        ("data.max_train_rows=5", "displace"),
        ("lora.dropout=0.1", "without dropout"),
    ],
)
def test_settings_that_would_break_the_guarantee_are_bad_input(override, words, capsys):
    assert main(["simulate", "private-lora", "--dry-run", *options(override)]) == 2
    assert words in capsys.readouterr().err


def test_the_sample_rate_comes_from_the_recipe_or_a_declared_size(recipe):
    def planned(size, *overrides):
        budget = plan_budget(recipe("privacy.epsilon=0.3", *overrides), Terms(declared_size=size))
        return budget.releases[TRAINING].sample_rate, budget.batch_size

    assert planned(None) == (DEFAULT_SAMPLE_RATE, 4)
    assert planned(40) == (0.1, 4)
    assert planned(2) == (1, 2)
    assert planned(40, "privacy.sample_rate=0.5") == (0.5, 20)
