"""fedloom check FILE --task KIND"""

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from fedloom.errors import InputError
from fedloom.recipe import SiteRecipe
from fedloom.recipe.data import DataSettings
from fedloom.recipe.loading import anchored
from fedloom.recipe.toml_file import validated
from fedloom.report.wording import counted, printable
from tasks.data.reading import row_labels, with_mapping
from tasks.data.rows.problems import SKIP_THEM
from tasks.data.summary import DataSummary, count_tokens, summarise
from tasks.registry import build_task, columns_of

_NAMES_SHOWN = 20
_CHARACTERS_SHOWN = 70


def run(arguments: Namespace) -> None:
    recipe = _recipe(arguments)
    columns = with_mapping(columns_of(recipe), dict(arguments.column), "--column")
    found, rows = summarise(_files(arguments), columns)
    if arguments.model and found.rows and not columns.images:
        labels = sorted(set(row_labels(rows, columns)))
        count_tokens(found, rows, build_task(recipe.with_labels(labels)))
    if arguments.json:
        print(json.dumps(asdict(found), indent=2))
    else:
        for heading, text in _lines(found, has_text=not columns.images):
            print(printable(f"{heading:<15}{text}"))
    if found.problem_count:
        raise InputError(_problems(found))


def _files(arguments: Namespace) -> DataSettings:
    given = {
        "path": anchored(("data", "path"), arguments.file, Path.cwd()),
        "columns": dict(arguments.column),
        "encoding": arguments.encoding,
        "skip_bad_rows": arguments.skip_bad_rows,
    }
    return validated(DataSettings, given, "An option")


def _problems(found: DataSummary) -> str:
    lines = list(found.problems)
    if more := found.problem_count - len(lines):
        lines.append(f"And {counted(more, 'other problem')}.")
    if found.rows and found.bad_rows:
        lines.append(f"{SKIP_THEM} To try that here, add --skip-bad-rows.")
    return "\n".join(lines)


def _recipe(arguments: Namespace) -> SiteRecipe:
    given = {
        "kind": arguments.task,
        "model": arguments.model or "any-model",  # the columns do not depend on it
        "max_tokens": arguments.max_tokens,
        "label_columns": arguments.label_columns,
    }
    task = {
        key: anchored(("task", key), value, Path.cwd()) for key, value in given.items() if value
    }
    return validated(SiteRecipe, {"task": task}, "The task")


def _lines(found: DataSummary, has_text: bool) -> Iterator[tuple[str, str]]:
    yield "rows", f"{found.rows:,}" + (f" usable, {found.bad_rows:,} not" if found.bad_rows else "")
    read = [h if h == name else f"{h!r} as {name}" for h, name in found.columns.items() if name]
    yield "columns", _listed(read) or "none that the task reads"
    if unread := [repr(header) for header, name in found.columns.items() if not name]:
        yield "not read", _listed(unread)
    for heading in ("splits", "sites", "labels", "languages"):
        if counts := getattr(found, heading):
            by_size = [f"{name} ({count:,})" for name, count in Counter(counts).most_common()]
            yield heading, f"{len(counts):,}: {_listed(by_size)}"
    for name, spread in found.lengths.items():
        unit = "" if name == "tokens" else " characters" if has_text else " pixels"
        yield name, f"{spread['min']:,} to {spread['max']:,}{unit}, median {spread['median']:,}"
    if found.rows:
        if has_text:
            share = found.truncated
            yield "truncated", "add --model to count" if share is None else f"{share:.1%}"
        yield "duplicates", f"{found.duplicates:,}"
    for row in found.sample:
        yield "sample", ", ".join(f"{k}={_shortened(v)!r}" for k, v in row.items() if v)
    yield from (("note", note) for note in found.notes)


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return "; ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _shortened(text: str) -> str:
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}…"
