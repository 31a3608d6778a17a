"""Each family's template shape and architecture, against written-out labels and stock PEFT."""

import json
from contextlib import contextmanager
from datetime import datetime
from unittest import mock

import pytest
import torch
from peft import PeftModel
from torch.testing import assert_close
from transformers import AutoTokenizer

from client_app.privacy.gradient_check import check_gradients
from fedloom_cli.main import main
from tasks.data.rows.conversations import EARLIER_TURNS
from tasks.instruction.prompts import Prompter
from tasks.predictor import save_predictor
from tasks.registry import build_task
from tests.support.families import FAMILIES, PROCESSOR, save_family, tokenizer_of

ROW = {"instruction": "Q", "output": "ANSWER"}
# Under long RoPE they have the short frequencies, the long ones, and each length near the change.
ROWS = [ROW, *({"instruction": "Q" * n, "output": "Yes."} for n in (40, 12, 13, 14, 15, 16))]
IN_CI = {"qwen3-moe", "gpt-oss", "phi3.5-long-rope", "medgemma", "mistral3", "opt"}
EVERY_TEMPLATE = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


class Tuned:
    """A family's model with a random adapter, saved as a job saves it."""

    def __init__(self, family, recipe, folder):
        self.family, self.folder = family, folder
        self.base = save_family(folder / "base", family)
        self.recipe = recipe(f"task.model={self.base}", "eval.metrics=rouge1")
        self.task = build_task(self.recipe)
        self.task.check(["en"])
        generator = torch.Generator().manual_seed(0)
        start = self.task.initial_weights(0)
        self.weights = {
            n: 0.1 * torch.randn(t.shape, generator=generator) for n, t in start.items()
        }
        (folder / "adapter").mkdir()
        save_predictor(self.task, self.recipe, self.weights, folder / "adapter")

    def stock(self):
        base = self.family.auto_class.from_pretrained(self.base)
        return PeftModel.from_pretrained(base, self.folder / "adapter").eval()


@pytest.fixture(
    scope="module",
    params=[pytest.param(n, marks=() if n in IN_CI else pytest.mark.thorough) for n in FAMILIES],
)
def tuned(request, recipe, tmp_path_factory):
    return Tuned(FAMILIES[request.param], recipe, tmp_path_factory.mktemp("family"))


def halves(tokenizer, row, max_tokens=500):
    example = Prompter(tokenizer, {}, max_tokens).encode(row)
    tokens, split = example.tokens.tolist(), example.prompt_length
    return tokenizer.decode(tokens[:split]), tokenizer.decode(tokens[split:])


@contextmanager
def on_day(*day):
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime(*day)
        yield


@contextmanager
def reciting(task, example, afterwards):
    """Makes the model perfect: it goes on with the example, and then babbles."""
    script, read = [*example.tokens.tolist(), *afterwards], []

    def note(_, arguments, options):
        tokens = options["input_ids"][0].tolist()
        read[:] = tokens if len(tokens) > 1 else read + tokens
        assert read == script[: len(read)]

    def recite(_, arguments, output):
        output.logits[:, -1, script[len(read)]] = 1e4

    model = task.network.get_base_model()
    with (
        model.register_forward_pre_hook(note, with_kwargs=True),
        model.register_forward_hook(recite),
    ):
        yield lambda: len(read) + 1


@EVERY_TEMPLATE
def test_the_label_is_the_response_and_its_end_of_turn(family):
    prompt, label = halves(tokenizer_of(family), ROW)
    assert prompt.endswith(family.cue)
    assert label == f"{family.gap}ANSWER{family.end}"


@EVERY_TEMPLATE
def test_reasoning_is_learnt_where_the_template_has_a_place_for_it(family):
    tokenizer, row = tokenizer_of(family), ROW | {"reasoning": "WHY"}
    assert halves(tokenizer, row)[1] == (family.reasoned or f"{family.gap}ANSWER{family.end}")
    assert Prompter(tokenizer, {}, 500).encode(row).reference == "ANSWER"
    for nothing in (None, "", " "):
        assert halves(tokenizer, ROW | {"reasoning": nothing}) == halves(tokenizer, ROW)


@EVERY_TEMPLATE
def test_the_prompt_does_not_depend_on_the_day(family):
    tokenizer, prompts = tokenizer_of(family), set()
    for day in ((2031, 5, 6), (2032, 11, 30)):
        with on_day(*day):
            prompts.add(halves(tokenizer, ROW)[0])
    assert len(prompts) == 1


@pytest.mark.parametrize(("name", "date"), [("llama3.2", "15 Jan 2026"), ("gpt-oss", "2026-01-15")])
def test_the_date_is_the_one_that_saved_adapters_were_trained_with(name, date):
    assert date in halves(tokenizer_of(FAMILIES[name]), ROW)[0]


