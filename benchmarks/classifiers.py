"""A classifier with nothing tuned, beside a tuned pooled model and the same job with privacy.

    python benchmarks/classifiers.py TRAIN TEST --out DIR [--rows N] [--set KEY=VALUE]...

The pooled model tries three learning rates on a seed of its own, and validation loss picks one.
The same command resumes.
"""

import argparse
from pathlib import Path
from statistics import fmean

import datasets
import tomli_w
from scipy import stats

import fedloom_api
from fedloom.report.table import Table

# Of the federated job's rate. A pooled model trains both of LoRA's factors, and so needs less.
FACTORS = {"lora": (0.1, 0.3, 1.0), "head": (0.3, 1.0, 3.0)}
SEEDS, TUNING_SEED, EPSILON = 3, 100, 8.0

Jobs = dict[str, list[fedloom_api.Result]]  # by method


def study(out: Path, name: str, overrides: list[str], **file: object) -> Jobs:

    path = out / f"{name}.toml"
    path.write_text(tomli_w.dumps({"recipe": "text-classification", "replicates": SEEDS, **file}))
    result = fedloom_api.run_study(path, out / name, overrides)
    if result.failed:
        raise SystemExit(result.failed[0]["error"])
    found: Jobs = {}
    for (method, _, _), job in sorted(result.jobs.items()):
        found.setdefault(method, []).append(job)
    return found


def pooled_at(rate: float, like: fedloom_api.Result) -> dict[str, object]:
    train = like.recipe.train
    fit = {"optimiser": train.optimiser, "momentum": train.momentum, "learning_rate": rate}
    chosen = {"standardise": train.standardise, "head_rounds": train.head_rounds}
    steps = {"passes": train.passes, "steps": train.steps}
    return {
        "method": {"name": "central", "patience": 1000, "rounds": like.recipe.method.rounds},
        "train": fit | chosen | steps | {"batch_size": train.batch_size},
    }


def best_check(job: fedloom_api.Result) -> float:
    checks = (record for record in job.metrics if record["stage"] in ("train", "check"))
    return min(float(one["validation_loss"]) for one in checks if "validation_loss" in one)


def accuracy(jobs: list[fedloom_api.Result]) -> str:
    values = [100 * job.summary["outcome"]["result"]["value"] for job in jobs]
    arm = stats.sem(values) * stats.t.ppf(0.975, len(values) - 1)
    return f"{fmean(values):.1f} ± {arm:.1f}"


def sample(source: Path, rows: int, out: Path) -> Path:
    """A private job takes no data.max_train_rows, so all jobs read a smaller file."""
    kind = "parquet" if source.suffix == ".parquet" else "json"
    table = datasets.load_dataset(kind, data_files=str(source), split="train")
    table.shuffle(seed=0).select(range(rows)).to_parquet(out / "train.parquet")
    return out / "train.parquet"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rows", type=int, help="a random part of TRAIN, as JSON lines or Parquet")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    (out := given.out.absolute()).mkdir(parents=True, exist_ok=True)
    train = sample(given.train, given.rows, out) if given.rows else given.train
    common = [f"data.path={train}", f"data.test_path={given.test}", *given.set]
    common += [f"simulation.feature_cache={out / 'features'}"]

    plain = study(out, "plain", common, methods=["fedavg"])["fedavg"]
    # With a public test split, the private model's score is exact and on the same rows.
    noised = [*common, f"privacy.epsilon={EPSILON}", "simulation.public_splits=test"]
    private = study(out, "private", noised, methods=["fedavg"])["fedavg"]
    chosen = plain[0].recipe
    rates = [float(f"{f * chosen.train.learning_rate:.2g}") for f in FACTORS[chosen.task.tune]]
    tries = {f"rate {rate}": pooled_at(rate, plain[0]) for rate in rates}
    tuning = [*common, f"seed={TUNING_SEED}"]
    tried = study(out, "tuning", tuning, methods=list(tries), set_for=tries, replicates=1)
    best = min(tried, key=lambda name: best_check(tried[name][0]))
    pooled = study(out, "pooled", common, methods=[best], set_for={best: tries[best]})[best]

    header = ["Federated", f"Pooled, {best}", f"Epsilon {EPSILON:g}"]
    print(f"\nTest accuracy in per cent, with the 95% interval over {SEEDS} seeds")
    print(Table(header, [list(map(accuracy, (plain, pooled, private)))], left=0).text())


if __name__ == "__main__":
    main()
