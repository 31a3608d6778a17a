"""Jobs on tables at sites with their own files, names, floors and masks."""

import itertools

import pytest
from lifelines import KaplanMeierFitter

from client_app.gate.site_file import load_site_file
from fedloom.errors import FedloomError, InputError, JobError
from fedloom.messages import Failure
from fedloom_api.checks import doctor
from server_app.rounds.checkpoint import Checkpoint
from tests.support.fleet import FleetGrid, RestartingGrid, run_federated
from tests.support.in_process import Crash
from tests.support.kits import Kits
from tests.support.masked import SITES, Round, allow, masked_kits
from tests.support.privacy import ledger_of
from tests.support.tables import (
    ALL_ROWS,
    FEATURES,
    assert_same_fit,
    furnish,
    patients,
    pooled_fit,
    real_recipe,
    statistics,
)


@pytest.fixture
def masked(tmp_path, model):
    furnish(kits := masked_kits(tmp_path, model), patients())
    return kits


@pytest.fixture
def plain(tmp_path, model):
    furnish(kits := Kits(tmp_path / "federation", model, languages=SITES), patients())
    return kits


def submit(kits, name, *overrides, out="out"):
    return run_federated(
        real_recipe(name, *ALL_ROWS, *overrides), FleetGrid(kits), kits.folder / out
    )


def test_a_site_maps_its_own_names_and_a_crash_after_any_stage_changes_nothing(masked, monkeypatch):
    rows = patients()
    own = rows[rows["site"] == "north"].replace({"smoker": {"yes": "ja", "no": "nein"}})
    own.rename(columns={"age": "Alter"}).to_csv(masked.data / "north.csv", sep=";", decimal=",")
    mapped = {"columns": {"age": "Alter"}, "values": {"smoker": {"ja": "yes", "nein": "no"}}}
    offered = {
        "path": str(masked.data / "north.csv"),
        "table_columns": [*FEATURES, "months", "died"],
    }
    masked.edit("north", data={"default": offered | mapped})
    save, saves = Checkpoint.save_stage, itertools.count()

    def crash_after_saving(*arguments):
        save(*arguments)
        next(saves)
        raise Crash

    monkeypatch.setattr(Checkpoint, "save_stage", crash_after_saving)
    for _ in range(20):
        try:
            recipe = real_recipe("cox", *ALL_ROWS)
            job = run_federated(recipe, RestartingGrid(masked), masked.folder / "out", resume=True)
            break
        except Crash:
            continue
    assert next(saves) > 6
    assert_same_fit(job, pooled_fit(rows, "cox"))
    assert job.summary["secure_aggregation"]["fewest_updates"] == 4


def test_a_site_offers_only_the_columns_that_it_lists(masked):
    furnish(masked, patients(), table_columns=["age", "smoker", "stage", "died"])
    with pytest.raises(JobError, match="table_columns do not include"):
        submit(masked, "logistic")
    site = load_site_file(masked.site("east"))
    [finding] = doctor._data("default", site.data["default"], site)
    assert "rows for table" in finding.text


def test_a_job_on_real_sites_must_list_its_columns(masked):
    with pytest.raises(InputError, match="on real sites, list the columns"):
        submit(masked, "logistic", "task.features=[]", "data.path=/rows.csv")


def test_masked_statistics_are_exact_and_a_site_shows_its_own_only_by_choice(masked):
    allow(masked, "east", share_scores=True)
    rows, found = patients(), statistics(submit(masked, "statistics"))
    assert found["age", "median", ""] == rows["age"].median()
    assert found["stage=II", "count", ""] == (rows["stage"] == "II").sum()
    assert found["age", "mean", "east"] == pytest.approx(rows["age"][rows["site"] == "east"].mean())
    assert {site for _, _, site in found} == {"", "east"}


