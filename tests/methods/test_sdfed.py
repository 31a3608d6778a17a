import io
import json
import logging
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn.functional import cross_entropy, normalize
from torch.testing import assert_close
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

import fedloom_api
from client_app.methods.prompts import projector, separation
from client_app.site import Site
from fedloom.errors import InputError
from fedloom.messages import wire
from fedloom.recipe import PromptSettings
from fedloom.recipe.loading import recipe_from
from fedloom.recipe.seeds import derive_seed
from fedloom.tensors import FEATURE_MEAN, FEATURE_SPREAD
from fedloom.tensors.standardising import unfolded
from fedloom_cli.main import main
from server_app.rounds.checkpoint import Checkpoint
from tasks.data.images import open_image
from tasks.data.splitting.federated import partition_data
from tasks.registry import build_task, columns_of
from tasks.vision_language import towers
from tasks.vision_language.towers import Towers
from tests.support import labelled
from tests.support.fleet import FleetGrid, RestartingGrid, run_federated
from tests.support.in_process import Crash, MemoryGrid, run_job, serve
from tests.support.kits import LANGUAGES
from tests.support.privacy import ledger_of, prv_epsilon, releases_in

LABELS = "task.labels=cat,dog,owl"


@pytest.fixture(scope="module")
def sdfed(recipes):
    return lambda *overrides: recipes("vision-language", "method.name=sdfed", LABELS, *overrides)


@pytest.mark.parametrize(
    ("kind", "expected"), [("null-space", [0, 1, 1]), ("row-space", [0, 1, 0])]
)
def test_the_worked_example_of_refinement(kind, expected):
    refine = projector(
        torch.tensor([[2.0, 0, 0], [0, 1, 0]]), PromptSettings(projector=kind, dominant=1)
    )
    assert (torch.ones(3) @ refine).tolist() == pytest.approx(expected)


@given(st.integers(0, 99), st.sampled_from(["null-space", "row-space"]))
def test_a_projector_is_one_and_removes_the_dominant_directions(seed, kind):
    shared = torch.randn(6, 10, generator=torch.Generator().manual_seed(seed))
    refine = projector(shared, PromptSettings(projector=kind, dominant=2))
    assert_close(refine, refine.T)
    assert_close(refine @ refine, refine)
    assert round(refine.trace().item()) == {"null-space": 8, "row-space": 4}[kind]
    dominant = torch.linalg.eigh(shared.T.double() @ shared.double()).eigenvectors[:, -2:]
    assert (refine.double() @ dominant).abs().max() < 1e-3


def test_the_worked_example_of_separation():
    def at(cosine):
        local = torch.tensor([[cosine, (1 - cosine**2) ** 0.5]], requires_grad=True)
        (term := separation(local, torch.tensor([[1.0, 0]]), 1)).backward()
        assert local.grad.isfinite().all()
        return term.item()

    assert [at(0.2), at(0.5), at(0.8), at(1.0)] == pytest.approx([0, 0, 0.3675, 1], abs=1e-4)


MODELS = {
    "clip": partial(labelled.save_two_towers, family="clip"),
    "siglip": labelled.save_two_towers,
    "siglip 2": labelled.save_siglip_2,
    "siglip 2 naflex": partial(labelled.save_siglip_2, naflex=True),
    "first clip": labelled.save_first_clip,
    "first clip, padded with !": partial(labelled.save_first_clip, padding="!"),
}


