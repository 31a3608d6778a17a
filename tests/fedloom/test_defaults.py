"""What is chosen for the keys that a recipe leaves out."""

import json

import pytest

from client_app.training.loop import for_rows
from fedloom.errors import InputError
from fedloom.methods.patience import Patience
from fedloom.methods.personalised import global_rounds
from fedloom.privacy.budget import plan_budget
from fedloom.privacy.terms import Terms
from fedloom.recipe import Recipe
from fedloom.recipe.defaults import ModelFacts, as_chosen_for, with_choices
from fedloom.recipe.loading import differences, load_recipe, recipe_from
from fedloom_api.remote.bundle import job_config
from fedloom_api.studies.folder import CellRecord, StudyFolder
from fedloom_api.studies.plan import load_study
from server_app.outputs.comparison import require_comparable
from server_app.rounds import lifecycle
from tests.support.in_process import run_job

TEXT = ("task.kind=text-classification", "task.model=some/model")
IMAGES = ("task.kind=image-classification", "task.model=some/model")
PRIVATE = "privacy.epsilon=8"


def chosen(*settings, **facts):
    return with_choices(recipe_from(settings), ModelFacts(**facts))


def test_a_stated_key_is_kept_and_so_is_the_meaning_of_those_that_go_with_it():
    train = chosen(*TEXT, "train={steps=7, batch_size=5, learning_rate=0.5}").train
    assert (train.steps, train.passes) == (7, None)
    assert (train.batch_size, train.batch_by_rows) == (5, False)
    assert (train.learning_rate, train.optimiser, train.momentum) == (0.5, "adamw", 0)
    assert train.head_rounds  # setting a rate must not cost the fitted head


def test_a_rate_for_raw_features_is_not_given_standardised_ones():
    assert chosen(*IMAGES, "task.tune=head").train.standardise
    assert not chosen(*IMAGES, "task.tune=head", "train.learning_rate=0.01").train.standardise


def test_a_wider_model_and_a_second_trained_factor_lower_the_rate():
    narrow, wide = (chosen("task.model=a/b", width=w).train.learning_rate for w in (700, 7000))
    both = chosen("task.model=a/b", "lora.merge=svd", width=700).train.learning_rate
    assert (narrow, wide, both) == (1e-3, 1e-4, 5e-4)


@pytest.mark.parametrize(
    ("settings", "facts", "tune"),
    [
        (TEXT, {}, "lora"),
        ((*TEXT, PRIVATE), {}, "head"),
        ((*TEXT, PRIVATE, "lora.rank=4"), {}, "lora"),
        ((*TEXT, PRIVATE, "task.tune=lora"), {}, "lora"),
        ((*TEXT, PRIVATE, "method.name=fedper"), {}, "lora"),
        ((*TEXT, PRIVATE, "method.name=ditto"), {}, "head"),
        ((*TEXT, PRIVATE, "lora.merge=shared-a"), {}, "lora"),
        ((*TEXT, PRIVATE, "method.name=krum"), {}, "lora"),
        ((*IMAGES, "lora.rank=4"), {"has_attention": False}, "lora"),
        (IMAGES, {"has_attention": False}, "head"),
        ((*IMAGES, "train.learning_rate=0.01"), {"has_attention": False}, "head"),
    ],
)
def test_the_head_alone_is_tuned_under_noise_or_where_no_adapter_fits(settings, facts, tune):
    assert chosen(*settings, **facts).task.tune == tune


@pytest.mark.parametrize("method", ["fedper", "krum", "fedmedian", "fedtrimmedavg"])
def test_a_method_that_keeps_or_guards_the_head_never_takes_a_plain_mean_of_it(method):
    assert not chosen(*TEXT, f"method.name={method}").train.standardise
    with pytest.raises(InputError, match="shared head"):
        chosen(*TEXT, f"method.name={method}", "train.head_rounds=2")


@pytest.mark.parametrize(
    "more", [(), ("lora.rank=4",), ("train.learning_rate=0.1",), ("method.name=krum",)]
)
def test_a_private_budget_does_not_depend_on_the_model(more):
    both = [chosen(*IMAGES, PRIVATE, *more, has_attention=has) for has in (False, True)]
    assert plan_budget(both[0], Terms()) == plan_budget(both[1], Terms())


@pytest.mark.parametrize("rows", [10, 15, 81, 99])
def test_a_small_site_takes_batches_that_its_floor_on_rows_allows(rows):
    train = for_rows(chosen(*TEXT).train, rows, least=10)
    assert train.batch_size == 10
    assert train.steps * train.batch_size // 2 >= 10


def test_femams_prior_is_not_added_to_a_model_that_has_learnt_the_labels_shares():
    def has_prior(*overrides):
        recipe = load_recipe("text-classification", ["method.name=femam", *overrides])
        return with_choices(recipe, ModelFacts()).method.label_prior

    assert (has_prior(), has_prior("task.start_from=earlier-job")) == (True, False)


