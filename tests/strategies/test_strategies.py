import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from torch.testing import assert_close

from fedloom.errors import JobError
from fedloom.messages import Reply, Report
from fedloom.methods.patience import Patience
from strategies.early_stop import EarlyStop
from strategies.fedavg import LoraFedAvg
from strategies.ldes import Ldes
from strategies.merger import Merger
from tests.support.tiny import products, random_adapter

A, B = "layer0.lora_A.weight", "layer0.lora_B.weight"


def scalar(value):
    return {A: torch.ones(1, 1), B: torch.full((1, 1), float(value))}


def upload(value, **report):
    return Reply(Report(**{"train_rows": 1} | report), scalar(value))


def paused(best_round):
    return Reply(Report(state="paused", best_round=best_round))


@pytest.mark.parametrize(
    ("weighting", "expected"), [("equal", 3.0), ("size", 2.0), ("loss", 1 * 0.2 + 5 * 0.8)]
)
def test_weightings(weighting, expected):
    strategy = LoraFedAvg(Merger(weighting=weighting), scalar(0))
    replies = {
        "a": upload(1, train_rows=30, validation_loss=1.0),
        "b": upload(5, train_rows=10, validation_loss=4.0),
    }
    strategy.apply(2, replies)
    assert strategy.model[B].item() == pytest.approx(expected)


def test_loss_weights_are_equal_before_the_first_check_and_then_use_each_best_loss():
    merger = Merger(weighting="loss")
    assert merger.weights(["a", "b"]) == {"a": 0.5, "b": 0.5}
    merger.note({"a": upload(0, validation_loss=1.0), "b": upload(0, validation_loss=3.0)})
    merger.note({"a": upload(0, validation_loss=9.0)})
    assert merger.weights(["a", "b"]) == {"a": 0.25, "b": 0.75}


@pytest.mark.parametrize("kind", [LoraFedAvg, Ldes])
@pytest.mark.parametrize(
    "replies", [{}, {"a": upload(7, train_rows=0)}, {"a": Reply(Report(state="abstained"))}]
)
def test_a_round_without_weight_keeps_the_model_and_says_why(kind, replies):
    strategy = kind(Merger(), scalar(3))
    assert "no site sent a usable update" in strategy.apply(1, replies).warning
    assert strategy.model[B].item() == 3
    assert not strategy.finished


@pytest.mark.parametrize("rule", ["average", "svd"])
def test_the_order_of_replies_does_not_change_a_single_bit(rule):
    replies = [(f"s{n}", Reply(Report(train_rows=n + 1), random_adapter(n))) for n in range(5)]
    models = []
    for order in (replies, replies[::-1]):
        strategy = LoraFedAvg(Merger(rule), random_adapter(9))
        strategy.apply(1, dict(order))
        models.append(strategy.model)
    assert_close(*models, rtol=0, atol=0)


def test_finite_updates_that_overflow_when_merged_stop_the_job():
    huge = {name: torch.full_like(tensor, 1e30) for name, tensor in random_adapter(0).items()}
    strategy = LoraFedAvg(Merger("svd"), random_adapter(1))
    with pytest.raises(JobError, match="too large to merge"):
        strategy.apply(1, {"a": Reply(Report(train_rows=1), huge)})


@pytest.mark.parametrize("rule", ["average", "frozen-a", "svd", "fedsvd", "shared-a"])
def test_components_that_no_answering_site_holds_stay_trainable(rule):
    strategy = LoraFedAvg(Merger(rule, site_ranks={"narrow": 1}), random_adapter(0, rank=3))
    order = strategy.plan(1, ["narrow"])["narrow"]
    sent = {name: order.tensors[name] for name in order.expected}
    strategy.apply(1, {"narrow": Reply(Report(train_rows=1), sent)})
    assert strategy.model[A].any(dim=1).all()
    assert_close(products(strategy.model), products(order.tensors), atol=1e-5, rtol=1e-5)


def three_sites_one_pausing(best):
    """The global adapter after round 1 is 6, which is site c's best check."""
    strategy = Ldes(model=scalar(0), best=best)
    strategy.apply(1, {"a": upload(4), "b": upload(5), "c": upload(9)})
    strategy.apply(2, {site: upload(8, best_round=1) for site in "abc"})
    active = {"a": upload(1, best_round=2), "b": upload(2, best_round=2)}
    strategy.apply(3, active | {"c": paused(best_round=1)})
    return strategy


@pytest.mark.parametrize(("best", "expected"), [("global", (1 + 2 + 6) / 3), ("local", 4.0)])
def test_a_paused_site_keeps_its_weight_with_its_best_adapter(best, expected):
    assert three_sites_one_pausing(best).model[B].item() == pytest.approx(expected)


def test_ldes_ends_when_all_pause_and_yields_the_mean_of_the_bests():
    strategy = three_sites_one_pausing("global")
    result = strategy.apply(4, {"a": paused(2), "b": paused(2), "c": paused(1)})
    assert strategy.finished
    assert not result.trained
    assert strategy.result(3, {})[B].item() == pytest.approx((8 + 8 + 6) / 3)


