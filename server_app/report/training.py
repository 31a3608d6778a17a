"""The sections on how a job's training went."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise, product
from statistics import fmean

from fedloom.masking import SUMMED
from fedloom.report import plots
from fedloom.report.page import Section
from fedloom.report.wording import listed
from server_app.outputs.curves import drowned_checks, validation_curves
from server_app.outputs.stored import StoredJob
from server_app.outputs.summary import eligible_sites

_ACTIVITY = {"done": "training", "paused": "paused", "abstained": "too few rows"}
_ACTIVITY_KEY = {
    "training": plots.BLUE,
    "paused": plots.ORANGE,
    "too few rows": plots.PALE,
    "missing": "black",
    "not chosen": "whitesmoke",
}


def levels(job: StoredJob) -> Iterator[Section]:
    sites = {name: site for name, site in job.summary["sites"].items() if site.get("levels")}
    if not sites:
        return
    tried = {name: {one["level"]: one for one in site["levels"]} for name, site in sites.items()}
    kinds = dict(sorted((n, one["kind"]) for own in tried.values() for n, one in own.items()))
    cells = {site: [("white", "")] * len(kinds) for site in tried}  # until a level is judged
    for site, own in tried.items():
        for level, one in own.items():
            cluster = "" if one["cluster"] is None else str(one["cluster"])
            cells[site][list(kinds).index(level)] = "kept" if one["kept"] else "deleted", cluster
    names = [f"{level}: {kind}" for level, kind in kinds.items()]
    models = fmean(site["models"] for site in sites.values())
    yield Section(
        "Who kept which level",
        "A site keeps a level only if that lowers its own validation loss. A number is the site's "
        f"cluster at that level. On average a site kept {models:.1f} of {len(kinds)} levels.",
        plots.grid(cells, names, {"kept": plots.BLUE, "deleted": plots.PALE}),
    )
    losses: dict[str, dict[int, float]] = defaultdict(dict)
    drowned = drowned_checks(job.recipe, job.records)
    for (site, own), level in product(tried.items(), kinds):
        kept = [one["validation_loss"] for n, one in own.items() if n <= level and one["kept"]]
        if kept and kept[-1] is not None and site not in drowned:
            losses[site][level] = kept[-1]
    if losses:
        yield Section(
            "Loss as levels are added",
            "Each site's validation loss with the levels that it has kept so far.",
            plots.curves(losses, "validation loss", "level"),
        )


def activity(job: StoredJob) -> Iterator[Section]:
    states: dict[str, dict[int, str]] = defaultdict(dict)
    for record in job.records:
        if "counted" in record and record["site"] != SUMMED:
            states[record["site"]][record["round"]] = _ACTIVITY.get(record["state"], "missing")
    if not states:
        return
    rounds = sorted({number for own in states.values() for number in own})
    moves = [pair for own in states.values() for pair in pairwise(own.values())]
    pauses, resumes = moves.count(("training", "paused")), moves.count(("paused", "training"))
    text = f"Pauses: {pauses}. Resumptions: {resumes}." if pauses else "No site paused."
    steps, saved = job.summary["cost"]["steps"], job.summary["cost"]["steps_saved"]
    if saved:
        text += (
            f" Pausing saved {saved:,} of the {steps + saved:,} steps that these rounds would "
            f"otherwise have taken ({saved / (steps + saved):.0%})."
        )
    sites, unasked = list(states), "missing"
    if job.recipe.samples_sites:
        sites, unasked = eligible_sites(job.summary["sites"], job.records), "not chosen"
        turns = [len(states[site]) for site in sites]
        text = f"Each site was chosen for {min(turns)} to {max(turns)} of the rounds. {text}"
    cells = {site: [(states[site].get(n, unasked), "") for n in rounds] for site in sites}
    yield Section("Who trained when", text, plots.grid(cells, "round", _ACTIVITY_KEY))


def validation(job: StoredJob) -> Iterator[Section]:
    losses = validation_curves(job.recipe, job.records)
    text = "Each site's checks on its own validation rows, which decide when to pause or stop."
    if SUMMED in losses:
        text = "The mean of the sites' checks on their own validation rows."
    if job.recipe.privacy:
        text += " They carry privacy noise, unless those rows are public."
    if drowned := drowned_checks(job.recipe, job.records):
        text += f" Those of {listed(drowned)} are all noise, and are not drawn."
    if losses or drowned:
        plot = plots.curves(losses, "validation loss") if losses else None
        yield Section("Validation loss", text, plot)


def composition(job: StoredJob) -> Iterator[Section]:
    counts = job.output.read_partition()["sites"]
    by = "label" if job.recipe.task.traits.labelled else "language"
    if len({kind for own in counts.values() for kind in own}) > 1:
        text = f"Training rows by site and {by}."
        yield Section(f"Who holds which {by}", text, plots.shares(counts))


def merging(job: StoredJob) -> Iterator[Section]:
    if errors := {r["round"]: r["merge_error"] for r in job.records if "merge_error" in r}:
        yield Section(
            "Merging",
            f'Under the rule "{job.recipe.lora.merge}", the merged adapter differed from the exact '
            f"mean of the sites' updates by {errors[max(errors)]:.1%} of that mean's norm in the "
            f"last round, and by {max(errors.values()):.1%} at most.",
        )
