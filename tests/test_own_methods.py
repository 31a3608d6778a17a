"""A method of one's own that declares settings and a statistic."""

import ast
import re
import shutil
from collections import Counter

import pytest
import torch

import fedloom_api
from fedloom.errors import InputError
from fedloom.messages.wire import unpack_reply
from fedloom.methods.catalog import METHODS
from tests.support import labelled
from tests.support.extensions import EXAMPLES, LABEL_PRIOR
from tests.support.hospital import Hospital
from tests.support.in_process import MemoryGrid, run_job, serve
from tests.support.privacy import ledger_of, prv_epsilon, releases_in
from tests.support.processes import ROOT

ROWS = [row for n, row in enumerate(labelled.points(2, 150)) if row["label"] != "owl" or n % 5 == 0]
OWN = (f"method.name={LABEL_PRIOR}", "method.rounds=1")


def test_training_starts_from_the_pooled_shares_of_the_labels(recipes, tmp_path):
    grid = MemoryGrid()
    job = run_job(recipes.on_points(ROWS, *OWN, "method.smoothing=3"), tmp_path / "job", grid)
    counts = Counter(
        r["label"] for site in job.summary["sites"] for r in job.rows(ROWS, site, "train")
    )
    sent = next(one.tensors for one in grid.requests if one.instructions.action == "train")
    shares = [(counts[label] + 3) / (counts.total() + 9) for label in labelled.TOPICS]
    assert sent["2.bias"].exp().tolist() == pytest.approx(shares)


def test_its_statistic_is_foretold_charged_and_noised(recipes, tmp_path):
    noised = {}

    def note_counts(asked, message):
        reply = serve(message)
        if asked.action == "count":
            noised[asked.site] = unpack_reply(reply.content).tensors["counts"]
        return reply

    labels = [*labelled.TOPICS, *(f"absent {number}" for number in range(400))]
    recipe = recipes.on_points(ROWS, *OWN, "privacy.epsilon=4", f"task.labels={','.join(labels)}")
    job = run_job(recipe, tmp_path / "job", MemoryGrid(intercept=note_counts))
    events = ledger_of(job.path / "sites" / "site-0")
    [noise] = [event.noise_multiplier for event in events if event.purpose == "labels"]
    assert prv_epsilon(releases_in(events), 1e-5) == pytest.approx(4, abs=0.1)
    absent = [label.startswith("absent") for (label,) in recipe.task.label_set]
    drawn = torch.cat([counts[absent] for counts in noised.values()])
    assert drawn.std().item() == pytest.approx(noise, rel=0.15)  # six standard errors
    unseen = shutil.copy(EXAMPLES / "label_prior.py", tmp_path)  # as in a new process
    plan = fedloom_api.dry_run(job.path / "recipe.toml", {"method.name": f"{unseen}:LabelPrior"})
    assert f"{noise:.3g} units with each label" in plan


@pytest.mark.parametrize(
    ("setting", "message"),
    [("method.smoothing=0", "greater than 0"), ("method.smothing=1", "Did you mean method.smooth")],
)
def test_its_settings_are_checked_before_any_output(recipes, tmp_path, setting, message):
    with pytest.raises(InputError, match=message):
        run_job(recipes.on_points(ROWS, *OWN, setting), tmp_path / "job")
    assert not (tmp_path / "job").exists()


def test_a_task_that_lacks_what_it_needs_is_refused(recipe, tmp_path):
    with pytest.raises(InputError, match="needs a model with a last layer"):
        run_job(recipe(*OWN), tmp_path / "job")


@pytest.mark.parametrize(("key", "failure"), [("method.name", "METHOD"), ("task.kind", "TASK")])
def test_a_site_imports_nothing_unlisted(recipe, model, tmp_path, monkeypatch, key, failure):
    mark, module = tmp_path / "imported", f"marking_{failure}"
    (tmp_path / f"{module}.py").write_text(f"open({str(mark)!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    site = Hospital(tmp_path, recipe, model)
    site.offer(methods=[*METHODS, f"{module}:Listed"], tasks=[f"{module}:Listed"])
    for name in (f"{module}:Other", f"{tmp_path}/{module}.py:Listed"):
        assert site.ask(f"{key}={name}", private=False).failure == f"{failure}_REFUSED"
    assert not mark.exists()
    site.ask(f"{key}={module}:Listed", private=False)
    assert mark.exists()


def test_the_examples_import_only_public_names():
    for path in EXAMPLES.rglob("*.py"):
        imported = re.findall(r"(?m)^(?:from|import) ([\w.]+)", path.read_text())
        ours = {name for name in imported if (ROOT / name.partition(".")[0]).is_dir()}
        assert ours <= {"fedloom_api", "fedloom_api.extensions", "fedloom_api.flower"}, path


def test_shared_code_names_no_method():
    """Only a method's declaration and halves do. The recipe's default has to name one."""
    names, found = set(METHODS) - {"local", "central", "statistics"}, set()  # common words
    for package in ("client_app", "fedloom", "fedloom_api", "server_app", "strategies", "tasks"):
        for path in (ROOT / package).rglob("*.py"):
            nodes = () if path.parent.name == "methods" else ast.walk(ast.parse(path.read_text()))
            texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
            found |= {(path.name, name) for name in texts & names}
    assert found == {("method.py", "fedavg")}


def test_the_example_with_a_strategy_checks_no_more_often_than_its_budget_allows(recipe, tmp_path):
    own = f"method={{name='{EXAMPLES / 'own_method.py'}:SparseMomentum', rounds=4, check_every=2}}"
    job = run_job(recipe(own, "privacy.epsilon=8"), tmp_path)
    assert [e.purpose for e in ledger_of(tmp_path / "sites" / "site-0")].count("check") == 2
    assert job.summary["rounds"] == 4


@pytest.mark.parametrize("listed", ["needy:Needy", "not_installed:Task"])
def test_a_listed_task_that_cannot_be_built_does_not_free_a_copy_of_capped_rows(
    recipe, model, tmp_path, monkeypatch, listed
):
    (tmp_path / "needy.py").write_text(
        "from fedloom_api import extensions as fl\n"
        "class Needy(fl.Task):\n"
        "    class Settings(fl.Section):\n"
        "        target: str\n"
        "    columns = fl.Columns.of(['age'])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    site = Hospital(tmp_path, recipe, model)
    shutil.copy(tmp_path / "rows.jsonl", tmp_path / "copy.jsonl")
    site.offer("epsilon_cap = 1.0", more='[data.copy]\npath = "copy.jsonl"', tasks=[listed])
    assert site.ask("data.name=copy", private=False).failure == "PRIVACY_REQUIRED"
