"""Boils a job's records down to summary.json."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, pstdev

from fedloom.masking import SUMMED
from fedloom.messages import Failure
from fedloom.methods.head import HEAD
from fedloom.recipe import Recipe
from fedloom.report.wording import listed
from fedloom.scores.job import definitions, names_in
from fedloom.storage.site_folder import SPLITS
from server_app.outputs.curves import RISING_LOSS, checks, has_risen
from server_app.outputs.estimates import Estimate, estimate
from server_app.outputs.folder import FORMAT
from server_app.outputs.outcome import ALL_NOISE, MOMENTS, Outcome, Record, given_scores

_COSTS = ("steps", "tokens", "train_seconds", "bytes_up", "bytes_down")
_MAY_BE_NULL = ("epsilon", "epsilon_cap", "unit")  # of a spend
_OF_A_LEVEL = ("level", "kind", "cluster", "kept", "validation_loss")


def summarise(
    recipe: Recipe,
    sites: Sequence[str],
    records: Sequence[Record],
    status: str,
    warnings: Sequence[str] = (),
) -> Record:
    outcome = Outcome(recipe, sites, records)
    counted = [record for record in records if record.get("counted")]
    cost: Record = {name: sum(record.get(name, 0) for record in records) for name in _COSTS}
    if recipe.privacy:
        cost |= dict.fromkeys(("tokens", "train_seconds"))
    a_round = {
        r["site"]: r["steps"] for r in counted if recipe.train.passes_a_round and "steps" in r
    }
    paused = [record["site"] for record in counted if record["state"] == "paused"]
    cost["steps_saved"] = sum(a_round.get(site, recipe.train.steps) for site in paused)
    kept = [r for r in records if r.get("counted") or r["stage"] == HEAD]
    cost["steps_discarded"] = cost["steps"] - sum(record.get("steps", 0) for record in kept)
    by_site = defaultdict(list)
    for record in records:
        by_site[record["site"]].append(record)
    languages = dict(_languages(outcome))
    # A method with scores of its own does not score the task's predictor.
    is_judged = status == "completed" and not recipe.method.traits.scores
    return {
        "format": FORMAT,
        "status": status,
        "method": recipe.method.name,
        "rounds": len({(record["stage"], record["round"]) for record in counted}),
        "outcome": outcome.as_json() if is_judged else None,
        **definitions(outcome.scores.listed),
        "cost": cost,
        "pooled": _pooled(recipe, outcome) if is_judged else None,
        "sites": {site: _site(recipe, outcome, site, by_site[site]) for site in sites},
        **_masking(outcome, records),
        "languages": languages,
        "across_languages": {moment: _across(languages, moment) for moment in MOMENTS},
        "warnings": [
            *warnings,
            *truncation_warnings(records),
            *_warnings(recipe, outcome, records, is_complete=status == "completed"),
        ],
    }


def _pooled(recipe: Recipe, outcome: Outcome) -> Record:
    """Over the test rows of all sites together."""

    def over(sites: list[str]) -> Record:
        found = {moment: _estimates(outcome, sites, moment) for moment in MOMENTS}
        values = {m: {name: x and x.value for name, x in own.items()} for m, own in found.items()}
        return values | {"intervals": _intervals(found["after"])}

    everyone, *others = map(over, outcome.groups(recipe.federation.test_only).values())
    return everyone | ({"test_only": others[0]} if others else {})


def _estimates(outcome: Outcome, sites: list[str], moment: str) -> dict[str, Estimate | None]:
    return {score.name: outcome.result_at(sites, score, moment) for score in outcome.scores.listed}


def _intervals(found: dict[str, Estimate | None]) -> Record:
    return {name: one.interval for name, one in found.items() if one and one.interval}


def _site(recipe: Recipe, outcome: Outcome, site: str, records: Sequence[Record]) -> Record:
    """From the site's own records."""
    before, after = replies = outcome.replies[site]
    given, noise = {}, dict.fromkeys(MOMENTS)
    for moment, reply in zip(MOMENTS, replies, strict=True):
        given[moment] = own = given_scores(outcome.scores, reply.get("scores"))
        if deviations := reply.get("scores", {}).get("deviations"):
            noise[moment] = {n: None if own[n] is None else deviations.get(n) for n in own}
    splits = before.get("splits") or after.get("splits", {})
    withheld = dict.fromkeys(SPLITS if recipe.privacy else ())
    spends = [record["privacy"] for record in records if "privacy" in record]
    spend = dict.fromkeys(_MAY_BE_NULL) | spends[-1] if spends and recipe.privacy else None
    levels = [{key: r.get(key) for key in _OF_A_LEVEL} for r in records if "kept" in r]
    return {
        **given,
        "intervals": _intervals(_estimates(outcome, [site], "after")),
        "noise": noise,
        "models": after.get("models", 1),
        "cluster": after.get("cluster"),
        "epsilon": spend and spend["epsilon"],
        "privacy": spend,
        "rows": withheld | {split: count["rows"] for split, count in splits.items()},
        "truncated": withheld | {split: count["truncated"] for split, count in splits.items()},
        "steps": sum(record.get("steps", 0) for record in records),
        "outcome": outcome.sites[site].as_json() | {"reason": outcome.why_unjudged(site)},
        **({"test_only": True} if site in recipe.federation.test_only else {}),
        **({"levels": levels} if levels else {}),
    }


