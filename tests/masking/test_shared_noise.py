"""Sums whose noise the sites add together."""

import runpy

import pytest
import torch

import fedloom_api
from client_app.methods.shared_model import FEDAVG
from client_app.site import Answer
from fedloom.errors import InputError
from fedloom.masking import fixed_point
from fedloom.masking.masks import Vector, added_up
from fedloom.messages.masking import MASK
from fedloom.methods.base import Plan, Statistic
from fedloom.methods.catalog import METHODS
from fedloom.privacy.accounting import Release, epsilon_of, gaussian_noise
from fedloom.privacy.budget import TRAINING, plan_budget
from fedloom.privacy.terms import Terms
from tests.support.in_process import run_job
from tests.support.masked import SITES, Round, set_terms
from tests.support.privacy import ledger_of, prv_epsilon

SHARED = (
    "method={name='fedavg', rounds=2}",
    "privacy={epsilon=2, sample_rate=0.2, shared_noise=true}",
)
CELLS, BOUND = 4000, 3.0


@pytest.fixture
def counting(kits, recipe, monkeypatch):
    """FedAvg with one more action, which counts the training rows in the first of many cells."""

    def count(site, request):
        one = torch.zeros(CELLS).index_fill_(0, torch.tensor(0), BOUND)
        total = site.noisy_sum("counts", lambda unit: one, CELLS)
        times = request.instructions.options.get("times")
        return Answer(upload={"counts": total * times if times else total})

    counts = Statistic(meaning="rows", share=0.5, bound=BOUND, is_summed=True)
    plan = {"plan": lambda recipe, role: Plan(statistics={"counts": counts})}
    monkeypatch.setitem(METHODS, "fedavg", METHODS["fedavg"].model_copy(update=plan))
    monkeypatch.setitem(FEDAVG, "count", count)
    for site in SITES:
        set_terms(kits, site, shared_noise=True)
    return Round(kits, recipe(*SHARED), action="count", options={})


def total_of(counting):
    uploads = [counting.mask(site).tensors[MASK].numpy() for site in SITES]
    total = added_up(Vector.from_bytes(upload, 0) for upload in uploads)
    layout = {"counts": ((CELLS,), torch.float32)}
    return len(SITES) * fixed_point.decode(total, layout, 1)[0]["counts"]


@pytest.mark.parametrize(("colluders", "honest"), [(0, 4), (2, 2), (9, 1)])
def test_the_sum_has_the_promised_noise_and_the_ledger_both_epsilons(
    counting, kits, recipe, colluders, honest
):
    set_terms(kits, "west", shared_noise=True, colluders=colluders)
    counting.prepare_all()
    assert not ledger_of(kits.site("north") / "state")
    total = total_of(counting)
    joint = plan_budget(recipe(*SHARED), Terms()).releases["counts"].noise_multiplier
    deviation = BOUND * joint * (len(SITES) / honest) ** 0.5
    assert total[1:].std() == pytest.approx(deviation, rel=0.06)
    assert total[0] > 4 * 20 * BOUND - 6 * deviation
    assert total.equal(total_of(counting))

    ledger = fedloom_api.read_ledger(kits.site("north"))["default"]
    [event] = ledger.events
    assert (event.joint_noise, event.honest, event.cohort) == (joint, honest, list(SITES))
    for found, noise in ((ledger.joint_epsilon, joint), (ledger.epsilon, joint / honest**0.5)):
        assert found == pytest.approx(prv_epsilon([(noise, 1.0, 1)], 1e-5), abs=0.02)
        assert f"{found:.3f}" in str(ledger)


def test_among_ten_honest_sites_epsilon_1_is_3_62_regardless():
    share = Release(gaussian_noise(1, 1e-5) / 10**0.5)
    assert epsilon_of([share], 1e-5) == pytest.approx(3.62, abs=0.005)


def test_it_takes_consent_and_the_cap_binds_the_sites_own_noise(counting, kits):
    set_terms(kits, "north")
    assert counting.prepare("north").failure == "SHARED_NOISE_REFUSED"
    set_terms(kits, "north", shared_noise=True, epsilon_cap=2.5)
    assert counting.prepare("north").failure == "OVER_CAP"
    set_terms(kits, "north", shared_noise=True, epsilon_cap=2.5, trusts_cohort=True)
    counting.prepare_all()
    assert counting.refusal("north", weighting="size") == "BAD_COHORT"
    assert counting.refusal("north") is None


def test_a_site_that_is_shown_no_others_adds_all_of_the_noise(counting, kits):
    counting.prepare_all()
    assert counting.refusal("north", counting.only("north")) is None
    [event] = ledger_of(kits.site("north") / "state")
    assert event.noise_multiplier == event.joint_noise


def test_a_method_cannot_send_anything_that_it_made_of_the_sum(counting):
    assert counting.prepare("north", options={"times": 2}).failure == "INTERNAL"


def test_local_steps_keep_their_full_noise(counting, kits, recipe):
    training = Round(kits, recipe(*SHARED)).prepare_all()
    assert training.cohort.updates["north"].noise is None
    [event] = (e for e in ledger_of(kits.site("north") / "state") if e.purpose == TRAINING)
    planned = plan_budget(recipe(*SHARED), Terms()).releases[TRAINING]
    assert (event.steps, event.noise_multiplier, event.honest) == (
        2,
        planned.noise_multiplier,
        None,
    )


def test_it_needs_masks(recipe, tmp_path):
    with pytest.raises(InputError, match="shared_noise needs secure aggregation, but krum"):
        run_job(recipe(*SHARED, "method.name=krum"), tmp_path)


def test_canaries_refute_epsilon_1_only_when_fewer_sites_are_honest_than_claimed(pytestconfig):
    # By path, because Opacus installs a package that is also called benchmarks.
    audit = runpy.run_path(str(pytestconfig.rootpath / "benchmarks" / "canary_audit.py"))
    bounds = [audit["of_shared_noise"](1, 64, honest, 1000) for honest in (64, 1)]
    assert bounds[0] < 1 < bounds[1]


def test_the_vote_runs_on_sums_with_shared_noise(recipes, tmp_path):
    settings = (
        "privacy={epsilon=8, shared_noise=true}",
        "simulation.share_scores=false",
        "partition.sites=4",
    )
    settings += ("method={name='dp-vote', rounds=1}", "synthesis.word_share=0")
    job = run_job(recipes("text-generation", *settings), tmp_path, report=True)
    assert job.summary["synthetic"]["rows"] > 0
    for site, role in job.summary["synthetic"]["roles"].items():
        shared = [e.purpose for e in ledger_of(tmp_path / "sites" / site) if e.honest]
        assert shared == (["profile"] if role == "strong" else ["profile", "vote"])
        spend = job.summary["sites"][site]["privacy"]
        assert spend["joint_epsilon"] <= 8 < spend["job_epsilon"]
