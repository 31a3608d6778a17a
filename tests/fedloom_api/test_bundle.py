import json

import pytest

from fedloom.recipe import Recipe
from fedloom.recipe.loading import load_recipe
from fedloom.recipe.toml_file import validated
from fedloom_api.remote.bundle import job_config


@pytest.mark.parametrize("name", ["multilingual", "private-lora", "femam", "synthetic-text"])
def test_a_submitted_recipe_arrives_whole_and_without_newer_keys(name):
    recipe = load_recipe(name, ["federation.quorum=0.3", "federation.sites=north,south"])
    sent = json.loads(job_config("job", recipe, resume=False)["recipe"])
    assert validated(Recipe, sent, "The recipe") == recipe.without_simulation()
    assert not {"encoding", "skip_bad_rows", "path"} & sent["data"].keys()
