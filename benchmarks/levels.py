"""FeMAM, in our form and the paper's, against its baselines.

    python benchmarks/levels.py DATA --out DIR

DATA holds fashion_mnist, cifar100, office_caltech10, banking77, medquad, clothing_reviews
and tatoeba_8lang, each as NAME_train and NAME_test.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import languages
import numpy as np
import runs
from sklearn.metrics import adjusted_rand_score
from transformers import AutoImageProcessor, AutoModelForImageClassification

import fedloom_api
from server_app.outputs.folder import OutputFolder

ENCODER = "microsoft/resnet-18"
TREE = "partition={kind='multi-level', sites=20"
PARTITIONS = {
    "cluster": ("fashion_mnist", "partition={kind='cluster', sites=20, groups=5}"),
    "dirichlet": ("fashion_mnist", "partition={kind='dirichlet', sites=20, alpha=0.1}"),
    "multi-level": ("fashion_mnist", TREE + "}"),
    "cifar-100": ("cifar100", TREE + ", tree=[2, 5, 9], labels_per_node=[19, 7, 3]}"),
    "quantity": ("fashion_mnist", "partition={kind='quantity', sites=20}"),
}
TEXT = ["task.tune=head", "method={name='femam', rounds=20}"]  # as many rounds for every method
ON_TEXTS = {  # by data set: what differs from the recipe text-classification
    "banking77": [TREE + "}"],
    "medquad": ["partition.column=source"],
    "clothing_reviews": [TREE + "}", "data.columns.label=subcategory"],
}
ON_IMAGES = {  # what differs from the recipe femam
    "clusters": [],
    "multi-level": ["partition={kind='multi-level', sites=12}"],
    "dirichlet": ["partition={kind='dirichlet', sites=12, alpha=0.3}"],
    "domains": ["partition={kind='column', column='domain', sites=4}"],
}
ON_FEATURES = [
    "task.tune=head",
    "train={standardise=true, steps=16, momentum=0.9, schedule='constant'}",
    "method={rounds=30, global_share=0.25, patience=3}",
    "data.validation_share=0.1",
    "eval.test_rows=1000",
]
METHODS = {
    "fedavg": ["method.name=fedavg"],
    "local": ["method.name=local"],
    "fedavg-tune": ["method={name='fedavg-tune', global_share=0.7}"],
    "ditto": ["method.name=ditto"],
    "fesem": ["method.name=fesem"],
    "fedcam": ["method={name='fedcam', global_share=0.25}"],
    "femam, the paper's": ["method.tiers=false"],
    "femam": [],
}
RATES = (0.1, 0.3, 1.0)
CHOSEN = dict.fromkeys(METHODS, 0.3) | {"fedcam": 0.1, "femam, the paper's": 1.0}


def small_encoder(out: Path) -> Path:
    """The images have about 32 pixels, so the usual 224 would only take longer."""
    if not (folder := out / "resnet-18-at-64").exists():
        sized: dict[str, Any] = {"size": {"shortest_edge": 64}, "crop_pct": 1.0}
        AutoImageProcessor.from_pretrained(ENCODER, **sized).save_pretrained(folder)
        AutoModelForImageClassification.from_pretrained(ENCODER).save_pretrained(folder)
    return folder


def accuracies(job: fedloom_api.Result) -> tuple[float, float]:
    """The mean over the sites, and over the worst tenth of them."""
    each = sorted(100 * scores["accuracy"] for scores in job.scores().values())
    return fmean(each), fmean(each[: math.ceil(len(each) / 10)])


def tiers_found(job: fedloom_api.Result) -> list[float]:
    """For each planted tier of several groups, the adjusted Rand index of the closest level."""
    sites, planted = job.summary["sites"], OutputFolder(job.path).read_partition().get("groups", {})
    by_site = (
        [one["cluster"] for one in own.get("levels", ()) if one["kind"] == "cluster"]
        for own in sites.values()
    )
    levels = list(zip(*by_site, strict=True))
    tiers = zip(*(planted.get(name, []) for name in sites), strict=True)
    return [
        max(adjusted_rand_score(tier, level) for level in levels)
        for tier in tiers
        if levels and len(set(tier)) > 1
    ]


def lines(setting: str, jobs: runs.Jobs) -> list[list[str]]:
    found = []
    for method, own in jobs.items():
        mean, worst = zip(*map(accuracies, own), strict=True)
        tiers = " / ".join(" ".join(f"{i:.2f}" for i in tiers_found(job)) for job in own)
        steps = fmean(job.summary["cost"]["steps"] for job in own)
        figures = [runs.interval(mean), runs.interval(worst), f"{steps:,.0f}", tiers.strip(" /")]
        found.append([setting, method, *figures])
    return found


def on_features(data: Path, out: Path, setting: str, tune: bool) -> runs.Jobs:
    name, partition = PARTITIONS[setting]
    common = [*runs.rows(data, name, tune), partition, *ON_FEATURES]
    common += [f"task.model={small_encoder(out)}", f"simulation.feature_cache={out}/features"]
    tries = [(method, rate) for method in METHODS for rate in (RATES if tune else [CHOSEN[method]])]
    if setting == "quantity" and not tune:  # FedAvg is the one to match, at whichever rate
        tries = [(method, rate) for method in ("fedavg", "femam") for rate in RATES]
    each = {f"{m} at {r}": [*common, *METHODS[m], f"train.learning_rate={r}"] for m, r in tries}
    if tune:
        return runs.run_all("femam", out / "tuning" / setting, each, [runs.TUNING_SEED])
    return runs.run_all("femam", out / setting, each)


def print_lora(data: Path, out: Path) -> None:
    common = ["method={rounds=12, patience=3}", "lora.merge=frozen-a"]
    each = {m: [*common, f"method.name={m}"] for m in ("fedavg", "ditto", "femam")}
    each["ditto"].append("method.personal_mu=0.01")
    each["ditto, as many steps"] = [*each["ditto"], "method.rounds=6"]
    jobs = languages.on_tatoeba(data, out / "lora", [192] * 8, each, runs.SEEDS)
    runs.print_table(languages.HEADER, languages.lines("192 rows each", jobs))


def on_texts(data: Path, out: Path, name: str) -> runs.Jobs:
    common = [*runs.rows(data, name), *TEXT, *ON_TEXTS[name]]
    each = {method: [*common, *own] for method, own in METHODS.items()}
    return runs.run_all("text-classification", out / name, each)


def on_images(data: Path, out: Path, partition: str) -> runs.Jobs:
    share = "method.global_share=0.5"  # it is chosen for our form, so the paper's gets it too
    common = [*runs.rows(data, "office_caltech10"), *ON_IMAGES[partition], share]
    each = {method: [*common, *own] for method, own in METHODS.items()}
    each["femam, no momentum"] = [*common, "method.server_momentum=0"]
    each["femam, no discount"] = [*common, "method.discount=0"]
    each["local"].append("train.learning_rate=0.015")  # it alone did better at this rate
    for method in ("fedavg-tune", "ditto", "fesem", "fedcam"):  # a second try for the rivals
        each[f"{method}, constant"] = [
            *each[method],
            "train={learning_rate=0.05, schedule='constant'}",
        ]
    return runs.run_all("femam", out / "office-caltech" / partition, each)


def print_leads(by_partition: Sequence[runs.Jobs]) -> None:
    """FeMAM's over each method, on the same seed, as the mean over the partitions."""

    def by_seed(method: str) -> np.ndarray:
        each = [list(map(accuracies, jobs[method])) for jobs in by_partition]
        return np.asarray(np.mean(each, axis=0))

    others = [method for method in by_partition[0] if method != "femam"]
    leads = {method: by_seed("femam") - by_seed(method) for method in others}
    table = [[method, *map(runs.interval, own.T.tolist())] for method, own in leads.items()]
    runs.print_table(["FeMAM's lead over", "Mean", "Worst tenth"], table)


def main() -> None:
    given, table = runs.arguments(__doc__, [*PARTITIONS, *ON_TEXTS, "office_caltech10", "lora"]), []
    for setting in given.only:
        if setting in PARTITIONS:
            table += lines(setting, on_features(given.data, given.out, setting, given.tune))
        elif given.tune:
            continue
        elif setting in ON_TEXTS:
            table += lines(setting, on_texts(given.data, given.out, setting))
        elif setting == "lora":
            print_lora(given.data, given.out)
        else:
            found = {name: on_images(given.data, given.out, name) for name in ON_IMAGES}
            table += [
                one for name, jobs in found.items() for one in lines(f"{setting}, {name}", jobs)
            ]
            print_leads(list(found.values()))
    runs.print_table(["Partition", "Method", "Mean", "Worst tenth", "Steps", "Tiers found"], table)


if __name__ == "__main__":
    main()
