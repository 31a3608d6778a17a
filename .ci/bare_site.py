"""Run by check-install, in an environment with no extras: is that enough for a site?

It leaves a tiny model in the folder.
"""

import sysconfig
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import tiny

from client_app.gate.gate import Gate
from client_app.gate.site_file import load_site_file
from fedloom.messages import Instructions, Reply, Request, wire
from fedloom.methods.catalog import METHODS
from fedloom.recipe.loading import load_recipe
from fedloom.recipe.task_kinds import TASKS
from fedloom.runtime.extras import EXTRAS
from fedloom_api.checks.doctor import examine
from fedloom_api.remote.bundle import bundle_files, job_config
from tasks.models.hub import find_model
from tasks.registry import build_task

packages = Path(sysconfig.get_path("purelib"))
assert Path(wire.__file__).resolve().is_relative_to(packages.resolve()), wire.__file__
assert not [module for modules in EXTRAS.values() for module in modules if find_spec(module)]

for module in (
    *(m.actions.partition(":")[0] for m in METHODS.values() if not m.site_extras),
    *(task.source.partition(":")[0] for task in TASKS.values()),
    *(f"fedloom_api.{name}" for name in ("daemons.site", "at_home", "checks.data_file")),
    *(f"fedloom_api.prediction.{name}" for name in ("adoption", "export", "predictor")),
    *(f"fedloom_api.{name}" for name in ("remote.jobs", "studies.gate", "studies.tracking")),
    *("fedloom_api.provisioning.site_kit", "fedloom_cli.display", "fedloom_cli.main"),
    *(
        "client_app.worker",
        "server_app.methods.stages",
        "tasks.models.serving",
        "fedloom_api.flower",
    ),
):
    import_module(module)

model, kit = tiny.save_model(Path("tiny").absolute()), Path("kits/sites/north").absolute()
tiny.save_rows(kit / "rows.jsonl", tiny.rows())
settings = (kit / "site.toml").read_text().replace("[allow]\n", "[allow]\nmin_rows = 1\n")
settings = settings.replace("plain_updates = false", "plain_updates = true")
(kit / "site.toml").write_text(f'{settings}tiny = "{model}"\n')  # under [model_folders]
site = load_site_file(kit)
site.state.mkdir(exist_ok=True)
verdicts = {finding.check: finding.verdict for finding in examine(site)}
assert (verdicts["data"], verdicts["model"], verdicts["extras"]) == ("ok", "ok", "warning"), (
    verdicts
)


def answer(name: str, *overrides: str) -> Reply:
    recipe = load_recipe(name, [f"task.model={model}", "train.steps=1", *overrides])
    assert bundle_files(job_config("job", recipe, resume=False))
    asked = Instructions(
        recipe=recipe.as_told_to_real_sites(),
        job=name,
        site="north",
        stage="train",
        round=1,
        action="train",
        options={"check": True},
        model=find_model(str(model)).digests(),
    )
    request = Request(asked, build_task(recipe).initial_weights(0))
    return wire.unpack_reply(Gate.of_site(site).answer(wire.pack_request(request)))


for reply in (
    answer("private-lora", "method.rounds=1"),
    answer("multilingual", "method.name=fedavg"),
):
    assert reply.report.state == "done", site.folder.log.read_text()
    assert any(tensor.any() for tensor in reply.tensors.values())
assert answer("synthetic-text", "synthesis.embedder=tiny").report.failure == "NOT_INSTALLED"