def test_ldes_does_not_end_because_its_last_active_site_missed_a_round():
    strategy = three_sites_one_pausing("global")
    assert strategy.apply(4, {"b": paused(2), "c": paused(1)}).warning
    assert not strategy.finished


def test_a_site_without_validation_rows_ends_with_the_others_and_counts_in_the_result():
    strategy = Ldes(model=scalar(0))
    strategy.apply(1, {"a": upload(1), "blind": upload(3)})
    strategy.apply(2, {"a": upload(5, best_round=1), "blind": upload(7)})
    strategy.apply(3, {"a": paused(1), "blind": upload(9)})
    assert strategy.finished
    assert strategy.result(2, {})[B].item() == pytest.approx((2 + 6) / 2)


def test_the_closing_check_counts_towards_the_result_but_changes_no_state():
    strategy = three_sites_one_pausing("global")
    checks = {"a": Reply(Report(best_round=3)), "b": Reply(Report(best_round=2))}
    assert strategy.result(3, checks)[B].item() == pytest.approx((3 + 8 + 6) / 3)
    assert strategy.result(3, {})[B].item() == pytest.approx((8 + 8 + 6) / 3)


def test_a_paused_site_is_contacted_only_for_checks():
    strategy = Ldes(model=scalar(0), check_every=2)
    strategy.apply(3, {site: upload(1, best_round=2) for site in "ab"})
    strategy.apply(5, {"a": upload(1, best_round=4), "b": paused(2)})
    assert list(strategy.plan(6, ["a", "b"])) == ["a"]
    orders = strategy.plan(7, ["a", "b"])
    assert [order.options["check"] for order in orders.values()] == [True, True]


def test_fedsvd_merges_a_paused_sites_older_basis_as_a_product():
    old, new = random_adapter(0, rank=4, shapes=[(4, 4)]), random_adapter(1, 4, [(4, 4)])
    strategy = Ldes(Merger("fedsvd", "equal"), old)
    strategy.apply(2, {site: Reply(Report(best_round=1), {B: new[B]}) for site in "ab"})
    trained = strategy.model | {B: new[B]}
    strategy.apply(3, {"a": Reply(Report(best_round=2), {B: new[B]}), "b": paused(1)})
    expected = (products(trained)[A] + products(old)[A]) / 2
    assert_close(products(strategy.model)[A], expected, atol=1e-5, rtol=1e-5)


def test_early_stopping_goes_by_the_mean_loss_and_returns_the_best_global():
    strategy = EarlyStop(LoraFedAvg(model=scalar(0)), Patience(limit=2))
    checks = [(None, None), (3.0, 3.0), (1.0, 4.0), (0.5, 5.0), (2.0, 3.0)]
    for number, (a, b) in enumerate(checks, start=1):
        assert not strategy.finished
        replies = {"a": upload(number, validation_loss=a), "b": upload(number, validation_loss=b)}
        strategy.apply(number, replies)
    assert strategy.finished
    assert strategy.result(4, {})[B].item() == 2


def test_a_hard_site_missing_one_check_does_not_stop_an_improving_job():
    strategy = EarlyStop(LoraFedAvg(model=scalar(0)), Patience())
    checks = [{"easy": 1.0, "hard": 9.0}, {"easy": 0.9}, {"easy": 0.8, "hard": 8.0}]
    for number, losses in enumerate([*checks, {"easy": 0.7, "hard": 8.5}], start=2):
        assert not strategy.finished
        strategy.apply(number, {s: upload(1, validation_loss=v) for s, v in losses.items()})
    assert strategy.finished


class StockGrid:
    """Nodes that answer as Flower's tutorials have them answer."""

    def __init__(self, adapters):
        self.adapters = adapters

    def get_node_ids(self):
        return list(self.adapters)

    def send_and_receive(self, messages, timeout):
        return [self.answer(message) for message in messages]

    def answer(self, message):
        node = message.metadata.dst_node_id
        assert message.metadata.message_type == "train"
        assert set(message.content["arrays"].to_torch_state_dict()) == set(self.adapters[node])
        arrays, metrics = ArrayRecord(self.adapters[node]), MetricRecord({"num-examples": node})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


def test_the_lora_strategy_runs_in_a_stock_flower_app():
    adapters = {node: random_adapter(node, rank=6) for node in (10, 30, 50)}
    adapters[50][A][0, 0] = float("nan")
    start = ArrayRecord(random_adapter(0, rank=6))
    result = LoraFedAvg(Merger("svd")).start(StockGrid(adapters), start, num_rounds=1)
    first, second = products(adapters[10]), products(adapters[30])
    expected = {name: 0.25 * first[name] + 0.75 * second[name] for name in first}
    assert_close(products(result.arrays.to_torch_state_dict()), expected, atol=1e-5, rtol=1e-4)
    assert result.train_metrics_clientapp[1]["merge-error"] < 1e-5
