"""Shows that the working tree gives the results of an earlier commit, bit for bit.

    python tests/same_results COMMIT [PATTERN ...]

Each side runs the cases of cases.py on its own code and its own tests/support. Results depend on
the machine, so none are committed: those of COMMIT are recorded here once, and kept in --records.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path

from cases import CASES, file_of
from compare import compare

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
LIBRARIES = ("torch", "transformers", "peft", "numpy", "scipy", "scikit-learn", "dp-accounting")


def main():
    parser = argparse.ArgumentParser("python tests/same_results", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("patterns", nargs="*", help="parts of the cases' names; * is any text")
    parser.add_argument("--list", action="store_true", help="only name the cases")
    parser.add_argument("--values", type=int, default=1, help="differences to show for each case")
    parser.add_argument("--records", type=Path, default=ROOT / "build" / "same-results")
    asked = parser.parse_args()
    patterns = [f"*{pattern}*" for pattern in asked.patterns or [""]]
    names = [name for name in CASES if any(fnmatch(name, pattern) for pattern in patterns)]
    if not names:
        parser.error("no case has such a name; --list shows them")
    if asked.list:
        print(*names, sep="\n")
        return 0
    found = git("rev-parse", "--quiet", "--verify", f"{asked.commit}^{{commit}}")
    if found.returncode:
        parser.error(f"there is no commit {asked.commit}")
    commit, inputs = found.stdout.decode().strip(), asked.records.resolve() / "inputs"
    before = inputs.parent / recorder_digest() / commit

    with tempfile.TemporaryDirectory(prefix="same-results-") as scratch:
        now, checkout = Path(scratch, "records"), Path(scratch, "checkout")
        if missing := [name for name in names if not (before / file_of(name)).exists()]:
            checkout.mkdir()
            archive = git("archive", commit).stdout
            subprocess.run(["tar", "-xC", checkout], input=archive, check=True)
            record(checkout, inputs, before, missing)
        record(ROOT, inputs, now, names)
        same, lines = compare(read(before, names), read(now, names), asked.values)
    print(*lines, sep="\n")
    return 0 if same else 1


def git(*arguments):
    return subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True)


def recorder_digest():
    """Records are made again when the recorder or the libraries change."""
    sources = [(HERE / name).read_text() for name in ("record.py", "folders.py")]
    return hashlib.sha256(repr([*sources, *map(version, LIBRARIES)]).encode()).hexdigest()[:12]


def record(checkout, inputs, out, names):
    environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    environment["PYTHONHASHSEED"] = "0"  # PEFT writes its target modules in the order of a set
    command = [sys.executable, HERE / "record.py", inputs, out, *names]
    if subprocess.run(command, cwd=checkout, env=environment).returncode:
        sys.exit(f"The code in {checkout} could not be run.")


def read(folder, names):
    """A case that failed has no record."""
    paths = {name: folder / file_of(name) for name in names}
    return {name: json.loads(p.read_text()) if p.exists() else None for name, p in paths.items()}


sys.exit(main())
