import json

import pytest

from fedloom.errors import InputError
from fedloom.recipe.built_in import built_in_recipes
from fedloom_api.studies.plan import load_study


@pytest.fixture
def load(tmp_path, recipe_file):
    def write_and_load(text, *overrides):
        path = tmp_path / "study.toml"
        path.write_text(f"recipe = {json.dumps(str(recipe_file))}\n{text}")
        return load_study(path, overrides)

    return write_and_load


def test_each_layer_overrides_the_one_before(load, tmp_path):
    study = load(
        """
        methods = ["fedavg", "prox-0.5"]
        replicates = 2
        [set]
        seed = 10
        "train.steps" = 7
        data.path = "mine.jsonl"
        lora.targets = ["q_proj", "v_proj"]
        partition.sites = 4
        [set_for."prox-0.5"]
        "method.name" = "fedprox"
        method = { mu = 0.5, rounds = 8 }
        train.steps = 9
        [partitions.few]
        sites = 2
        [partitions.plain]
        kind = "iid"
        """,
        "method.rounds=5",
    )
    assert [
        (c.recipe.seed, c.recipe.partition.sites, c.recipe.method.name, c.recipe.train.steps)
        for c in study.cells
    ] == [
        (seed, sites, *method)
        for seed in (10, 11)
        for sites in (2, 4)
        for method in (("fedavg", 7), ("fedprox", 9))
    ]
    last = study.cells[-1].recipe
    assert (last.method.mu, last.method.rounds, last.lora.targets) == (0.5, 5, ["q_proj", "v_proj"])
    assert last.data.path == str(tmp_path / "mine.jsonl")


def test_a_private_replicate_is_dealt_by_another_key(load):
    study = load('methods = ["fedavg"]\nreplicates = 3', "privacy.epsilon=8")
    assert [cell.recipe.simulation.split_key for cell in study.cells] == [0, 1, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("replicate = 2", "Did you mean replicates?"),
        ("[set_for.locl]\nseed = 1", "Did you mean local?"),
        ("[set_for.local]\ntrain.step = 1", "local on default: .*\n.*Did you mean train.steps?"),
        ("[set_for.local]\nseed = 1", "seed differs between fedavg and local"),
        ("[set_for.local]\nlora.rank = 2", "lora.rank differs"),
        ("[set_for.local]\nprompt.length = 5", "prompt.length differs"),
        ("[set_for.local]\npartition.sites = 2", "partition.sites differs"),
        ("[set_for.local]\nprivacy.epsilon = 2", "Only one of fedavg and local is private"),
        ('[set]\nmethod.name = "ldes"', "cannot be set for a whole study"),
        ('[set]\nsimulation.site_root = "x"', "each run has sites of its own"),
        ('[partitions.good]\n[partitions.bad]\nkind = "odd"', "fedavg on bad"),
        ('[partitions.""]', "a name is one line"),
    ],
)
def test_bad_studies_are_refused_with_the_reason(load, text, message):
    with pytest.raises(InputError, match=message):
        load(f'methods = ["fedavg", "local"]\n{text}')


def test_the_papers_matrix_has_a_quarter_of_its_840_runs_for_each_data_set():
    study = load_study(built_in_recipes()["paper/femam"].parent / "fairness" / "study.toml")
    assert len({cell.recipe.model_dump_json() for cell in study.cells}) == 210