@pytest.mark.parametrize("family", MODELS)
def test_a_soft_prompt_of_words_is_those_words(sdfed, tmp_path, family, monkeypatch):
    monkeypatch.setattr(towers, "_TEXTS_PER_PASS", 4)
    folder = MODELS[family](tmp_path)
    task = build_task(sdfed(f"task.model={folder}", "task.labels=cat,Sea_Lion,owl"))
    task.check(())
    stock, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    padding = {"padding": "max_length", "max_length": 24} if "siglip" in family else {}
    tokenizer.padding_side = "right"  # as SigLIP 2's own files have it

    def plain(words):
        texts = [
            tokenizer(words + name, **padding)["input_ids"] for name in ("cat", "sea lion", "owl")
        ]
        features = [stock.get_text_features(torch.tensor([text])).pooler_output for text in texts]
        return normalize(torch.cat(features), dim=1)

    prompts = [task._towers.words(words).requires_grad_() for words in ("a", "Some other")]
    features = task.label_features(prompts)
    assert_close(features, torch.stack([plain("a "), plain("some other ")]))
    together = torch.autograd.grad(features[..., 0].sum(), prompts)
    alone = [torch.autograd.grad(task.label_features([p])[..., 0].sum(), p)[0] for p in prompts]
    assert_close(together, alone)

    task.load({}, training=False)
    rows = labelled.images(1)
    pixels = AutoImageProcessor.from_pretrained(folder)(
        [open_image(r["image"]) for r in rows], return_tensors="pt"
    )
    images = normalize(stock.get_image_features(**pixels).pooler_output, dim=1)
    assert_close(
        task.classify(rows), (stock.logit_scale.exp() * images @ plain("a ").T).softmax(dim=1)
    )


@pytest.mark.parametrize("family", ["siglip 2 naflex", "first clip"])
def test_an_image_may_have_any_shape(sdfed, tmp_path, family):
    task = build_task(sdfed(f"task.model={MODELS[family](tmp_path)}"))
    for size in [(1, 1), (3, 40), (40, 3), (40, 1)]:
        Image.new("L", size, 90).save(file := io.BytesIO(), "PNG")
        assert task.classify([{"image": file.getvalue()}]).sum() == pytest.approx(1)


def set_end_token(folder, number):
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["eos_token_id"] = number
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("number", [2, 7])
def test_a_clip_that_would_read_at_another_token_is_refused(sdfed, tmp_path, number):
    folder = set_end_token(labelled.save_two_towers(tmp_path, "clip"), number)
    with pytest.raises(InputError, match="does not end a text with the model's end token"):
        build_task(sdfed(f"task.model={folder}")).check(())


def test_token_numbers_that_siglip_never_uses_bring_no_warning(sdfed, tmp_path, caplog):
    folder = set_end_token(labelled.save_two_towers(tmp_path), 54321)
    logging.getLogger("transformers").addHandler(caplog.handler)
    try:
        build_task(sdfed(f"task.model={folder}")).check(())
        assert caplog.text == ""
        AutoModel.from_pretrained(set_end_token(folder, 54322))
        assert "eos_token_id" in caplog.text
    finally:
        logging.getLogger("transformers").removeHandler(caplog.handler)


def test_a_round_follows_the_papers_loss(sdfed, tmp_path):
    whole = "train={steps=2, optimiser='sgd', learning_rate=0.5, batch_size=999, clip_norm=1e9}"
    recipe = sdfed(whole, "method.rounds=1", "partition.sites=1", "prompt={stretch=50, dominant=2}")
    task, dealt = build_task(recipe), partition_data(recipe, columns_of(recipe))
    rows = dealt.rows.select(dealt.sites["site-0"]["train"]).to_list()
    images = torch.stack([task._read_image(row["image"]) for row in rows])
    labels = torch.tensor([list(labelled.TOPICS).index(row["label"]) for row in rows])
    shared = task.new_prompt(4, derive_seed(0, "start"))
    local = task.new_prompt(3, derive_seed(0, "site-0", "local prompt"))
    strongest = torch.linalg.svd(shared).Vh[:2]
    for _ in range(2):
        shared, local = shared.detach().requires_grad_(), local.detach().requires_grad_()
        g, own, refined = (
            task.label_features([p])[0]
            for p in (shared, local, local - local @ strongest.T @ strongest)
        )
        loss = sum(
            cross_entropy(task._towers.model.logit_scale.exp() * images @ f.T, labels)
            for f in (g, own)
        )
        (
            loss
            + 50 * ((own - refined) ** 2).mean()
            + (1 - (own - g).norm(dim=1)).clamp(min=0).mean()
        ).backward()
        shared, local = shared - 0.5 * shared.grad, local - 0.5 * local.grad
    assert_close(
        run_job(recipe, tmp_path).predictor("site-0"),
        {"global": shared, "local": local},
        atol=1e-4,
        rtol=0,
    )


