"""A merged model, loaded by transformers alone, against stock PEFT or the task's own output."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing
from torch.testing import assert_close
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from fedloom.recipe import PromptTemplate
from fedloom.tensors.levels import stacked
from fedloom.tensors.lora import at_rank
from fedloom_cli.main import main
from tasks.data.images import open_image
from tasks.data.rows.conversations import EARLIER_TURNS
from tasks.instruction.chat_template import chat_template
from tasks.instruction.prompts import Prompter
from tasks.models.mixture import second_expert
from tasks.predictor import save_predictor
from tasks.registry import build_task
from tests.support import labelled, reference, tiny
from tests.support.in_process import run_job

TOKENS = torch.tensor([[5, 80, 33, 190, 7]])
LABELS = "task.labels=cat,dog,owl"


def trained(task, seed=0):
    generator = torch.Generator().manual_seed(seed)
    start = task.initial_weights(0)
    return {n: t + 0.1 * torch.randn(t.shape, generator=generator) for n, t in start.items()}


def in_levels(task):
    return stacked([trained(task, 1), trained(task, 2)], trained(task))


@pytest.fixture
def export(tmp_path):
    """Saves a predictor as a job would, and merges it by the command."""

    def run(recipe, weights_of=trained, *options):
        task = build_task(recipe)
        weights = weights_of(task)
        (tmp_path / "own").mkdir()
        save_predictor(task, recipe, weights, tmp_path / "own")
        arguments = ["export", str(tmp_path / "own"), "--merged", f"--out={tmp_path / 'merged'}"]
        return main([*arguments, *options]), task, weights

    return run


@pytest.mark.parametrize(
    ("architecture", "targets", "weights_of"),
    [
        ("llama", "all-linear", trained),
        ("llama", "q_proj,lm_head", in_levels),
        ("llama", "all-linear", lambda task: at_rank(trained(task), 2)),
        ("gpt2", "c_attn,c_proj,lm_head", trained),  # transposed layers, and a tied head
        ("gemma2", "lm_head", trained),
    ],
)
def test_a_language_model_gives_the_adapters_logits(
    export, recipe, tmp_path, architecture, targets, weights_of
):
    base = tiny.save_model(tmp_path / "base", architecture)
    assert export(recipe(f"task.model={base}", f"lora.targets={targets}"), weights_of)[0] == 0
    adapted, plain = (reference.load(base, a)[0](TOKENS).logits for a in (tmp_path / "own", None))
    shutil.rmtree(base)
    merged, tokenizer = reference.load(tmp_path / "merged")
    assert_close(merged(TOKENS).logits, adapted, atol=1e-4, rtol=0)
    assert (adapted - plain).abs().max() > 0.05
    assert tokenizer.chat_template == tiny.CHAT_TEMPLATE
    assert not list((tmp_path / "merged").glob("adapter*"))


def test_each_site_of_a_job_gets_its_own_model(recipe, model, tmp_path, capsys):
    job = run_job(recipe("method.name=local", "method.rounds=1"), tmp_path / "job").path
    arguments = ["export", str(job), "--merged", f"--out={tmp_path / 'merged'}"]
    assert main(arguments) == 2
    assert "Add --site, one of: site-0" in capsys.readouterr().err
    assert main([*arguments, "--site=site-1"]) == 0
    assert main([*arguments, "--site=site-2"]) == 2  # and the first is not overwritten
    at_site = ["export", str(job / "sites" / "site-1"), "--merged", f"--out={tmp_path / 'there'}"]
    assert main(at_site) == 0
    expected = reference.load(model, job / "adapter" / "site-1")[0](TOKENS).logits
    for name in ("merged", "there"):
        assert_close(reference.load(tmp_path / name)[0](TOKENS).logits, expected, atol=1e-4, rtol=0)


def test_a_model_without_a_chat_template_gets_one_and_answers_alike(export, recipe, tmp_path):
    base = tiny.save_model(tmp_path / "base", chat_template=None)
    _, task, weights = export(recipe(f"task.model={base}"))
    task.load(weights, training=False)
    row = {"instruction": "How many?"}
    assert [reference.respond(*reference.load(tmp_path / "merged"), row, 8)] == task.respond(
        [row], 8
    )


def test_generation_stops_at_the_end_of_a_turn(export, recipe, tmp_path):
    base = tiny.save_model(
        tmp_path / "base", chat_template=tiny.CHAT_TEMPLATE.replace("end>", "turn>")
    )
    export(recipe(f"task.model={base}"))
    merged, tokenizer = reference.load(tmp_path / "merged")
    ends = tokenizer.convert_ids_to_tokens(merged.generation_config.eos_token_id)
    assert set(ends) == {"<end>", "<turn>"}


PIECES = st.sampled_from(
    ["{{ 7*7 }}", "{% raw %}", "%}", '"', "\\", "\n", "\r", " ", "ß😀", "\0", "a"]
)
TEXT = st.lists(PIECES, max_size=5).map("".join)


@pytest.fixture(scope="module")
def with_start_token():
    tokenizer = tiny.byte_tokenizer(chat_template=None)
    tokenizer.bos_token = "<turn>"
    marks = [("<turn>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<turn> $A", None, marks)
    return tokenizer


@settings(max_examples=25)
@given(TEXT, TEXT, TEXT, st.sampled_from(["", "de", "fr", "fr-CA"]), st.integers(0, 2))
def test_the_chat_template_writes_the_prompts_of_training(
    with_start_token, frame, ask, context, lang, history
):
    own = {
        "FR": PromptTemplate(
            without_input=f"{frame}{{instruction}}{frame}",
            with_input=f"{{input}}{frame}{{instruction}}",
        )
    }
    said = [("system", frame), ("user", ask), ("assistant", context)]
    earlier = [{"role": role, "content": text} for role, text in [[], said[1:], said][history]]
    row = {"instruction": ask, "input": context, "lang": lang, EARLIER_TURNS: json.dumps(earlier)}
    served = with_start_token.apply_chat_template(
        [*earlier, {"role": "user", "content": ask, "input": context}],
        chat_template=chat_template(own, opens_with_bos=True),
        add_generation_prompt=True,
        lang=lang,
    )
    assert served["input_ids"] == Prompter(with_start_token, own, 4096).prompt(row)


@pytest.mark.parametrize("architecture", ["bert", "roberta", "llama"])
def test_a_text_classifier_gives_the_same_chances(export, recipes, tmp_path, architecture):
    base = labelled.save_encoder(tmp_path / "base", architecture)
    _, task, weights = export(recipes("text-classification", f"task.model={base}", LABELS))
    task.load(weights, training=False)
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    texts = ["ab ca", "a longer text"]
    batch = AutoTokenizer.from_pretrained(tmp_path / "merged")(
        texts, padding=True, return_tensors="pt"
    )
    expected = task.classify([{"text": text} for text in texts])
    assert_close(merged(**batch).logits.softmax(1), expected, atol=1e-5, rtol=0)
    assert merged.config.id2label == {0: "cat", 1: "dog", 2: "owl"}


@pytest.mark.parametrize(
    ("family", "tune", "weights_of"),
    [("vit", "lora", trained), ("vit", "head", in_levels), ("resnet", "head", trained)],
)
def test_an_image_classifier_gives_the_same_chances(
    export, recipes, tmp_path, family, tune, weights_of
):
    base = labelled.save_vision_model(tmp_path / "base")
    if family == "resnet":
        config = AutoConfig.for_model(family, embedding_size=8, hidden_sizes=[8], depths=[1])
        AutoModel.from_config(config).save_pretrained(base)
    recipe = recipes("image-classification", f"task.model={base}", f"task.tune={tune}", LABELS)
    _, task, weights = export(recipe, weights_of)
    task.load(weights, training=False)
    rows = labelled.images(1)
    images = [open_image(row["image"]) for row in rows]
    batch = AutoImageProcessor.from_pretrained(tmp_path / "merged")(images, return_tensors="pt")
    merged = AutoModelForImageClassification.from_pretrained(tmp_path / "merged")
    assert_close(merged(**batch).logits.softmax(1), task.classify(rows), atol=1e-5, rtol=0)


def as_mixture(task):
    return (own := trained(task)) | second_expert(own, task.last_layer(own))


@pytest.mark.parametrize(
    ("kind", "weights_of", "reason"),
    [
        ("text-classification", in_levels, "adds up the outputs of 3 networks"),
        ("text-classification", as_mixture, "mixes two networks"),
        ("image-classification", trained, "a whole network already"),
        ("vision-language", trained, "it is a prompt"),
    ],
)
def test_what_no_one_model_equals_is_refused(
    export, recipes, tmp_path, capsys, kind, weights_of, reason
):
    assert export(recipes(kind, LABELS), weights_of)[0] == 2
    assert reason in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["own"]


def test_a_moved_model_is_merged_in_half_precision(export, recipe, model, tmp_path):
    moved = shutil.copytree(model, tmp_path / "moved")
    assert export(recipe(), trained, f"--model={moved}", "--dtype=bfloat16")[0] == 0
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert merged.dtype == torch.bfloat16
    expected = reference.load(model, tmp_path / "own")[0](TOKENS).logits
    assert_close(merged.float()(TOKENS).logits, expected, atol=0.1, rtol=0)


def test_another_model_is_refused(export, recipe, tmp_path, capsys):
    other = tiny.save_model(tmp_path / "other", "gpt2")
    assert export(recipe(), trained, f"--model={other}")[0] == 2
    assert "Merge into the model that the job tuned" in capsys.readouterr().err


def test_weights_that_overflow_are_refused(export, recipe, capsys):
    def huge(task):
        return {name: 1e4 * tensor for name, tensor in trained(task).items()}

    assert export(recipe(), huge, "--dtype=float16")[0] == 2
    assert "do not fit in float16" in capsys.readouterr().err
