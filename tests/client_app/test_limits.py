"""Without privacy, nothing leaves a real site that rests on a few units; and work is bounded."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from client_app import site as site_module
from client_app.gate.min_rows import large_parts, spread, spread_batches
from client_app.local.exact_scores import exact_scores
from client_app.local.rows import LocalRows
from client_app.methods.shared_model import FEDAVG
from client_app.site import Answer
from fedloom.scores.job import JobScores
from fedloom.tensors import prefixed
from fedloom.tensors.rounding import CONTROL
from tests.support.hospital import Hospital
from tests.support.tiny import byte_tokenizer

USUAL = ("method.name=fedavg", "train.steps=3", "eval.max_rows=10")
SCORE = {"action": "score", "options": {}}


def stays(*lengths, prefix="p", **cells):
    """A patient for each length, with that many rows."""
    return [
        {
            "instruction": f"{prefix}{n}",
            "input": str(row),
            "output": "ok",
            "patient": f"{prefix}{n}",
        }
        | cells
        for n, length in enumerate(lengths)
        for row in range(length)
    ]


@pytest.fixture
def hospital(tmp_path, recipe, model):
    def with_rows(rows, data="", **allow):
        site = Hospital(tmp_path, recipe, model, rows)
        site.offer('unit = "patient"', data=data, **{"min_rows": None} | allow)

        def ask(*overrides, controls=False, **fields):
            request = site.request(*USUAL, *overrides, private=False, **fields)
            extra = prefixed(CONTROL, site.start) if controls else {}
            return site.send(replace(request, tensors=site.start | extra))

        return ask

    return with_rows


@pytest.mark.parametrize(
    ("overrides", "failure"),
    [
        (["data.max_train_rows=9"], "TOO_FEW_ROWS"),
        (["train.steps=1", "train.batch_size=9"], "TOO_FEW_ROWS"),
        (["eval.test_rows=1"], "TOO_FEW_ROWS"),
        (["eval.max_rows=9"], "TOO_FEW_ROWS"),
        # Each step would wipe out the ones before it, and leave the last four rows' gradient.
        (["train.learning_rate=0.5", "train.weight_decay=2.0"], "TOO_FEW_ROWS"),
        (["method.name=fedprox", "train.learning_rate=0.5", "method.mu=2.0"], "TOO_FEW_ROWS"),
        (["method.name=per-fedavg"], "TOO_FEW_ROWS"),  # six of its twelve rows only look ahead
        (["task.image_size=513"], "IMAGE_TOO_LARGE"),
        (["train.steps=10001"], "TOO_MANY_STEPS"),
        (["method.name=per-fedavg", "method.adapt_steps=10001"], "TOO_MANY_STEPS"),
        (["method.rounds=100001"], "TOO_MANY_ROUNDS"),
        (["train.batch_size=4097"], "BATCH_TOO_LARGE"),
        (["lora.rank=1025"], "RANK_TOO_HIGH"),
        (["task.max_tokens=131073"], "TOO_LONG"),
        (["eval.max_new_tokens=131073"], "TOO_LONG"),
        (["prompt.length=131073"], "TOO_LONG"),
        (["train.steps=10001", "privacy.epsilon=2"], "TOO_MANY_STEPS"),
    ],
)
def test_a_recipe_beyond_the_default_limits_is_refused(hospital, overrides, failure):
    reply = hospital(stays(*[1] * 100))(*overrides)
    assert reply.report.model_dump(exclude_none=True) == {"state": "failed", "failure": failure}
    assert not reply.tensors


def test_a_requests_options_cannot_multiply_the_steps_past_the_bound(hospital):
    ask = hospital(stays(*[1] * 100), max_steps=5)
    for times, failure in [(1, None), (2, "TOO_MANY_STEPS")]:
        options = {"check": False, "stands_for": times}
        assert ask("method.name=local", options=options).report.failure == failure


def test_many_rows_of_a_few_patients_give_nothing(hospital):
    ask = hospital(stays(*[30] * 9))
    for seed in range(3):
        reply = ask(f"seed={seed}", options={"check": True})
        assert reply.report.model_dump(exclude_none=True) == {"state": "abstained"}
        assert not reply.tensors
        assert ask(f"seed={seed}", **SCORE).report.model_dump(exclude_none=True) == {
            "state": "done"
        }


def test_an_update_rests_on_ten_patients_however_long_one_stayed(hospital, monkeypatch):
    seen, train = [], site_module.train

    def watching(task, weights, batches, *rest, **named):
        texts = [byte_tokenizer().decode(row.tokens) for batch in batches for row in batch]
        seen.append({text.split("\n")[0] for text in texts})
        return train(task, weights, batches, *rest, **named)

    monkeypatch.setattr(site_module, "train", watching)
    ask = hospital(stays(100, 100, 100, *[1] * 30))
    for seed in range(4):
        assert ask(f"seed={seed}").tensors
    assert [len(patients) for patients in seen] == [10] * 4


def test_a_small_language_or_subgroup_is_left_out_and_cannot_be_had_by_subtraction(hospital):
    rows = stays(*[1] * 60, prefix="a", lang="de", ward="a")
    rows += stays(*[1] * 30, prefix="b", lang="es", ward="b")
    rows += stays(40, prefix="c", lang="fr", ward="c")
    ask = hospital(rows, data='test_path = "rows.jsonl"\nsubgroups.ward = ["a", "b", "c"]')
    report = ask("eval.subgroup=ward", "eval.test_rows=500", **SCORE).report
    assert (report.scores.rows, report.scores.errors["units"]) == (130, 91)
    assert {name: one.rows for name, one in report.languages.items()} == {"de": 60}
    assert {name: one.rows for name, one in report.subgroups.items()} == {"a": 60}


def test_no_two_figures_of_a_reply_differ_by_one_patient(hospital):
    rows = stays(*[1] * 20, prefix="a", lang="de", ward="a")
    rows += stays(1, prefix="b", lang="de", ward="b")
    rows += stays(*[1] * 19, prefix="c", lang="es", ward="b")
    ask = hospital(rows, data='test_path = "rows.jsonl"\nsubgroups.ward = ["a", "b"]')
    assert ask("eval.subgroup=ward", "eval.test_rows=40", **SCORE).report.languages == {}
    report = ask("eval.subgroup=ward", "eval.test_rows=39", **SCORE).report
    parts = report.subgroups.values()
    assert sum(part.rows for part in parts) == report.scores.rows == 39
    total = sum(part.rows * part.means["loss"] for part in parts)
    assert total == pytest.approx(39 * report.scores.means["loss"])


def test_scaffold_needs_the_floor_in_every_batch(hospital):
    ask = hospital(stays(*[1] * 100))
    for size, failure in [(5, "TOO_FEW_ROWS"), (10, None)]:
        overrides = ("method.name=scaffold", f"train.batch_size={size}")
        assert ask(*overrides, controls=True).report.failure == failure


def test_both_halves_of_a_batch_are_spread():
    batches = [[0, 0, 0, 0], [0, 0, 0, 0]]
    assert spread_batches(batches, range(9), least=4, seed=0, lasting=2, in_halves=True)
    assert [len({row for batch in batches for row in batch[n::2]}) for n in (0, 1)] == [4, 4]


def test_a_method_gets_no_sum_or_count_of_a_few_patients(hospital, monkeypatch):
    def languages(site, request):
        rows: LocalRows = site.rows_for(site.task)
        cell = {"de": 0, "es": 1, "fr": 2}
        choose = lambda rows: torch.tensor([[cell[row.language]] for row in rows])  # noqa: E731
        counts = rows.noisy_tally("counts", choose, 3, 1, kind=lambda row: row.language)
        return Answer(upload={"counts": counts})

    def held_out(site, request):
        site.rows_for(site.task).noisy_sum("n", "test", lambda u: torch.ones(len(u), 1), 1, 1.0)

    monkeypatch.setitem(FEDAVG, "languages", languages)
    monkeypatch.setitem(FEDAVG, "held-out", held_out)
    rows = stays(*[1] * 40, prefix="a", lang="de") + stays(*[1] * 20, prefix="b", lang="es")
    ask = hospital(rows + stays(40, prefix="c", lang="fr"))
    shares = ("data.validation_share=0.0", "data.test_share=0.0")
    assert ask(*shares, action="languages").tensors["counts"].tolist() == [40, 0, 0]
    assert ask(*shares, action="held-out").report.failure == "TOO_FEW_ROWS"


@given(st.lists(st.integers(0, 14), min_size=1, max_size=60), st.integers(1, 12), st.data())
def test_spreading_reaches_enough_units_if_anything_can_with_the_fewest_swaps(units, least, data):
    drawn = data.draw(st.lists(st.integers(0, len(units) - 1), max_size=20))
    rows = spread(drawn, units, least, seed=0)
    before, after = ({units[row] for row in chosen} for chosen in (drawn, rows))
    assert len(after) == max(len(before), min(least, len(drawn), len(set(units))))
    assert sum(a != b for a, b in zip(drawn, rows, strict=True)) == len(after) - len(before)


def test_each_run_of_steps_that_could_outlast_the_others_is_spread():
    batches = [[0, 0], [0, 0], [0, 0], [0, 0]]
    assert spread_batches(batches, range(9), least=4, seed=0, lasting=2, in_halves=False)
    assert len({*batches[0], *batches[1]}) == len({*batches[2], *batches[3]}) == 4
    assert not spread_batches(batches, range(9), least=4, seed=0, lasting=1, in_halves=False)


@given(
    st.dictionaries(st.sampled_from(["", "a", "b", "c"]), st.sets(st.integers(0, 30), min_size=1))
)
def test_neither_a_part_nor_the_rest_is_ever_small(parts):
    kept = large_parts(parts, 5)
    rest = {unit for name in parts.keys() - kept for unit in parts[name]}
    assert all(len(parts[name]) >= 5 for name in kept)
    assert not kept or not 0 < len(rest) < 5
    assert len(kept) >= sum(bool(name) and len(units) >= 5 for name, units in parts.items()) - 1


def test_copies_of_a_patients_row_do_not_shrink_the_standard_error():
    values = [1.0, 2.0, 4.0, 9.0]
    by_row = np.std(values, ddof=1) / 2
    assert exact_scores(JobScores(()), {"x": values}, "abcd").errors["x"] == pytest.approx(by_row)
    assert exact_scores(JobScores(()), {"x": values * 25}, "abcd" * 25).errors == pytest.approx(
        {"x": by_row, "units": 4}
    )
    assert exact_scores(JobScores(()), {"x": values}, "aaaa").errors == {"units": 1}


def test_the_standard_error_matches_a_bootstrap_over_patients():
    generator = np.random.default_rng(0)
    sizes = generator.integers(1, 12, 200)
    units = np.repeat(np.arange(200), sizes)
    values = generator.normal(size=200)[units] + 0.3 * generator.normal(size=len(units))
    draws = generator.integers(0, 200, (4000, 200))
    means = np.bincount(units, values)[draws].sum(axis=1) / sizes[draws].sum(axis=1)
    found = exact_scores(JobScores(()), {"x": values.tolist()}, units.tolist()).errors["x"]
    assert found == pytest.approx(means.std(), rel=0.05)
