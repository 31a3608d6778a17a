"""Each baseline against FedAvg, where it must reduce to it, or against a few lines of its paper."""

from unittest.mock import Mock, patch

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from client_app import site as site_module
from fedloom.messages import Reply, Report
from fedloom.recipe import MethodSettings
from fedloom.recipe.seeds import derive_seed
from server_app.methods import shared_model
from strategies.flowers_own import FlowersOwn
from strategies.merger import Merger
from tasks.data.splitting.federated import partition_data
from tasks.registry import build_task, columns_of
from tests.support import labelled
from tests.support.in_process import run_job

# Sites of unlike size, which disagree about the labels.
ROWS = labelled.points(sites=2, count=40, groups=2)[:65]
RATE, STEPS, ROUNDS = 0.1, 2, 3
HEAD = ("2.weight", "2.bias")


def features(w, x):
    return torch.tanh(x @ w["0.weight"].T + w["0.bias"])


def logits(w, x):
    return features(w, x) @ w["2.weight"].T + w["2.bias"]


def gradient(w, rows, predict=logits):
    return torch.func.grad(lambda w: cross_entropy(predict(w, rows[0]), rows[1]))(w)


def plus(w, move, scale=1.0):
    return {name: w[name] + scale * move[name] for name in w}


def descend(w, direction):
    for _ in range(STEPS):
        w = plus(w, direction(w), -RATE)
    return w


class Paper:
    """A job beside the plain tensors that it starts from."""

    def __init__(self, recipes, folder):
        self._recipes, self._folder = recipes, folder
        recipe = recipes.on_points(ROWS).with_labels([(name,) for name in labelled.TOPICS])
        self.start = build_task(recipe).initial_weights(derive_seed(0, "start"))
        dealt = partition_data(recipe, columns_of(recipe))
        held = [dealt.rows.select(splits["train"]).to_list() for splits in dealt.sites.values()]
        self.sites = [
            (
                torch.tensor([[float(row["x"]), float(row["y"])] for row in rows]),
                torch.tensor([list(labelled.TOPICS).index(row["label"]) for row in rows]),
            )
            for rows in held
        ]
        self._shares = [len(rows) / sum(map(len, held)) for rows in held]

    def mean(self, models):
        return {
            n: sum(p * m[n] for p, m in zip(self._shares, models, strict=True)) for n in models[0]
        }

    def fedavg(self, w, rounds):
        for _ in range(rounds):
            w = self.mean(
                [descend(w, lambda w, rows=rows: gradient(w, rows)) for rows in self.sites]
            )
        return w

    def run(self, method, *overrides):
        settings = f"method={{name='{method}', rounds={ROUNDS}, patience=99}}"
        return run_job(self._recipes.on_points(ROWS, settings, *overrides), self._folder / method)


@pytest.fixture
def paper(recipes, tmp_path):
    return Paper(recipes, tmp_path)


@pytest.mark.parametrize(
    ("method", "overrides", "site"),
    [
        ("fedavg", [], None),
        ("fedsam", ["method.rho=0"], None),
        ("fedtrimmedavg", ["method.trim=0"], None),
        ("fesem", ["method.clusters=1", "method.mu=0"], "site-1"),
        ("femam", ["method={levels=1, mu=0, label_prior=false}"], "site-1"),
    ],
)
def test_it_reduces_to_fedavg(paper, method, overrides, site):
    if method == "fedtrimmedavg":  # it takes no weights
        paper._shares = [0.5, 0.5]
    assert_close(paper.run(method, *overrides).predictor(site), paper.fedavg(paper.start, ROUNDS))


def test_fedsam(paper):
    def sharp(w, rows):
        g = gradient(w, rows)
        norm = torch.cat([part.flatten() for part in g.values()]).norm()
        return gradient(plus(w, g, 0.5 / norm), rows)

    w = paper.start
    for _ in range(ROUNDS):
        w = paper.mean([descend(w, lambda w, rows=rows: sharp(w, rows)) for rows in paper.sites])
    assert_close(paper.run("fedsam", "method.rho=0.5").predictor(), w)


def test_scaffold_by_the_papers_second_option(paper):
    w = paper.start
    own = [{name: 0 * w[name] for name in w}] * 2
    for _ in range(ROUNDS):
        common, trained = paper.mean(own), []
        for n, rows in enumerate(paper.sites):
            shift = plus(common, own[n], -1)
            trained.append(descend(w, lambda y, rows=rows, c=shift: plus(gradient(y, rows), c)))
            own[n] = plus(plus(own[n], common, -1), plus(w, trained[n], -1), 1 / (STEPS * RATE))
        w = paper.mean(trained)
    assert_close(paper.run("scaffold").predictor(), w)


def test_ditto(paper):
    v, rows = paper.start, paper.sites[1]
    for number in range(ROUNDS):
        w = paper.fedavg(paper.start, number)
        v = descend(v, lambda v, w=w: plus(gradient(v, rows), plus(v, w, -1), 0.7))
    job = paper.run("ditto", "method.personal_mu=0.7")
    assert_close(job.predictor("site-1"), v)
    assert job.summary["sites"]["site-1"]["steps"] == 2 * ROUNDS * STEPS


