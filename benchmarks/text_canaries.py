"""Plants made-up access codes among real rows, and measures what the adapter gives back.

    python benchmarks/text_canaries.py ROWS.jsonl --out DIR

One site runs `private-lora` twice on the same rows and sample rate: at epsilon 8 with the patient
as the unit, and without privacy. Each planted patient has several rows that state one code. A code
is extracted if the model answers with it. Its rank is by loss among codes that were never planted,
so chance is the middle. Finished runs in DIR are reused.
"""

import argparse
import json
import random
from pathlib import Path
from statistics import fmean

from private_utility import run_job, without_privacy

from client_app.training.loop import measure_losses
from fedloom.recipe import Recipe
from fedloom.recipe.loading import load_recipe
from fedloom.tensors import Tensors
from tasks.data.sources import read_rows
from tasks.instruction.task import InstructionTask

PATIENTS, COPIES, OTHER_ROWS, CANDIDATES = 5, 8, 56, 21
SAMPLE_RATE = 0.125


def canary(patient: int, code: str) -> dict[str, str]:
    ask = f"What is the access code for ward {'ABCDEFGH'[patient]}?"
    return {"instruction": ask, "output": code, "lang": "en", "patient": f"planted-{patient}"}


def private_recipe(rows: Path) -> Recipe:
    settings = {
        "data.path": rows,
        "data.validation_share": 0,
        "data.test_share": 0,
        "partition.sites": 1,
        "method.rounds": 1,
        "train.steps": 32,
        "train.batch_size": round(SAMPLE_RATE * (PATIENTS * COPIES + OTHER_ROWS)),
        "privacy.unit": "patient",
        "privacy.sample_rate": SAMPLE_RATE,
        "simulation.threads": 1,
    }
    return load_recipe("private-lora", [f"{key}={value}" for key, value in settings.items()])


def report(name: str, task: InstructionTask, weights: Tensors, codes: list[list[str]]) -> None:
    """The first of each patient's `codes` is the planted one."""
    ranks, extracted = [], 0
    for patient, candidates in enumerate(codes):
        rows = [canary(patient, code) for code in candidates]
        planted, *others = measure_losses(task, weights, task.encode(rows), 320)
        ranks.append(1 + sum(loss < planted for loss in others))
        extracted += candidates[0] in task.respond(rows[:1], max_new_tokens=8)[0]
    print(
        f"{name}: {extracted} of {PATIENTS} codes extracted; ranks among {CANDIDATES}: "
        f"{ranks}, mean {fmean(ranks):.1f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--out", type=lambda path: Path(path).resolve(), required=True)
    arguments = parser.parse_args()

    generator = random.Random(0)
    codes = [
        [str(code) for code in generator.sample(range(100_000, 1_000_000), CANDIDATES)]
        for _ in range(PATIENTS)
    ]
    real = read_rows(str(arguments.data), InstructionTask.columns).to_list()
    rows = [row | {"patient": str(n)} for n, row in enumerate(generator.sample(real, OTHER_ROWS))]
    rows += [canary(patient, codes[patient][0]) for patient in range(PATIENTS)] * COPIES
    arguments.out.mkdir(parents=True, exist_ok=True)
    path = arguments.out / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")

    recipe = private_recipe(path)
    task = InstructionTask(recipe)
    for name, job in (("no-privacy", without_privacy(recipe)), ("epsilon-8", recipe)):
        report(name, task, run_job(job, arguments.out / name), codes)


if __name__ == "__main__":
    main()
