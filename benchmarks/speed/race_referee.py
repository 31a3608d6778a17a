"""Chooses the rows, and scores every contender's adapter in one way, outside the timing."""

import gzip
import json
import random
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from peft import PeftModel
from race_job import MAX_TOKENS, Job, Row
from stock_trainer import encode, fits, load_base, load_tokenizer

from fedloom.errors import InputError


class Referee:
    def __init__(self, model: str) -> None:
        self._model = model
        self._tokenizer = load_tokenizer(model)
        if not self._tokenizer.chat_template:
            raise InputError(f"{model} has no chat template. Choose an instruction-tuned model.")

    def choose(self, path: Path, count: int, language: str | None) -> list[Row]:
        """Rows of different groups. None is too long, since contenders would cut it differently."""
        rows = _read(path)
        random.Random(0).shuffle(rows)
        chosen: dict[str, Row] = {}
        for row in rows:
            texts = {key: row.get(key) or "" for key in ("instruction", "input", "output")}
            is_wanted = language in (None, row.get("lang")) and row.get("instruction")
            if is_wanted and texts["output"] and fits(encode(self._tokenizer, texts)):
                chosen.setdefault(row.get("group") or json.dumps(texts), texts)
            if len(chosen) == count:
                return list(chosen.values())
        raise InputError(
            f"The job needs {count} rows with an instruction and an output, of at most "
            f"{MAX_TOKENS} tokens. {path} has {len(chosen)}. Ask for fewer, or give more."
        )

    def deal(self, rows: list[Row], job: Job) -> int:
        """Writes the sites' files, and returns the real tokens that the whole job trains on."""
        Path(job.rows_folder).mkdir(exist_ok=True)
        # Dealt by length, so that no contender's time is spent waiting for the fuller site.
        rows = sorted(rows, key=self._length)
        for site in range(job.sites):
            lines = (json.dumps(row) + "\n" for row in rows[site :: job.sites])
            job.rows_file(site).write_text("".join(lines))
        return job.rounds * sum(map(self._length, rows))

    @torch.no_grad()
    def loss(self, rows: list[Row], adapter: Path | None = None) -> float:
        """One unpadded row at a time, with stock PEFT and transformers' own loss."""
        model: Any = load_base(self._model)
        if adapter:
            model = PeftModel.from_pretrained(model, adapter)
        model.eval()
        examples = (encode(self._tokenizer, row) for row in rows)
        batches = ({key: torch.tensor([ids]) for key, ids in one.items()} for one in examples)
        return fmean(float(model(**batch).loss) for batch in batches)

    def _length(self, row: Row) -> int:
        return len(encode(self._tokenizer, row)["input_ids"])


def _read(path: Path) -> list[Row]:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        return [json.loads(line) for line in content.splitlines() if line.strip()]
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as JSON Lines: {error}") from error
