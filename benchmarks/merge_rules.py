"""Compares the LoRA merging rules on validation loss, each at its own best learning rate.

    python benchmarks/merge_rules.py ROWS.jsonl --out DIR

Every run is the `multilingual` recipe under FedAvg. The learning rate climbs a ladder until both
neighbours are worse; the two best rules are then run again on further seeds. Test rows play no
part. Finished runs in DIR are reused.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean

RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
FIRST_RATE = 3e-3
# shared-a is left out: it gives no global adapter, so it cannot be the default.
RULES = ("average", "svd", "frozen-a", "fedsvd")


def measure(data: Path, out: Path, rule: str, rate: float, seed: int) -> tuple[float, float]:
    """The sites' mean validation loss after the last round, and that round's merging error."""
    folder = out / f"{rule}-{rate:g}-{seed}"
    settings = {
        "data.path": data,
        "seed": seed,
        "method.name": "fedavg",
        "method.check_every": 1000,  # only the closing check
        "eval.test_rows": 1,
        "lora.merge": rule,
        "train.learning_rate": rate,
    }
    if not (folder / "adapter").exists():
        command = [sys.executable, "-m", "fedloom_cli", "simulate", "multilingual", "--resume"]
        command += [f"--out={folder}", *(f"--set={key}={value}" for key, value in settings.items())]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    loss = fmean(record["validation_loss"] for record in records if record["stage"] == "check")
    error = [record["merge_error"] for record in records if "merge_error" in record][-1]
    print(f"{rule:<9} rate {rate:<6g} seed {seed}: loss {loss:.4f}, error {error:.4f}", flush=True)
    return loss, error


def tune(data: Path, out: Path, rule: str) -> tuple[float, float]:
    """The best learning rate on seed 0, and its loss."""
    losses: dict[int, float] = {}
    best = RATES.index(FIRST_RATE)
    while untried := {best - 1, best, best + 1}.intersection(range(len(RATES))) - losses.keys():
        for step in sorted(untried):
            losses[step] = measure(data, out, rule, RATES[step], seed=0)[0]
        best = min(losses, key=losses.__getitem__)
    return RATES[best], losses[best]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()

    tuned = {rule: tune(arguments.data, arguments.out, rule) for rule in RULES}
    for rule in sorted(tuned, key=lambda rule: tuned[rule][1])[:2]:
        rate, first = tuned[rule]
        seeds = range(1, arguments.seeds)
        more = [measure(arguments.data, arguments.out, rule, rate, seed)[0] for seed in seeds]
        print(f"{rule} at rate {rate:g}: mean loss {fmean([first, *more]):.4f}")


if __name__ == "__main__":
    main()