def test_femams_first_level_gets_more_rounds_where_it_must_learn_the_features():
    cnn = (IMAGES[0], "task.model=cnn", "method.name=femam")
    assert global_rounds(chosen(*cnn).method, stages=3) == 15  # of 30
    assert global_rounds(chosen(*cnn, "method.global_share=0.1").method, stages=3) == 3
    assert global_rounds(chosen(*TEXT, "method.name=femam").method, stages=3) == 12


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["method.name=femam"], (0.03, "linear", 0.7)),
        (["method={name='femam', tiers=false}"], (0.03, "linear", 0)),
        (["method.name=femam", "train.schedule=constant"], (0.03, "constant", 0)),
        (["method.name=femam", "train={optimiser='sgd', learning_rate=0.5}"], (0.5, "constant", 0)),
        (
            ["method.name=femam", "train={learning_rate=0.01, schedule='cosine'}"],
            (0.01, "cosine", 0),
        ),
        (["method.name=femam", PRIVATE], (0.003, "constant", 0)),
        (["method.name=fedcam"], (0.03, "linear", 0)),
        (["method.name=local"], (0.03, "constant", 0)),
        (["method.name=fedavg"], (0.05, "constant", 0)),
    ],
)
def test_an_untrained_networks_rate_schedule_and_momentum(settings, expected):
    found = chosen(IMAGES[0], "task.model=cnn", *settings)
    assert (
        found.train.learning_rate,
        found.train.schedule,
        found.method.server_momentum,
    ) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([], (0.75, 0.3, 30)),
        (["method.patience=4"], (0.75, 0.3, 4)),
        (["method.discount=0"], (0, 0.15, 10)),
        (["method.tiers=false"], (0, 0.15, 10)),
        (["method.levels=1"], (0, 0.15, 10)),
        (["task.multi_label=true"], (0, 0.15, 10)),
        ([PRIVATE], (0, 0.15, 1)),
    ],
)
def test_a_discount_comes_with_a_longer_personal_level_and_no_early_stop(settings, expected):
    found = chosen(IMAGES[0], "task.model=cnn", "method.name=femam", *settings).method
    assert (found.discount, found.personal_share, found.patience) == expected


def test_one_unlucky_check_does_not_end_a_level():
    patience = Patience.of(chosen(*TEXT, "method.name=femam"))
    for number, loss in enumerate([1.27, 1.09, 1.11]):
        patience = patience.after(loss, number)
    assert not patience.exhausted


@pytest.mark.parametrize("method", ["fedavg-tune", "early-stop", "local"])
def test_an_untrained_network_may_stall_for_a_third_of_its_checks(method):
    def patience(*more):
        return chosen(IMAGES[0], "task.model=cnn", f"method.name={method}", *more).method.patience

    assert patience() == 10  # of 30 rounds
    assert patience("method={rounds=60, check_every=4}") == 5
    assert patience("method.rounds=6") == 3
    assert patience("method.patience=1") == 1


FIRST_FEMAM = [
    "method={rounds=20, global_share=0.25, patience=3}",
    "train={learning_rate=0.05, schedule='constant'}",
]


@pytest.mark.parametrize("own", [[], ["train.learning_rate=0.2"]])
def test_a_job_of_the_femam_recipe_resumes_with_the_values_that_it_began_with(own):
    earlier, given = load_recipe("femam", [*FIRST_FEMAM, *own]), load_recipe("femam", own)
    assert not differences(earlier, as_chosen_for(earlier, given, is_first_release=True))
    assert "train.schedule" in differences(earlier, as_chosen_for(earlier, given))


def test_a_first_job_of_the_femam_recipe_is_not_extended_unasked():
    earlier = load_recipe("femam", [*FIRST_FEMAM, "method.rounds=40"])
    assert as_chosen_for(earlier, load_recipe("femam"), True).method.rounds == 40


def test_another_rate_is_not_taken_for_the_femam_recipes_own():
    earlier = load_recipe("femam", FIRST_FEMAM)
    given = as_chosen_for(earlier, load_recipe("femam", ["train.learning_rate=0.2"]), True)
    assert differences(earlier, given) == {"train.learning_rate": (0.05, 0.2)}


def test_a_constant_rate_is_submitted_without_a_key_that_an_older_coordinator_refuses():
    def sent(recipe):
        return json.loads(job_config("job", recipe, False)["recipe"])["train"]

    assert "schedule" not in sent(load_recipe("femam", FIRST_FEMAM))
    assert sent(load_recipe("femam"))["schedule"] == "linear"
    without_rate = recipe_from([*TEXT, "train.schedule=constant"])
    assert sent(without_rate)["schedule"] == "constant"


