"""Scores an exported adapter by language with stock transformers and PEFT, and none of Fedloom.

    python benchmarks/stock_peft_loss.py DIR/adapter TEST.jsonl[.gz] [--rows N]

The model must have a chat template. Rows go through one at a time, with transformers' own loss.
"""

import argparse
import gzip
import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.no_grad()
def row_loss(model: Any, tokenizer: Any, row: dict[str, str]) -> float:
    content = row["instruction"] + (f"\n\n{row['input']}" if row.get("input") else "")
    messages = [{"role": "user", "content": content}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    response = tokenizer.encode(row["output"] + tokenizer.eos_token, add_special_tokens=False)
    labels = torch.tensor([[-100] * len(prompt) + response])
    return float(model(input_ids=torch.tensor([prompt + response]), labels=labels).loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("adapter")
    parser.add_argument("test_rows", type=Path)
    parser.add_argument("--rows", type=int, default=40, help="per language")
    arguments = parser.parse_args()

    content = arguments.test_rows.read_bytes()
    if arguments.test_rows.suffix == ".gz":
        content = gzip.decompress(content)
    by_language = defaultdict(list)
    for row in map(json.loads, content.splitlines()):
        by_language[row["lang"]].append(row)

    config = PeftConfig.from_pretrained(arguments.adapter)
    name, revision = str(config.base_model_name_or_path), config.revision
    tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
    base = AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, arguments.adapter).eval()

    changes = []
    for language, rows in sorted(by_language.items()):
        chosen = rows[: arguments.rows]
        with model.disable_adapter():
            before = fmean(row_loss(model, tokenizer, row) for row in chosen)
        after = fmean(row_loss(model, tokenizer, row) for row in chosen)
        changes.append(after / before - 1)
        print(f"{language}: {before:.3f} -> {after:.3f} ({changes[-1]:+.1%})", flush=True)
    print(f"mean change: {fmean(changes):+.1%}")


if __name__ == "__main__":
    main()
