"""LDES, in our form and the paper's, against global early stopping.

    python benchmarks/languages.py DATA --out DIR

DATA holds tatoeba_8lang, ntrex_8lang and truthfulqa_4lang, each as NAME_train and NAME_test. Every
step is counted, also those of a last round that is discarded.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import pandas as pd
import runs

import fedloom_api

METHODS = {
    "early-stop": ["method.name=early-stop"],
    "early-stop, plateau": ["method.name=early-stop", "method.plateau=0.005"],
    "ldes, the paper's": ["method.best=global"],
    "ldes": [],
}
SIZES = {"unequal": (8, 12, 16, 24, 48, 96, 192, 384), "equal": (16,) * 8}  # training rows


class HeldOut(NamedTuple):
    name: str
    sites: int
    sizes: Sequence[int] = ()  # if they are not the recipe's
    seeds: Sequence[int] = runs.SEEDS
    overrides: Sequence[str] = ()


HELD_OUT = {
    # Three seeds could not tell the saving from chance.
    "ntrex": HeldOut("ntrex_8lang", 8, seeds=range(7), overrides=["simulation.precision=auto"]),
    "truthfulqa": HeldOut("truthfulqa_4lang", 4),
    "truthfulqa-unequal": HeldOut("truthfulqa_4lang", 4, (8, 16, 24, 96)),
}
VALIDATION_ROWS, TEST_ROWS = 24, 96
RATES, RATE = (1e-3, 3e-3, 1e-2), 3e-3
LANGUAGES = ("ca", "da", "de", "en", "es", "eu", "hr", "sr")
HEADER = ["Sites", "Method", "Steps", "%", "Mean loss", "%", "Worst site", "%"]

COMMON = ["method={rounds=100, weights='equal'}", "simulation.precision=bfloat16"]
# A small model and bare prompts, so that every run can go on until it stops by itself.
ON_TATOEBA = [
    "task.model=distilbert/distilgpt2",
    *(
        f"task.templates.{tag}={{without_input='{{instruction}} [{tag}]', "
        "with_input='{instruction}{input}'}"
        for tag in LANGUAGES
    ),
    "data.max_train_rows=1000",
    "train={steps=3, batch_size=8}",
    f"eval={{max_rows={VALIDATION_ROWS}, test_rows={TEST_ROWS}}}",
]


def dealt(data: Path, name: str, sizes: Sequence[int], seed: int, folder: Path) -> Path:
    """A file for each split, in which the languages take the `sizes` in a random order."""
    if (folder / "train.jsonl").exists():
        return folder
    train, test = (
        pd.read_json(next(data.glob(f"{name}_{split}.*")), lines=True)
        for split in ("train", "test")
    )
    train = train.sample(frac=1, random_state=seed).drop_duplicates("group")
    splits, is_tatoeba = defaultdict(list), name.startswith("tatoeba")
    for tag, size in zip(
        sorted(set(train.lang)), random.Random(seed).sample(sizes, len(sizes)), strict=True
    ):
        own = train[train.lang == tag]
        scored = own[-TEST_ROWS:] if seed == runs.TUNING_SEED else test[test.lang == tag]
        splits["validation"].append(own[:VALIDATION_ROWS])
        splits["test"].append(scored)
        splits["train"].append(own[VALIDATION_ROWS : -TEST_ROWS if is_tatoeba else None][:size])
    folder.mkdir(parents=True, exist_ok=True)
    for split, parts in splits.items():
        table = pd.concat(parts)
        if is_tatoeba:
            table = table.drop(columns="instruction").rename(columns={"input": "instruction"})
        table.to_json(folder / f"{split}.jsonl", orient="records", lines=True)
    return folder


def on_tatoeba(
    data: Path, out: Path, sizes: Sequence[int], jobs: dict[str, list[str]], seeds: Sequence[int]
) -> runs.Jobs:
    found: runs.Jobs = defaultdict(list)
    for seed in seeds:
        rows = dealt(data, "tatoeba_8lang", sizes, seed, out / f"rows, {seed}")
        common = [*COMMON, *ON_TATOEBA, f"data.path={rows}", f"train.learning_rate={RATE}"]
        each = {name: [*common, *own] for name, own in jobs.items()}
        for name, [job] in runs.run_all("pause-resume", out, each, [seed]).items():
            found[name].append(job)
    return found


def held_out(data: Path, out: Path, setting: HeldOut) -> runs.Jobs:
    """The built-in recipe's model and settings, on rows that play no part in tuning."""
    common = [f"partition.sites={setting.sites}", "eval.test_rows=32", *setting.overrides]
    found: runs.Jobs = defaultdict(list)
    for seed in setting.seeds:
        rows = runs.rows(data, setting.name)
        if setting.sizes:
            folder = dealt(data, setting.name, setting.sizes, seed, out / f"rows, {seed}")
            rows = [f"data.path={folder}", "data.max_train_rows=1000"]
        own = [*COMMON, *rows, *common]
        each = {method: [*own, *METHODS[method]] for method in ("early-stop", "ldes")}
        for method, [job] in runs.run_all("pause-resume", out, each, [seed]).items():
            found[method].append(job)
    return found


def figures(job: fedloom_api.Result) -> tuple[float, float, float]:
    losses = [scores["loss"] for scores in job.scores().values()]
    return job.summary["cost"]["steps"], fmean(losses), max(losses)


def lines(setting: str, jobs: runs.Jobs) -> list[list[str]]:
    """Each change is from the first method, seed by seed."""
    first, found = list(map(figures, next(iter(jobs.values())))), []
    for name, own in jobs.items():
        cells = [setting, name]
        for place, (digits, of_change) in enumerate(((0, 0), (3, 2), (3, 2))):
            values = [figures(job)[place] for job in own]
            changes = [100 * (v / base[place] - 1) for v, base in zip(values, first, strict=True)]
            cells += [f"{fmean(values):.{digits}f}", runs.interval(changes, of_change)]
        found.append(cells)
    return found


def main() -> None:
    given, table = runs.arguments(__doc__, [*SIZES, *HELD_OUT]), []
    for setting in given.only:
        out, seeds = given.out / setting, [runs.TUNING_SEED] if given.tune else runs.SEEDS
        jobs = METHODS
        if given.tune:
            jobs = {
                f"{name} at {rate}": [*METHODS[name], f"train.learning_rate={rate}"]
                for name in ("early-stop", "ldes")
                for rate in RATES
            }
        elif setting != "unequal":
            jobs = {name: own for name, own in METHODS.items() if "plateau" not in name}
        if setting in SIZES:
            table += lines(setting, on_tatoeba(given.data, out, SIZES[setting], jobs, seeds))
        elif not given.tune:
            table += lines(setting, held_out(given.data, out, HELD_OUT[setting]))
    runs.print_table(HEADER, table)


if __name__ == "__main__":
    main()