def _masking(outcome: Outcome, records: Sequence[Record]) -> Record:
    if not any(record.get("masked") for record in records):
        return {}
    before, after = outcome.replies.get(SUMMED, ({}, {}))
    sums = [record for record in records if record["site"] == SUMMED]
    facts = {
        "before": given_scores(outcome.scores, before.get("scores")),
        "after": given_scores(outcome.scores, after.get("scores")),
        "fewest_updates": min(filter(None, (one["updates"] for one in sums)), default=None),
        "showed_scores": sorted({r["site"] for r in records if "scores" in r} - {SUMMED}),
    }
    return {"secure_aggregation": facts}


def _languages(outcome: Outcome) -> Iterator[tuple[str, Record]]:
    """Pools the sites' test rows by language, on the same rows before and after."""

    def pooled(parts: Sequence[Record]) -> dict[str, float]:
        names = names_in(parts[0]) if parts else ()
        return {name: one.value for name in names if (one := estimate(parts, outcome.scores[name]))}

    has_ended = any(after for _, after in outcome.replies.values())
    for language, pairs in outcome.by_language().items():
        if befores := [before for before, after in pairs if before and (after or not has_ended)]:
            rows, afters = sum(one["rows"] for one in befores), [one for _, one in pairs if one]
            yield language, {"rows": rows, "before": pooled(befores), "after": pooled(afters)}


def _across(languages: Record, moment: str) -> dict[str, dict[str, float]]:
    """Each language counts once. The spread is the population standard deviation."""
    values = defaultdict(list)
    for scores in languages.values():
        for name, value in scores[moment].items():
            values[name].append(value)
    return {name: {"mean": fmean(v), "spread": pstdev(v)} for name, v in values.items()}


def eligible_sites(sites: Iterable[str], records: Sequence[Record]) -> list[str]:
    """Those that can be chosen to train."""
    weak = {record["site"] for record in records if record.get("role") == "weak"}
    return [site for site in sites if site not in weak]


def truncation_warnings(records: Sequence[Record]) -> Iterator[str]:
    at_start = {r["site"]: r["splits"] for r in records if "splits" in r and not r["round"]}
    counts = [count for splits in at_start.values() for count in splits.values()]
    rows, cut = (sum(count[key] for count in counts) for key in ("rows", "truncated"))
    if cut:
        limit = "task.max_tokens or the model allows"
        yield f"{cut} of {rows} rows are longer than {limit}, and are cut."


def _warnings(
    recipe: Recipe, outcome: Outcome, records: Sequence[Record], is_complete: bool
) -> Iterator[str]:
    chosen = {record["site"] for record in records if "counted" in record}
    only_test = set(recipe.federation.test_only)
    others = [s for s in eligible_sites(outcome.sites, records) if s not in chosen | only_test]
    if others and is_complete and recipe.samples_sites:
        part = "count in the first head only" if recipe.train.standardise else "have no part"
        yield (
            f"Never chosen to train: {listed(others)}. In what is shared, their rows {part}. "
            "Raise method.rounds or federation.participation."
        )
    abstained = dict.fromkeys(r["site"] for r in records if r["state"] == "abstained")
    if small := [site for site in abstained if site not in only_test]:
        yield (
            f"Too few training rows to take part: {listed(small)}. A real site needs as many units "
            "as its allow.min_rows."
        )
    yield from _incidents(records)
    # Where the result goes back to the best round, a rise is only the sign to stop.
    returns = recipe.method.traits.returns_to_best_global or any("best_round" in r for r in records)
    # FeMAM's last checks are of a level that the site may then delete.
    is_watched = returns or recipe.eval.keep_best or recipe.method.traits.needs_validation
    curves = checks(recipe, records) if is_complete and not is_watched else {}
    if risen := [site for site, curve in curves.items() if has_risen(curve)]:
        some = f"at {len(risen)} of {len(curves)} sites ({listed(risen)})"
        yield (
            f"{RISING_LOSS} {'over all sites' if SUMMED in risen else some}: an "
            "earlier round served them better than the last. Lower train.learning_rate or "
            "method.rounds, or choose a method that stops by itself, such as ldes."
        )
    if not recipe.privacy:
        return
    for site, last in {r["site"]: r for r in records if "bytes_down" in r}.items():
        if "privacy" not in last and not last.get("reason", "").startswith(Failure.OVER_CAP):
            yield (
                f"{site} may have spent more than it last reported, as its last reply is missing. "
                "Its own ledger has the full figure."
            )
    if drowned := outcome.unjudged().get(ALL_NOISE):
        yield (
            f"The test scores of {listed(drowned)} are all privacy noise, and are not given. Hold "
            "out more test units, or raise privacy.statistics_share."
        )


def _incidents(records: Sequence[Record]) -> Iterator[str]:
    found: dict[str, list[str]] = defaultdict(list)
    for record in records:
        when = f"round {record['round']}" if "counted" in record else f"stage {record['stage']}"
        if "reason" in record:
            found[f"{record['site']} was left out, as {record['reason']}"].append(when)
        if "warning" in record:
            found[record["warning"][0].upper() + record["warning"][1:]].append(when)
    for what, whens in found.items():
        first, *others = dict.fromkeys(whens)
        yield f"{what} ({first}{f' and {len(others)} more' if others else ''})."
