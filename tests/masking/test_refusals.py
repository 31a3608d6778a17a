"""What a site checks before it lets a masked value out."""

import sqlite3
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from multiprocessing import get_context

import numpy as np
import pytest
from scipy import stats

from client_app.gate import sealing
from client_app.gate.site_file import load_site_file
from fedloom.kits import keys
from fedloom.kits.signed_roster import SignedRoster
from fedloom.messages.masking import MASK
from fedloom_api.provisioning.certificates import tls_key
from fedloom_cli.main import main
from tests.support import tiny
from tests.support.masked import SITES, Round, allow

FEDAVG = ("method.name=fedavg", "method.rounds=2")
PRIVATE = (*FEDAVG, "privacy={epsilon=2, sample_rate=0.2}")
THREE = ("north", "south", "west")


@pytest.fixture
def ready(kits, recipe):
    return Round(kits, recipe(*FEDAVG)).prepare_all()


@pytest.fixture
def private(kits, recipe):
    """Its sites accept any cohort, so only the rule that is tested can refuse one."""
    return Round(kits, recipe(*PRIVATE)).prepare_all()


def test_a_site_sends_nothing_readable_unless_its_owner_allows_it(kits, recipe):
    plain = Round(kits, recipe(*FEDAVG), masking=None)
    for action in ("train", "score"):
        assert plain.prepare("north", action=action).failure == "PLAIN_REFUSED"
    assert Round(kits, recipe(*PRIVATE), masking=None).prepare("north").steps == 2
    allow(kits, "south", plain_updates=True)
    assert plain.prepare("south").train_loss > 0


def test_the_first_reply_holds_no_value_and_the_store_drops_the_key_after_the_second(ready, kits):
    reply = ready.send(ready.requests["north"])
    assert not reply.tensors
    assert reply.report.model_dump(exclude_none=True).keys() == {"state", "steps", "statement"}
    assert reply.report.statement.update.size == 64  # of 36 rows

    def holds_a_key():
        with closing(sqlite3.connect(kits.site("north") / "state" / "site.sqlite")) as store:
            return store.execute("SELECT 1 FROM snapshots WHERE name LIKE 'held/%'").fetchall()

    assert holds_a_key()
    first = ready.mask("north").tensors[MASK]
    assert not holds_a_key()
    assert ready.mask("north").tensors[MASK].equal(first)


def test_what_a_site_sends_is_unreadable(ready):
    upload = ready.mask("north").tensors[MASK].numpy()
    assert stats.chisquare(np.bincount(upload, minlength=256)).pvalue > 1e-9


def test_forged_swapped_and_replayed_statements_are_refused(private, kits, recipe):
    real = private.statements
    south, context = real["south"], sealing.context_of(private.requests["north"].instructions)
    invented = keys.new_key()
    unvouched = south.model_copy(update={"own_key": keys.public_text(invented.public_key())})
    signature = keys.sign(invented, unvouched.signed_text("south", context)).hex()
    earlier = Round(kits, recipe(*PRIVATE), job="job-0")
    earlier.prepare("south")
    again = Round(kits, recipe(*PRIVATE), options={"check": True, "wake": True})
    again.prepare("north")
    forgeries = {
        "a swapped round key": {"south": south.model_copy(update={"round_key": "09" * 32})},
        "a key that the site did not make": {
            "south": unvouched.model_copy(update={"signature": signature})
        },
        "another's statement": {"west": south},
        "a site that is not on the roster": {"moon": south},
        "a replay": earlier.only("south"),
        "another statement of its own": again.only("north"),
    }
    for name, forged in forgeries.items():
        assert private.refusal("north", real | forged) == "BAD_COHORT", name
    assert private.refusal("north", private.only("east", "south", "west")) == "BAD_COHORT"
    assert private.refusal("north") is None


def test_one_key_cannot_be_two_members(kits, recipe):
    states = [kits.site(site) / "state" for site in ("south", "west")]
    for state in states:
        state.mkdir()
    sealing.own_key(load_site_file(kits.site("south")))
    (states[1] / "own.key").write_bytes((states[0] / "own.key").read_bytes())
    assert Round(kits, recipe(*FEDAVG)).prepare_all().refusal("north") == "BAD_COHORT"


@pytest.mark.parametrize("what", ["model", "recipe", "options"])
def test_a_member_that_was_told_something_else_is_noticed(ready, recipe, what):
    frozen = next(name for name in ready.start if "lora_A" in name)
    told = {
        "model": {"tensors": ready.start | {frozen: 0 * ready.start[frozen]}},
        "recipe": {"recipe": recipe(*FEDAVG, "train.learning_rate=1e-9").as_told_to_real_sites()},
        "options": {"options": {"check": False}},
    }
    ready.prepare("south", **told[what])
    assert ready.refusal("north") == ready.refusal("south") == "BAD_COHORT"