def test_only_the_global_prompt_travels_and_each_image_is_seen_once(sdfed, tmp_path, monkeypatch):
    seen, uploads, features = [], [], Towers.image_features
    monkeypatch.setattr(Towers, "image_features", lambda s, f: seen.append(f) or features(s, f))

    def record(asked, message):
        uploads.append(wire.unpack_reply((reply := serve(message)).content).tensors)
        return reply

    settings = (
        f"simulation.feature_cache={tmp_path / 'features'}",
        "data.shots=2",
        "prompt.mix_global=true",
    )
    job = run_job(sdfed(*settings), tmp_path / "a", MemoryGrid(intercept=record))
    assert {(name, t.shape) for upload in uploads for name, t in upload.items()} == {
        ("global", (4, 16))
    }
    assert [len(job.predictor(site)["local"]) for site in job.summary["sites"]] == [3, 6]
    assert job.summary["sites"]["site-0"]["rows"]["train"] == 2 * 3
    checked, mixed = (
        r["validation_loss"]
        for r in job.records
        if r["site"] == "site-0" and r["stage"] in ("check", "after")
    )
    assert mixed <= checked  # the local prompt alone is one of the mixes
    assert len(seen) == len({image.tobytes() for image in seen}) > 12
    seen.clear()
    run_job(sdfed(*settings, "method.name=coop"), tmp_path / "b")
    assert len(seen) == 1  # the coordinator's made-up one


def test_without_its_two_terms_the_local_prompt_is_coops(sdfed, tmp_path):
    settings = ("train={optimiser='adamw', clip_norm=1e9}", "data.validation_share=0")
    settings += ("method.rounds=2",)  # so that the optimiser's state has to last
    ablated = run_job(sdfed(*settings, "prompt={stretch=0, separate=0}"), tmp_path / "a")
    alone = run_job(sdfed(*settings, "method.name=coop"), tmp_path / "b")
    assert_close(ablated.predictor("site-1")["local"], alone.predictor("site-1")["local"])


def test_a_site_without_training_rows_predicts_with_the_global_prompt(sdfed, tmp_path, monkeypatch):
    monkeypatch.setattr(Site, "can_train", property(lambda site: site.name == "site-0"))
    job = run_job(sdfed("prompt.mix_global=true"), tmp_path)
    assert_close(job.predictor("site-1"), {"global": job.predictor("site-0")["global"]})


def test_zero_shot_predicts_as_the_plain_words_of_any_job_do(sdfed, recipes, tmp_path, capsys):
    def predictions(folder, *options):
        assert main(["predict", str(folder), f"--file={recipes.images}", *options]) == 0
        return capsys.readouterr().out

    plain = predictions(run_job(sdfed("method.name=zero-shot"), tmp_path / "a").path)
    trained = run_job(sdfed("method.rounds=1"), tmp_path / "b").path
    assert predictions(trained, "--site=site-1", "--base") == plain
    assert predictions(trained, "--site=site-1") != plain


def test_real_sites_with_other_towers_keep_their_prompts_over_restarts(
    sdfed, recipes, kits, tmp_path, capsys
):
    other = labelled.save_two_towers(tmp_path / "other", "clip", image_width=24)
    for site in LANGUAGES:
        model = other if site == "west" else recipes.two_towers
        kits.furnish(site, recipes.images)
        kits.edit(
            site,
            allow={"methods": ["sdfed"], "models": [model.name], "min_rows": 1},
            model_folders={model.name: str(model)},
        )
    recipe = sdfed(
        f"task.site_models.west={other}", "method.rounds=2", "prompt.site_lengths.west=5"
    )
    restarted, steady = (
        run_federated(recipe, RestartingGrid(kits), tmp_path / "a"),
        run_federated(recipe, FleetGrid(kits), tmp_path / "b"),
    )
    assert restarted.summary["sites"] == steady.summary["sites"]
    assert any((kits.site("west") / "state" / "features").iterdir())
    assert main(["export", str(kits.site("west")), f"--out={tmp_path / 'west'}"]) == 0
    assert str(other) in (tmp_path / "west" / "predictor.json").read_text()
    (tmp_path / "new.png").write_bytes(labelled.png("owl", seed=999))
    capsys.readouterr()
    assert main(["predict", str(tmp_path / "west"), str(tmp_path / "new.png")]) == 0
    assert capsys.readouterr().out.strip() in labelled.TOPICS


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("task.site_models.site-0={narrow}", "in 8 numbers, and task.model in 16"),
        ("task.site_models.sit-0={narrow}", "Did you mean site-0"),
        ("task.model={encoder}", "not of the CLIP or SigLIP family"),
        ("prompt.local_length=23", "do not fit into the 24 tokens"),
        ("task.labels=cat,sea_lion,Sea lion", "'sea_lion' and 'Sea lion' as the same words"),
        ("prompt.dominant=4", "fewer than"),
        ("privacy.epsilon=1", "cannot be private"),
    ],
)
def test_bad_input_is_refused_with_the_reason(sdfed, recipes, tmp_path, override, reason):
    narrow = labelled.save_two_towers(tmp_path / "narrow", "clip", text_width=8)
    with pytest.raises(InputError, match=reason):
        run_job(sdfed(override.format(narrow=narrow, encoder=recipes.encoder)), tmp_path / "out")


