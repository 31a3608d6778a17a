"""A release that adds a recipe key changes no request of a job that does not use it."""

import json

import pytest

from fedloom.messages import Instructions, Request, wire
from fedloom.recipe import Section, SiteRecipe, TrainSettings
from server_app.rounds.checkpoint import Checkpoint

SETTINGS = {
    "task": {
        "model": "org/modèle",
        "templates": {
            "de": {"without_input": "{instruction}", "with_input": "{instruction}{input}"}
        },
    },
    "method": {"options": {"share": 1e-7, "on": True}},
    "privacy": {"epsilon": 8, "delta": 1e-6},
}
FIRST_RELEASE_DIGEST = "d775be6f4c1a9cccef276425d2a40df7156bb3e0022a8938a9e47990ca2a78c8"


def later_release(default):
    class LaterTrain(TrainSettings):
        warmup: int = default

    class Masks(Section):
        bits: int = 32

    class LaterRecipe(SiteRecipe):
        train: LaterTrain = LaterTrain()
        masks: Masks = Masks()

    class LaterInstructions(Instructions):
        recipe: LaterRecipe

    return LaterRecipe, LaterInstructions


def request(recipe, kind=Instructions):
    return Request(kind(job="job", site="north", stage="train", round=1, action="a", recipe=recipe))


def sent(asked):
    return wire.pack_request(asked)["header"]["json"]


@pytest.fixture
def checkpoint(tmp_path):
    checkpoint = Checkpoint(tmp_path / "job.sqlite")
    yield checkpoint
    checkpoint.close()


def test_a_digest_is_the_one_that_the_first_release_gave():
    asked = request(SiteRecipe.model_validate(SETTINGS))
    assert asked.digest == FIRST_RELEASE_DIGEST
    assert wire.unpack_request(wire.pack_request(asked)).digest == FIRST_RELEASE_DIGEST


def test_an_unused_new_key_neither_travels_nor_changes_a_digest(checkpoint):
    recipe, instructions = later_release(default=0)
    as_in_a_saved_file = recipe.model_validate(recipe.model_validate(SETTINGS).model_dump())
    asked = request(checkpoint.fix_wire_form(as_in_a_saved_file), instructions)
    at_an_older_site = wire.unpack_request(wire.pack_request(asked))
    at_a_newer_site = Request(instructions.model_validate_json(sent(asked)))
    assert asked.digest == at_an_older_site.digest == at_a_newer_site.digest == FIRST_RELEASE_DIGEST


def test_a_new_key_that_is_used_travels_for_the_whole_job(checkpoint):
    settings = SETTINGS | {"train": {"warmup": 5}}
    recipe, instructions = later_release(default=0)
    first = request(checkpoint.fix_wire_form(recipe.model_validate(settings)), instructions)
    assert json.loads(sent(first))["recipe"]["train"]["warmup"] == 5
    assert first.digest != FIRST_RELEASE_DIGEST

    recipe, instructions = later_release(default=5)
    settings["method"] = settings["method"] | {"rounds": 9}
    resumed = request(checkpoint.fix_wire_form(recipe.model_validate(settings)), instructions)
    assert resumed.digest == first.digest
    assert resumed.instructions.recipe.method.rounds == 9
