"""The released code copied each simulated site's rows into the output folder."""

from pathlib import Path

import pytest

from fedloom.recipe.loading import load_recipe
from server_app.federation.simulated import open_simulation
from tests.released.support import assert_holds, study
from tests.support.in_process import run_job


def copies(folder):
    return list(Path(folder).glob("**/sites/**/*.parquet"))


@pytest.mark.parametrize("name", ["plain_simulation", "private_simulation"])
def test_resuming_removes_rows_and_features_and_tells_of_old_errors(released, name):
    released(name)
    sites, events = Path("job/sites"), []
    (sites / ".features").mkdir()
    (sites / "site-0" / "features").symlink_to("../.features")
    log = "Traceback (most recent call last):\nValueError: a note\n" * (name == "plain_simulation")
    (sites / "site-1" / "site.log").write_text(log)
    assert copies("job")

    with open_simulation(load_recipe("recipe.toml"), Path("job").absolute(), True, events.append):
        assert not copies("job")
        assert not [path for path in sites.rglob("*") if "features" in path.name]
    assert any("site-1/site.log" in event.text for event in events) == bool(log)


def test_a_job_whose_source_has_changed_says_so_and_finishes_on_its_copies(released):
    twin = released("plain_simulation")["twin"]
    Path("rows.jsonl").write_text("".join(Path("rows.jsonl").read_text().splitlines(True)[1:]))
    job = run_job(load_recipe("recipe.toml"), Path("job").absolute(), resume=True)
    assert any("no longer gives the rows" in event.text for event in job.events)
    assert_holds({name: x.tolist() for name, x in job.adapter().items()}, twin["weights"])
    assert not copies("job")


@pytest.mark.thorough
def test_continuing_a_study_removes_its_rows(released):
    released("plain_study")
    assert copies("study")
    study()
    assert not copies("study")
