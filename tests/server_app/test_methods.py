"""Whole jobs, checked against stock PEFT and against each other."""

from statistics import fmean, pstdev

import pytest
import torch
from torch.testing import assert_close

from fedloom.messages.wire import unpack_reply
from fedloom.methods.catalog import METHODS
from fedloom.recipe.merge_rules import MERGE_RULES
from tests.support import reference, tiny
from tests.support.in_process import MemoryGrid, run_job, serve
from tests.support.tiny import products

ROWS = tiny.rows()
# Few rows and a high rate, so that sites overfit and stop within a few rounds.
OVERFITTING = ("data.max_train_rows=6", "train.learning_rate=0.1", "method.rounds=40")
PAIRS = [
    *((m, "average") for m in ("fedavg", "fedprox", "ldes", "early-stop", "local", "central")),
    ("femam", "frozen-a"),
    ("fedcam", "average"),
    *(("fedavg", rule) for rule in MERGE_RULES if rule != "average"),
    *(("ldes", rule) for rule in ("frozen-a", "svd", "fedsvd")),
    ("fedprox", "shared-a"),
]


@torch.no_grad()
def stock_losses(model, adapter, rows):
    loaded = reference.load(model, adapter)
    return [reference.loss(*loaded, row).item() for row in rows]


def recording(uploads):
    def intercept(asked, message):
        answer = serve(message)
        uploads.append((asked, unpack_reply(answer.content).tensors))
        return answer

    return MemoryGrid(intercept=intercept)


def global_adapters(grid):
    """By round: what the next round's requests carried."""
    training = [request for request in grid.requests if request.instructions.stage == "train"]
    return {request.instructions.round - 1: request.tensors for request in training}


@pytest.mark.parametrize(("method", "rule"), PAIRS)
def test_each_site_gains_and_stock_peft_confirms_its_score(recipe, model, tmp_path, method, rule):
    ranks = [] if METHODS[method].fixed_basis else ["lora.site_ranks.site-1=2"]
    outputs = run_job(recipe(f"method.name={method}", f"lora.merge={rule}", *ranks), tmp_path)
    personal = method in ("local", "femam", "fedcam") or rule == "shared-a"
    assert outputs.summary["status"] == "completed"
    for site, scores in outputs.summary["sites"].items():
        adapter = tmp_path / "adapter" / site if personal else tmp_path / "adapter"
        losses = stock_losses(model, adapter, outputs.rows(ROWS, site, "test"))
        assert scores["after"]["loss"] == pytest.approx(fmean(losses), abs=1e-4)
        assert scores["after"]["loss"] < scores["before"]["loss"]


def test_the_summary_pools_languages_across_sites_and_counts_the_cost(recipe, model, tmp_path):
    uploads = []
    grid = recording(uploads)
    outputs = run_job(recipe("method.name=fedavg", "eval.metrics=rouge1,rougeL"), tmp_path, grid)
    summary = outputs.summary
    rows = [row for site in summary["sites"] for row in outputs.rows(ROWS, site, "test")]
    means = {
        language: fmean(stock_losses(model, None, [r for r in rows if r["lang"] == language]))
        for language in ("de", "en", "es")
    }
    found = {
        language: scores["before"]["loss"] for language, scores in summary["languages"].items()
    }
    assert found == pytest.approx(means, abs=1e-4)
    assert summary["across_languages"]["before"]["loss"] == pytest.approx(
        {"mean": fmean(means.values()), "spread": pstdev(means.values())}, abs=1e-4
    )
    assert set(summary["languages"]["de"]["after"]) == {"loss", "rouge1", "rougeL"}
    size = 4 * sum(tensor.numel() for tensor in outputs.adapter().values())
    cost = summary["cost"]
    assert (summary["rounds"], cost["steps"], cost["steps_saved"]) == (3, 18, 0)
    assert (cost["bytes_up"], cost["bytes_down"]) == (9 * size, len(grid.requests) * size)
    assert len(outputs.records) == len(grid.requests) == 3 * (1 + 3 + 1 + 1)


def test_fedavg_weights_the_uploads_by_rows(recipe, tmp_path):
    uploads = []
    settings = recipe("method.name=fedavg", "method.rounds=1", "partition.sites=4")
    outputs = run_job(settings, tmp_path, recording(uploads))
    sizes = {site: len(outputs.rows(ROWS, site, "train")) for site in outputs.summary["sites"]}
    assert len(set(sizes.values())) > 1
    for name, merged in outputs.adapter().items():
        total = sum(sizes[asked.site] * tensors[name] for asked, tensors in uploads if tensors)
        assert_close(merged, total / sum(sizes.values()))


def test_fedprox_is_fedavg_at_zero_and_otherwise_stays_nearer_the_start(recipe, tmp_path):
    def run(name, *settings):
        return run_job(recipe("train.steps=5", *settings), tmp_path / name).adapter()

    def drift(adapter):
        return sum(b.square().sum() for name, b in adapter.items() if "lora_B" in name)

    fedavg = run("avg", "method.name=fedavg")
    assert_close(run("zero", "method.name=fedprox", "method.mu=0"), fedavg, rtol=0, atol=0)
    assert drift(run("ten", "method.name=fedprox", "method.mu=10")) < drift(fedavg) / 2


