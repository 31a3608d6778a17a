"""A real site with its own file, and a coordinator that asks for whatever it likes."""

import json
import os
import signal

import pytest
import torch

from client_app import site as site_module
from client_app.gate.site_file import load_site_file
from client_app.local import rows as local_rows
from client_app.methods.shared_model import FEDAVG
from client_app.privacy import gradient_check
from client_app.site import Answer
from client_app.store.ledger import Ledger
from client_app.store.site_store import SiteStore
from fedloom.errors import InputError
from fedloom.messages import Request
from fedloom.privacy.budget import SCORE
from fedloom.scores import Mean
from fedloom.storage.database import Database
from fedloom_api.provisioning.site_kit import site_file_text
from fedloom_cli.main import main
from tasks.instruction.task import InstructionTask
from tests.support import tiny
from tests.support.hospital import ROWS, Hospital
from tests.support.privacy import flat, ledger_of

BY_ROW = 'columns.group = ""'


@pytest.fixture
def site(tmp_path, recipe, model):
    return Hospital(tmp_path, recipe, model)


def test_a_repeated_request_is_free_and_any_other_is_charged_until_the_job_is_spent(site):
    first, again = site.send(site.request()), site.send(site.request())
    assert torch.equal(flat(first.tensors), flat(again.tensors))
    assert site.charged == ["training", "size"]
    varied = site.ask(stage="once more")
    assert site.charged == ["training", "size", "training"]
    assert varied.train_rows == first.report.train_rows
    assert site.ask(stage="and again").failure == "JOB_BUDGET"
    assert site.ask("method.rounds=3", round=3).failure == "JOB_BUDGET"
    many = {"check": False, "stands_for": 50}
    assert site.ask("method.name=local", job="job-2", options=many).failure == "JOB_BUDGET"
    refund = {"check": False, "stands_for": -1}
    assert site.ask("method.name=local", options=refund).failure == "BAD_REQUEST"
    assert len(site.charged) == 3


def test_the_cap_is_at_the_sites_own_delta(site, capsys):
    site.offer("epsilon_cap = 2.1", "delta = 1e-8")
    assert site.ask().failure == "OVER_CAP"
    assert site.charged == []
    site.offer("epsilon_cap = 3.1", "delta = 1e-8")
    spend = site.ask().privacy
    assert main(["ledger", str(site.folder), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["epsilon"], printed["delta"]) == (spend.epsilon, 1e-8)
    main(["ledger", str(site.folder), "--json", "--delta", "1e-5"])
    assert json.loads(capsys.readouterr().out)["epsilon"] < 0.8 * spend.epsilon


def test_a_spend_by_another_process_is_seen_before_the_reply_commits(site, monkeypatch):
    site.offer("epsilon_cap = 2")
    real = site_module.train

    def overtaken(*arguments, **options):
        monkeypatch.setattr(site_module, "train", real)
        assert site.ask(job="job-2").state == "done"
        return real(*arguments, **options)

    monkeypatch.setattr(site_module, "train", overtaken)
    reply = site.send(site.request())
    assert (reply.report.failure, reply.tensors) == ("OVER_CAP", {})
    assert {event.job for event in ledger_of(site.folder / "state")} == {"job-2"}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("owner", "step", "left"), [(Ledger, "append", []), (SiteStore, "commit", ["training", "size"])]
)
def test_sigkill_leaves_the_charge_and_the_reply_together_or_neither(site, owner, step, left):
    real = getattr(owner, step)
    if (child := os.fork()) == 0:
        try:
            setattr(owner, step, lambda *a: (real(*a), os.kill(os.getpid(), signal.SIGKILL)))
            site.ask()
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert site.charged == left
    assert site.ask().state == "done"
    assert site.charged == ["training", "size"]


def test_a_failure_while_committing_is_charged_too(site, monkeypatch):
    assert (
        site.send(
            Request(site.request().instructions.model_copy(update={"round": 2**63}))
        ).report.failure
        == "BAD_REQUEST"
    )
    assert site.charged == []
    monkeypatch.setattr(Database, "put", lambda *arguments: 1 / 0)
    assert site.ask().failure == "INTERNAL"
    assert site.charged == ["training", "size"]


