"""What every method promises, on every task that it supports."""

import itertools

import pytest

from fedloom.errors import InputError
from fedloom.messages import wire
from fedloom.methods.catalog import METHODS
from fedloom.privacy.budget import TRAINING
from fedloom.recipe.task_kinds import TASKS
from fedloom.tensors import to_bytes
from server_app.rounds.checkpoint import Checkpoint
from tests.support.in_process import Crash, MemoryGrid, run_job, serve
from tests.support.labelled import HOSPITAL_TASKS, TABLES
from tests.support.privacy import ledger_of, prv_epsilon, releases_in

TRAINING_METHODS = [
    name for name, method in METHODS.items() if not (method.only_scores or method.only_sums)
]
PAIRS = [(m, k) for m in TRAINING_METHODS for k in TASKS if METHODS[m].needs in TASKS[k].offers]
SHORT = ("method={rounds=3, levels=3, clusters=2, patience=9}", "train.steps=1", "eval.test_rows=8")
# By the papers: which tensors of a site's predictor must never have been sent.
STAYS_HOME = {
    "local": lambda name: True,
    "fedavg-tune": lambda name: True,
    "ditto": lambda name: True,
    "per-fedavg": lambda name: True,
    "coop": lambda name: True,
    "sdfed": lambda name: name == "local",
    "fedper": lambda name: "classifier." in name or name.startswith(("12.", "2.")),
    "pfedmoe": lambda name: (
        "classifier." in name or name.startswith(("12.", "2.", "expert/", "gate/"))
    ),
}


class Witness:
    """Serves each request twice, and keeps all that was sent up."""

    def __init__(self):
        self.uploads = []

    def __call__(self, asked, message):
        first, again = serve(message), serve(message)
        assert wire.content_digest(first.content) == wire.content_digest(again.content)
        self.uploads.append((asked, wire.unpack_reply(first.content).tensors))
        return again


def _quick(method, kind):
    """Methods reach a task only through what it offers, so CI tries a few on the later tasks."""
    is_left = kind in HOSPITAL_TASKS and method not in ("fedavg", "ldes", "local", "femam")
    return pytest.param(method, kind, marks=[pytest.mark.thorough] * is_left)


@pytest.mark.parametrize(
    ("method", "kind"),
    [
        *itertools.starmap(_quick, PAIRS),
        *itertools.product(("fedavg", "local"), ("multi-label", "segmentation")),
        *(_quick(m, kind) for m, k in PAIRS if k == "table" for kind in list(TABLES)[1:]),
        ("femam", "multi-label"),
    ],
)
def test_resuming_and_repeating_change_nothing_and_private_weights_stay(
    recipes, tmp_path, monkeypatch, method, kind
):
    recipe = recipes(kind, *SHORT, f"method.name={method}")
    unbroken = run_job(recipe, tmp_path / "unbroken")

    # Opening a job costs most with a transformer, so those crash once, after their second round.
    saves, save, witness = itertools.count(1), Checkpoint.save_stage, Witness()

    def crash_after_saving(*arguments):
        save(*arguments)
        if next(saves) == 3 or kind == "image-classification" or method == "zero-shot":
            raise Crash

    monkeypatch.setattr(Checkpoint, "save_stage", crash_after_saving)
    for crashes in range(20):  # noqa: B007
        try:
            broken = run_job(
                recipe, tmp_path / "broken", MemoryGrid(intercept=witness), resume=True
            )
            break
        except Crash:
            continue
    assert crashes > 0
    assert broken.outcome() == unbroken.outcome()
    assert unbroken.summary["cost"]["steps"] > 0 or method == "zero-shot"

    sent = {to_bytes({"": t}) for _, upload in witness.uploads for t in upload.values()}
    assert not any(upload for asked, upload in witness.uploads if asked.action.startswith("own-"))
    if method in STAYS_HOME:
        home = [t for name, t in broken.predictor("site-0").items() if STAYS_HOME[method](name)]
        home = [tensor for tensor in home if tensor.numel() > 1]  # one number may well be the same
        assert home
        assert sent.isdisjoint(to_bytes({"": tensor}) for tensor in home)


PRIVATE = ("privacy={epsilon=2, sample_rate=0.2}", *SHORT)
CAN_BE_PRIVATE = [
    m for m, kind in PAIRS if kind == "image-classification" and not METHODS[m].why_not_private
]


@pytest.mark.parametrize(
    ("method", "kind"),
    [
        *((method, "image-classification") for method in CAN_BE_PRIVATE),
        *itertools.product(("femam", "ditto"), ("instruction", "text-classification")),
        ("fedper", "text-classification"),
        *itertools.product(["fedavg"], HOSPITAL_TASKS),
    ],
)
def test_a_private_job_charges_every_step_and_stays_within_epsilon(recipes, tmp_path, method, kind):
    job = run_job(recipes(kind, *PRIVATE, f"method.name={method}"), tmp_path)
    for site, facts in job.summary["sites"].items():
        events = ledger_of(tmp_path / "sites" / site)
        assert all(event.private for event in events)
        assert sum(e.steps for e in events if e.purpose == TRAINING) == facts["steps"] > 0
        checks = sum(r["site"] == site and "validation_loss" in r for r in job.records)
        assert sum(event.purpose == "check" for event in events) == checks
        assert facts["epsilon"] <= 2
        assert facts["noise"]["after"].keys() == facts["after"].keys()
    if (method, kind) == ("femam", "image-classification"):
        assert prv_epsilon(releases_in(events), 1e-5) == pytest.approx(facts["epsilon"], abs=0.03)


def test_the_methods_that_the_papers_make_private_are():
    wanted = {"fedavg", "fedprox", "ldes", "local", "ditto", "fedper", "fesem", "femam"}
    assert wanted <= set(CAN_BE_PRIVATE)


@pytest.mark.parametrize(
    ("kind", "overrides", "reason"),
    [
        ("image-classification", ["method.name=fedsam", *PRIVATE], "two gradients"),
        ("image-classification", ["method.name=per-fedavg", *PRIVATE], "two gradients"),
        ("image-classification", ["method.name=pfedmoe", *PRIVATE], "two experts"),
        ("image-classification", ["task.model=resnet18-bn", *PRIVATE], "batch normalisation"),
        ("image-classification", ["method.name=dp-vote"], "These do: text-generation"),
        ("image-classification", ["method={name='femam', rounds=2}"], "each of its 3 stages"),
        ("instruction", ["method.name=fedper"], "a model with a last layer"),
        ("instruction", ["method.name=scaffold", "lora.merge=fedsvd"], "average or frozen-a"),
        ("instruction", ["method.name=krum", "lora.site_ranks.site-0=2"], "one shape"),
    ],
)
def test_a_pair_without_meaning_is_refused_before_round_1(
    recipes, tmp_path, kind, overrides, reason
):
    with pytest.raises(InputError, match=reason):
        run_job(recipes(kind, *overrides), tmp_path / "out")
    assert not (tmp_path / "out").exists()
