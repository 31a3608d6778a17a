"""Saves a model of a real one's shape with random weights, to measure speed and memory offline.

python benchmarks/speed/random_model.py 7b --out DIR
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
# SmolLM2's smallest, and the two Salamandra models. The LDES paper tunes the 2B one.
SHAPES = {
    "135m": (576, 1536, 30, 9, 3, 49_152),
    "2b": (2048, 5440, 24, 16, 16, 256_000),
    "7b": (4096, 11_008, 32, 32, 8, 256_000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.tokenizer)
    sizes = dict(zip(_KEYS, SHAPES[arguments.shape], strict=True))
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