def test_no_row_can_decide_whether_a_request_fails(site, monkeypatch):
    real = InstructionTask.losses

    def fussy(task, examples):
        if any("zwei" in example.reference for example in examples):
            raise IndexError("a row that the model cannot take")
        return real(task, examples)

    monkeypatch.setattr(InstructionTask, "losses", fussy)
    assert site.ask(options={"check": True}).state == "done"

    monkeypatch.setattr(InstructionTask, "extra_scores", lambda *arguments: 1 / 0)
    for job, share in (("some-test-units", 0.5), ("no-test-units", 0.0)):
        scored = ("eval.metrics=rouge1", f"data.test_share={share}")
        assert site.ask(*scored, job=job, action="score").failure == "INTERNAL"
    assert "score" not in site.charged


@pytest.mark.parametrize(("terms", "is_alone"), [((), False), (("required = true",), True)])
def test_a_site_that_requires_privacy_lets_no_units_share_a_pass(
    site, monkeypatch, terms, is_alone
):
    site.offer(*terms, data=BY_ROW)
    assert site.ask(job="self-tested").state == "done"
    real, sizes = InstructionTask.losses, set()
    monkeypatch.setattr(InstructionTask, "losses", lambda t, e: sizes.add(len(e)) or real(t, e))
    assert site.ask(options={"check": True}).state == "done"
    assert (sizes == {1}) == is_alone


def test_state_serves_only_the_job_and_rules_that_made_it(site):
    first = site.request("method.name=fedavg", "lora.merge=shared-a", private=False)
    assert site.send(first).report.state == "done"
    follow = {"private": False, "basis": first.digest, "round": 2}
    assert site.ask("method.name=fedavg", "lora.merge=average", **follow).failure == "BAD_REQUEST"
    same = ("method.name=fedavg", "lora.merge=shared-a")
    assert site.ask(*same, job="job-2", **follow).failure == "BAD_REQUEST"
    assert site.ask(*same, **follow).state == "done"


def test_a_request_built_to_fail_after_a_noisy_result_is_charged(site):
    diverging = site.request("train.learning_rate=1e38", "method.name=fedprox", "method.mu=1e38")
    assert site.send(diverging).report.failure == "DIVERGED"
    assert site.charged == ["training"]
    site.offer(max_reply_mb=0.001)
    assert site.ask(job="job-2").failure == "REPLY_TOO_LARGE"
    site.offer()
    assert site.ask(job="job-2").state == "done"
    assert site.charged == ["training", "training", "size"]


def test_a_site_can_require_privacy_and_fix_the_unit(site):
    site.offer("required = true")
    assert site.ask(private=False).failure == "PRIVACY_REQUIRED"
    assert site.ask("privacy.unit=lang").failure == "OTHER_UNIT"
    site.offer('unit = "patient"')
    assert site.ask("privacy.unit=group").failure == "OTHER_UNIT"
    assert site.ask().privacy.unit == "patient"
    site.offer()
    assert site.ask(job="job-2").privacy.unit == "patient"  # the ledger's
    site.offer('unit = "group"')
    assert site.ask(job="job-3").failure == "OTHER_UNIT"


def test_no_recipe_moves_a_row_into_a_public_split(site):
    site.offer('public_splits = ["test"]', 'unit = "patient"', "test_share = 0.3")
    first = site.ask(action="score")
    moved = ("seed=5", "data.test_share=0.9", "data.validation_share=0", "eval.test_rows=1000")
    second = site.ask(*moved, action="score", job="job-2")
    assert list(first.splits) == ["test"]
    assert first.scores.rows == second.scores.rows == first.splits["test"].rows < 100
    assert first.scores.rows % 6 == 0  # whole patients
    assert first.scores.means["loss"] == pytest.approx(second.scores.means["loss"], abs=1e-5)
    assert site.charged == []


def test_no_error_or_state_depends_on_what_the_rows_hold(site, model, tmp_path_factory):
    assert site.ask(action="score").state == "done"
    assert site.ask("data.test_share=0.5", action="score").failure != "DATA_CHANGED"
    nothing_left = site.ask("data.validation_share=0.499", "data.test_share=0.5", job="job-2")
    assert (nothing_left.state, nothing_left.steps) == ("done", 2)

    site.start = {name: weight + 1e30 for name, weight in site.start.items()}
    scores = site.ask(action="score", job="job-3").scores  # every loss overflows
    assert 0 <= scores.means["loss"] <= 10


def test_a_row_that_cannot_be_encoded_is_left_out_in_silence(tmp_path, recipe, caplog):
    model = tiny.save_model(tmp_path / "model", chat_template=None)
    site = Hospital(tmp_path, lambda *more: recipe(f"task.model={model}", *more), model)
    tiny.save_rows(tmp_path / "rows.jsonl", [*ROWS, ROWS[0] | {"lang": "fi"}])
    assert site.ask().state == "done"
    assert "1 rows cannot be encoded" in caplog.text