@pytest.fixture(scope="module")
def by_default(recipes):
    """With no word of local prompts. Each site holds one label."""
    least = [f"task={{kind='vision-language', model='{recipes.two_towers}'}}", LABELS]
    least += [f"data.path={recipes.images}", "partition={kind='class-split', sites=3}"]
    least += ["prompt={words='a', length=4}", "method={name='sdfed', rounds=1}"]
    return lambda *more: recipe_from([*least, *more])


def accuracy(folder, site):
    rows = labelled.images(10)
    found = fedloom_api.load_predictor(folder, site).predict([{"image": r["image"]} for r in rows])
    return sum(a["prediction"] == b["label"] for a, b in zip(found, rows, strict=True)) / len(rows)


def test_by_default_a_site_also_reads_the_labels_that_it_never_saw(by_default, tmp_path):
    ours = run_job(by_default(), tmp_path / "ours", report=True)
    papers = run_job(by_default("train.head_rounds=0"), tmp_path / "papers")
    assert accuracy(ours.path, "site-0") > 0.6 > 0.5 > accuracy(papers.path, "site-0")
    assert papers.predictor("site-0").keys() == {"global", "local"}
    first, second = map(ours.predictor, ("site-0", "site-1"))
    assert_close(first["weight"], second["weight"])
    leaning = (first["bias"] - second["bias"]).sort().values  # by half of log(31)
    assert leaning.tolist() == pytest.approx([-1.717, 0, 1.717], abs=1e-3)


def test_the_head_starts_as_the_prompt_ends(by_default):
    task = build_task(by_default())
    prompt, rows = task.initial_weights(0), labelled.images(1)
    head = task.as_head(prompt)
    expected = task.classify(rows)
    scaling = {FEATURE_MEAN: torch.randn(16), FEATURE_SPREAD: torch.rand(16) + 0.1}
    task.load(unfolded(head, scaling), training=False)
    assert_close(task.classify(rows), expected, atol=1e-4, rtol=0)


def test_a_private_job_charges_all_its_steps_and_leans_on_no_exact_count(by_default, tmp_path):
    job = run_job(by_default("privacy.epsilon=8"), tmp_path, report=True)
    for site, facts in job.summary["sites"].items():
        events = ledger_of(tmp_path / "sites" / site)
        assert sum(e.steps for e in events if e.purpose == "training") == facts["steps"] == 100
        assert prv_epsilon(releases_in(events), 1e-5) == pytest.approx(8, abs=0.05)
    assert_close(job.predictor("site-0"), job.predictor("site-1"))


@pytest.mark.parametrize("crash_after", ["train", "labels", "features", "head"])
def test_the_default_form_resumes_alike(by_default, tmp_path, monkeypatch, crash_after):
    recipe, save = by_default("train.head_rounds=2"), Checkpoint.save_stage
    unbroken = run_job(recipe, tmp_path / "a")

    def crash(self, stage, *rest):
        save(self, stage, *rest)
        if stage == crash_after:
            raise Crash

    with monkeypatch.context() as broken, pytest.raises(Crash):  # noqa: PT012
        broken.setattr(Checkpoint, "save_stage", crash)
        run_job(recipe, tmp_path / "b")
    assert run_job(recipe, tmp_path / "b", resume=True).outcome() == unbroken.outcome()