@pytest.mark.parametrize("name", ["qwen3", "deepseek-r1-distill"])
def test_reasoning_in_tags_within_the_output_is_reasoning(name):
    tokenizer = tokenizer_of(FAMILIES[name])
    row = ROW | {"output": "<think>\nWHY\n</think>\n\nANSWER"}
    assert halves(tokenizer, row) == halves(tokenizer, ROW | {"reasoning": "WHY"})
    assert Prompter(tokenizer, {}, 500).encode(row).reference == "ANSWER"


def test_reasoning_that_does_not_fit_gives_way_to_the_answer():
    tokenizer, row = tokenizer_of(FAMILIES["qwen3"]), ROW | {"reasoning": "WHY " * 50}
    assert halves(tokenizer, row, max_tokens=100) == halves(tokenizer, ROW)
    assert Prompter(tokenizer, {}, 100).encode(row).truncated


@pytest.mark.parametrize(
    ("keeps_it", "learnt"), [(True, "HOW\n</think>\n\nYes.<|im_end|>"), (False, "Yes.<|im_end|>")]
)
def test_an_earlier_turns_reasoning_is_learnt_if_the_template_keeps_it(keeps_it, learnt):
    tokenizer = tokenizer_of(FAMILIES["qwen3"])
    if keeps_it:
        tokenizer.chat_template = tokenizer.chat_template.replace("loop.last", "true")
    earlier = [
        {"role": "user", "content": "HOW"},
        {"role": "assistant", "content": "Yes.", "reasoning": "HOW"},
    ]
    example = Prompter(tokenizer, {}, 500).encode(ROW | {EARLIER_TURNS: json.dumps(earlier)})
    [(start, end)] = example.earlier_responses
    assert tokenizer.decode(example.tokens[start:end].tolist()) == learnt


def test_a_perfect_model_predicts_the_bare_response_and_stops(tuned):
    task = tuned.task
    task.load(tuned.weights, training=False)
    [example] = task.encode([ROW])
    with reciting(task, example, afterwards=[70] * 20) as tokens_so_far:
        assert task.respond([ROW], 20) == ["ANSWER"]
        assert tokens_so_far() == example.length
    for example in task.encode([ROW, ROW | {"reasoning": "WHY"}]):
        with reciting(task, example, afterwards=[70] * 20):
            assert task.extra_scores([example]) == {"rouge1": [1.0]}


@pytest.mark.parametrize("packed", [False, True])
def test_each_rows_loss_equals_stock_pefts(tuned, packed):
    task, stock = tuned.task, tuned.stock()
    examples, expected = task.encode(ROWS), []
    for example in examples:
        tokens = torch.from_numpy(example.tokens).long()[None]
        labels = tokens.masked_fill(torch.arange(example.length) < example.prompt_length, -100)
        expected.append(stock(input_ids=tokens, labels=labels).loss.item())
    task.load(tuned.weights, training=False)
    with torch.set_grad_enabled(not packed):
        # Qwen3.5 mixes positions outside attention, and gpt-oss has attention of its own.
        assert task.packs() == (
            packed and tuned.family.model_type not in ("qwen3_5_text", "gpt_oss")
        )
        assert task.losses(examples).tolist() == pytest.approx(expected, abs=1e-4)


def test_a_private_step_passes_its_self_test(tuned):
    check_gradients(tuned.task, tuned.weights, tuned.weights)


def test_only_the_language_models_plain_layers_are_adapted(tuned):
    assert not [n for n in tuned.weights if "vision" in n or "projector" in n or "experts" in n]
    assert sum(".o_proj." in n or ".out_proj." in n for n in tuned.weights) == 2 * 2


def test_the_merged_model_loads_with_its_stock_class_and_is_prompted_as_in_training(tuned):
    out, family = tuned.folder / "merged", tuned.family
    assert main(["export", str(tuned.folder / "adapter"), "--merged", f"--out={out}"]) == 0
    merged, loading = family.auto_class.from_pretrained(out, output_loading_info=True)
    assert not any(loading.values())
    assert type(merged) is type(family.auto_class.from_pretrained(tuned.base))
    [example] = tuned.task.encode([ROW])
    tokens = torch.from_numpy(example.tokens).long()[None]
    assert_close(merged(tokens).logits, tuned.stock()(tokens).logits, atol=1e-3, rtol=0)
    assert example.tokens[-1] in merged.generation_config.eos_token_id
    if family.vision is not None:
        assert json.loads((out / "preprocessor_config.json").read_text()) == PROCESSOR

    adapter = tuned.folder / "adapter"
    with_adapter = adapter if (adapter / "tokenizer_config.json").exists() else tuned.base
    for folder in (out, with_adapter) if family.template else (out,):
        with on_day(2031, 5, 6):
            served = AutoTokenizer.from_pretrained(folder).apply_chat_template(
                [{"role": "user", "content": "Q"}], add_generation_prompt=True
            )
        assert served["input_ids"] == example.tokens[: example.prompt_length].tolist()
