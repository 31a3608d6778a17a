"""Scores the prompts of a finished vision-language study, and times SDFed's refinement.

    python benchmarks/prompts.py STUDY_DIR [--time]

Each figure is the sites' mean accuracy with all labels as candidates: on a site's own test rows,
and on all test rows of the labels that it never trained on. A run with `prompt.mix_global` is also
scored with its local prompt alone, which is the paper's predictor, and with its global one alone.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean, median
from typing import cast

import torch

from client_app.methods.prompts import projector
from fedloom.recipe import Recipe
from fedloom.recipe.task_kinds import GLOBAL, LOCAL, MIX
from fedloom.storage.files import folder_name
from fedloom.tensors import Tensors
from fedloom_api.studies.folder import CellRecord
from tasks.base import Placement
from tasks.data.splitting.federated import partition_data
from tasks.predictor import load_predictor
from tasks.registry import build_task, columns_of
from tasks.vision_language.task import VisionLanguageTask


def open_task(recipe: Recipe) -> VisionLanguageTask:
    cache = recipe.simulation.feature_cache
    placement = Placement(feature_cache=Path(cache) if cache else None)
    return cast(VisionLanguageTask, build_task(recipe, placement))


def predictors(cell: Path, site: str) -> Iterator[tuple[str, Tensors]]:
    own = cell / "model" / folder_name(site)
    weights = load_predictor(own if own.is_dir() else own.parent).weights
    if MIX not in weights:
        yield "", weights
        return
    yield "", {LOCAL: weights[LOCAL]}
    yield ", mixed", weights
    yield ", global prompt", {GLOBAL: weights[GLOBAL]}


def score(cell: Path, record: CellRecord) -> Recipe:
    dealt = partition_data(record.recipe, columns_of(record.recipe))
    recipe = record.recipe.with_labels(dealt.label_set())
    task = open_task(recipe)
    tests = {
        site: task.encode(dealt.rows.select(splits["test"]).to_list())
        for site, splits in dealt.sites.items()
    }
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for site, splits in dealt.sites.items():
        seen = {one.label for one in task.encode(dealt.rows.select(splits["train"]).to_list())}
        unseen = [one for held in tests.values() for one in held if one.label not in seen]
        for variant, weights in predictors(cell, site):
            task.load(weights, training=False)
            for kind, examples in (("own", tests[site]), ("unseen", unseen)):
                if examples:
                    found[variant][kind].append(fmean(task.extra_scores(examples)["accuracy"]))
            if MIX in weights:
                found[variant]["mix"].append(float(weights[MIX]))
    for variant, lists in found.items():
        each = " ".join(f"{100 * value:.1f}" for value in lists["own"])
        others = f"{100 * fmean(lists['unseen']):.1f}" if lists["unseen"] else ""
        mixes = " ".join(f"{share:g}" for share in lists["mix"])
        own = f"{100 * fmean(lists['own']):.1f}"
        print(f"| {record.method}{variant} | {own} | {each} | {others} | {mixes} |", flush=True)
    return recipe


def time_a_step(recipe: Recipe) -> None:
    task, settings = open_task(recipe), recipe.prompt
    prompts = [task.new_prompt(settings.length, seed).requires_grad_() for seed in range(3)]

    def seconds(work: Callable[[], object]) -> float:
        started = time.process_time()
        work()
        return time.process_time() - started

    def refinement() -> None:  # as if the projector were found at every step
        (prompts[1] @ projector(prompts[0].detach(), settings)).sum().backward()

    def passes(count: int) -> Callable[[], None]:
        return lambda: task.label_features(prompts[:count]).sum().backward()

    works = (passes(3), passes(2), refinement)
    rounds = [[seconds(work) for work in works] for _ in range(3)]
    three, two, refining = (median(times) for times in zip(*rounds, strict=True))
    print(
        f"A step's text passes: {three:.2f} s, of which the refined prompt's is {three - two:.2f} "
        f"s. SVD and projection: {1000 * refining:.1f} ms, or {refining / three:.3%} of that."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", type=Path)
    parser.add_argument("--time", action="store_true", help="CPU seconds, on one thread")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Method | Own rows | By site | Unseen labels | Global shares |\n|---|---|---|---|---|")
    recipes = []
    for path in sorted(arguments.study.glob("cells/*/*/*/checkpoints/cell.json")):
        if (record := CellRecord.model_validate_json(path.read_text())).finished:
            recipes.append(score(path.parents[1], record))
    if not recipes:
        parser.error(f"{arguments.study} has no finished cell")
    if arguments.time:
        time_a_step(recipes[0])


if __name__ == "__main__":
    main()
