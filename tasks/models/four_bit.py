"""Frozen weights in 4 bits through bitsandbytes, as in QLoRA (Dettmers et al., 2023)."""

import logging
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from fedloom.runtime.extras import require_extras

_LIBRARY = "bitsandbytes"


def require_library() -> None:
    require_extras("four_bit", "four-bit")


def import_offline() -> None:
    """Gets ahead of PEFT, which imports the library wherever it is installed.

    On a CPU with bfloat16 that import would fetch a kernel from the hub and run it.
    """
    if _LIBRARY in sys.modules or not find_spec(_LIBRARY):
        return
    logging.getLogger(f"{_LIBRARY}.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import_module(_LIBRARY)
    finally:
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels


def try_out(weights: torch.Tensor) -> None:
    """The library loads even if it has no build for this CUDA, and fails only on use."""
    require_library()
    import_offline()
    functional = import_module(f"{_LIBRARY}.functional")
    functional.dequantize_4bit(*functional.quantize_4bit(weights, quant_type="nf4"))


def loading_options(dtype: torch.dtype) -> dict[str, Any]:
    require_library()
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    return {"quantization_config": config}


def keep_trainable(model: torch.nn.Module) -> None:
    """On such a CPU, an evaluation would repack the weights for a kernel with no backward pass."""
    layer: Any
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
