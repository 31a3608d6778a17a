import gc
import os
import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import settings

from fedloom.runtime.environment import NO_OUTSIDE_CONNECTIONS

os.environ.update(NO_OUTSIDE_CONNECTIONS)  # before Flower is imported, which reads them once

from flwr.supercore.task_identity import TaskIdentity

from client_app.privacy import randomness
from fedloom.recipe.loading import load_recipe
from tasks.models.devices import SHARE_VARIABLE
from tests.support import tiny
from tests.support.kits import Kits
from tests.support.labelled import Recipes

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)
# Flower refuses to build a Message outside a run.
TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
NOISE = random.Random()


def pytest_addoption(parser):
    parser.addoption(
        "--thorough", action="store_true", help="also run the tests that CI leaves out"
    )


def pytest_runtest_setup(item):
    NOISE.seed(item.nodeid)
    if item.get_closest_marker("thorough") and not item.config.getoption("--thorough"):
        pytest.skip("needs --thorough")
    needs_gpu = item.get_closest_marker("gpu") is not None
    if needs_gpu and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    os.environ[SHARE_VARIABLE] = str(int(needs_gpu))  # the others expect float32's last digits


def pytest_collection_finish():
    gc.freeze()  # a worker collects garbage between jobs; this spares it the imported libraries


@pytest.fixture(scope="session", autouse=True)
def seeded_noise():
    """No test of a private job fails by chance. test_randomness.py has the real generator."""
    system = SimpleNamespace(urandom=NOISE.randbytes)
    with mock.patch.multiple(randomness, os=system, secrets=NOISE):
        yield


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def kits(tmp_path, model):
    return Kits(tmp_path / "federation", model)


@pytest.fixture(scope="session")
def recipes(tmp_path_factory, model):
    return Recipes(tmp_path_factory.mktemp("recipes"), model)


@pytest.fixture(scope="session")
def recipe_file(tmp_path_factory, model):
    return tiny.save_recipe(tmp_path_factory.mktemp("recipe"), model)


@pytest.fixture(scope="session")
def recipe(recipe_file):
    """Builds the tiny recipe with overrides, as in recipe("method.rounds=2")."""
    return lambda *overrides: load_recipe(recipe_file, overrides)
