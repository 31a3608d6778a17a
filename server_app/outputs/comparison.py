"""Was it worth joining? A job beside each site training alone, and beside all rows pooled."""

from typing import Any

from fedloom.errors import InputError
from fedloom.recipe import Recipe
from fedloom.recipe.defaults import ModelFacts, with_choices
from server_app.outputs.estimates import Estimate, estimate
from server_app.outputs.folder import OutputFolder
from server_app.outputs.stored import StoredJob

WAYS = ("alone", "federated", "pooled")
YARDSTICKS = {"alone": "local", "pooled": "central"}  # their methods

_NEVER = 10**9


def require_comparable(recipe: Recipe) -> None:
    method = recipe.load_own_code().method
    if method.traits.scores or not recipe.plan().trains:
        raise InputError(
            f"--compare needs a method that trains the task's own model, which {method.name} "
            "does not."
        )
    if method.traits.role in ("alone", "pooled"):
        raise InputError(f"--compare needs a federated method, and {method.name} is a yardstick.")
    if (
        "prompts" in recipe.task.traits.offers
        and with_choices(recipe, ModelFacts()).train.standardise
    ):
        raise InputError(
            f"--compare has no yardstick that fits the labels' vectors, as {method.name} does. "
            "Compare it with coop and promptfl in a study, or set train.head_rounds = 0."
        )
    if not recipe.simulation.share_scores:
        raise InputError("--compare needs each site's scores. Leave out simulation.share_scores.")


def yardstick_recipe(stated: Recipe, job: Recipe, way: str) -> Recipe:
    """The `job`'s model and rounds. It takes them all, and ends with its best check.

    What the recipe has not `stated` of [train] is chosen again, for a site that trains both of
    LoRA's factors. Its rows stay at home, so it takes neither noise nor the settings that suit it.
    """
    train = stated.stated().get("train", {})
    is_noised = job.privacy and not job.task.is_own
    if is_noised:
        train = {key: value for key, value in train.items() if key == "micro_batch_tokens"}
    elif job.train.standardise:
        train |= job.train.model_dump(include={"standardise", "head_rounds"})
    if job.train.is_scheduled and not is_noised:  # or the job could lead by its schedule alone
        train |= {"schedule": job.train.schedule}
    tables = job.stated() | {"train": train}
    method = {"rounds": job.method.rounds, "check_every": job.method.check_every}
    if is_noised or not stated.is_record:
        del tables["versions"]
    tables["task"] |= job.task.model_dump(include={"tune", "pooling"})
    if tables.pop("privacy", None):
        tables["eval"]["test_rows"] = "all"  # a private job scores them all
    tables["method"] = method | {"name": YARDSTICKS[way], "patience": _NEVER}
    tables["federation"].pop("secure_aggregation", None)
    for key in ("site_root", "epsilon_cap", "examples"):  # it is no job of the sites' own
        tables["simulation"].pop(key, None)
    return Recipe.model_validate(tables)


def add_comparison(output: OutputFolder) -> None:
    """To the summary, once both yardsticks have run."""
    jobs = {way: StoredJob(output.beside(way) if way in YARDSTICKS else output) for way in WAYS}
    summary, score = jobs["federated"].summary, jobs["federated"].scores.main

    def over(sites: list[str]) -> dict[str, Any]:
        found = {}
        for way, job in jobs.items():
            afters = [job.outcome.replies[site][1].get("scores") for site in sites]
            found[way] = _as_json(estimate(list(filter(None, afters)), score))
        return found

    # A site that only tests has nothing to train on alone.
    sites = [site for site, facts in summary["sites"].items() if not facts.get("test_only")]
    scores = {s: {way: jobs[way].summary["sites"][s]["after"] for way in WAYS} for s in sites}
    main = {
        "sites": {site: over([site]) for site in sites},
        "all_rows": over(sites),
        "steps": {way: job.summary["cost"]["steps"] for way, job in jobs.items()},
    }
    with output.locked():
        output.write_summary(summary | {"comparison": scores, "comparison_estimates": main})


def _as_json(one: Estimate | None) -> dict[str, Any] | None:
    return {"value": one.value, "interval": one.interval} if one else None
