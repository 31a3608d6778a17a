"""Times the reading and dealing of made-up files, and measures the memory that they take.

    python benchmarks/reading.py 100000 1000000

Linux only. Each file is read in a forked process, whose peak is compared with its start.
"""

import csv
import json
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing import get_context
from pathlib import Path

import pyarrow as pa
from openpyxl import Workbook
from pyarrow import parquet

from fedloom.recipe import Recipe
from tasks.base import Columns
from tasks.data.sources import read_rows
from tasks.data.splitting.federated import partition_data

COLUMNS = Columns.labelled("text", ["label"])


def rows(count: int) -> Iterator[dict[str, str]]:
    for number in range(count):
        yield {"text": f"Befund {number}: " + "unauffällig " * 15, "label": str(number % 50)}


def write(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(list(rows(count))), path)
    elif path.suffix == ".xlsx":
        book = Workbook(write_only=True)
        sheet = book.create_sheet()
        sheet.append(COLUMNS.required)
        for row in rows(count):
            sheet.append(list(row.values()))
        book.save(path)
    elif path.suffix == ".csv":
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, COLUMNS.required)
            writer.writeheader()
            writer.writerows(rows(count))
    elif path.suffix == ".json":
        path.write_text(json.dumps(list(rows(count))))
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows(count)))


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def measure(path: Path, count: int, deals: bool) -> None:
    task = {"kind": "text-classification", "model": "any-model"}
    tables = {"data": {"path": str(path)}, "partition": {"kind": "dirichlet", "sites": 20}}
    before, started = megabytes("VmRSS"), time.process_time()
    if deals:
        partition_data(Recipe.model_validate({"task": task, **tables}), COLUMNS)
    else:
        assert len(read_rows(str(path), COLUMNS)) == count
    seconds, memory = time.process_time() - started, megabytes("VmHWM") - before
    work = "read and dealt" if deals else "read"
    print(
        f"{count:>9,} {path.suffix:<8} {seconds:6.1f} CPU s {memory:6,.0f} MB  {work}", flush=True
    )


def main() -> None:
    def apart(*arguments: object, target: Callable[..., None]) -> None:
        process = get_context("fork").Process(target=target, args=arguments)
        process.start()
        process.join()

    for count in map(int, sys.argv[1:]):
        for ending in ("jsonl", "json", "csv", "parquet", "xlsx"):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"rows.{ending}")
                apart(path, count, target=write)
                for deals in (False, True) if ending == "jsonl" else (False,):
                    apart(path, count, deals, target=measure)


if __name__ == "__main__":
    main()
