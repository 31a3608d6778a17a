"""Describes a data file as a task reads it, with all of its problems and not only the first."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from datasets import Dataset

from fedloom.errors import InputError
from tasks.columns import ROW_ID, Columns
from tasks.data.images import image_size, window_for
from tasks.data.languages import is_registered_language
from tasks.data.reading import label_counts, row_labels, row_languages
from tasks.data.rows.conversations import EARLIER_TURNS, beginnings, earlier_turns, is_learnt
from tasks.data.rows.label_lists import looks_joined
from tasks.data.rows.problems import ReadLog
from tasks.data.sources import SITE_COLUMN, Files, as_dataset, read_parts
from tasks.data.splitting.splits import contents

if TYPE_CHECKING:  # reading a data file needs no torch
    from tasks.base import Task

_SAMPLE_ROWS = 5
_PROBLEMS_KEPT = 20
_MEASURED_ROWS = 5000  # by the tokenizer, spread evenly over the file


@dataclass
class DataSummary:
    rows: int = 0  # the usable ones
    splits: dict[str, int] = field(default_factory=dict)  # if the names of files give any
    sites: dict[str, int] = field(default_factory=dict)  # likewise
    labels: dict[str, int] = field(default_factory=dict)
    languages: dict[str, int] = field(default_factory=dict)
    sample: list[dict[str, str]] = field(default_factory=list)
    columns: dict[str, str | None] = field(default_factory=dict)  # what each header is read as
    kinds: dict[str, str | list[str]] = field(default_factory=dict)  # a table's, or its levels
    lengths: dict[str, dict[str, int]] = field(default_factory=dict)
    truncated: float | None = None  # a share of the rows; known only with a model
    duplicates: int = 0  # rows that repeat an earlier one
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # the first few, each for all its rows
    problem_count: int = 0
    bad_rows: int = 0

    def add_problem(self, problem: str) -> None:
        self.problem_count += 1
        if len(self.problems) < _PROBLEMS_KEPT:
            self.problems.append(problem)


def summarise(files: Files, columns: Columns) -> tuple[DataSummary, Dataset]:
    """Raises an `InputError` only for a fault of a whole file."""
    log = ReadLog(goes_on=True)
    tables = read_parts(files, columns, log, labels=[], private=False)
    found = DataSummary(columns=log.headers)
    found.notes = [note.removeprefix(f"{files.path}: ") for note in log.notes]
    for part, table in tables.items():
        if not len(table) and not log.problems_of(part.name):
            found.add_problem(f"{part.name} has no rows.")
        if any(other.split != "train" for other in tables):
            found.splits[part.split] = found.splits.get(part.split, 0) + len(table)
        if part.site:
            found.sites[part.site] = found.sites.get(part.site, 0) + len(table)
    emptied = {part.name for part, table in tables.items() if not len(table)}
    for number, problem in enumerate(log.problems.values()):
        found.bad_rows += len(problem.places)
        if not files.skip_bad_rows or problem.source in emptied:
            found.add_problem(str(problem))
        elif number < _PROBLEMS_KEPT:
            found.notes.append(f"Left out: {problem}")
    whole = pa.concat_tables(tables.values())
    rows = as_dataset([whole.select([name for name in whole.column_names if name != SITE_COLUMN])])
    if len(rows):
        _describe(found, rows, columns)
    return found, rows


def count_tokens(found: DataSummary, rows: Dataset, task: "Task") -> None:
    stride = -(-len(rows) // _MEASURED_ROWS)
    try:
        examples = task.encode(rows.select(range(0, len(rows), stride)).to_list())
    except InputError as error:
        found.add_problem(str(error))
        return
    if examples:
        found.lengths["tokens"] = _spread([example.length for example in examples])
        found.truncated = sum(example.truncated for example in examples) / len(examples)


def _describe(found: DataSummary, rows: Dataset, columns: Columns) -> None:
    labels, keys = row_labels(rows, columns), contents(rows, columns)
    found.rows, found.duplicates = len(rows), len(rows) - len(set(keys))
    found.labels = {", ".join(one): n for one, n in sorted(label_counts(rows, columns).items())}
    found.languages = dict(sorted(Counter(filter(None, row_languages(rows, columns))).items()))
    found.sample = [
        {name: _shown(value) for name, value in row.items() if value is not None and name != ROW_ID}
        for row in rows.select(range(min(len(rows), _SAMPLE_ROWS))).to_list()
    ]
    for name in columns.content:
        if name in columns.images:
            widths, heights = zip(*map(image_size, rows[name][:]), strict=True)
            found.lengths |= {"width": _spread(widths), "height": _spread(heights)}
        elif name not in (*columns.numbers, ROW_ID):
            found.lengths[name] = _spread([len(text) for text in rows[name][:]])

    if single := [repr(name[:40]) for name, count in found.labels.items() if count == 1]:
        found.notes.append(f"These labels have only one row: {', '.join(single[:_PROBLEMS_KEPT])}.")
    if labels and (disputed := len(set(zip(keys, labels, strict=True))) - len(set(keys))):
        found.notes.append(f"{disputed:,} duplicates have another label than their first copy.")
    if odd := [repr(tag[:20]) for tag in found.languages if not is_registered_language(tag)]:
        found.notes.append(f"These are no language tags: {', '.join(odd[:_PROBLEMS_KEPT])}.")
    for name in filter(columns.has_plain, ("lang", "group")):
        if 0 < (empty := rows[name][:].count("")) < len(rows):
            found.notes.append(f"{empty:,} of the rows have no {name}.")
    if columns.has_one_label and (joined := [n for n in found.labels if looks_joined(n)]):
        found.notes.append(f"If {joined[0][:40]!r} is several labels, set task.multi_label = true.")
    if columns.images and (window := window_for(rows[columns.images[0]][:])):
        found.notes.append(f"Some images have 16 bits. On real sites, set task.window = {window}.")
    if EARLIER_TURNS in rows.column_names and "output" in rows.column_names:
        _describe_conversations(found, rows)


def _describe_conversations(found: DataSummary, rows: Dataset) -> None:
    turns = [earlier_turns(row) for row in rows]
    found.lengths[EARLIER_TURNS] = _spread([sum(len(t["content"]) for t in own) for own in turns])
    if learnt := sum(is_learnt(turn) for own in turns for turn in own):
        found.notes.append(f"{learnt:,} responses in earlier turns are learnt too.")
    groups = rows["group"][:]
    if parted := sum(
        first != row and (not groups[row] or groups[first] != groups[row])
        for row, first in enumerate(beginnings(rows))
    ):
        found.notes.append(
            f"{parted:,} of the rows continue another row, and do not share its group. For a "
            "private job, keep only the longest row of each conversation, or give them one group."
        )


def _spread(values: Sequence[int]) -> dict[str, int]:
    return {"min": min(values), "median": median_low(values), "max": max(values)}


def _shown(value: Any) -> str:
    if isinstance(value, bytes):
        return "{} x {} pixels, {:,} bytes".format(*image_size(value), len(value))
    return str(value)
