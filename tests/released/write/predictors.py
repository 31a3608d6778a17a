"""Finished jobs of each kind, as they are handed on, and what the released code predicts."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from bench import HUB_MODEL, archive, json_lines, printed, saved_recipe
from jobs import provision
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

from tests.support import labelled, tiny
from tests.support.fleet import FleetGrid, run_federated
from tests.support.in_process import run_job
from tests.support.kits import LANGUAGES

USUAL = {
    "partition": {"kind": "iid", "sites": 2},
    "method": {"name": "fedavg", "rounds": 1},
    "lora": {"rank": 2, "alpha": 4},
    "train": {"steps": 6, "batch_size": 8, "learning_rate": 0.02},
}
FEMAM = {"name": "femam", "rounds": 8, "levels": 3, "clusters": 2}
INSTRUCTIONS = {
    "data": {"path": "instructions.jsonl"},
    "task": {"model": HUB_MODEL},
    "train": {"steps": 30, "batch_size": 8, "learning_rate": 0.02},
}
TEXTS = {
    "data": {"path": "texts.jsonl"},
    "task": {"kind": "text-classification", "model": "models/bert"},
}
IMAGES = {
    "data": {"path": "images"},
    "task": {"kind": "image-classification", "model": "models/vit"},
}
POINTS = {
    "data": {"path": "points.jsonl", "validation_share": 0.2},
    "task": {"kind": "own_task:Points", "model": "none"},
    "partition": {"kind": "column", "column": "site"},
}
PROMPTS = {
    "data": {"path": "images"},
    "task": {"kind": "vision-language", "model": "models/siglip"},
    "prompt": {"words": "a", "length": 4, "local_length": [3, 6]},
}
KINDS = {
    "instruction": INSTRUCTIONS,
    "no-chat-template": INSTRUCTIONS | {"task": {"model": "models/llama-base"}},
    "per-site-adapters": INSTRUCTIONS | {"method": {"name": "local", "rounds": 1}},
    "instruction-levels": INSTRUCTIONS | {"method": FEMAM, "train": USUAL["train"]},
    "text-lora": TEXTS,
    "text-levels": TEXTS | {"method": FEMAM},
    # Two labels each, to the released code.
    "lookalike-labels": TEXTS | {"data": {"path": "lookalikes.jsonl"}},
    "image-lora": IMAGES,
    "image-head": IMAGES | {"task": IMAGES["task"] | {"tune": "head"}},
    "image-network": IMAGES | {"task": IMAGES["task"] | {"model": "cnn", "image_size": 8}},
    "soft-prompt": PROMPTS,
    "per-site-prompts": PROMPTS | {"method": {"name": "sdfed", "rounds": 1}},
    "own-task": POINTS,
    "own-task-levels": POINTS | {"method": FEMAM},
    "own-task-mixture": POINTS | {"method": {"name": "pfedmoe", "rounds": 1}},
}
MERGED = {
    *("instruction", "no-chat-template", "per-site-adapters", "instruction-levels"),
    *("text-lora", "lookalike-labels", "image-lora", "image-head"),
}


@archive
def predictors():
    asked = save_rows()
    expected = {}
    for name, tables in KINDS.items():
        job = finished(name, USUAL | tables)
        own = sorted(path.parent.name for path in job.glob("*/site-*/predictor.json"))
        site = own[-1] if own else None
        expected[name] = use(job, site, asked[tables["data"]["path"]], name in MERGED)
    tiny.save_rows(Path("newcomer.jsonl"), labelled.points(4, 60, groups=2)[-60:])
    with TemporaryDirectory() as out:
        options = ("--rows", "newcomer.jsonl", "--no-training", "--out", out)
        printed("adopt", "own-task-levels", *options)
        expected["adopted"] = predictions(out, None, asked["points.jsonl"])
    return expected


@archive
def site_predictor():
    """A real site keeps its own adapter in its state folder."""
    kits = provision(dict.fromkeys(LANGUAGES, ""), patients=12)
    tables = {key: (USUAL | INSTRUCTIONS)[key] for key in ("task", "lora", "train")}
    recipe = saved_recipe("recipe", **tables, method={"name": "local", "rounds": 1})
    job = run_federated(recipe, FleetGrid(kits), Path("job").absolute())
    with TemporaryDirectory() as out:
        printed("export", "kits/sites/south", "--out", out)
        asked = predictions(out, None, save_questions())
    return {"job": job.summary["job"], "predictions": asked}


@archive
def synthetic_text():
    tiny.save_rows(Path("texts.jsonl"), labelled.texts())
    synthesis = {"pool": 30, "keep_share": 0.4, "neighbours": 2, "embedder": "models/bert"}
    tables = {
        "data": {"path": "texts.jsonl", "test_share": 0.3},
        "task": {"kind": "text-generation", "model": HUB_MODEL, "max_tokens": 80},
        "method": {"name": "dp-vote", "rounds": 1},
        "lora": {"rank": 4, "alpha": 8},
        "train": {"steps": 150, "batch_size": 8, "learning_rate": 0.02},
        "synthesis": synthesis,
        "simulation": {"strong_share": 0.5},
    }
    job = finished("job", USUAL | tables)
    return {
        "evaluation": json.loads(printed("evaluate", job, "--json")),
        "merged": merged(job, None),
    }


def save_rows():
    """Returns the file to predict, for each file to train on."""
    shutil.copy(labelled.OWN_TASK, "own_task.py")
    tiny.save_rows(Path("instructions.jsonl"), tiny.rows(30))
    texts, points = labelled.texts(), labelled.points(4, 40, groups=2)
    tiny.save_rows(Path("texts.jsonl"), texts)
    spellings = {"cat": ["Yes", "yes"], "dog": ["1", "1.0"], "owl": ["NA", "-1"]}
    respelt = [row | {"label": spellings[row["label"]][n % 2]} for n, row in enumerate(texts)]
    tiny.save_rows(Path("lookalikes.jsonl"), respelt)
    tiny.save_rows(Path("points.jsonl"), points)
    save_images(Path("images"), labelled.images(15))
    save_images(Path("new-images"), labelled.images(1))
    tiny.save_rows(Path("new-texts.jsonl"), [{"text": row["text"]} for row in texts[:3]])
    tiny.save_rows(Path("new-points.jsonl"), [{"x": p["x"], "y": p["y"]} for p in points[:6]])
    return {
        "instructions.jsonl": save_questions(),
        "texts.jsonl": "new-texts.jsonl",
        "lookalikes.jsonl": "new-texts.jsonl",
        "images": "new-images",
        "points.jsonl": "new-points.jsonl",
    }


def save_questions():
    rows = [{key: row[key] for key in ("instruction", "input", "lang")} for row in tiny.rows(1)]
    return str(tiny.save_rows(Path("questions.jsonl"), rows))


def save_images(folder, rows):
    for number, row in enumerate(rows):
        (folder / row["label"]).mkdir(parents=True, exist_ok=True)
        (folder / row["label"] / f"{number}.png").write_bytes(row["image"])


def finished(name, tables):
    job = run_job(saved_recipe(name, **tables), Path(name).absolute()).path
    for private in ("sites", "checkpoints"):
        shutil.rmtree(job / private)
    return job


def use(job, site, file, merges):
    return {
        "site": site,
        "file": file,
        "predictions": predictions(job, site, file),
        "merged": merged(job, site) if merges else None,
        "scores": {
            name: facts["after"]
            for name, facts in json.loads((job / "summary.json").read_text())["sites"].items()
        },
    }


def predictions(folder, site, file):
    options = ("--file", file, "--max-new-tokens", 10, *(("--site", site) if site else ()))
    with NoCloseCalls():
        return json_lines(printed("predict", folder, *options))


def merged(job, site):
    """Each tensor's product with fixed weights, which changes if any entry does."""
    with TemporaryDirectory() as out:
        printed("export", job, "--merged", "--out", out, *(("--site", site) if site else ()))
        tensors = load_file(Path(out, "model.safetensors"))
    return {
        name: float(one.flatten().double() @ torch.arange(one.numel()).double().cos())
        for name, one in tensors.items()
    }


class NoCloseCalls(TorchFunctionMode):
    """Refuses a label or token that another processor's rounding could change."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function in (torch.argmax, torch.Tensor.argmax) and arguments[0].is_floating_point():
            best, second = arguments[0].topk(2).values.unbind(-1)
            assert (best - second).min() > 2e-4
        return function(*arguments, **options or {})
