"""DPO, against TRL."""

import json
import math

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import fedloom_api
from client_app.privacy.gradient_check import check_gradients
from fedloom.errors import InputError
from fedloom.tensors.lora import is_a
from tasks.data.sources import read_rows
from tasks.preference.task import PreferenceTask
from tasks.registry import build_task
from tests.support import labelled, tiny
from tests.support.in_process import run_job
from tests.support.privacy import moved_weights

ROWS = labelled.pairs(2)


def turn(role, text):
    return {"role": role, "content": text}


@pytest.mark.parametrize("training", [True, False])
def test_the_loss_and_its_gradient_equal_trls(recipes, tmp_path, training):
    from trl import DPOConfig, DPOTrainer

    template = tiny.CHAT_TEMPLATE.replace("<end>\n", "<end>")  # TRL would learn the line break too
    model = tiny.save_model(tmp_path / "model", chat_template=template)
    task = build_task(recipes("preference", f"task={{model='{model}', beta=0.3}}"))
    weights = moved_weights(task)
    own = task.load(weights, training)
    loss = task.losses(task.encode(ROWS)).mean()
    loss.backward()

    task.export(weights, tmp_path)
    base = AutoModelForCausalLM.from_pretrained(model)
    stock = PeftModel.from_pretrained(base, tmp_path, is_trainable=True)
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{name: [turn(role, row[name])] for name, role in roles.items()} for row in ROWS]
    settings = DPOConfig(
        str(tmp_path / "trl"), beta=0.3, use_cpu=True, bf16=False, report_to="none"
    )
    trainer = DPOTrainer(
        stock,
        AutoModelForCausalLM.from_pretrained(model),
        settings,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(model),
    )
    expected = trainer.compute_loss(stock, trainer.data_collator(list(trainer.train_dataset)))
    expected.backward()
    assert abs(expected.item() - 0.693) > 0.01
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    for name, parameter in own.items():
        theirs = stock.get_parameter(name.replace(".weight", ".default.weight")).grad
        torch.testing.assert_close(parameter.grad, theirs, atol=1e-4, rtol=1e-3)


def test_finding_the_reference_leaves_a_frozen_factor_frozen(recipes):
    task = build_task(recipes("preference"))
    own = task.load(moved_weights(task), training=True)
    for name, parameter in own.items():
        parameter.requires_grad_(not is_a(name))
    task.losses(task.encode(ROWS)).sum().backward()
    assert {name for name, p in own.items() if p.grad is None} == set(filter(is_a, own))
    check_gradients(task, own, own)


def test_both_responses_answer_the_same_cut_prompt(recipes):
    task = build_task(recipes("preference", "task.max_tokens=40"))
    [pair] = task.encode([{"prompt": "p" * 30 + "q" * 30, "chosen": "yes", "rejected": "no" * 30}])
    chosen, rejected = (one.tokens[: one.prompt_length] for one in (pair.chosen, pair.rejected))
    assert chosen.tolist() == rejected.tolist()
    assert (pair.truncated, pair.rejected.length, int(pair.chosen.is_label.sum())) == (True, 40, 4)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [turn("system", "s"), turn("user", "q")], "chosen": "a", "rejected": "b"},
        {
            "prompt": "q",
            "chosen": [turn("system", "s"), turn("user", "q"), turn("assistant", "a")],
            "rejected": [turn("system", "s"), turn("user", "q"), turn("assistant", "b")],
        },
        {
            "chosen": json.dumps([turn("system", "s"), turn("user", "q"), turn("assistant", "a")]),
            "rejected": json.dumps(
                [turn("system", "s"), turn("user", "q"), turn("assistant", "b")]
            ),
        },
    ],
)
def test_conversations_are_read_as_pairs(tmp_path, row):
    [found] = read_rows(str(tiny.save_rows(tmp_path / "r.jsonl", [row])), PreferenceTask.columns)
    assert [found[name] for name in ("prompt", "chosen", "rejected")] == ["q", "a", "b"]
    assert json.loads(found["earlier_turns"]) == [turn("system", "s")]


def test_a_pair_of_equal_responses_is_refused(tmp_path):
    path = tiny.save_rows(tmp_path / "r.jsonl", [{"prompt": "q", "chosen": "a", "rejected": "a "}])
    with pytest.raises(InputError, match="are the same"):
        read_rows(str(path), PreferenceTask.columns)


def test_a_job_starts_at_a_tie_and_its_adapter_answers_alike_in_stock_peft(
    recipes, model, tmp_path
):
    pooled = run_job(recipes("preference"), tmp_path).summary["pooled"]
    assert pooled["before"] == pytest.approx({"reward_accuracy": 0.5, "loss": 0.6931}, abs=1e-3)
    assert pooled["after"]["reward_accuracy"] > 0.9
    tokenizer = AutoTokenizer.from_pretrained(model)
    stock = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(model), tmp_path / "adapter"
    )
    asked = tokenizer.apply_chat_template(
        [turn("user", "en?3")], add_generation_prompt=True, return_tensors="pt"
    )
    written = stock.generate(**asked, max_new_tokens=6)[0, asked["input_ids"].shape[1] :]
    [line] = fedloom_api.load_predictor(tmp_path).predict(["en?3"], max_new_tokens=6)
    assert line["prediction"] == tokenizer.decode(written, skip_special_tokens=True).strip()


def test_rounding_breaks_no_tie_at_the_start(recipes, tmp_path):
    job = run_job(
        recipes("preference", "simulation.precision=bfloat16", "method.rounds=1"), tmp_path
    )
    assert job.summary["pooled"]["before"] == pytest.approx(
        {"reward_accuracy": 0.5, "loss": math.log(2)}
    )


def test_a_prompt_keeps_its_input_and_its_history(recipes, tmp_path):
    row = {
        "instruction": "q",
        "input": "note",
        "history": [["h", "i"]],
        "chosen": "a",
        "rejected": "b",
    }
    rows = read_rows(str(tiny.save_rows(tmp_path / "r.jsonl", [row])), PreferenceTask.columns)
    task = build_task(recipes("preference"))
    [pair] = task.encode(rows.to_list())
    whole = "<turn>u:h<end>\n<turn>a:i<end>\n<turn>u:q\n\nnote<end>\n<turn>a:b<end>"
    assert task.pretrained.tokenizer.decode(pair.rejected.tokens) == whole
    assert pair.rejected.is_label.sum() == 2
