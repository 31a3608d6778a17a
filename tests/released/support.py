"""Unpacks the archives, and holds every use that these tests make of Fedloom's internals."""

import io
import json
import shutil
import sqlite3
import tomllib
from base64 import b64decode
from contextlib import closing, redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import tomli_w
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fedloom.messages import wire
from fedloom.recipe.loading import load_recipe
from fedloom_cli.main import main
from server_app.federation.coordinator_kit import load_coordinator_kit
from tests.support.fleet import FleetGrid, run_federated
from tests.support.in_process import run_job
from tests.support.kits import LANGUAGES
from tests.support.studies import run_study

ARCHIVES = Path(__file__).with_name("archives")
WRITTEN_IN = "/srv/example"
VARYING = {"seconds", "time", "train_seconds"}


def unpack(name, root):
    """Returns what the released code expects. Only the root in absolute paths is changed."""
    for part in ("models", name):
        shutil.unpack_archive(ARCHIVES / f"{part}.tar.xz", root)
    for path in (*root.rglob("*.json"), *root.rglob("*.toml")):
        if WRITTEN_IN.encode() in (content := path.read_bytes()):
            path.write_bytes(content.replace(WRITTEN_IN.encode(), bytes(root)))
    for path in root.rglob("checkpoints/job.sqlite"):
        with closing(sqlite3.connect(path)) as checkpoint, checkpoint:
            moving = "UPDATE snapshots SET json = replace(json, ?, ?) WHERE name = 'job'"
            checkpoint.execute(moving, (WRITTEN_IN, str(root)))
    return read_json(root / "expected.json")


def cases(names, in_ci):
    """The others run with --thorough."""
    return [one if one in in_ci else pytest.param(one, marks=pytest.mark.thorough) for one in names]


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def fedloom(*arguments, status=0):
    """Runs a command in this process, with no Ray, and returns what it printed."""

    def simulate(recipe, out, resume, *_):
        run_job(recipe, out, resume=resume)

    with (
        mock.patch("fedloom_api.launcher.supervisor.simulate", simulate),
        redirect_stdout(io.StringIO()) as text,
    ):
        assert main([*map(str, arguments), "--debug"]) == status
    return text.getvalue()


def ledger(folder, *options):
    return json.loads(fedloom("ledger", folder, "--json", *options))


def submit(out, *overrides, resume=False):
    """Runs recipe.toml on the federation in kits/. Returns the headers that the sites were sent."""
    root = Path("kits").absolute()
    kits = SimpleNamespace(coordinator=root / "coordinator", site=(root / "sites").joinpath)
    kits.sites = list(LANGUAGES)
    for path in (
        root.glob("sites/*/site.toml") if not load_recipe("recipe.toml", overrides).privacy else ()
    ):
        settings = tomllib.loads(path.read_text())  # the changelog's step for a plain job
        settings["allow"]["plain_updates"] = True
        path.write_text(tomli_w.dumps(settings))
    grid = FleetGrid(kits)
    run_federated(load_recipe("recipe.toml", overrides), grid, Path(out).absolute(), resume)
    headers = (message.content.config_records.get("header") for message in grid.sent)
    return [json.loads(header["json"]) for header in headers if header]


def resume_job():
    if Path("kits").exists():
        submit("job", resume=True)
    else:
        fedloom("simulate", "recipe.toml", "--out", "job", "--resume")


def study(*options):
    """Runs study.toml into study/, and returns the method and replicate of each cell that ran."""
    status, ran = run_study("study.toml", "study", *options)
    assert status == 0, [cell.get("error") for cell in read_json("study/summary.json")["cells"]]
    return sorted(ran)


def read_exchange(exchange):
    """What today's code makes of a recorded request and its reply."""
    request, reply = _as_records(exchange["request"]), _as_records(exchange["reply"])
    key = load_coordinator_kit(Path("kits/coordinator")).roster().site_keys[exchange["site"]]
    return {
        "identity": wire.unpack_request(request).digest,
        "request": wire.content_digest(wire.pack_request(wire.unpack_request(request))),
        "reply": wire.content_digest(wire.pack_reply(wire.unpack_reply(reply))),
        "signed": wire.is_signed_reply(reply, request, key),
    }


def _as_records(sent):
    header = {"json": sent["header"]}
    if sent["signature"]:
        header["signature"] = b64decode(sent["signature"])
    content = RecordDict({"header": ConfigRecord(header)})
    if packed := b64decode(sent["tensors"]):
        array = Array("uint8", (len(packed),), "safetensors", packed)
        content["tensors"] = ArrayRecord({"all": array})
    return content


def assert_same_metrics(now, then):
    """A site now gives standard errors by group, where the released code took rows as independent.

    So those of the closing scores differ on purpose. The saved ones must not.
    """

    def without_errors(value):
        if not isinstance(value, dict):
            return value
        return {key: without_errors(one) for key, one in value.items() if key != "errors"}

    assert_holds(now, [without_errors(one) if one["stage"] == "after" else one for one in then])


def assert_holds(now, then, where="", tolerance=1e-4):
    """All that the released code recorded is there, within rounding. Keys may have been added."""
    if isinstance(then, dict):
        for key in then.keys() - VARYING:
            assert key in now, f"{where}/{key} is gone"
            assert_holds(now[key], then[key], f"{where}/{key}", tolerance)
    elif isinstance(then, list):
        assert len(now) == len(then), (where, len(now), len(then))
        for number, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{where}/{number}", tolerance)
    elif isinstance(then, float):
        assert now == pytest.approx(then, rel=tolerance, abs=tolerance), (where, now, then)
    else:
        assert now == then, (where, now, then)
