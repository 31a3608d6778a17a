"""Runs every speed benchmark in turn, at its default size. Give it an idle machine.

    python benchmarks/speed/run_all.py ROWS.jsonl[.gz] --out DIR

Each one's figures are printed, and kept in DIR.
"""

import argparse
import subprocess
import sys
from pathlib import Path

_HERE = Path(__file__).resolve().parent


def benchmarks(rows: Path, out: Path) -> list[list[str | Path]]:
    return [
        [_HERE / "site_step.py", rows],
        [_HERE / "whole_job.py", rows, "--out", out / "whole_job"],
        [_HERE.parent / "merge_speed.py"],
        [_HERE.parent / "scale.py"],
        [_HERE / "gpu.py", rows],
    ]


def passes(command: list[str | Path], figures: Path) -> bool:
    with subprocess.Popen([sys.executable, "-u", *command], stdout=subprocess.PIPE) as process:
        lines = []
        for line in process.stdout or ():
            print(line.decode(), end="", flush=True)
            lines.append(line)
    if process.returncode == 0:
        figures.write_bytes(b"".join(lines))
    return process.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", type=Path, help="JSON Lines with instruction, input and output")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    failed = []
    for command in benchmarks(arguments.rows.resolve(), arguments.out):
        name = Path(command[0]).stem
        print(f"\n## {name}", flush=True)
        if not passes(command, arguments.out / f"{name}.txt"):
            failed.append(name)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
