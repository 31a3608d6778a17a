"""The LDES paper's comparisons, from the finished studies language-mix and language-yardsticks.

    python benchmarks/language_mix.py MIX_DIR YARDSTICKS_DIR [--rows N]

Every model, each site's local one included, is scored on the same test rows of all languages. The
scores are kept in each study's folder. After ± comes the standard deviation over replicates.
"""

import argparse
import json
import random
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean, pstdev, stdev
from typing import Any

from client_app.local.cache import CACHE
from client_app.training.loop import measure_losses
from fedloom.recipe import Hardware
from fedloom.recipe.loading import load_recipe
from server_app.outputs.folder import OutputFolder
from tasks.data.sources import read_rows
from tasks.models.devices import place
from tasks.predictor import DESCRIPTION, load_predictor
from tasks.registry import columns_of

Losses = dict[str, float]  # by language
Row = dict[str, Any]
Run = dict[str, Any]


def sample(rows: list[Row], each: int) -> list[Row]:
    found = defaultdict(list)
    for row in random.Random(0).sample(rows, len(rows)):
        found[row["lang"]].append(row)
    return [row for own in found.values() for row in own[:each]]


def scored(job: OutputFolder, each: int, with_start: bool) -> Run:
    recipe, summary = load_recipe(job.recipe), job.read_summary()
    hardware = Hardware(device=recipe.simulation.device, precision=recipe.simulation.precision)
    task = CACHE.task(recipe.task.model, recipe, place(hardware))
    assert recipe.data.test_path, "the studies need data.test_path"
    rows = task.encode(sample(read_rows(recipe.data.test_path, columns_of(recipe)).to_list(), each))

    def by_language(folder: Path | None) -> Losses:
        weights = load_predictor(folder).weights if folder else task.initial_weights(0)
        found = defaultdict(list)
        for row, loss in zip(rows, measure_losses(task, weights, rows, 4096), strict=True):
            found[str(row.language)].append(loss)
        return {language: fmean(found[language]) for language in sorted(found)}

    folders = [path.parent for path in sorted((job.path / "adapter").rglob(DESCRIPTION))]
    return {
        "steps": summary["cost"]["steps"] - summary["cost"]["steps_discarded"],
        "rounds": summary["rounds"],
        "stopped": summary["stopped_early"],
        "start": by_language(None) if with_start else None,
        "models": {folder.name: by_language(folder) for folder in folders},
        "holds": job.read_partition()["sites"],
    }


def runs_of(study: Path, each: int) -> dict[str, list[Run]]:
    kept = study / f"by_language_{each}.json"
    known = json.loads(kept.read_text()) if kept.exists() else {}
    runs = defaultdict(list)
    for cell in OutputFolder(study).read_summary()["cells"]:
        if cell["status"] == "completed":
            if cell["folder"] not in known:
                with_start = cell["method"] == "local" and cell["replicate"] == 0  # once will do
                known[cell["folder"]] = scored(
                    OutputFolder(study / cell["folder"]), each, with_start
                )
                kept.write_text(json.dumps(known))
            name = f"{cell['method']} {cell['partition']}".removesuffix(" default")
            runs[name].append(known[cell["folder"]])
    return runs


def at_home(run: Run) -> Losses:
    """For `local`, each language's loss under the model of the site that holds it."""
    if len(run["models"]) == 1:
        return averaged(run["models"].values())
    return {
        language: losses[language]
        for site, losses in run["models"].items()
        for language in run["holds"][site]
    }


def averaged(models: Iterable[Losses]) -> Losses:
    first, *others = models
    return {language: fmean(own[language] for own in (first, *others)) for language in first}


def varying(values: Iterable[float], form: str) -> str:
    found = list(values)
    return f"{fmean(found):{form}}" + (f" ± {stdev(found):{form}}" if len(found) > 1 else "")


def print_table(head: list[str], lines: Iterable[list[str]]) -> None:
    for cells in (head, ["---"] * len(head), *lines):
        print(f"| {' | '.join(cells)} |")
    print()


def print_tables(runs: dict[str, list[Run]]) -> None:
    losses = {name: [at_home(run) for run in own] for name, own in runs.items()}
    print_table(
        ["Run", "Replicates", "Stopped by itself", "Rounds", "Steps", "Mean loss", "Spread"],
        (
            [
                name,
                str(len(own)),
                str(sum(run["stopped"] for run in own)),
                *(varying((run[key] for run in own), ",.0f") for key in ("rounds", "steps")),
                *(varying((f(x.values()) for x in losses[name]), ".3f") for f in (fmean, pstdev)),
            ]
            for name, own in runs.items()
        ),
    )
    local = runs["local"]
    models = {"start": local[0]["start"]}
    models |= {name: averaged(own) for name, own in losses.items()}
    for site, held in local[0]["holds"].items():
        models[f"local {', '.join(held)}"] = averaged(run["models"][site] for run in local)
    languages = list(models["start"])
    print_table(
        ["Model", *languages, "Mean", "Spread"],
        (
            [name, *(f"{x:.2f}" for x in (*own, fmean(own), pstdev(own)))]
            for name, own in ((name, [m[key] for key in languages]) for name, m in models.items())
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("studies", type=Path, nargs=2)
    parser.add_argument("--rows", type=int, default=32, help="test rows of each language")
    arguments = parser.parse_args()
    mixes, yardsticks = (runs_of(study, arguments.rows) for study in arguments.studies)
    print_tables(mixes | yardsticks)


if __name__ == "__main__":
    main()
