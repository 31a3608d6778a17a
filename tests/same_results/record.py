"""Records cases on the checkout that is first on the path: record.py INPUTS OUT CASE...

It must run on older commits too, so it names only documented things and that checkout's
tests/support.
"""

import fcntl
import io
import json
import os
import random
import secrets
import shutil
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from string import Template
from unittest import mock

import pyarrow as pa
from cases import CASES, file_of
from folders import flattened, read_folder
from pyarrow import parquet
from transformers import AutoModelForTokenClassification

import tests.conftest  # sets up Flower and torch

# isort: split
import fedloom_api
from fedloom_cli.main import main
from tests.support import labelled, tiny
from tests.support.fleet import FleetGrid, run_federated
from tests.support.in_process import MemoryGrid, run_job, serve
from tests.support.kits import LANGUAGES, Kits
from tests.support.studies import run_study, save_study

CHECKOUT = Path.cwd()
INPUTS, OUT = map(Path, sys.argv[1:3])
RELEASED = Path(__file__).parents[1] / "released"  # its examples run on every later commit
PATHS = {"released": RELEASED, "fairness": next(CHECKOUT.glob("[fr]*/**/fairness/recipe.toml"))}
NOISE = random.Random()


def save_inputs():
    """Once for both sides, since a request's digest covers the path of its model."""
    INPUTS.mkdir(parents=True, exist_ok=True)
    with (INPUTS.parent / "inputs.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (INPUTS / "tiny.toml").exists():
            tiny.save_model(INPUTS / "gpt2", "gpt2")
            labelled.save_encoder(INPUTS / "encoder")
            tags = {"id2label": {0: "O", 1: "B-PER", 2: "I-PER"}}
            labelled.save_encoder(
                INPUTS / "tagger", "bert", AutoModelForTokenClassification, **tags
            )
            labelled.save_vision_model(INPUTS / "vit")
            labelled.save_two_towers(INPUTS / "towers")
            tiny.save_rows(INPUTS / "texts.jsonl", labelled.texts())
            tiny.save_rows(INPUTS / "points.jsonl", labelled.points())
            images = pa.Table.from_pylist(labelled.images(40))
            parquet.write_table(images[:90], INPUTS / "images.parquet")
            parquet.write_table(images[90:], INPUTS / "test_images.parquet")
            tiny.save_recipe(INPUTS, tiny.save_model(INPUTS / "model"))
    PATHS.update({path.stem: path for path in INPUTS.iterdir()})


def filled(text):
    return Template(text).substitute(PATHS)


def load(name, settings):
    return labelled.load_recipe(filled(name), [filled(setting) for setting in settings])


@contextmanager
def seeded_randomness():
    """Replaces the system's generator for Fedloom's code, and not for the libraries' ids."""
    real, others = os.urandom, random.Random(0)

    def urandom(count):
        is_ours = sys._getframe(1).f_code.co_filename.startswith(str(CHECKOUT / "client_app"))
        return NOISE.randbytes(count) if is_ours else real(count)

    NOISE.seed(0)
    replaced = {"choice": NOISE.choice, "randbits": others.getrandbits}
    with (
        mock.patch("os.urandom", urandom),
        mock.patch.multiple(secrets, token_hex=lambda count: "00" * count, **replaced),
    ):
        yield


def seed_noise(asked):
    """For each request, so that the order in which sites are served does not matter."""
    NOISE.seed(f"{asked.site} {asked.stage} {asked.round} {asked.action}")


def command(*arguments):
    with redirect_stdout(io.StringIO()) as printed:
        status = main([*map(str, arguments), "--json"])
    return {"status": status, "printed": json.loads(printed.getvalue() or "null")}


def predictions(recipe, out):
    result = fedloom_api.load_result(out)
    inputs = {
        "instruction": [{"instruction": "de?", "input": "12"}, "en?"],
        "text-classification": ["ab ca", "xy mn zz"],
        "text-generation": ["cat"],
        "image-classification": [{"image": labelled.png("dog", 999)}],
        "vision-language": [{"image": labelled.png("owl", 999)}],
    }.get(recipe.task.kind, [{"x": 0.5, "y": 1.0}])
    [first, *_] = sorted(
        [*out.glob("adapter/**/predictor.json"), *out.glob("model/**/predictor.json")]
    )
    site = None if first.parent.parent == out else first.parent.name
    predicted = result.predictor(site).predict(inputs, max_new_tokens=6)
    return [{key: row[key] for key in row if key != "image"} for row in predicted]


def simulated(folder, name, settings):
    recipe, out = load(name, settings), folder / "out"
    run_job(recipe, out, MemoryGrid(intercept=lambda asked, sent: seed_noise(asked) or serve(sent)))
    return read_folder(out) | {"predictions": predictions(recipe, out)}


def refused(folder, name, settings):
    try:
        run_job(load(name, settings), folder / "out")
    except fedloom_api.InputError:
        return {"refused": True}
    return {"refused": False}


def at_real_sites(folder, name, settings):
    recipe = load(name, settings)
    kits = Kits(folder / "federation", Path(recipe.task.model))
    if recipe.task.kind != "instruction":
        for turn, site in enumerate(LANGUAGES):
            rows = labelled.texts(60)[60 * turn : 60 * (turn + 1)]
            kits.furnish(site, tiny.save_rows(kits.data / f"{site}.jsonl", rows))
    grid = FleetGrid(kits, lambda site, asked, sent: seed_noise(asked) or grid.serve(site, sent))
    found = read_folder(run_federated(recipe, grid, folder / "out").path)
    for site in LANGUAGES:
        found[site] = read_folder(kits.site(site) / "state")
        if recipe.privacy:
            found[site]["fedloom ledger"] = command("ledger", kits.site(site))
    return found


def study(folder, methods, replicates, settings):
    path = save_study(folder / "study.toml", PATHS["tiny"], methods=methods, replicates=replicates)
    out, options = folder / "out", [f"--set={filled(setting)}" for setting in settings]
    status, _ = run_study(path, out, *(one for one in options if "method.name" not in one))
    assert status == 0
    jobs = [shutil.copytree(out / "cells/default" / name / "0", folder / name) for name in methods]
    return read_folder(out) | {
        "fedloom verdict": command("verdict", out),
        "fedloom verdict --gate": command("verdict", out, "--gate=100", "--judge=fedavg"),
        "fedloom verdict of jobs": command("verdict", *jobs),
    }


def record(name):
    how, *arguments = CASES[name]
    with tempfile.TemporaryDirectory() as folder, seeded_randomness():
        text = json.dumps(dict(flattened(globals()[how](Path(folder), *arguments))), indent=0)
    names = {folder: "$out", INPUTS: "$inputs", RELEASED: "$released", CHECKOUT: "$checkout"}
    for path, shown in names.items():
        text = text.replace(str(path), shown)
    partial = OUT / f"{name}.{os.getpid()}"
    partial.write_text(text)
    partial.replace(OUT / file_of(name))


assert Path(fedloom_api.__file__).is_relative_to(CHECKOUT)
os.environ[tests.conftest.SHARE_VARIABLE] = "0"  # no GPU
save_inputs()
OUT.mkdir(parents=True, exist_ok=True)
for case in sys.argv[3:]:
    began = time.process_time()
    try:
        with redirect_stdout(io.StringIO()) as said, redirect_stderr(said):
            record(case)
    except Exception:
        print(f"{case} failed:", said.getvalue()[-1000:], traceback.format_exc(-3), sep="\n")
    print(f"{CHECKOUT.name}: {case} ({time.process_time() - began:.1f} s)", flush=True)
