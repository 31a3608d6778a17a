"""A device, bfloat16 and 4 bits, each against float32 on the CPU or against stock PEFT."""

import sys
from importlib.util import find_spec

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from client_app.gate.errors import SiteError
from client_app.local.cache import CACHE
from client_app.privacy.dp_sgd import DpSgd
from client_app.privacy.gradient_check import check_gradients
from client_app.training.loop import measure_losses
from fedloom.errors import InputError
from fedloom.runtime.extras import EXTRAS
from fedloom.tensors.levels import stacked
from fedloom.tensors.lora import at_rank
from tasks.base import Placement
from tasks.models import four_bit
from tasks.registry import build_task
from tests.support import reference, tiny
from tests.support.hardware import ROWS, SGD, distance, plain_steps, private_steps, update
from tests.support.in_process import run_job
from tests.support.privacy import PRIVATE, moved_weights

needs_extra = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs the four-bit extra")


@pytest.mark.parametrize("steps", [plain_steps, private_steps])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])
def test_training_follows_that_in_float32_on_the_cpu(recipe, device, steps, precision, tolerance):
    settings = recipe(*SGD, "train.learning_rate=0.01")
    task = build_task(settings, Placement(device, precision=precision))
    found = update(task, settings, steps)
    assert distance(found, update(build_task(settings), settings, steps)) < tolerance
    frozen = {p.dtype for name, p in task.network.named_parameters() if "lora_" not in name}
    assert frozen == {getattr(torch, precision)}


def test_adapters_of_any_rank_or_level_stay_in_float32(recipe, device):
    task = build_task(recipe(), Placement(device, precision="bfloat16"))
    weights = moved_weights(task)
    loaded = task.load(stacked([weights], at_rank(weights, 2)), training=True)
    assert {p.dtype for n, p in task.network.named_parameters() if "lora_" in n} == {torch.float32}
    assert all(torch.equal(loaded[n].cpu(), w) for n, w in at_rank(weights, 2).items())


def test_in_bfloat16_the_self_test_still_tells_sound_from_unsound(recipe, device):
    task = build_task(recipe(), Placement(device, precision="bfloat16"))
    start = task.initial_weights(0)
    check_gradients(task, start, start)
    mlp = next(m for name, m in task.network.named_modules() if name.endswith("mlp"))
    mlp.register_forward_hook(lambda _, __, out: out + out.mean(dim=0))
    with pytest.raises(SiteError, match="one-by-one loop"):
        check_gradients(task, start, start)


def test_a_private_job_in_bfloat16_gives_each_unit_its_own_pass(
    recipe, device, tmp_path, monkeypatch
):
    shared, gradients = [], DpSgd.gradients

    def note(self, *arguments):
        shared.append(self.share_passes)
        return gradients(self, *arguments)

    monkeypatch.setattr(DpSgd, "gradients", note)
    result = run_job(recipe(*PRIVATE, "simulation.precision=bfloat16"), tmp_path)
    assert set(shared) == {False}
    assert (CACHE._task.placement.device, CACHE._task.is_coarse()) == (device, True)
    assert {weights.dtype for weights in result.adapter().values()} == {torch.float32}


@needs_extra
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_4_bit_losses_equal_stock_qlora(recipe, device, tmp_path, architecture):
    model = tiny.save_model(tmp_path / "model", architecture)
    task = build_task(recipe(f"task.model={model}"), Placement(device, four_bit=True))
    weights = moved_weights(task)
    task.export(weights, tmp_path)
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    base = AutoModelForCausalLM.from_pretrained(
        model, quantization_config=config, dtype=torch.float32, device_map={"": device}
    )
    four_bit.keep_trainable(base)
    stock, tokenizer = (
        PeftModel.from_pretrained(base, tmp_path),
        AutoTokenizer.from_pretrained(model),
    )
    with torch.device(device):
        expected = [reference.loss(stock, tokenizer, row).item() for row in ROWS]
    assert measure_losses(task, weights, task.encode(ROWS), 320) == pytest.approx(expected, 1e-3)
    assert any(p.dtype == torch.uint8 for p in task.network.parameters())


@needs_extra
@pytest.mark.parametrize("steps", [plain_steps, private_steps])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])
def test_4_bit_training_equals_training_on_the_restored_weights(
    recipe, device, steps, precision, tolerance
):
    settings = recipe(*SGD, "train.learning_rate=0.01")
    placement = Placement(device, precision=precision, four_bit=True, gradient_checkpointing=True)
    task, plain = build_task(settings, placement), build_task(settings)
    from bitsandbytes.functional import dequantize_4bit

    for name, packed in task.network.named_parameters():
        if packed.dtype == torch.uint8:
            restored = dequantize_4bit(packed.data, packed.quant_state)
            plain.network.get_parameter(name).data.copy_(restored)
    start = task.initial_weights(0)
    check_gradients(task, start, start)  # also an evaluation before the training
    assert distance(update(task, settings, steps), update(plain, settings, steps)) < tolerance


@needs_extra
def test_a_4_bit_job_learns(recipe, device, tmp_path):
    result = run_job(recipe("simulation.four_bit=true", "method.name=fedavg"), tmp_path)
    assert all(s["after"]["loss"] < s["before"]["loss"] for s in result.summary["sites"].values())
    assert any(p.dtype == torch.uint8 for p in CACHE._task.network.parameters())


def test_a_missing_extra_is_named_before_the_job_starts(recipe, tmp_path, monkeypatch):
    monkeypatch.setitem(EXTRAS, "four-bit", ("no_such_library",))
    with pytest.raises(InputError, match=r"pip install .*four-bit"):
        run_job(recipe("simulation.four_bit=true"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_library_cannot_reach_for_the_hub_while_it_is_imported(tmp_path, monkeypatch):
    (tmp_path / "eager_library.py").write_text(
        "try:\n    from kernels import get_kernel\nexcept ImportError:\n    get_kernel = None\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(four_bit, "_LIBRARY", "eager_library")
    before = sys.modules.get("kernels")
    four_bit.import_offline()
    assert sys.modules.pop("eager_library").get_kernel is None
    assert sys.modules.get("kernels") is before