def test_ldes_pauses_resumes_stops_and_returns_the_mean_of_the_bests(recipe, tmp_path):
    grid = MemoryGrid()
    outputs = run_job(recipe(*OVERFITTING, "method.best=global"), tmp_path, grid)
    summary, bests, paused_rounds = outputs.summary, [], 0
    for site in summary["sites"]:
        losses = [
            r["validation_loss"]
            for r in outputs.records
            if r["site"] == site and r["round"] > 1 and r["stage"] == "train"
        ]
        improved = [loss < min(losses[:n], default=99) for n, loss in enumerate(losses)]
        assert outputs.states(site) == ["done", *("done" if i else "paused" for i in improved)]
        bests.append(global_adapters(grid)[losses.index(min(losses)) + 1])
        paused_rounds += improved[:-1].count(False)
    assert any("paused done" in " ".join(outputs.states(site)) for site in summary["sites"])
    assert summary["stopped_early"]
    assert summary["cost"]["steps_saved"] == 2 * paused_rounds
    assert summary["cost"]["steps"] == 2 * (3 * summary["rounds"] - paused_rounds)
    assert_close(outputs.adapter(), {name: sum(b[name] for b in bests) / 3 for name in bests[0]})
    assert_close(outputs.adapter("last_adapter"), global_adapters(grid)[summary["rounds"]])


def test_early_stopping_returns_the_global_adapter_with_the_lowest_mean_loss(recipe, tmp_path):
    grid = MemoryGrid()
    outputs = run_job(recipe(*OVERFITTING, "method.name=early-stop"), tmp_path, grid)
    rounds = outputs.summary["rounds"]
    checks = [r for r in outputs.records if "validation_loss" in r]
    means = [
        fmean(r["validation_loss"] for r in checks if r["round"] == n + 2) for n in range(rounds)
    ]
    assert outputs.summary["stopped_early"]
    assert means.index(min(means)) == rounds - 2
    cost = outputs.summary["cost"]
    assert (cost["steps"], cost["steps_discarded"]) == (6 * rounds + 6, 6)
    assert_close(outputs.adapter(), global_adapters(grid)[rounds - 1], rtol=0, atol=0)


def test_a_site_alone_stops_by_itself_and_keeps_its_best(recipe, model, tmp_path):
    outputs = run_job(recipe(*OVERFITTING, "method.name=local", "eval.max_rows=99"), tmp_path)
    assert outputs.summary["stopped_early"]
    assert outputs.summary["cost"]["steps_saved"] > 0
    for site in outputs.summary["sites"]:
        checks = [r.get("validation_loss", 99) for r in outputs.records if r["site"] == site]
        rows = outputs.rows(ROWS, site, "validation")
        kept = fmean(stock_losses(model, tmp_path / "adapter" / site, rows))
        assert kept == pytest.approx(min(checks), abs=1e-4)


def test_central_takes_all_sites_steps_on_all_their_rows(recipe, tmp_path):
    outputs = run_job(recipe("method.name=central"), tmp_path)
    training = [record for record in outputs.records if "steps" in record]
    pooled = sum(site["rows"]["train"] for site in outputs.summary["sites"].values())
    assert [(r["steps"], r["train_rows"]) for r in training] == [(6, pooled)] * 3


@pytest.mark.parametrize(
    ("setting", "factors"),
    [
        ("lora.merge=average", {"lora_A", "lora_B"}),
        ("lora.merge=frozen-a", {"lora_B"}),
        ("lora.merge=fedsvd", {"lora_B"}),
        ("lora.merge=shared-a", {"lora_A"}),
        ("method.name=local", set()),
    ],
)
def test_only_the_shared_factors_leave_a_site(recipe, tmp_path, setting, factors):
    uploads = []
    run_job(recipe("method.name=fedavg", setting), tmp_path, recording(uploads))
    assert {name.split(".")[-2] for _, tensors in uploads for name in tensors} == factors


def test_frozen_a_is_never_trained_so_one_site_alone_loses_nothing(recipe, tmp_path):
    """With one site and one round, both rules that freeze A must give the same product."""
    adapters = [
        run_job(
            recipe("method.rounds=1", "partition.sites=1", f"lora.merge={rule}"), tmp_path / rule
        ).adapter()
        for rule in ("frozen-a", "fedsvd", "average")
    ]
    assert_close(products(adapters[0]), products(adapters[1]), atol=1e-6, rtol=0)
    name = next(iter(products(adapters[0])))
    assert not torch.allclose(adapters[0][name], adapters[2][name], atol=1e-3)


@pytest.mark.parametrize("setting", ["lora.merge=svd", "method.name=local"])
def test_a_job_repeats_exactly_on_any_number_of_nodes_in_any_order(recipe, tmp_path, setting):
    settings = recipe(setting, "lora.dropout=0.1", "partition.sites=5")
    first = run_job(settings, tmp_path / "one", MemoryGrid(nodes=1))
    again = run_job(settings, tmp_path / "seven", MemoryGrid(nodes=7, shuffle=1))
    assert again.outcome() == first.outcome()
    reseeded = run_job(settings.model_copy(update={"seed": 1}), tmp_path / "other")
    assert reseeded.outcome()[0] != first.outcome()[0]
