"""The three recipes for tables, masked on real daemons, each with a process killed on the way."""

import pytest

from tests.support.federation import MARKS, Federation
from tests.support.hosts import COORDINATOR
from tests.support.masked import SITES
from tests.support.tables import (
    ALL_ROWS,
    CATEGORIES,
    FEATURES,
    OUTCOMES,
    assert_same_fit,
    furnish,
    patients,
    pooled_fit,
    statistics,
)
from tests.support.tools import require_tool

pytestmark = [*MARKS, pytest.mark.thorough]


def test_each_recipe_gives_the_pooled_result_through_a_kill(tmp_path, model):
    require_tool("nginx")
    federation, rows = Federation(tmp_path, model, languages=SITES, masked=True), patients()
    furnish(federation.kits, rows)
    listed = [f"task.categories.{name}={levels}" for name, levels in CATEGORIES.items()]

    def run(recipe, stage, victim, *own):
        settings = (f"task.features={FEATURES}", *listed, *ALL_ROWS, *own)
        options = [f"--kit={federation.kits.operator}", f"--out={tmp_path / recipe}"]
        seen = len(federation.kits.audit("south"))
        command = federation.spawn(
            COORDINATOR, "fedloom", "submit", recipe, *options, *(f"--set={s}" for s in settings)
        )
        federation.until(
            lambda: any(e.get("stage") == stage for e in federation.kits.audit("south")[seen:])
        )
        if victim == COORDINATOR:
            federation.process(COORDINATOR, "flwr-serverapp").kill()
        else:
            federation.daemons[victim].end()
            federation.start(victim)
        assert command.process.wait(timeout=900) == 0, command.output
        assert federation.outputs(recipe).summary["secure_aggregation"]["fewest_updates"] == 4
        return federation.outputs(recipe)

    with federation:
        federation.until_online()
        found = statistics(run("statistics", "quartiles-2", "south"))
        fitted = run(
            "regression", "newton-2", COORDINATOR, "task.model=logistic", "task.outcome=died"
        )
        survival = run("survival", "newton-2", "south", f"task.outcome={OUTCOMES['cox']}")
    assert found["weight", "median", ""] == pytest.approx(rows["weight"].median())
    assert found["smoker=yes", "count", ""] == (rows["smoker"] == "yes").sum()
    assert_same_fit(fitted, pooled_fit(rows, "logistic"))
    assert_same_fit(survival, pooled_fit(rows, "cox"))
