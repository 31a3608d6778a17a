"""The time and memory of whole jobs on a large table, from the command to the report.

    python benchmarks/table_scale.py --out DIR [--rows 250000 1000000]

The rows are made up: 50 features, of which 5 are categories, at 20 sites, in one CSV file.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import runs

SITES, NUMBERS, CATEGORIES = 20, 45, 5
FEATURES = [f"x{number}" for number in range(NUMBERS + CATEGORIES)]
JOBS = {"statistics": [], "regression": ["died"], "survival": ["days", "died"]}


def write_rows(path: Path, count: int) -> None:
    chance = np.random.default_rng(0)
    numbers = chance.normal(size=(NUMBERS, count))
    risk = chance.normal(0, 0.15, NUMBERS) @ numbers
    levels = np.array(["low", "middle", "high"])[chance.integers(3, size=(CATEGORIES, count))]
    columns = dict(zip(FEATURES, [*(50 + 10 * numbers).round(2), *levels], strict=True))
    columns["died"] = (chance.logistic(size=count) < risk).astype(int)
    columns["days"] = np.ceil(chance.exponential(1000 * np.exp(-risk)))
    columns["site"] = np.char.add("site-", chance.integers(SITES, size=count).astype(str))
    pyarrow.csv.write_csv(pa.table(columns), path)


def measure(recipe: str, path: Path, out: Path) -> str:
    settings = [f"data.path={path}", "partition.column=site", f"task.features={FEATURES}"]
    settings.append(f"task.outcome={JOBS[recipe]}")
    command = [sys.executable, "-m", "fedloom_cli", "simulate", recipe, f"--out={out}"]
    started, most = time.monotonic(), 0
    job = psutil.Popen([*command, *(f"--set={one}" for one in settings)], stdout=subprocess.DEVNULL)
    while job.poll() is None:
        try:
            most = max(most, sum(one.memory_info().rss for one in [job, *job.children(True)]))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.2)
    if job.returncode:
        raise SystemExit(f"{recipe} has failed.")
    return f"{time.monotonic() - started:.0f} s, {most / 1e9:.1f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--rows", type=int, nargs="+", default=[250_000, 1_000_000])
    given, table = parser.parse_args(), []
    given.out.mkdir(parents=True)
    for count in given.rows:
        write_rows(path := given.out / f"{count}.csv", count)
        cells = [measure(recipe, path, given.out / f"{recipe}-{count}") for recipe in JOBS]
        table.append([f"{count:,}", *cells])
    runs.print_table([f"Rows, on {os.cpu_count()} cores", *JOBS], table)


if __name__ == "__main__":
    main()
