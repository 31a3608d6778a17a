"""Kits, site stores, and jobs that stopped after two of three sites had answered round 2."""

from base64 import b64encode
from pathlib import Path
from types import SimpleNamespace

import tomli_w
from bench import HUB_MODEL, archive, audit, ledger, printed, rewinding, saved_recipe

from fedloom import wire
from tests.support import tiny
from tests.support.fleet import FleetGrid, run_federated
from tests.support.in_process import MemoryGrid, run_job, serve
from tests.support.kits import LANGUAGES

PRIVATE = {
    "task": {"model": HUB_MODEL},
    "method": {"name": "fedavg", "rounds": 3},
    "lora": {"rank": 2, "alpha": 4, "targets": ["q_proj", "v_proj"]},
    "train": {"steps": 2, "learning_rate": 0.02},
    "privacy": {"epsilon": 2.0, "sample_rate": 0.2},
}
# Each update and score rests on many patients.
PLAIN = {
    "data": {"validation_share": 0.25, "test_share": 0.25},
    "method": {"name": "ldes", "rounds": 3},
    "lora": {"rank": 2, "alpha": 4, "targets": ["q_proj", "v_proj"], "merge": "average"},
    "train": {"steps": 5, "batch_size": 8, "optimiser": "sgd", "learning_rate": 0.3},
}


def visits(language, patients):
    """Two visits for each patient, and two rows for each visit, which is their group."""
    words = tiny.WORDS[language]
    return [
        {
            "instruction": f"{language}?",
            "input": str(number),
            "output": f"{words[number // 10 % 10]} {words[number % 10]}",
            "lang": language,
            "group": f"{language}-visit-{number // 2}",
            "patient": f"{language}-patient-{number // 4}",
        }
        for number in range(4 * patients)
    ]


@archive
def private_simulation():
    return simulation(PRIVATE)


@archive
def plain_simulation():
    return simulation(PLAIN | {"task": {"model": HUB_MODEL}})


@archive
def private_federation():
    """The sites' ledgers also hold an earlier job. No site names a unit."""
    terms = {
        "north": "",
        "south": "required = true",
        "west": 'epsilon_cap = 6.0\npublic_splits = ["test"]',
    }
    kits, recipe = provision(terms, patients=12), saved_recipe("recipe", **PRIVATE)
    run_federated(recipe, FleetGrid(kits), Path("earlier").absolute())
    return federation(kits, recipe)


@archive
def plain_federation():
    """The released code split a job without privacy by `group`, whatever the site's unit."""
    folders = '"tiny-llama" = "../../../models/llama"'
    kits = provision(dict.fromkeys(LANGUAGES, 'unit = "patient"'), 40, "tiny-llama", folders)
    return federation(kits, saved_recipe("recipe", **PLAIN, task={"model": "tiny-llama"}))


def simulation(tables):
    rows = [row for language in tiny.WORDS for row in visits(language, patients=12)]
    tiny.save_rows(Path("rows.jsonl"), rows)
    data = {"data": tables.get("data", {}) | {"path": "rows.jsonl"}}
    recipe = saved_recipe("recipe", **tables | data, partition={"kind": "iid", "sites": 3})
    states = {f"site-{number}": Path(f"job/sites/site-{number}") for number in range(3)}
    with rewinding("job") as mark:
        recorder = Recorder(states, mark)
        grid = MemoryGrid(1, lambda asked, message: recorder.pass_on(message, serve(message)))
        return recorder.expected(run_job(recipe, Path("job").absolute(), grid))


def federation(kits, recipe):
    states = {site: Path("kits/sites", site, "state") for site in LANGUAGES}
    with rewinding("job", "kits") as mark:
        recorder = Recorder(states, mark)
        grid = FleetGrid(kits, lambda site, _, one: recorder.pass_on(one, grid.serve(site, one)))
        return recorder.expected(run_federated(recipe, grid, Path("job").absolute()))


def provision(terms, patients, model=HUB_MODEL, model_folder=""):
    """Each site.toml is the provisioned one, edited as its owner would. East has been revoked."""
    table = {
        "name": "example",
        "operators": ["operator", "leaver"],
        "models": [model],
        "coordinator": {"names": ["127.0.0.1"], "bind": "127.0.0.1"},
        "sites": {site: {} for site in (*LANGUAGES, "east")},
    }
    if model_folder:
        table["coordinator"]["model_folders"] = {model: "../../models/llama"}
    path, out = Path("federation.toml"), Path("kits").absolute()
    revoking = {"operators": ["operator"], "sites": table["sites"] | {"east": {"revoked": True}}}
    for content in (table, table | revoking):
        path.write_text(tomli_w.dumps(content))
        printed("provision", path, "--out", out)
    for site, language in LANGUAGES.items():
        kit = out / "sites" / site
        tiny.save_rows(kit / "rows.jsonl", visits(language, patients))
        text = (kit / "site.toml").read_text() + model_folder + "\n"
        heading = "[data.default.privacy]\n"
        (kit / "site.toml").write_text(text.replace(heading, f"{heading}{terms[site]}\n"))
    return SimpleNamespace(coordinator=out / "coordinator", site=lambda name: out / "sites" / name)


class Recorder:
    """Sees each reply after its site has committed it, and before the coordinator has it."""

    def __init__(self, states, mark):
        self._states, self._mark = states, mark
        self._exchanges, self._answered, self._stopped = [], [], None

    def pass_on(self, message, reply):
        request = wire.unpack_request(message.content)
        asked = request.instructions
        if self._stopped is None:
            self._exchanges.append(
                {"site": asked.site, "identity": request.digest}
                | {"request": on_the_wire(message.content), "reply": on_the_wire(reply.content)}
            )
        if (asked.stage, asked.round) == ("train", 2) and self._stopped is None:
            self._answered.append(asked.site)
            if len(self._answered) == 2:
                self._mark()
                self._stopped = self._sites()
        return reply

    def expected(self, twin):
        assert twin.summary["status"] == "completed"
        return {
            "states": {site: str(state) for site, state in self._states.items()},
            "answered": self._answered,
            "stopped": self._stopped,
            "exchanges": [one for one in self._exchanges if one["site"] == self._answered[0]],
            "twin": {
                "sites": self._sites(),
                "summary": twin.summary,
                "metrics": twin.records,
                "weights": {name: tensor.tolist() for name, tensor in twin.predictor().items()},
            },
        }

    def _sites(self):
        return {site: {"ledger": ledger(s), "audit": audit(s)} for site, s in self._states.items()}


def on_the_wire(content):
    header, tensors = content.config_records["header"], content.array_records.get("tensors")
    return {
        "header": header["json"],
        "tensors": b64encode(tensors["all"].data if tensors else b"").decode(),
        "signature": b64encode(header.get("signature", b"")).decode(),
        "digest": wire.content_digest(content),
    }
