import pytest

from fedloom.errors import InputError
from fedloom.methods.catalog import METHODS
from fedloom.recipe.built_in import built_in_recipes
from fedloom.recipe.loading import load_recipe


@pytest.mark.parametrize("name", built_in_recipes())
def test_any_method_that_suits_a_built_in_recipe_runs_on_it_by_its_name_alone(name):
    recipe = load_recipe(name)
    for method, traits in METHODS.items():
        suits = traits.needs in (None, *recipe.task.traits.offers)
        is_new = recipe.task.traits.labelled or recipe.task.kind == "table"
        suits &= not (traits.only_scores and is_new)  # it needs a model too
        suits &= recipe.task.model != "cox" or traits.only_sums
        if suits and not (recipe.privacy and traits.why_not_private):
            assert load_recipe(name, [f"method.name={method}"]).method.name == method
        else:
            with pytest.raises(
                InputError, match=r"not offer|cannot be private|a round for|start_from|a Cox"
            ):
                load_recipe(name, [f"method.name={method}"])


def test_multilingual_checks_every_round():
    method = load_recipe("multilingual").method
    assert (method.name, method.check_every) == ("ldes", 1)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("method.round=5", "method.round: unknown key. Did you mean method.rounds?"),
        ("train.lr=0.1", "Did you mean train.learning_rate?"),
        ("rounds=5", "Did you mean method.rounds?"),
        ("trian.steps=5", "trian: unknown key. Did you mean train?"),
        ("train.zzz=5", "The keys here are: steps, epochs"),
        ("method.name=fedavgg", "Did you mean fedavg?"),
        ("lora.merge=sdv", "Did you mean svd?"),
        ("method.rounds=0", "method.rounds: Input should be greater than 0, not 0."),
        ("method.rounds=true", "method.rounds: Input should be a valid integer"),
        ("train.learning_rate=nan", "train.learning_rate: Input should be a finite number"),
        ("partition.kind=column", "needs partition.column"),
        ("data.test_share=0.95", "leave no rows to train on"),
        ("lora.site_ranks.site-0=99", "above lora.rank"),
        ("lora.merge=shared-a", 'cannot be used with method.name = "ldes"'),
        ("task.templates.fr={without_input='x', with_input='y'}", "must contain {instruction}"),
        ("method=ldes", "method: must be a table"),
        ("seed.x=1", "seed is not a table"),
        ("method.rounds", "must look like"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(InputError) as refusal:
        load_recipe("multilingual", [override])
    assert message in str(refusal.value)


def test_overrides_are_toml_or_bare_text():
    recipe = load_recipe(
        "multilingual",
        [
            "train.learning_rate=1e-2",
            "lora.targets=q_proj,v_proj",
            'eval.metrics=["rougeL"]',
            "lora.site_ranks={site-1=4}",
            "task.revision=2024",
            "partition.column=a=b",
        ],
    )
    assert recipe.train.learning_rate == 0.01
    assert recipe.lora.targets == ["q_proj", "v_proj"]
    assert recipe.eval.metrics == ["rougeL"]
    assert recipe.lora.site_ranks == {"site-1": 4}
    assert recipe.task.revision == "2024"
    assert recipe.partition.column == "a=b"


def test_a_list_may_be_written_as_toml():
    assert load_recipe("multilingual", ['lora.targets=["a", "b"]']).lora.targets == ["a", "b"]


def test_paths_start_at_the_recipe_file_and_overrides_at_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "project" / "model").mkdir(parents=True)
    path = tmp_path / "project" / "job.toml"
    path.write_text('task.model = "model"\ndata.path = "rows.jsonl"', encoding="utf-8-sig")
    monkeypatch.chdir(tmp_path)
    recipe = load_recipe("project/job.toml", ["data.test_path=test.csv"])
    assert recipe.task.model == str(tmp_path / "project" / "model")
    assert recipe.data.path == str(tmp_path / "project" / "rows.jsonl")
    assert recipe.data.test_path == str(tmp_path / "test.csv")
    assert load_recipe(path, ["task.model=org/name"]).task.model == "org/name"


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"seed = ", "not valid TOML"), (b"\xff\xfe", "not UTF-8"), (b"", "task: this key is req")],
)
def test_a_broken_file_is_explained(tmp_path, content, message):
    (tmp_path / "job.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "job.toml")


def test_sites_are_not_told_where_the_data_lies(recipe):
    assert "rows.jsonl" not in recipe().for_sites().model_dump_json()
