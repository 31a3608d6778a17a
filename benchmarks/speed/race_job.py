"""The job that every contender of whole_job.py runs. It imports nothing slow."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

Row = dict[str, str]

MAX_TOKENS = 256
BATCH_SIZE = 8
RANK = 16
ALPHA = 32


@dataclass(frozen=True)
class Style:
    """How a user has set up the Trainer."""

    checkpointing: bool = False
    dropout: float = 0.0
    reloads_model: bool = False  # for each message
    groups_by_length: bool = False


STYLES = {
    # As in Flower's flowertune-llm example, less its 4-bit weights.
    "example": Style(checkpointing=True, dropout=0.075, reloads_model=True),
    "padded": Style(),
    "grouped": Style(groups_by_length=True),
}


@dataclass(frozen=True)
class Job:
    """FedAvg on LoRA factors. In each round, each site makes one pass over its rows."""

    model: str
    rows_folder: str
    sites: int
    steps: int  # in a pass
    rounds: int
    learning_rate: float
    threads: int  # per site

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_text()))

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    def rows_file(self, site: int) -> Path:
        return Path(self.rows_folder, f"site-{site}.jsonl")

    def rows(self, site: int) -> list[Row]:
        return [json.loads(line) for line in self.rows_file(site).read_bytes().splitlines()]
