"""Saves a model of a real one's shape with random weights, to measure speed and memory offline.

python benchmarks/speed/random_model.py 7b --out DIR
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from fedloom.runtime.model_shapes import SHAPE_KEYS, SHAPES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.tokenizer)
    sizes = dict(zip(SHAPE_KEYS, SHAPES[arguments.shape], strict=True))
    config = AutoConfig.for_model(
        "llama", max_position_embeddings=8192, eos_token_id=tokenizer.eos_token_id, **sizes
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(arguments.out)
    tokenizer.save_pretrained(arguments.out)
    print(f"{arguments.out}: {model.num_parameters():,} parameters")


if __name__ == "__main__":
    main()
