"""What the writers share. They work in the current folder, and return the values to expect."""

import io
import json
import shutil
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import tomli_w
from fedloom.recipe_file import load_recipe

from fedloom_cli.main import main
from tests.support import labelled, tiny

WRITERS = {}
# A request's digest covers its model's name, and a hub name is the same wherever the files lie.
HUB_MODEL = "example/tiny-llama"


def archive(writer):
    WRITERS[writer.__name__] = writer
    return writer


@archive
def models():
    tiny.save_model(Path("models/llama"))
    tiny.save_model(in_hub_cache(HUB_MODEL))
    tiny.save_model(Path("models/llama-base"), chat_template=None)
    labelled.save_encoder(Path("models/bert"), max_position_embeddings=96)
    labelled.save_vision_model(Path("models/vit"))
    labelled.save_two_towers(Path("models/siglip"))


def in_hub_cache(name):
    """The folder for the files of a model that has been downloaded."""
    cached, commit = Path("hub", f"models--{name.replace('/', '--')}"), "0123456789" * 4
    (cached / "refs").mkdir(parents=True)
    (cached / "refs" / "main").write_text(commit)
    return cached / "snapshots" / commit


def printed(*arguments):
    with redirect_stdout(io.StringIO()) as text:
        assert main([*map(str, arguments), "--debug"]) == 0
    return text.getvalue()


def saved_recipe(name, /, **tables):
    path = Path(f"{name}.toml")
    path.write_text(tomli_w.dumps(tables))
    return load_recipe(path)


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def ledger(folder):
    return json.loads(printed("ledger", folder, "--json"))


def audit(state):
    entries = json_lines((state / "audit.jsonl").read_text())
    return {"head": entries[-1]["hash"], "entries": len(entries), "last": entries[-1]}


@contextmanager
def rewinding(*folders):
    """Yields `mark()`. On leaving, the folders are as a power cut at that call would leave them.

    So the job that ran on to its end is the stopped one's unbroken twin.
    """
    with TemporaryDirectory() as copies:

        def mark():
            for folder in folders:
                shutil.copytree(folder, Path(copies, folder), symlinks=True)

        yield mark
        for folder in folders:
            shutil.rmtree(folder)
            shutil.move(Path(copies, folder), folder)
