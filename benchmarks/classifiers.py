"""A classifier with nothing tuned, beside a tuned pooled model and the same job with privacy.

    python benchmarks/classifiers.py DATA --out DIR

DATA holds notes, clinc150, eurosat and office_caltech10, each as NAME_train and
NAME_test. The pooled model tries three learning rates on a seed of its own, and validation loss
picks one.
"""

from pathlib import Path
from typing import Any

import runs

import fedloom_api

IMAGES = ["task={kind='image-classification', model='microsoft/resnet-18'}"]
SETTINGS = {
    "notes": ["data.columns={text='Note text', label='Category', group='Patient ID'}"],
    "clinc150": ["data.columns={label='domain'}"],
    "eurosat": IMAGES,
    "office_caltech10": IMAGES,
}
SAMPLED = {"clinc150": 3000}  # training rows
# Of the federated job's rate. A pooled model trains both of LoRA's factors, and so needs less.
FACTORS = {"lora": (0.1, 0.3, 1.0), "head": (0.3, 1.0, 3.0)}
# With a public test split, the private model's score is exact and on the same rows.
PRIVATE = ["privacy.epsilon=8", "simulation.public_splits=test"]
RECIPE = "text-classification"


def pooled_at(rate: float, like: fedloom_api.Result) -> list[str]:
    kept = ("optimiser", "momentum", "standardise", "head_rounds", "passes", "steps", "batch_size")
    train: dict[str, Any] = like.recipe.train.model_dump(include=set(kept), exclude_none=True)
    return [
        f"method={{name='central', patience=1000, rounds={like.recipe.method.rounds}}}",
        f"train.learning_rate={rate}",
        *(f"train.{key}={str(value).lower()}" for key, value in train.items()),
    ]


def best_check(job: fedloom_api.Result) -> float:
    checks = (record for record in job.metrics if record["stage"] in ("train", "check"))
    return min(float(one["validation_loss"]) for one in checks if "validation_loss" in one)


def accuracy(jobs: list[fedloom_api.Result]) -> str:
    return runs.interval([100 * job.summary["outcome"]["result"]["value"] for job in jobs])


def line(data: Path, out: Path, name: str) -> list[str]:
    out.mkdir(parents=True, exist_ok=True)
    common = [
        *runs.rows(data, name),
        *runs.sample(data, name, SAMPLED.get(name), out),
        *SETTINGS[name],
    ]
    common += [f"simulation.feature_cache={out / 'features'}"]
    jobs = runs.run_all(RECIPE, out, {"plain": common, "private": [*common, *PRIVATE]})
    like = jobs["plain"][0]
    rates = (factor * like.recipe.train.learning_rate for factor in FACTORS[like.recipe.task.tune])
    tries = {f"{rate:.2g}": [*common, *pooled_at(float(f"{rate:.2g}"), like)] for rate in rates}
    tried = runs.run_all(RECIPE, out / "tuning", tries, [runs.TUNING_SEED])
    best = min(tried, key=lambda rate: best_check(tried[rate][0]))
    pooled = runs.run_all(RECIPE, out, {"pooled": tries[best]})["pooled"]
    return [name, accuracy(jobs["plain"]), accuracy(pooled), best, accuracy(jobs["private"])]


def main() -> None:
    given = runs.arguments(__doc__, list(SETTINGS))
    table = [line(given.data, given.out / name, name) for name in given.only]
    runs.print_table(["Rows", "Federated", "Pooled", "Its rate", "Epsilon 8"], table)


if __name__ == "__main__":
    main()
