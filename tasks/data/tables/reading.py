"""From a table's cells to its typed columns: NaN for a missing number, "" for a missing name."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedloom.errors import InputError
from fedloom.recipe.seeds import derive_seed
from fedloom.recipe.table import Kind
from tasks.columns import ROW_ID
from tasks.data.labels import name_key
from tasks.data.rows.problems import ReadLog
from tasks.data.rows.schema import Records, Schema, column_key
from tasks.data.tables import values
from tasks.data.tables.cells import Cells, own_column, record_cells

_MAP_IT = "Correct the cell, or say what it stands for in data.values (at a site: in site.toml)"
_NEEDED = {
    "number": "a number. {}. If the column holds codes, name it in task.categories",
    "amount": "a number that is not negative. {}",
    "date": "a date with the year's four digits, such as 2020-03-31. {}",
    "event": "1 or yes for an event, and 0 or no for none. {}",
}
_ODD = np.uint64(0x9E3779B97F4A7C15)


def typed_table(cells: Cells, source: str, schema: Schema, log: ReadLog) -> pa.Table:
    """Without the rows that cannot be used, of which `log` hears."""
    columns, headers = schema.columns, cells.table.column_names
    if len(cells.table) and (schema.lacking(headers) or schema.unfound(headers)):
        raise InputError(f"{source}: {schema.missing(headers)}")
    read_as = {one: name for name, own in schema.sources(headers).items() for one in own}
    log.headers |= {header: read_as.get(header) for header in headers}
    names = {column_key(name): own for name, own in schema.notation.values.items()}
    texts = {
        name: values.renamed(
            own_column(cells, name, schema, source), names.get(column_key(name), {})
        )
        for name in columns.names
    }
    typed, faults = {}, dict[int, str]()
    for name, found in _read(texts, schema, lambda row: f"{source}, {cells.place(row)}"):
        typed[name], problems = found
        faults = problems | faults
    if not schema.notation.is_private and _ends_in_totals(typed.values()):
        faults[len(cells.table) - 1] = "this row holds the totals of the others. Remove it."
    for row in sorted(faults):
        log.refuse(source, cells.place(row), faults[row])
    table = pa.table({name: typed[name] for name in columns.names})
    return table.take(np.setdiff1d(np.arange(len(table)), list(faults))) if faults else table


def with_row_ids(table: pa.Table, split: str) -> pa.Table:
    """Two patients may have the same values, so such rows are numbered, and are no copies.

    Taking a row away takes one id away and changes no other, as privacy needs.
    """
    ids = np.full(len(table), derive_seed(split), np.uint64)
    for name in sorted(table.column_names, key=column_key):
        ids = _mixed(ids, _bits(table[name].combine_chunks()))
    order = np.argsort(ids, kind="stable")
    earlier = np.empty(len(ids), np.uint64)
    earlier[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    return table.append_column(ROW_ID, pa.array(_mixed(ids, earlier).view(np.int64)))


def input_rows(records: Records, source: str, schema: Schema) -> list[dict[str, Any] | None]:
    """To predict from. None for one that lacks what the model needs."""
    cells = record_cells(records, source, schema, ReadLog(advice=""))
    rows, lacks = typed_table(cells, source, schema, ReadLog(advice="")).to_pylist(), any
    if schema.columns.allows_gaps:
        lacks = all
    return [None if lacks(one == "" or one != one for one in row.values()) else row for row in rows]


def _read(
    texts: Mapping[str, pa.Array], schema: Schema, place: Callable[[int], str]
) -> Iterator[tuple[str, tuple[pa.Array, dict[int, str]]]]:
    """Each column, with the fault of each bad row."""
    stated, notation = schema.columns.kinds, schema.notation
    kinds: dict[str, Kind] = {
        name: values.likely_kind(texts[name]) if kind == "any" else kind
        for name, kind in stated.items()
    }
    numeric = [name for name, kind in kinds.items() if kind in ("number", "amount")]
    has_commas = notation.decimal == "," or any(values.has_comma(texts[n]) for n in numeric)
    read = {
        name: values.readings(texts[name], kind, has_commas)
        for name, kind in kinds.items()
        if kind != "category"
    }
    in_file = set[int]().union(*(read[name].evidence for name in numeric if has_commas))
    for name, text in texts.items():
        if name not in read:
            names = values.as_names(text)
            is_needed = name in schema.columns.required and name not in kinds
            blank = np.flatnonzero(np.asarray(pc.equal(names, "")) & is_needed)
            fault = f"{name!r} is empty. Fill it in, or remove the row."
            yield name, (names.cast(pa.large_string()), dict.fromkeys(map(int, blank), fault))
            continue
        own, kind = read[name], kinds[name]
        way = _way(own, kind, text, in_file, schema)
        if way is None and stated[name] != "any":
            row = int(own.is_doubtful.argmax())
            raise InputError(f"{place(row)}: {_doubt(name, kind, text[row].as_py())}")
        numbers = own.values(way or 0)
        is_bad = own.is_bad | ((numbers < 0) & (kind == "amount"))
        numbers[is_bad] = np.nan
        # At a private site an error would tell of the row, so its cell counts as missing.
        rows = np.flatnonzero(is_bad & (not notation.is_private and stated[name] != "any"))
        needed = _NEEDED[kind].format(_MAP_IT)
        faults = {int(n): f"{name!r} is {str(text[n])[:40]!r}, and must be {needed}." for n in rows}
        yield name, (pa.array(numbers), faults)


def _ends_in_totals(columns: Iterable[pa.Array]) -> bool:
    """Told by two columns of numbers, each with several that are not zero."""
    numbers = (one.to_numpy() for one in columns if pa.types.is_floating(one.type))
    filled = (one for one in numbers if len(one) and one[-1] and (one[:-1] > 0).sum() > 3)
    return sum(np.isclose(np.nansum(one[:-1]), one[-1], 1e-6, 0) for one in filled) > 1


def _way(
    own: values.Readings, kind: Kind, text: pa.Array, in_file: set[int], schema: Schema
) -> int | None:
    """How cells such as 1,234 and 03/04/2020 are meant. None if nothing tells."""
    notation = schema.notation
    if not own.is_doubtful.any():
        return 0
    evidence = own.evidence or (set() if kind == "date" else in_file)
    if kind != "date" and notation.decimal:
        stated = ".,".index(notation.decimal)
        return None if evidence == {1 - stated} and not notation.is_private else stated
    if len(evidence) == 1 and not notation.is_private:  # where no row has a say in another
        return min(evidence)
    return None if kind == "date" or values.has_comma(text.filter(own.is_doubtful)) else 0


def _doubt(name: str, kind: Kind, cell: str) -> str:
    if kind == "date":
        return (
            f"in {name!r}, {cell[:40]!r} could have the day or the month first. Save the dates as "
            "2020-03-31."
        )
    return (
        f"in {name!r}, {cell[:40]!r} could have decimals or thousands. Set data.decimal to the "
        'decimal mark that the other cells have, "," or "." (at a site: in site.toml).'
    )


def _bits(column: pa.Array) -> NDArray[np.uint64]:
    if pa.types.is_floating(column.type):
        found: NDArray[np.uint64] = np.nan_to_num(column.to_numpy(), nan=np.inf).view(np.uint64)
        return found
    coded = column.dictionary_encode()
    keys = [derive_seed(name_key(name)) for name in coded.dictionary.to_pylist()]
    return np.asarray(np.array(keys, np.uint64).take(coded.indices.to_numpy()))


def _mixed(ids: NDArray[np.uint64], bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Two rounds of multiplying and folding, so that every bit reaches every other."""
    ids = ids ^ bits
    for _ in range(2):
        ids = (ids ^ (ids >> np.uint64(32))) * _ODD
    return ids
