"""One random model and some random rows, to be run by stock PEFT and then by a site's own code."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

from fedloom.runtime.model_shapes import SHAPE_KEYS, SHAPES
from tasks.causal import packing
from tasks.causal.loss import Prompted
from tasks.models.fused_lora import fuse

IGNORED = -100
_OPENING = 12  # tokens that all rows begin with, as under a chat template


def stock_model(shape: str, device: str, dtype: torch.dtype) -> Any:
    """The same weights at every call, but for their rounding to `dtype`."""
    config = AutoConfig.for_model("llama", **dict(zip(SHAPE_KEYS, SHAPES[shape], strict=True)))
    torch.manual_seed(0)
    with torch.device(device):
        base = AutoModelForCausalLM.from_config(config)
    for parameter in base.parameters():  # and not the rotary frequencies, as when it is loaded
        parameter.data = parameter.data.to(dtype)
    settings = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    model = get_peft_model(base, settings)
    generator = torch.Generator().manual_seed(0)
    for factor in trained(model).values():  # with B at zero, every gradient of A would be too
        factor.data.copy_(0.01 * torch.randn(factor.shape, generator=generator))
    return model


def as_at_a_site(model: Any) -> None:
    packing.allow(model.get_base_model())
    fuse(model)


def trained(model: Any) -> dict[str, Tensor]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def random_rows(shape: str, count: int) -> list[Prompted]:
    """Of 32 to 512 tokens and 128 in the median, of which the second half is learnt."""
    chance, rows = np.random.default_rng(0), []
    for length in chance.lognormal(np.log(128), 0.6, count).clip(32, 512).astype(int).tolist():
        tokens = chance.integers(SHAPES[shape][-1], size=length, dtype=np.int32)
        tokens[:_OPENING] = np.arange(_OPENING)
        rows.append(Prompted(tokens, length // 2, False, None, ""))
    return rows


def padded(rows: Sequence[Prompted]) -> dict[str, Tensor]:
    """A batch as transformers takes it."""
    tokens = [torch.from_numpy(row.tokens).long() for row in rows]
    labels = [own.where(row.is_label, IGNORED) for own, row in zip(tokens, rows, strict=True)]
    return {
        "input_ids": pad_sequence(tokens, batch_first=True),
        "attention_mask": pad_sequence(list(map(torch.ones_like, tokens)), batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
    }