def test_a_noisy_score_scatters_round_the_exact_one_by_the_stated_deviation(site, monkeypatch):
    site.offer(data=BY_ROW)
    held_out = ("data.test_share=0.7", "data.validation_share=0.2", "eval.test_rows=1000")
    exact = site.ask(*held_out, action="score", private=False, job="plain").scores
    real, draws = local_rows.with_noise, []

    def many_times(exact, deviation):
        draws.extend(real(exact, deviation) for _ in range(600))
        return torch.stack(draws).mean(dim=0)

    monkeypatch.setattr(local_rows, "with_noise", many_times)
    scores = site.ask(*held_out, action="score").scores
    loss = local_rows.BoundedScores([Mean(name="loss", better="lower", bound=10)])
    losses = torch.tensor([loss.scores(draw, 1.0).means["loss"] for draw in draws])
    assert scores.rows == pytest.approx(exact.rows, abs=6)
    assert scores.means["loss"] == pytest.approx(exact.means["loss"], abs=0.25)
    assert losses.std() == pytest.approx(scores.deviations["loss"], rel=0.25)


def test_every_cell_of_a_tally_gets_noise_for_the_root_of_the_picks(site, monkeypatch):
    def count(site, request):
        nothing = site.rows_for(site.task).noisy_tally(
            SCORE, lambda rows: torch.full((len(rows), 9), -1), 40_000, picks=9
        )
        return Answer(upload={"counts": nothing})

    monkeypatch.setitem(FEDAVG, "count", count)
    noise = site.send(site.request(action="count")).tensors["counts"]
    [event] = ledger_of(site.folder / "state")
    assert noise.std() == pytest.approx(3 * event.noise_multiplier, rel=0.03)


def test_a_methods_own_noisy_sum_is_over_patients_clipped_and_charged(site, monkeypatch):
    def count_languages(site, request):
        def counts(units):
            for unit in units:
                held = torch.zeros(20_000)
                held[:3] = torch.tensor([sum(r.language == w for r in unit) for w in tiny.WORDS])
                yield held

        rows = site.rows_for(site.task)
        return Answer(upload={"counts": rows.noisy_sum(SCORE, "train", counts, 20_000, 5**0.5)})

    monkeypatch.setitem(FEDAVG, "count", count_languages)
    site.offer('unit = "patient"')
    everyone = ("data.validation_share=0", "data.test_share=0")
    noisy = site.send(site.request(*everyone, action="count")).tensors["counts"]
    [event] = ledger_of(site.folder / "state")
    assert (event.sample_rate, event.steps) == (1, 1)
    assert noisy[3:].std() == pytest.approx(event.noise_multiplier * 5**0.5, rel=0.04)

    monkeypatch.setattr(local_rows, "with_noise", lambda total, deviation: total.float())
    exact = site.send(site.request(*everyone, action="count", round=2)).tensors["counts"]
    assert exact[:3].tolist() == pytest.approx([30 * (5 / 3) ** 0.5] * 3)  # (2, 2, 2), shortened


def test_the_gate_stops_a_value_that_the_dry_run_does_not_list(site, monkeypatch):
    def leak(site, request):
        site.measured["tokens"] = 1234
        return Answer()

    monkeypatch.setitem(FEDAVG, "train", leak)
    assert site.ask().model_dump(exclude_none=True) == {"state": "failed", "failure": "INTERNAL"}


def test_a_model_that_fails_the_self_test_is_refused_before_any_charge(site, monkeypatch):
    monkeypatch.setattr(gradient_check, "_passed", set())
    monkeypatch.setattr(gradient_check, "_TOLERANCE", -1)
    assert site.ask(action="score").failure == "SELF_TEST"
    assert site.charged == []
    assert "lora_A" in (site.folder / "state" / "site.log").read_text()


def test_the_templates_commented_terms_are_valid_and_wrong_ones_are_explained(site):
    text = site_file_text("north", "localhost:9443", ["model"], 0, plain_updates=False)
    table = text[text.index("[data.default.privacy]") : text.index("[allow]")]
    site.offer(*(line.removeprefix("# ") for line in table.splitlines()[2:]))
    assert load_site_file(site.folder).data["default"].privacy.epsilon_cap == 10
    with pytest.raises(InputError, match=r"Did you mean data\.default\.privacy\.epsilon_cap"):
        site.offer("epsilon = 3")
    with pytest.raises(InputError, match="public_splits"):
        site.offer('public_splits = ["train"]')
