"""A real site's budget and its floor on rows, against accidents and a prying coordinator."""

import json
import shutil
import tomllib

import pytest

from tests.support import tiny
from tests.support.federation import MARKS

pytestmark = [*MARKS, pytest.mark.thorough]

SITE = "west"
ALONE = (f"federation.sites={SITE}", "method.name=fedavg", "method.rounds=1")
PRIVATE = ("privacy.epsilon=2", "privacy.sample_rate=0.2")


@pytest.fixture
def offer(federation):
    """Adds data sets of other people than the usual ones, and takes them away again."""
    kits = federation.kits
    usual = tomllib.loads((kits.site(SITE) / "site.toml").read_text())

    def edit(**changes):
        worker = federation.process(SITE, "client_app.worker")
        kits.edit(SITE, **changes)
        federation.until(lambda: not worker.is_running())
        federation.until_online(SITE)

    def add(ward, data_sets, **allow):
        rows = [
            {"instruction": ward, "input": str(n), "output": "ok", "patient": f"{ward}-{n // 2}"}
            | {"lang": "fr" if n < 2 else "en"}
            for n in range(400)
        ]
        path = str(tiny.save_rows(federation.folder / f"{ward}.jsonl", rows))
        added = {name: {"path": path, "privacy": terms} for name, terms in data_sets.items()}
        edit(data=usual["data"] | added, allow=usual["allow"] | allow)

    yield add
    edit(data=usual["data"], allow=usual["allow"])


def refused(federation, job, *overrides):
    command = federation.submit(job, *ALONE, *overrides)
    assert command.wait() == 1, command.output
    return " ".join(command.output.split())


def test_neither_a_second_name_nor_a_lost_store_resets_a_budget(federation, offer, tmp_path):
    kit, terms = federation.kits.site(SITE), {"epsilon_cap": 2.5, "unit": "patient"}
    offer("a", {"a": terms, "a-again": terms, "a-open": {}})
    shutil.copytree(kit, tmp_path / "backup", ignore=shutil.ignore_patterns("run"))
    command = federation.submit("spend", *ALONE, *PRIVATE, "data.name=a")
    assert command.wait() == 0, command.output
    spent = federation.outputs("spend").summary["sites"][SITE]["epsilon"]
    assert "past its privacy cap" in refused(federation, "again", *PRIVATE, "data.name=a-again")
    assert "requires differential privacy" in refused(federation, "open", "data.name=a-open")

    federation.daemons[SITE].process.terminate()
    assert federation.daemons[SITE].wait() == 0
    shutil.rmtree(kit / "state")
    federation.start(SITE)
    assert federation.daemons[SITE].wait() == 2
    assert "deleted or restored from an older copy" in federation.daemons[SITE].output
    status, printed = federation.run(SITE, "doctor", kit)
    failed = [line.split()[1] for line in printed.splitlines() if line.startswith("failed")]
    assert (status, failed) == (1, ["ledger"])

    shutil.rmtree(kit)  # now only the coordinator remembers
    shutil.copytree(tmp_path / "backup", kit)
    federation.start(SITE)
    federation.until_online(SITE)
    assert "restored from an older copy" in refused(federation, "lost", *PRIVATE, "data.name=a")

    status, printed = federation.run(SITE, "ledger", kit, "--recover", "--data=a", "--json")
    assert (status, json.loads(printed[printed.index("{") :])["epsilon"]) == (0, spent)
    assert federation.kits.audit(SITE)[-1]["event"] == "recovered"
    assert "past its privacy cap" in refused(federation, "kept", *PRIVATE, "data.name=a")


def test_nothing_that_rests_on_a_few_patients_leaves(federation, offer):
    offer("b", {"b": {"unit": "patient"}}, min_rows=10)
    for job, override in [("row", "data.max_train_rows=1"), ("score", "eval.test_rows=1")]:
        assert "allow.min_rows" in refused(federation, f"one-{job}", "data.name=b", override)
    assert "allow.max_steps" in refused(federation, "long", "data.name=b", "train.steps=1000000")

    shares = ("data.test_share=0.8", "eval.test_rows=400")
    command = federation.submit("enough", *ALONE, "data.name=b", *shares)
    assert command.wait() == 0, command.output
    scored = [record for record in federation.outputs("enough").records if "scores" in record]
    assert [record["scores"]["errors"]["units"] > 100 for record in scored] == [True, True]
    # One patient has French rows, which the English ones' score would also give away.
    assert [record["languages"] for record in scored] == [{}, {}]
