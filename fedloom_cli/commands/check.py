"""The command that looks at a data file."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from click import argument, command, option

from fedloom.errors import InputError
from fedloom.report.wording import counted
from fedloom_cli.options import (
    POSITIVE,
    columns_option,
    encoding_option,
    json_option,
    say,
    say_json,
)

if TYPE_CHECKING:
    from tasks.data.summary import DataSummary

_NAMES_SHOWN = 20
_CHARACTERS_SHOWN = 70


@command()
@argument("file", help="anything that data.path can be")
@option("--task", "kind", default="instruction", metavar="KIND", help="as task.kind")
@json_option
@columns_option
@encoding_option
@option("--skip-bad-rows", is_flag=True, help="as data.skip_bad_rows")
@option("--label-columns", metavar="A,B", help="as task.label_columns")
@option("--multi-label", is_flag=True, default=None, help="as task.multi_label")
@option("--model", metavar="MODEL", help="count tokens and truncated rows with its tokenizer")
@option("--max-tokens", type=POSITIVE, metavar="N", help="as task.max_tokens")
def check(
    file: str,
    as_json: bool,
    columns: dict[str, str],
    encoding: str | None,
    skip_bad_rows: bool,
    **task: object,
) -> None:
    """Show how a data file is read, and its problems."""
    from fedloom_api.checks.data_file import check_data

    data = {"path": file, "columns": columns, "encoding": encoding, "skip_bad_rows": skip_bad_rows}
    found, has_text = check_data(data, task)
    if as_json:
        say_json(asdict(found))
    else:
        say(*(f"{heading:<15}{text}" for heading, text in _lines(found, has_text)))
    if found.problem_count:
        raise InputError(_problems(found))


def _problems(found: "DataSummary") -> str:
    from tasks.data.rows.problems import SKIP_THEM

    lines = list(found.problems)
    if more := found.problem_count - len(lines):
        lines.append(f"And {counted(more, 'other problem')}.")
    if found.rows and found.bad_rows:
        lines.append(f"{SKIP_THEM} To try that here, add --skip-bad-rows.")
    return "\n".join(lines)


def _lines(found: "DataSummary", has_text: bool) -> Iterator[tuple[str, str]]:
    yield "rows", f"{found.rows:,}" + (f" usable, {found.bad_rows:,} not" if found.bad_rows else "")
    read = [h if h == name else f"{h!r} as {name}" for h, name in found.columns.items() if name]
    yield "columns", _listed(read) or "none that the task reads"
    if unread := [repr(header) for header, name in found.columns.items() if not name]:
        yield "not read", _listed(unread)
    for heading in ("splits", "sites", "labels", "languages"):
        if counts := getattr(found, heading):
            by_size = [f"{name} ({count:,})" for name, count in Counter(counts).most_common()]
            yield heading, f"{len(counts):,}: {_listed(by_size)}"
    for name, kind in found.kinds.items():
        yield "kind", f"{name}: {kind if isinstance(kind, str) else _listed(kind)}"
    for name, spread in found.lengths.items():
        unit = "" if name == "tokens" else " characters" if has_text else " pixels"
        yield name, f"{spread['min']:,} to {spread['max']:,}{unit}, median {spread['median']:,}"
    if found.rows:
        if has_text:
            share = found.truncated
            yield "truncated", "add --model to count" if share is None else f"{share:.1%}"
        if not found.kinds:  # two patients may well have the same values
            yield "duplicates", f"{found.duplicates:,}"
    for row in found.sample:
        yield "sample", ", ".join(f"{k}={_shortened(v)!r}" for k, v in row.items() if v)
    yield from (("note", note) for note in found.notes)


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return "; ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _shortened(text: str) -> str:
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}…"