def test_values_that_the_recipe_does_not_list_are_reported(masked):
    rows = patients()
    rows.loc[(rows["site"] == "west") & (rows["smoker"] == "yes"), "smoker"] = "ja"
    furnish(masked, rows)
    warnings = submit(masked, "logistic").summary["warnings"]
    assert warnings[0].startswith("west stands out in smoker: some values are not in the recipe")


@pytest.mark.parametrize(("kits", "is_refused"), [("masked", False), ("plain", True)])
def test_a_value_that_is_rare_at_one_site_needs_masks(request, kits, is_refused):
    kits, rows = request.getfixturevalue(kits), patients()
    rows = rows.drop(rows.index[(rows["site"] == "west") & (rows["stage"] == "III")][2:])
    furnish(kits, rows)
    if is_refused:
        with pytest.raises(InputError, match="Some value of 'stage' is held by fewer"):
            submit(kits, "linear")
        found = statistics(submit(kits, "statistics", out="described"))
        assert found["stage=III", "count", ""] is None
        assert found["age", "median", ""] == pytest.approx(rows["age"].median(), abs=2)
    else:
        assert_same_fit(submit(kits, "linear"), pooled_fit(rows, "linear"))


def test_a_value_that_is_rare_in_all_stops_the_job_before_any_hessian(masked):
    rows = patients().assign(flag=lambda own: (own.index < 3) * 1)
    furnish(masked, rows)
    with pytest.raises(InputError, match="Some value of 'flag' is held by fewer"):
        submit(masked, "linear", f"task.features={[*FEATURES, 'flag']}")
    assert "newton" not in {entry.get("action") for entry in masked.audit("east")}


def test_a_site_without_masks_refuses_such_a_hessian_itself(plain):
    furnish(plain, patients().assign(flag=lambda own: (own.index < 3) * 1))
    recipe = real_recipe("linear", *ALL_ROWS, f"task.features={[*FEATURES, 'flag']}")
    asking = Round(plain, recipe, action="newton", masking=None, model=None)
    assert asking.prepare(patients()["site"][0]).failure == Failure.SMALL_CELLS.name


def test_an_intercept_for_each_site_needs_its_consent(masked):
    with pytest.raises(FedloomError, match=r"needs allow.share_scores"):
        submit(masked, "linear", "task.site_intercepts=true")
    for site in SITES:
        allow(masked, site, share_scores=True)
    job = submit(masked, "linear", "task.site_intercepts=true", out="again")
    assert_same_fit(job, pooled_fit(patients(), "linear", [*FEATURES, "site"]))


def test_a_private_job_is_charged_and_takes_no_exact_sum(masked):
    job = submit(masked, "cox", "privacy.epsilon=4")
    events = ledger_of(masked.site("east") / "state")
    purposes = {"magnitudes", "histograms", "moments", "newton", "curves", "score"}
    assert {event.purpose for event in events if event.private} == purposes
    assert 3.9 < job.summary["sites"]["east"]["epsilon"] <= 4
    recipe = real_recipe("statistics", "privacy.epsilon=4")
    asking = Round(masked, real_recipe("linear"), action="survey", model=None)
    assert asking.prepare("east", recipe=recipe.as_told_to_real_sites()).failure == "BAD_REQUEST"


def test_a_curve_without_masks_is_withheld_and_never_bent(plain):
    rows = patients(600)
    rows.loc[
        rows.index[(rows["site"] == "west") & (rows["stage"] == "I") & (rows["died"] == 1)][2:],
        "died",
    ] = 0
    furnish(plain, rows)
    job = submit(plain, "cox", "method.groups=stage", "method.times=[10]")
    [whole] = job.summary["regression"]["curves"]
    assert any(one.startswith("There are no curves by stage") for one in job.summary["warnings"])
    expected = KaplanMeierFitter().fit(rows["months"], rows["died"]).predict(10)
    assert whole["groups"][""][0]["survival"] == pytest.approx(expected, abs=0.03)