def test_per_fedavg(paper, monkeypatch):
    def in_order(rows, batch_size, first, steps, seed):
        return [list(range(rows))] * steps

    def meta(w, rows):
        first, second = ([part[turn::2] for part in rows] for turn in (0, 1))
        return gradient(plus(w, gradient(w, first), -0.3), second)

    monkeypatch.setattr(site_module, "draw_batches", in_order)
    w = paper.start
    for _ in range(ROUNDS):
        w = paper.mean([descend(w, lambda w, rows=rows: meta(w, rows)) for rows in paper.sites])
    adapted = plus(w, gradient(w, paper.sites[1]), -0.3)
    assert_close(paper.run("per-fedavg", "method.adapt_rate=0.3").predictor("site-1"), adapted)


def with_private_parts(paper, private, predict):
    body, own = paper.start, [private, private]
    for _ in range(ROUNDS):
        trained = [
            descend(body | own[n], lambda w, rows=rows: gradient(w, rows, predict))
            for n, rows in enumerate(paper.sites)
        ]
        body, own = paper.mean(trained), [{name: w[name] for name in private} for w in trained]
    return body | own[1]


def test_fedper(paper):
    expected = with_private_parts(paper, {name: paper.start[name] for name in HEAD}, logits)
    assert_close(paper.run("fedper").predictor("site-1"), expected)


def test_pfedmoe_mixes_features_under_one_head(paper):
    def mixed(w, x):
        shared = features(w, x)
        own = features({name: w[f"expert/{name}"] for name in ("0.weight", "0.bias")}, x)
        gate = (torch.cat([shared, own], dim=1) @ w["gate/weight"].T + w["gate/bias"]).softmax(1)
        return (gate[:, :1] * shared + gate[:, 1:] * own) @ w["2.weight"].T + w["2.bias"]

    private = {n if n in HEAD else f"expert/{n}": tensor for n, tensor in paper.start.items()}
    private |= {"gate/weight": torch.zeros(2, 32), "gate/bias": torch.zeros(2)}
    result = paper.run("pfedmoe").predictor("site-1")
    assert_close(result, with_private_parts(paper, private, mixed))
    assert result["gate/weight"].any()


def test_fedcam(paper):
    def beside(frozen, rows):
        return lambda w: gradient(w, rows, lambda w, x: logits(w, x) + logits(frozen, x))

    w = paper.fedavg(paper.start, 1)
    own = [w | {name: 0 * w[name] for name in HEAD}] * 2  # two clusters, of one site each
    for _ in range(ROUNDS - 1):
        pairs = list(zip(own, paper.sites, strict=True))
        own = [descend(cluster, beside(w, rows)) for cluster, rows in pairs]
        w = paper.mean([descend(w, beside(cluster, rows)) for cluster, rows in pairs])
    expected = w | {f"passing-0/{name}": tensor for name, tensor in own[1].items()}
    assert_close(paper.run("fedcam", "method.clusters=2").predictor("site-1"), expected)


def test_local_tuning_starts_from_fedavgs_result(paper):
    w = paper.fedavg(paper.start, 1)
    for _ in range(ROUNDS - 1):
        w = descend(w, lambda w: gradient(w, paper.sites[1]))
    assert_close(paper.run("fedavg-tune", "data.test_share=0.2").predictor("site-1"), w)


def flowers_rule(name, settings):
    job = Mock(per_round=5, recipe=Mock(method=MethodSettings(name=name, **settings)))
    with patch.object(shared_model, "_aggregate_by", lambda rule, job, start: rule):
        return getattr(shared_model, name)(job, {})


def aggregated(name, rounds, **settings):
    """With the state saved and restored between rounds."""
    saved, start = None, {"w": torch.zeros(1), "norm.running_var": torch.ones(1)}
    for number, values in enumerate(rounds, start=1):
        strategy = FlowersOwn(Merger(), start, rule=flowers_rule(name, settings))
        if saved:
            strategy.restore(saved)
        replies = {
            f"site-{n}": Reply(Report(train_rows=1), dict.fromkeys(start, torch.tensor([value])))
            for n, value in enumerate(values)
        }
        strategy.apply(number, replies)
        saved = strategy.save()
    return [tensor.item() for tensor in strategy.model.values()]


def test_flowers_robust_rules_shrug_off_an_outlier():
    uploads = [[1.0, 2.0, 4.0, 4.5, 1000.0]]
    assert aggregated("fedmedian", uploads)[0] == 4
    assert aggregated("fedtrimmedavg", uploads)[0] == pytest.approx(3.5)
    assert aggregated("krum", uploads, malicious=1)[0] == 4  # its two nearest are 0.5 and 2 away


def test_fedyogi_carries_its_moments_and_leaves_statistics_to_the_mean():
    w = m = v = 0.0
    for mean in (2.0, 0.5):
        delta = mean - w
        m = 0.9 * m + 0.1 * delta
        v -= 0.01 * delta**2 * (1 if v > delta**2 else -1)
        w += 0.1 * m / (v**0.5 + 1e-3)
    assert aggregated("fedyogi", [[1.0, 3.0], [0.0, 1.0]], server_rate=0.1) == pytest.approx(
        [w, 0.5]
    )


def test_fedadam_carries_its_moments():
    w = m = v = 0.0
    for number, mean in enumerate((2.0, 0.5), start=2):  # Flower corrects the bias a round ahead
        m, v = 0.9 * m + 0.1 * (mean - w), 0.99 * v + 0.01 * (mean - w) ** 2
        w += 0.1 * (1 - 0.99**number) ** 0.5 / (1 - 0.9**number) * m / (v**0.5 + 1e-3)
    assert aggregated("fedadam", [[1.0, 3.0], [0.0, 1.0]], server_rate=0.1)[0] == pytest.approx(w)
