"""How a real site splits its rows, and which unit it protects."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from client_app.gate.site_file import SiteFile
from client_app.local.real import RealLocalData
from client_app.store.ledger import Event
from client_app.store.site_store import SiteStore
from fedloom.errors import InputError
from fedloom.messages import Instructions
from fedloom.storage.site_folder import SPLITS
from tests.support import tiny
from tests.support.privacy import PRIVATE


def notes(patients, **columns):
    """Three for each patient. Every further column is a function of the patient and the note."""
    return [
        {"instruction": f"{patient} {n}", "output": "x"}
        | {name: value(patient, n) for name, value in columns.items()}
        for patient in patients
        for n in range(3)
    ]


def own_id(patient, n):
    return f"p{patient}"


def patients_in(split):
    return {s: {int(row["instruction"].split()[0]) for row in split.of(s)} for s in SPLITS}


@pytest.fixture
def site(tmp_path):
    def offer(rows, tests=None, **data):
        data["path"] = str(tiny.save_rows(tmp_path / "rows.jsonl", rows))
        if tests:
            data["test_path"] = str(tiny.save_rows(tmp_path / "test.jsonl", tests))
        content = {"name": "north", "coordinator": "localhost:9443", "data": {"default": data}}
        content["allow"] = {"methods": [], "models": []}
        return RealLocalData(SiteFile.model_validate(content, context={"folder": tmp_path}))

    (tmp_path / "state").mkdir()
    return offer


@pytest.fixture
def unit_at(recipe):
    def ask(local, *overrides, job=None):
        told = recipe(*PRIVATE, *overrides).for_sites()
        where = {"site": "north", "stage": "train", "round": 1, "action": "train"}
        asked = Instructions(job=job or "job-1", recipe=told, **where)
        return local.terms(asked).unit_for(told)

    return ask


def note_in_ledger(local, unit, noise=1.0):
    event = Event(
        noise_multiplier=noise,
        sample_rate=0.1,
        steps=1,
        purpose="training",
        unit=unit,
        public_splits=[],
        delta=1e-5,
        time="2026-01-01T00:00:00+00:00",
        job="earlier",
        stage="train",
        round=1,
    )
    with closing(SiteStore(local.folder.store)) as store, store.transaction():
        store.ledger.append("default", event)


@pytest.mark.parametrize("privacy", [(), PRIVATE])
@pytest.mark.parametrize("group", [{}, {"group": lambda patient, n: f"{patient}/{n}"}])
def test_the_unit_keeps_a_patient_in_one_split(site, recipe, privacy, group):
    local = site(notes(range(40), id=own_id, **group), privacy={"unit": "id"})
    held = patients_in(local.split(recipe(*privacy), "job-1"))
    assert all(held.values())
    assert sum(map(len, held.values())) == 40


@pytest.mark.parametrize("privacy", [(), PRIVATE])
def test_a_patient_of_the_test_file_is_not_trained_on(site, recipe, privacy):
    later = [row | {"output": "a later note"} for row in notes(range(5), id=own_id)]
    local = site(notes(range(40), id=own_id), later, privacy={"unit": "id"})
    held = patients_in(local.split(recipe(*privacy), "job-1"))
    assert (held["test"], held["train"] | held["validation"]) == (set(range(5)), set(range(5, 40)))


def test_without_privacy_a_group_of_patients_stays_together_too(site, recipe):
    def family(patient, n):
        return f"f{patient // 2}" if n == 0 else ""

    local = site(notes(range(60), id=own_id, group=family), privacy={"unit": "id"})
    held = patients_in(local.split(recipe(), "job-1"))
    assert all(held.values())
    assert sum(len({patient // 2 for patient in some}) for some in held.values()) == 30


def test_groups_as_wide_as_wards_leave_the_split_to_the_unit(site, recipe):
    rows = notes(range(300), id=own_id, group=lambda patient, n: f"ward {(patient + n) % 7}")
    held = patients_in(site(rows, privacy={"unit": "id"}).split(recipe(), "job-1"))
    assert [len(some) for some in held.values()] == pytest.approx([180, 60, 60], abs=20)
    assert sum(map(len, held.values())) == 300


@pytest.mark.parametrize("column", ["group", "id"])
def test_a_limit_of_ten_rows_keeps_those_of_ten_patients(site, recipe, column):
    terms = {"unit": "id"} if column == "id" else {}
    local = site(notes(range(30), **{column: own_id}), privacy=terms)
    reader = SimpleNamespace(encode=list, rows_of=lambda rows, kept: rows.select(kept).to_list())
    for seed in range(5):
        told = recipe("data.max_train_rows=10", f"seed={seed}").for_sites()
        asked = Instructions(job="job-1", site="north", stage="s", round=1, action="a", recipe=told)
        train = local.examples(asked, reader)["train"]
        assert len({row[column] for [row] in train}) == len(train) == 10


def test_a_site_with_16_patients_has_every_split_for_every_seed(site, recipe):
    local = site(notes(range(16), group=own_id))
    for seed in range(25):
        job = recipe("data={validation_share=0.1, test_share=0.1}", f"seed={seed}")
        held = patients_in(local.split(job, "job-1"))
        assert all(held.values())
        assert sum(map(len, held.values())) == 16


@pytest.mark.parametrize(
    ("patients", "least"),
    [(10, (10, 0, 0)), (12, (10, 1, 1)), (20, (10, 0, 10)), (39, (10, 1, 10)), (40, (10, 10, 10))],
)
def test_a_split_gets_the_ten_patients_that_its_figures_need_to_leave(
    site, recipe, patients, least
):
    local = site(notes(range(patients), group=own_id))
    for seed in range(5):
        job = recipe("data={validation_share=0.1, test_share=0.1}", f"seed={seed}")
        sizes = [len(held) for held in patients_in(local.split(job, "job-1")).values()]
        assert sum(sizes) == patients
        assert all(size >= bound for size, bound in zip(sizes, least, strict=True))
        assert sizes[0] >= patients * 0.4


@pytest.mark.parametrize("terms", [{}, {"required": True}])
def test_with_privacy_and_no_unit_the_group_column_is_the_unit(site, unit_at, terms):
    assert unit_at(site(notes(range(4), group=own_id), privacy=terms)) == "group"
    mapped = site(notes(range(4), id=own_id), privacy=terms, columns={"group": "id"})
    assert unit_at(mapped) == "group"
    assert unit_at(site(notes(range(4), id=own_id), privacy=terms), job="job-2") is None


def test_a_mapped_group_column_that_the_file_lacks_is_an_error(site, recipe):
    local = site(notes(range(4), id=own_id), columns={"group": "patient"})
    with pytest.raises(InputError, match="no column 'patient'"):
        local.split(recipe(*PRIVATE), "job-1")


def test_a_group_column_without_values_is_refused_and_not_passed_over(site, recipe):
    local = site(notes(range(4), group=lambda patient, n: ""))
    with pytest.raises(InputError, match="'group' is empty"):
        local.split(recipe(*PRIVATE), "job-1")


@pytest.mark.parametrize(
    ("unit", "noise", "kept"), [(None, 1.0, None), ("id", 1.0, "id"), (None, 0.0, "group")]
)
def test_a_ledger_with_private_events_keeps_its_unit(site, unit_at, unit, noise, kept):
    local = site(notes(range(4), group=own_id, id=own_id))
    note_in_ledger(local, unit, noise)
    assert unit_at(local) == kept


def test_a_job_of_the_first_release_stays_by_row_unless_it_was_not_private(site, unit_at):
    local = site(notes(range(4), group=own_id))
    for job in ("open", "earlier"):
        local.folder.rows_digest(job).parent.mkdir(parents=True)
        local.folder.rows_digest(job).write_text("0" * 64)
    note_in_ledger(local, None, noise=0.0)
    assert [unit_at(local, job=job) for job in ("open", "earlier")] == [None, "group"]
