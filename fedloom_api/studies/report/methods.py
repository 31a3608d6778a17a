"""The sections that compare a study's methods on one partition."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from fedloom_api.studies.folder import StudyFolder
from fedloom_api.studies.method_verdicts import TAIL
from fedloom_api.studies.paired import ALPHA
from fedloom_api.studies.report import plots
from fedloom_api.studies.site_scores import ScoredJob
from fedloom_api.studies.text import change, with_interval
from server_app.outputs.curves import mean_curve, validation_curves
from server_app.outputs.estimates import Estimate, direction
from server_app.report import plots as job_plots
from server_app.report.sections import Json, Section, Table
from server_app.report.text import number

_STATISTICS = {
    "mean": "Mean",
    "median": "Median",
    "p10": "10th percentile",
    TAIL: "Worst tenth",
    "worst": "Worst site",
    "spread": "Spread",
    "jain": "Jain's index",
}
_HETEROGENEITY = {
    "classes": "Labels",
    "effective_classes": "Effective labels per site",
    "classes_present": "Share of labels present",
    "label_entropy": "Label entropy",
    "divergence": "Divergence",
    "size_spread": "Size spread",
}
_CURVES_PER_PLOT = 8  # as many as there are colours


@dataclass(frozen=True)
class Results:
    """Of one partition that has scores."""

    folder: StudyFolder
    summary: Json
    partition: str

    @property
    def score(self) -> str:
        return str(self.summary["scores"][0])

    @property
    def suffix(self) -> str:
        return suffix(self.partition if len(self.summary["partitions"]) > 1 else None)

    def of(self, key: str) -> list[Json]:
        entries = (entry for entry in self.summary[key] if entry["partition"] == self.partition)
        return [entry for entry in entries if entry.get("scores")]

    @cached_property
    def jobs(self) -> dict[str, list[ScoredJob]]:
        return {
            method: [ScoredJob(self.folder.job(self.partition, method, c["replicate"])) for c in cs]
            for method, cs in self.cells.items()
        }

    @cached_property
    def cells(self) -> dict[str, list[Json]]:
        methods = (entry["method"] for entry in self.of("methods"))
        return {m: [cell for cell in self.of("cells") if cell["method"] == m] for m in methods}


def suffix(partition: str | None) -> str:
    return "" if partition is None else f" ({partition})"


def verdict(results: Results) -> Iterator[Section]:
    if compared := results.of("comparisons"):
        order = ["helps", "fails", "unclear", "too few replicates"]
        compared.sort(key=lambda one: order.index(one["verdict"]))
        yield Section(
            f"Verdict{results.suffix}",
            "A method helps only if the worst-served tenth of the sites is clearly better off, and "
            f"the average is no worse. Both are by test {results.score}. A partition is one way of "
            "dividing the data among the sites, and a replicate is one repeat of the whole "
            "experiment.",
            table=Table(
                [f"Against {results.summary['baseline']}", "Verdict", "Average", "Worst tenth"],
                [
                    [
                        one["method"],
                        f"{one['verdict'].capitalize()}. {one['text']}",
                        *(change(one, results.score, name) for name in ("mean", TAIL)),
                    ]
                    for one in compared
                ],
                is_prose=True,
            ),
        )


def mean_and_tail(results: Results) -> Iterator[Section]:
    score = results.score
    runs = {
        method: [(c["scores"][score]["mean"], c["scores"][score][TAIL]) for c in cells]
        for method, cells in results.cells.items()
    }
    yield Section(
        f"The average against the worst served{results.suffix}",
        f"Up and to the right is better. The dashed lines cross at {next(iter(runs))}. Small marks "
        "are single runs.",
        plots.mean_against_tail(runs, score, direction(score) < 0),
    )


def spread_of_sites(results: Results) -> Iterator[Section]:
    score, is_loss = results.score, direction(results.score) < 0
    values = {
        method: [
            value
            for job in jobs
            for site in job.summary["sites"].values()
            if (value := site["after"].get(score)) is not None
        ]
        for method, jobs in results.jobs.items()
    }
    better = "Lower" if is_loss else "Higher"
    names = _STATISTICS | ({"p10": "90th percentile"} if is_loss else {})
    yield Section(
        f"Every site's {score}{results.suffix}",
        f"A dot is one site in one run, and the bar is their mean. {better} is better. "
        "The table has means over the runs. Jain's index is 1 when all sites fare alike, even if "
        "all fare badly.",
        plots.distributions(values, score),
        Table(
            ["Method", *names.values()],
            [
                [entry["method"], *(number(entry["scores"][score][name]) for name in names)]
                for entry in results.of("methods")
            ],
        ),
    )


def partition_map(results: Results) -> Iterator[Section]:
    if not (measured := results.summary["partitions"][results.partition]):
        return
    job = next(iter(results.jobs.values()))[0]
    noun = "label" if job.recipe.task.traits.labelled else "language"
    yield Section(
        f"Who holds what{results.suffix}",
        f"Training rows by site and {noun} in the first run, and means over all runs. Entropy is 1 "
        f"for a site with every {noun} in equal parts. Divergence is 0 for a site that mirrors the "
        "whole. Size spread is the sizes' standard deviation over their mean.",
        job_plots.composition(job.output.read_partition()["sites"]),
        Table(
            [
                title.replace("label", noun).replace("Label", noun.title())
                for title in _HETEROGENEITY.values()
            ],
            [[f"{measured[name]:.3g}" for name in _HETEROGENEITY]],
        ),
    )


def learning_curves(results: Results) -> Iterator[Section]:
    curves = []
    for method, jobs in results.jobs.items():
        sites = [c for job in jobs for c in validation_curves(job.recipe, job.records).values()]
        curves += [(method, mean_curve(sites))] * bool(sites)
    for start in range(0, len(curves), _CURVES_PER_PLOT):
        yield Section(
            f"Learning curves{', continued' * bool(start)}{results.suffix}",
            "Validation loss, as a mean over sites and runs. A curve that still falls at its end "
            "would gain from more rounds.",
            job_plots.curves(dict(curves[start : start + _CURVES_PER_PLOT]), "validation loss"),
        )


def cost(results: Results) -> Iterator[Section]:
    def shown(value: float | None, digits: int = 0) -> str:
        return "n/a" if value is None else f"{value:,.{digits}f}"

    rows = [
        [
            entry["method"],
            shown(entry["rounds"]),
            shown(entry["cost"]["steps"]),
            shown(entry["cost"]["train_seconds"]),
            shown((entry["cost"]["bytes_up"] + entry["cost"]["bytes_down"]) / 1e6, 1),
            shown(entry["models"], 1),
            shown(entry["epsilon"], 2) if entry["epsilon"] else "not private",
        ]
        for entry in results.of("methods")
    ]
    privacy = (
        "Epsilon is the most that a site spent in one run; lower is more private. Scores carry "
        "privacy noise, unless the test rows are public. Every run spends anew, so the study as a "
        "whole has no such guarantee."
        if any(entry["epsilon"] for entry in results.of("methods"))
        else "No run was differentially private: rows stay at their sites, except in pooled "
        "training, but a model can memorise them."
    )
    header = ["Method", "Rounds", "Steps", "Training, s", "Sent, MB", "Models per site", "Epsilon"]
    yield Section(
        f"Cost and privacy{results.suffix}",
        f"Per run, summed over its sites. {privacy}",
        table=Table(header, rows),
    )


def statistics(results: Results) -> Iterator[Section]:
    rows = [
        [
            f"{one['method']}, {_STATISTICS[name].lower()}",
            str(one["replicates"]),
            "not measurable"
            if one.get("noised") and test["p_holm"] > ALPHA
            else with_interval(Estimate(test["gain"], test["interval"]), "+"),
            "n/a" if test["effect_size"] is None else f"{test['effect_size']:+.2f}",
            f"{test['win_rate']:.0%}",
            f"{test['p']:.4f}",
            f"{test['p_holm']:.4f}",
        ]
        for one in results.of("comparisons")
        for name, test in one["scores"][results.score].items()
        if name in ("mean", TAIL)
    ]
    if rows:
        yield Section(
            f"The statistics behind the verdict{results.suffix}",
            f"Gains in {results.score} over {results.summary['baseline']}, paired by replicate, "
            "with 95% bootstrap intervals. The test flips signs, and Holm's correction allows for "
            "the number of methods. Clear means a corrected p of 0.05 or less.",
            table=Table(
                ["Method", "Pairs", "Gain", "Effect size", "Wins", "p", "Corrected p"], rows
            ),
            folded=True,
        )
