"""How long a round takes on real daemons when there is next to nothing to do in it.

    python benchmarks/empty_round.py

One site takes one step of a linear model a round, through a coordinator on loopback. Needs nginx.
"""

import json
import os
import subprocess
import tempfile
import time
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from statistics import median

from message_overhead import FEDLOOM, daemon, provision, wait_until_ready

from fedloom.runtime.environment import NO_OUTSIDE_CONNECTIONS
from tasks.data.built_in.cohorts import diabetes_rows

JOB = ("method.name=fedavg", "method.rounds=30", "train.steps=1", "train.batch_size=16")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(NO_OUTSIDE_CONNECTIONS, OMP_NUM_THREADS="1", FLWR_HOME=scratch)
        kit, rows = provision(folder := Path(scratch), "none"), list(diabetes_rows())
        (kit / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        offer = f"[data.default]\ntable_columns = {json.dumps(list(rows[0]))}\n"
        (kit / "site.toml").write_text(
            (kit / "site.toml").read_text().replace("[data.default]\n", offer)
        )
        submit = [*FEDLOOM, "submit", "regression", f"--kit={folder}/kits/operators/operator"]
        submit += [f"--out={folder}/out", *(f"--set={one}" for one in JOB)]
        with daemon([*FEDLOOM, "coordinator", f"{folder}/kits/coordinator"]):
            wait_until_ready(folder / "kits" / "coordinator")
            with daemon([*FEDLOOM, "site", str(kit)]):
                wait_until_ready(kit)
                started = time.monotonic()
                subprocess.run(submit, check=True, stdout=subprocess.DEVNULL)
                whole = time.monotonic() - started
        entries = map(json.loads, (kit / "state" / "audit.jsonl").read_text().splitlines())
        asked = [datetime.fromisoformat(e["time"]) for e in entries if e.get("action") == "train"]
    seconds = [(later - earlier).total_seconds() for earlier, later in pairwise(asked)]
    print(f"A round: median {median(seconds):.2f} s, at most {max(seconds):.2f} s.")
    print(f"The job of {len(asked)} rounds, from submit to result: {whole:.0f} s.")


if __name__ == "__main__":
    main()
