"""SDFed, in our form and the paper's, against CoOp and PromptFL.

    python benchmarks/prompts.py DATA --out DIR

DATA holds eurosat and fashion_mnist, each as NAME_train and NAME_test. A site is scored with all
labels as candidates: on its own test rows, and on other sites' rows of labels that it never saw.
"""

import random
from pathlib import Path
from statistics import fmean, harmonic_mean

import runs

import fedloom_api
from client_app.local.cache import CACHE
from fedloom.storage.files import folder_name
from tasks.base import Placement
from tasks.data.splitting.federated import partition_data
from tasks.models.examples import Prepared
from tasks.predictor import load_predictor
from tasks.registry import columns_of

SATELLITE = "prompt.words=a satellite photo of"
TWO_SHOTS = [SATELLITE, "data.shots=2", "partition={kind='dirichlet', alpha=0.5}"]
SETTINGS = {  # the data set, its test rows a site, and how it differs from the built-in recipe
    "2-shots": ("eurosat", 300, TWO_SHOTS),
    "own-labels": ("eurosat", 300, [SATELLITE, "data.shots=16"]),
    "private": ("eurosat", 300, [SATELLITE]),
    "fashion": ("fashion_mnist", 75, []),
}
LONGER = ["method={rounds=8, check_every=4, patience=9}", "train.steps=2"]
METHODS = {
    "zero-shot": ["method.name=zero-shot"],
    "coop": ["method.name=coop", *LONGER, "train.learning_rate=0.02"],
    "promptfl": [
        "method={name='promptfl', rounds=16, check_every=16}",
        "train={steps=1, learning_rate=0.02}",
    ],
    "sdfed, the paper's": ["prompt.local_length=4,8,12,16", *LONGER, "train.learning_rate=0.02"],
    "sdfed": [],
    "sdfed, prompt untrained": ["method.rounds=1", "train={steps=1, learning_rate=1e-9}"],
}
RATES = (0.005, 0.02, 0.08)


def accuracies(job: fedloom_api.Result, limit: int) -> tuple[float, float]:
    """The sites' means, on their own rows and on labels that they never saw."""
    recipe, own, unseen = job.recipe, [], []
    cache, precision = Path(str(recipe.simulation.feature_cache)), recipe.simulation.precision
    task = CACHE.task("scoring", recipe, Placement(feature_cache=cache, precision=precision))
    dealt = partition_data(recipe, columns_of(recipe))

    def examples(numbers: list[int]) -> list[Prepared]:
        return list(task.encode(dealt.rows.select(numbers).to_list()))

    tests = {
        site: examples(random.Random(0).sample(list(of["test"]), min(limit, len(of["test"]))))
        for site, of in dealt.sites.items()
    }
    for site, splits in dealt.sites.items():
        seen = {one.label for one in examples(splits["train"])}
        others = [one for held in tests.values() for one in held if one.label not in seen]
        folder = job.path / "model" / folder_name(site)
        task.load(load_predictor(folder if folder.is_dir() else folder.parent).weights, False)
        own.append(fmean(task.extra_scores(tests[site])["accuracy"]))
        unseen += [fmean(task.extra_scores(others)["accuracy"])] if others else []
    return 100 * fmean(own), 100 * fmean(unseen or [float("nan")])


def without_shots(out: Path) -> str:
    """A private job trains on all of a site's rows. This recipe tunes nothing."""
    (path := out / "all-rows.toml").parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        'task = { kind = "vision-language", model = "google/siglip-base-patch16-224" }\n'
        'partition = { kind = "class-split", sites = 4 }\n'
        'method.name = "sdfed"\n'
    )
    return str(path)


def main() -> None:
    given, table = runs.arguments(__doc__, list(SETTINGS)), []
    shared = ["simulation.precision=bfloat16", f"simulation.feature_cache={given.out}/features"]
    for setting in given.only:
        name, limit, own = SETTINGS[setting]
        methods, seeds = METHODS, runs.SEEDS
        if given.tune:
            tuned, seeds = ("coop", "promptfl"), (runs.TUNING_SEED,)
            methods = {
                f"{m} at {r}": [*METHODS[m], f"train.learning_rate={r}"]
                for m in tuned
                for r in RATES
            }
        elif setting == "fashion":  # it played no part in tuning
            methods = {m: METHODS[m] for m in ("zero-shot", "coop", "promptfl", "sdfed")}
        common = [*runs.rows(given.data, name, given.tune), *shared, *own, "eval.test_rows=10"]
        each = {method: [*common, *more] for method, more in methods.items()}
        recipe = "sdfed"
        if setting == "private":
            recipe = without_shots(given.out)
            each = {"sdfed": common, "sdfed, epsilon 8": [*common, "privacy.epsilon=8"]}
        for method, jobs in runs.run_all(recipe, given.out / setting, each, seeds).items():
            found = [accuracies(job, limit) for job in jobs]
            columns = [*zip(*found, strict=True), list(map(harmonic_mean, found))]
            table.append([setting, method, *map(runs.interval, columns)])
    runs.print_table(["Setting", "Method", "Own rows", "Unseen labels", "Harmonic mean"], table)


if __name__ == "__main__":
    main()