def test_a_study_of_the_first_release_keeps_that_share_in_the_cells_that_are_left(tmp_path):
    study, folder = tmp_path / "study.toml", StudyFolder(tmp_path / "out")
    study.write_text('recipe = "femam"\nmethods = ["fedcam"]')
    [begun] = load_study(study, FIRST_FEMAM, 1).cells
    hashes = {"partition_hash": "", "start_hash": ""}
    (folder.job_of(begun).path / "checkpoints").mkdir(parents=True)
    folder.save_record(begun, CellRecord(method="fedcam", recipe=begun.recipe, **hashes))
    cells = list(map(folder.as_begun, load_study(study, [], 2).cells))
    folder.require_unchanged(cells)
    assert [cell.recipe.method.global_share for cell in cells] == [0.25, 0.25]
    study.write_text('recipe = "femam"\nmethods = ["fedcam", "femam"]')
    for cell in map(folder.as_begun, load_study(study, [], 1).cells):
        assert (cell.recipe.method.rounds, cell.recipe.train.schedule) == (20, "constant")


@pytest.mark.parametrize(("rows", "steps"), [(120, 8), (16, 2)])
def test_an_untrained_network_takes_two_passes_in_full_batches(rows, steps):
    train = for_rows(chosen(IMAGES[0], "task.model=cnn").train, rows)
    assert (train.batch_size, train.steps) == (32, steps)


def test_a_head_moves_faster_where_it_must_leave_the_shared_one():
    shared, own = (chosen(*TEXT, "task.tune=head", f"method.name={m}") for m in ("fedavg", "femam"))
    assert (shared.train.learning_rate, own.train.learning_rate) == (0.02, 0.1)


def test_sdfeds_default_form_refuses_local_prompts_and_a_comparison():
    with pytest.raises(InputError, match=r"prompt\.local_length is for local prompts"):
        load_recipe("sdfed", ["prompt.local_length=4,8", "train.head_rounds=5"])
    with pytest.raises(InputError, match="no yardstick that fits the labels' vectors"):
        require_comparable(load_recipe("sdfed"))


def test_a_study_gives_all_methods_an_adapter_if_one_needs_it(tmp_path):
    study = tmp_path / "study.toml"
    study.write_text('recipe = "text-classification"\nmethods = ["fedavg", "fedper"]')
    sent = (cell.recipe.stated() for cell in load_study(study, [PRIVATE], 1).cells)
    tunes = [with_choices(Recipe.model_validate(one), ModelFacts()).task.tune for one in sent]
    assert tunes == ["lora", "lora"]


def test_a_classifier_resumes_from_its_own_record_unless_the_labels_were_changed(recipes, tmp_path):
    run_job(recipes("text-classification", "method.rounds=1"), tmp_path)
    record = load_recipe(tmp_path / "recipe.toml", ["method.rounds=2"])
    with pytest.raises(InputError, match=r"task\.labels"):
        run_job(record.with_labels(record.task.label_set[::-1]), tmp_path, resume=True)
    assert run_job(record, tmp_path, resume=True).summary["rounds"] == 2


def test_the_sample_rate_follows_from_passes_unless_the_recipe_gives_it_another_way():
    def rate(*settings):
        return plan_budget(chosen(*TEXT, PRIVATE, *settings), Terms(declared_size=1000)).main[1]

    assert rate() == 0.5
    assert rate("train.batch_size=30") == 0.03
    assert rate("privacy.sample_rate=0.2") == 0.2


def test_a_coordinator_can_tell_what_a_submitted_recipe_left_out():
    recipe = recipe_from([*TEXT, "task.labels=a,b", "task.pooling=model", "train.steps=10"])
    received = Recipe.model_validate(json.loads(job_config("job", recipe, False)["recipe"]))
    found = with_choices(received.without_simulation(), ModelFacts(prefers_mean=True))
    assert (found.task.pooling, found.train.passes) == ("model", None)
    assert found.train.batch_by_rows


def test_a_submitted_recipe_names_no_starting_model_unless_it_has_one():
    def sent(*more):
        recipe = recipe_from(["task.model=some/model", *more])
        return json.loads(job_config("job", recipe, False)["recipe"])["task"]

    assert "start_from" not in sent()
    assert sent("task.start_from=some/adapter")["start_from"] == "some/adapter"


def test_a_job_keeps_its_choices_when_a_later_release_would_choose_otherwise(
    recipes, tmp_path, monkeypatch
):
    bare = [f"task.model={recipes.encoder}", f"data.path={recipes.texts}", "partition.sites=2"]
    recipe = recipe_from([TEXT[0], *bare, "method.rounds=1"])
    with monkeypatch.context() as earlier:
        earlier.setattr(lifecycle, "with_choices", lambda recipe, facts: recipe)
        run_job(recipe, tmp_path)
    stored = load_recipe(tmp_path / "recipe.toml")
    assert with_choices(stored, ModelFacts(prefers_mean=True)) == stored

    resumed = run_job(recipe_from([TEXT[0], *bare, "method.rounds=2"]), tmp_path, resume=True)
    assert {(r["stage"], r["steps"]) for r in resumed.records if "steps" in r} == {("train", 10)}
    assert resumed.summary["rounds"] == 2