def test_old_expired_and_foreign_rosters_are_refused(private, kits):
    authority = tls_key(kits.out / "ca" / "ca.key")
    old = (kits.coordinator / "roster.signed").read_text()
    roster = SignedRoster.verified(old, authority.public_key())
    expired = roster.model_copy(update={"expires": datetime(2020, 1, 1, tzinfo=UTC)})
    for text in (expired.signed(authority), roster.signed(keys.new_key()), "nonsense", None):
        assert private.refusal("north", roster=text) == "BAD_ROSTER"
    assert kits.provision("--renew") == 0
    assert private.refusal("north") is None
    assert private.refusal("north", roster=old) == "BAD_ROSTER"
    assert private.refusal("south", roster=old) is None  # which has seen no later one


def test_sites_compare_one_fingerprint_and_a_pinned_one_binds(ready, kits, capsys):
    def shown(site):
        capsys.readouterr()
        assert main(["roster", str(kits.site(site))]) == 0
        return capsys.readouterr().out

    assert "not been shown a roster" in shown("north")
    kits.edit("north", roster="unconfirmed")
    assert ready.refusal("north") == "OTHER_ROSTER"
    assert ready.refusal("south") is None
    [ours], [theirs] = (
        [line.split()[1] for line in shown(site).splitlines() if line.startswith("Fingerprint")]
        for site in ("north", "south")
    )
    assert ours == theirs
    kits.edit("north", roster="0" * 5 + ours[5:])
    assert ready.refusal("north") == "OTHER_ROSTER"
    kits.edit("north", roster=ours.upper())
    assert ready.refusal("north") is None
    assert "site.toml pins it" in shown("north")
    assert not list(kits.out.glob("[co]*/**/own.key"))


def test_small_cohorts_are_refused(ready, kits, recipe):
    assert ready.refusal("north", ready.only(*THREE)) == "BAD_COHORT"
    assert Round(kits, recipe(*FEDAVG), THREE[:2]).prepare("north").failure == "SMALL_COHORT"
    three = Round(kits, recipe(*FEDAVG), THREE, job="job-2").prepare_all()
    allow(kits, "south", min_cohort=4)
    assert three.refusal("south") == "SMALL_COHORT"
    assert three.refusal("west") is None
    kits.federation["sites"] |= {"five": {}, "six": {}}
    assert kits.provision() == 0
    assert three.refusal("north") == "SMALL_COHORT"  # no longer over half


def test_a_sum_needs_three_updates_however_many_sites_sign(kits, recipe):
    for site in ("east", "west"):
        allow(kits, site, min_rows=10)
        tiny.save_rows(kits.data / f"{site}.jsonl", tiny.rows(3))
    few = Round(kits, recipe(*FEDAVG, "train.batch_size=50", "eval={max_rows=50, test_rows=50}"))
    assert len(few.prepare_all().cohort.updates) == 2
    assert few.refusal("north") == "BAD_COHORT"


def test_without_privacy_a_data_set_keeps_its_first_cohort_until_its_owner_says(
    ready, kits, recipe
):
    assert ready.refusal("north") is None
    without_east = Round(kits, recipe(*FEDAVG), THREE, job="job-2")
    assert without_east.prepare("north").failure == "OTHER_COHORT"
    assert Round(kits, recipe(*PRIVATE), THREE, job="job-3").prepare("north").failure is None

    (kits.site("east") / "state" / "own.key").unlink()  # as one who has only its kit would
    assert (
        Round(kits, recipe(*FEDAVG), job="job-4").prepare_all().refusal("north") == "OTHER_COHORT"
    )

    assert main(["roster", str(kits.site("north")), "--new-cohort"]) == 0
    assert kits.audit("north")[-1]["was"] == list(SITES)
    assert without_east.prepare_all().refusal("north") is None


def test_a_round_is_masked_for_one_cohort_only(private):
    assert private.refusal("north") is None
    assert private.refusal("north", private.only(*THREE)) == "SECOND_COHORT"
    assert private.refusal("north", weighting="size") == "SECOND_COHORT"


def test_training_a_round_again_gives_no_second_sum(ready):
    assert ready.refusal("north") is None
    ready.prepare("north", options={"check": True, "wake": True})
    assert ready.refusal("north") == "SECOND_COHORT"


def test_of_two_processes_with_different_cohorts_one_is_refused(private):
    cohorts = [private.statements, private.only(*THREE)] * 2
    with ProcessPoolExecutor(4, get_context("fork")) as pool:
        refusals = list(pool.map(private.refusal, ["north"] * 4, cohorts))
    assert refusals in ([None, "SECOND_COHORT"] * 2, ["SECOND_COHORT", None] * 2)


def test_the_second_request_cannot_change_the_recipe(private, recipe):
    first = private.requests["north"]
    other = recipe(*PRIVATE, "privacy.epsilon=9").as_told_to_real_sites()
    moved = type(first)(first.instructions.model_copy(update={"recipe": other}), first.tensors)
    private.requests["north"] = moved
    assert private.refusal("north", prepared=first.digest) == "BAD_COHORT"
