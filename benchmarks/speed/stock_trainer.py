"""A site's training in stock transformers and PEFT, for the Flower app and the FLARE job alike.

Two things differ from the Trainer's defaults. The loss weighs rows and not tokens equally, as
Fedloom's does, which costs nothing. And length grouping is made to work on few rows.
"""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from race_job import ALPHA, BATCH_SIZE, MAX_TOKENS, RANK, Job, Row, Style
from torch.nn.functional import cross_entropy, pad
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_pt_utils import get_length_grouped_indices

IGNORED = -100
_BATCHES_SORTED_TOGETHER = 50  # the Trainer's own number, from 1,600 rows on


def lora_config(dropout: float = 0.0) -> LoraConfig:
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=RANK,
        lora_alpha=ALPHA,
        lora_dropout=dropout,
        target_modules="all-linear",
    )


def load_base(name: str, dtype: str = "float32", **options: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype), **options)


def load_model(name: str, dropout: float = 0.0, **options: Any) -> Any:
    set_seed(0)
    return get_peft_model(load_base(name, **options), lora_config(dropout))


def load_tokenizer(name: str) -> Any:
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "right"
    return tokenizer


def encode(tokenizer: Any, row: Row) -> dict[str, list[int]]:
    content = row["instruction"] + (f"\n\n{row['input']}" if row.get("input") else "")
    messages = [{"role": "user", "content": content}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    response = tokenizer.encode(row["output"] + tokenizer.eos_token, add_special_tokens=False)
    return {"input_ids": prompt + response, "labels": [IGNORED] * len(prompt) + response}


def fits(example: dict[str, list[int]]) -> bool:
    return len(example["input_ids"]) <= MAX_TOKENS


def build_trainer(
    model: Any, tokenizer: Any, job: Job, style: Style, site: int, out: Path, seed: int = 0
) -> Any:
    """Each call of its `train` is one pass, and adds a line to `out`/passes.jsonl."""
    arguments = TrainingArguments(
        output_dir=str(out / f"trainer-{site}"),
        per_device_train_batch_size=BATCH_SIZE,
        max_steps=job.steps,
        learning_rate=job.learning_rate,
        lr_scheduler_type="constant",
        activation_checkpointing=style.checkpointing,
        seed=seed,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    tally = _Tally(DataCollatorForSeq2Seq(tokenizer), out / "passes.jsonl")
    return (_GroupingTrainer if style.groups_by_length else Trainer)(
        model=model,
        args=arguments,
        train_dataset=[encode(tokenizer, row) for row in job.rows(site)],
        data_collator=tally.collate,
        compute_loss_func=mean_over_rows,
        callbacks=[tally],
    )


def mean_over_rows(outputs: Any, labels: torch.Tensor, **_: Any) -> torch.Tensor:
    targets = pad(labels[:, 1:], (0, 1), value=IGNORED)  # shifting the logits would copy them
    losses = cross_entropy(outputs.logits.flatten(0, 1), targets.flatten(), reduction="none")
    return (losses.view_as(targets).sum(dim=1) / (targets != IGNORED).sum(dim=1)).mean()


class _LengthSampler(torch.utils.data.Sampler[int]):
    def __init__(self, lengths: list[int]) -> None:
        self._lengths = lengths

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[int]:
        yield from get_length_grouped_indices(self._lengths, BATCH_SIZE, _BATCHES_SORTED_TOGETHER)


class _GroupingTrainer(Trainer):  # type: ignore[misc]
    """The stock "group_by_length" sorts a quarter of the rows at a time, and under 64 rows none."""

    def _get_train_sampler(self, train_dataset: Any = None) -> _LengthSampler:
        return _LengthSampler([len(example["input_ids"]) for example in self.train_dataset])


class _Tally(TrainerCallback):
    """Notes what a pass really trained on, so that contenders can be held to the same work."""

    def __init__(self, collator: DataCollatorForSeq2Seq, path: Path) -> None:
        self._collator = collator
        self._path = path

    def collate(self, examples: list[dict[str, list[int]]]) -> Any:
        batch = self._collator(examples)
        self._tokens += int(batch["attention_mask"].sum())
        self._slots += batch["attention_mask"].numel()
        return batch

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._tokens: int = 0
        self._slots: int = 0
        self._started = time.perf_counter()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        line = {
            "steps": state.global_step,
            "tokens": self._tokens,
            "padding": self._slots - self._tokens,
            "train_seconds": time.perf_counter() - self._started,
        }
        with self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")
