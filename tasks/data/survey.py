"""Describes a data file as a task reads it, with all of its problems and not only the first."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median_low
from typing import Any

from datasets import Dataset, concatenate_datasets

from fedloom.errors import InputError
from tasks.base import Columns, Task
from tasks.data.conversations import EARLIER_TURNS, earlier_turns, is_learnt
from tasks.data.folders import is_site_folder, site_files
from tasks.data.images import image_size
from tasks.data.languages import is_registered_language
from tasks.data.reading import Remarks, read_usable_rows, row_labels, row_languages
from tasks.data.splits import contents
from tasks.labels import lookalike_labels

_SAMPLE_ROWS = 5
_PROBLEMS_KEPT = 20
_MEASURED_ROWS = 5000  # by the tokenizer, spread evenly over the file


@dataclass
class Survey:
    rows: int = 0  # the usable ones
    labels: dict[str, int] = field(default_factory=dict)
    languages: dict[str, int] = field(default_factory=dict)
    sample: list[dict[str, str]] = field(default_factory=list)
    columns: dict[str, str | None] = field(default_factory=dict)  # what each header is read as
    lengths: dict[str, dict[str, int]] = field(default_factory=dict)
    truncated: float | None = None  # a share of the rows; known only with a model
    duplicates: int = 0  # rows that repeat an earlier one
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # the first few
    problem_count: int = 0

    def add_problem(self, problem: str) -> None:
        self.problem_count += 1
        if len(self.problems) < _PROBLEMS_KEPT:
            self.problems.append(problem)


def survey(source: str, columns: Columns) -> tuple[Survey, Dataset]:
    """Raises an `InputError` only for a file that cannot be read to its end."""
    found, parts = Survey(), []
    is_folder = is_site_folder(source, columns)
    files = site_files(Path(source), columns, found.notes.append) if is_folder else {}
    for file in list(map(str, files.values())) or [source]:
        remarks, problems = Remarks(), found.problem_count
        parts.append(read_usable_rows(file, columns, remarks, found.add_problem))
        if not len(parts[-1]) and found.problem_count == problems:
            found.add_problem(f"{file} has no rows.")
        found.columns |= remarks.headers
        found.notes += [f"{file}: {note}" if is_folder else note for note in remarks.notes]
    parts = [part for part in parts if len(part)] or parts[:1]
    rows = concatenate_datasets(parts) if len(parts) > 1 else parts[0]
    if len(rows):
        _describe(found, rows, columns)
    return found, rows


def count_tokens(found: Survey, rows: Dataset, task: Task) -> None:
    stride = -(-len(rows) // _MEASURED_ROWS)
    try:
        examples = task.encode(rows.select(range(0, len(rows), stride)).to_list())
    except InputError as error:
        found.add_problem(str(error))
        return
    if examples:
        found.lengths["tokens"] = _spread([example.length for example in examples])
        found.truncated = sum(example.truncated for example in examples) / len(examples)


def _describe(found: Survey, rows: Dataset, columns: Columns) -> None:
    labels, keys = row_labels(rows, columns), contents(rows, columns)
    found.rows, found.duplicates = len(rows), len(rows) - len(set(keys))
    found.labels = dict(sorted(Counter(map(", ".join, labels)).items()))
    found.languages = dict(sorted(Counter(filter(None, row_languages(rows, columns))).items()))
    found.sample = [
        {name: _shown(value) for name, value in row.items() if value is not None}
        for row in rows.select(range(min(len(rows), _SAMPLE_ROWS))).to_list()
    ]
    for name in columns.content:
        if name in columns.images:
            widths, heights = zip(*map(image_size, rows[name][:]), strict=True)
            found.lengths |= {"width": _spread(widths), "height": _spread(heights)}
        else:
            found.lengths[name] = _spread([len(text) for text in rows[name][:]])

    found.notes += lookalike_labels(set(labels))
    if single := [repr(name[:40]) for name, count in found.labels.items() if count == 1]:
        found.notes.append(f"These labels have only one row: {', '.join(single[:_PROBLEMS_KEPT])}.")
    if labels and (disputed := len(set(zip(keys, labels, strict=True))) - len(set(keys))):
        found.notes.append(f"{disputed:,} duplicates have another label than their first copy.")
    if odd := [repr(tag[:20]) for tag in found.languages if not is_registered_language(tag)]:
        found.notes.append(f"These are no language tags: {', '.join(odd[:_PROBLEMS_KEPT])}.")
    for name in filter(columns.has_plain, ("lang", "group")):
        if 0 < (empty := rows[name][:].count("")) < len(rows):
            found.notes.append(f"{empty:,} of the rows have no {name}.")
    if EARLIER_TURNS in rows.column_names:
        _describe_conversations(found, rows)


def _describe_conversations(found: Survey, rows: Dataset) -> None:
    """Some tools write one row for each response, with all that came before it."""
    characters, learnt, wholes = [], 0, []
    groups_within: defaultdict[int, set[str]] = defaultdict(set)  # by the hash of a beginning
    for row in rows:
        turns, so_far, group = earlier_turns(row), 0, row.get("group", "")
        characters.append(sum(len(turn["content"]) for turn in turns))
        for turn in turns:
            so_far = hash((so_far, turn["content"]))
            if is_learnt(turn):
                learnt += 1
                groups_within[so_far].add(group)
        wholes.append((hash((hash((so_far, row["instruction"])), row["output"])), group))
    found.lengths[EARLIER_TURNS] = _spread(characters)
    if learnt:
        found.notes.append(f"{learnt:,} responses in earlier turns are learnt too.")
    if parted := sum(
        whole in groups_within and (not group or groups_within[whole] != {group})
        for whole, group in wholes
    ):
        found.notes.append(
            f"{parted:,} of the rows are the beginning of another row, which may be in another "
            "split. Keep only the longest row of each conversation, or give its rows one group."
        )


def _spread(values: Sequence[int]) -> dict[str, int]:
    return {"min": min(values), "median": median_low(values), "max": max(values)}


def _shown(value: Any) -> str:
    if isinstance(value, bytes):
        return "{} x {} pixels, {:,} bytes".format(*image_size(value), len(value))
    return str(value)
