"""Models of FLamby's two tables: exact regressions, and a network trained in rounds.

    python benchmarks/tables.py DATA --out DIR

DATA holds heart and tcga_brca, each as NAME_train and NAME_test with FLamby's split. A score is the
mean over sites, as FLamby has it. The ridge penalty is chosen on rows held out of the first file.
With --tune, those rows are scored.
"""

from pathlib import Path
from statistics import fmean

import runs

import fedloom_api

SETS = {
    "heart": ("regression", "task.outcome=label", "accuracy"),
    "tcga_brca": ("survival", "task.outcome=time,event", "c_index"),
}
RIDGES = (0.01, 0.1, 0.3, 1.0, 3.0)
FIVE, TUNING = range(5), range(100, 108)
HELD_OUT = ("data.test_share=0.3",)
NETWORK = ("task.model=mlp", "data.validation_share=0")


def over_sites(job: fedloom_api.Result, score: str) -> float:
    return fmean(own[score] for own in job.scores().values() if own.get(score) is not None)


def best_ridge(data: Path, out: Path, name: str) -> float:
    recipe, outcome, score = SETS[name]
    usual = [*runs.rows(data, name, tuning=True), "partition.column=site", outcome, *HELD_OUT]
    jobs = {f"ridge {ridge}": [*usual, f"task.ridge={ridge}"] for ridge in RIDGES}
    found = runs.run_all(recipe, out / "ridge", jobs, TUNING).values()
    means = [fmean(job.summary["pooled"]["after"][score] for job in own) for own in found]
    print(name, score, {r: round(mean, 3) for r, mean in zip(RIDGES, means, strict=True)})
    return RIDGES[means.index(max(means))]


def lines(data: Path, out: Path, name: str, tune: bool) -> list[list[str]]:
    recipe, outcome, score = SETS[name]
    usual = [*runs.rows(data, name, tune), "partition.column=site", outcome, *HELD_OUT * tune]
    ridge = best_ridge(data, out, name) if name == "tcga_brca" else 0  # its columns are collinear
    seeds = TUNING if tune else FIVE
    exact = {f"newton, ridge {ridge}": [*usual, f"task.ridge={ridge}"]}
    found = runs.run_all(recipe, out / str(tune), exact, seeds if tune else seeds[:1])
    trained = {f"mlp, {m}": [*usual, *NETWORK, f"method.name={m}"] for m in ("fedavg", "central")}
    found |= runs.run_all(recipe, out / str(tune), trained, seeds)
    return [
        [name, way, runs.interval([over_sites(job, score) for job in own], digits=3)]
        for way, own in found.items()
    ]


def main() -> None:
    given = runs.arguments(__doc__, list(SETS))
    table = [one for n in given.only for one in lines(given.data, given.out / n, n, given.tune)]
    runs.print_table(["Rows", "Model", "Score"], table)


if __name__ == "__main__":
    main()
