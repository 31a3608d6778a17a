"""The examples of a task, a score and a method of one's own, on real daemons."""

import pytest
import tomli_w

from fedloom_api import judge
from tests.support import labelled, tiny
from tests.support.extensions import BRIER, EXAMPLES, LABEL_PRIOR, PROGRESSION, patients
from tests.support.federation import MARKS, Federation
from tests.support.kits import LANGUAGES
from tests.support.privacy import ledger_of
from tests.support.tools import require_tool

pytestmark = [*MARKS, pytest.mark.thorough]

ALLOW = {
    "methods": ["fedavg", "label_prior:LabelPrior"],
    "tasks": ["regression:Progression", "own_task:Points"],
    "scores": ["own_score:BRIER"],
    "models": [],
}
USUAL = {
    "train": {"steps": 20, "batch_size": 32, "learning_rate": 0.02},
    "method": {"rounds": 1},
}


def test_they_run_with_and_without_privacy(tmp_path, model, monkeypatch):
    require_tool("nginx")
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES), prepend=":")
    federation = Federation(tmp_path, model)
    kits, offered = federation.kits, {"patients": patients(), "points": labelled.points(3, 600)}
    for number, site in enumerate(LANGUAGES):
        data = {
            name: {"path": str(tiny.save_rows(kits.data / f"{site}-{name}.jsonl", rows[number::3]))}
            for name, rows in offered.items()
        }
        kits.edit(site, data=data, allow=ALLOW, model_folders={})

    def run(job, recipe):
        (path := tmp_path / f"{job}.toml").write_text(tomli_w.dumps(USUAL | recipe))
        status, printed = federation.operate("submit", path, f"--out={tmp_path / job}")
        assert status == 0, printed
        return federation.outputs(job).summary["sites"].values()

    regression = {"task": {"kind": PROGRESSION}, "data": {"name": "patients"}}
    classifier = {
        "task": {"kind": f"{labelled.OWN_TASK}:Points", "labels": list(labelled.TOPICS)},
        "data": {"name": "points", "test_share": 0.3},
        "method": {"name": LABEL_PRIOR, "rounds": 1},
        "eval": {"metrics": [BRIER]},
    }
    with federation:
        federation.until_online()
        for job, recipe in (("regression", regression), ("classifier", classifier)):
            sites = run(f"private-{job}", recipe | {"privacy": {"epsilon": 8}})
            assert all(7 < site["epsilon"] <= 8 for site in sites)
        for job, recipe, score in (("plain", regression, "mae"), ("prior", classifier, "brier")):
            assert all(
                site["after"][score] < site["before"][score] / 2 for site in run(job, recipe)
            )
    assert "labels" in {
        event.purpose for event in ledger_of(kits.site("north") / "state", "points")
    }
    assert judge(tmp_path / "prior", score="brier", margin=0.02).breaches == []
