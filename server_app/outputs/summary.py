"""Boils a job's records down to summary.json."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, pstdev
from typing import Any

from fedloom.messages import Failure, Spend
from fedloom.recipe import Recipe
from fedloom.report.wording import listed
from fedloom.scores.job import JobScores, names_in, record_of, scores_of
from fedloom.storage.site_folder import SPLITS
from server_app.outputs.curves import RISING_LOSS, checks, has_risen
from server_app.outputs.estimates import estimate
from server_app.outputs.folder import FORMAT
from server_app.outputs.outcome import ALL_NOISE, MOMENTS, Outcome, given_scores

Record = dict[str, Any]

_COSTS = ("steps", "tokens", "train_seconds", "bytes_up", "bytes_down")


def summarise(
    recipe: Recipe,
    sites: Sequence[str],
    records: Sequence[Record],
    status: str,
    warnings: Sequence[str] = (),
) -> dict[str, Any]:
    scored = {m: {r["site"]: r for r in records if r["stage"] == m} for m in MOMENTS}
    counted = [record for record in records if record.get("counted")]
    cost: Record = {name: sum(record.get(name, 0) for record in records) for name in _COSTS}
    if recipe.privacy:
        cost |= dict.fromkeys(("tokens", "train_seconds"))
    cost["steps_saved"] = recipe.train.steps * sum(r["state"] == "paused" for r in counted)
    cost["steps_discarded"] = cost["steps"] - sum(record.get("steps", 0) for record in counted)
    steps: dict[str, int] = defaultdict(int)
    for record in records:
        steps[record["site"]] += record.get("steps", 0)
    scores = scores_of(recipe)
    languages = _by_language(scores, scored)
    spends = {record["site"]: record["privacy"] for record in records if "privacy" in record}
    outcome = Outcome(recipe, sites, records, scores)
    by_site: Record = {s: _site(scores, s, scored) | {"steps": steps[s]} for s in sites}
    for site, facts in by_site.items():
        facts["outcome"] = outcome.sites[site].as_json() | {"reason": outcome.why_unjudged(site)}
    for record in records:
        if "kept" in record:
            by_site[record["site"]].setdefault("levels", []).append(_judgement(record))
    if recipe.privacy:
        by_site = {site: _with_privacy(facts, spends.get(site)) for site, facts in by_site.items()}
    # A method with scores of its own does not score the task's predictor.
    is_judged = status == "completed" and not recipe.method.traits.scores
    return {
        "format": FORMAT,
        "status": status,
        "method": recipe.method.name,
        "rounds": len({(record["stage"], record["round"]) for record in counted}),
        "outcome": outcome.as_json() if is_judged else None,
        **record_of(scores, recipe),
        "cost": cost,
        "sites": by_site,
        "languages": languages,
        "across_languages": {moment: _across(languages, moment) for moment in MOMENTS},
        "warnings": [
            *warnings,
            *truncation_warnings(records),
            *_never_chosen(recipe, sites, records, status),
            *_abstentions(records),
            *_incidents(records),
            *(_rising_losses(recipe, records) if status == "completed" else ()),
            *(_unheard_spends(records) + _drowned(outcome) if recipe.privacy else ()),
        ],
    }


def truncation_warnings(records: Sequence[Record]) -> list[str]:
    counts = [c for r in records if r["stage"] == "before" for c in r.get("splits", {}).values()]
    rows, cut = (sum(count[key] for count in counts) for key in ("rows", "truncated"))
    if not cut:
        return []
    return [
        f"{cut} of {rows} rows are longer than task.max_tokens or the model allows, and are cut."
    ]


def _never_chosen(
    recipe: Recipe, sites: Sequence[str], records: Sequence[Record], status: str
) -> list[str]:
    if status != "completed" or not recipe.samples_sites:
        return []
    chosen = {record["site"] for record in records if "counted" in record}
    others = [site for site in eligible_sites(sites, records) if site not in chosen]
    if not others:
        return []
    return [
        f"Never chosen to train: {listed(others)}. Their rows have no part in what is shared. "
        "Raise method.rounds or federation.participation."
    ]


def eligible_sites(sites: Iterable[str], records: Sequence[Record]) -> list[str]:
    """Those that can be chosen to train."""
    weak = {record["site"] for record in records if record.get("role") == "weak"}
    return [site for site in sites if site not in weak]


def _abstentions(records: Sequence[Record]) -> list[str]:
    sites = list(dict.fromkeys(r["site"] for r in records if r["state"] == "abstained"))
    return [
        f"Too few training rows to take part: {listed(sites)}. A real site needs as many units as "
        "its allow.min_rows."
    ] * bool(sites)


def _rising_losses(recipe: Recipe, records: Sequence[Record]) -> list[str]:
    """Not where the result goes back to the best round, for which a rise is the sign to stop."""
    if recipe.method.traits.returns_to_best_global or any("best_round" in r for r in records):
        return []
    curves = checks(recipe, records)
    risen = [site for site, curve in curves.items() if has_risen(curve)]
    return [
        f"{RISING_LOSS} at {len(risen)} of {len(curves)} sites ({listed(risen)}): an "
        "earlier round served them better than the last. Lower train.learning_rate or "
        "method.rounds, or choose a method that stops by itself, such as ldes."
    ] * bool(risen)


def _site(scores: JobScores, site: str, scored: dict[str, dict[str, Record]]) -> Record:
    mine = {moment: scored[moment].get(site, {}) for moment in MOMENTS}
    splits = mine["before"].get("splits") or mine["after"].get("splits", {})
    given = {moment: given_scores(scores, record.get("scores")) for moment, record in mine.items()}
    return {
        **given,
        "noise": {m: _noise(given[m], record.get("scores", {})) for m, record in mine.items()},
        "models": mine["after"].get("models", 1),
        "cluster": mine["after"].get("cluster"),
        "epsilon": None,
        "privacy": None,
        "rows": {split: count["rows"] for split, count in splits.items()},
        "truncated": {split: count["truncated"] for split, count in splits.items()},
    }


def _noise(given: Record, scores: Record) -> Record | None:
    if not (deviations := scores.get("deviations")):
        return None
    return {name: None if value is None else deviations.get(name) for name, value in given.items()}


def _judgement(record: Record) -> Record:
    return {key: record.get(key) for key in ("level", "kind", "cluster", "kept", "validation_loss")}


def _with_privacy(facts: Record, spend: Record | None) -> Record:
    """Adds the site's last word on its spend, and a null for each count that it withholds."""
    counts = {key: dict.fromkeys(SPLITS) | facts[key] for key in ("rows", "truncated")}
    if spend is None:
        return facts | counts
    spend = Spend.model_validate(spend).model_dump()
    return facts | counts | {"epsilon": spend["epsilon"], "privacy": spend}


def _drowned(outcome: Outcome) -> list[str]:
    sites = outcome.unjudged().get(ALL_NOISE, [])
    return [
        f"The test scores of {listed(sites)} are all privacy noise, and are not given. Hold out "
        "more test units, or raise privacy.statistics_share."
    ] * bool(sites)


def _unheard_spends(records: Sequence[Record]) -> list[str]:
    last = {record["site"]: record for record in records if "bytes_down" in record}
    return [
        f"{site} may have spent more than it last reported, as its last reply is missing. Its own "
        "ledger has the full figure."
        for site, record in last.items()
        if "privacy" not in record and not record.get("reason", "").startswith(Failure.OVER_CAP)
    ]


def _by_language(scores: JobScores, scored: dict[str, dict[str, Record]]) -> dict[str, Any]:
    """Pools the sites' test rows by language, on the same rows before and after."""
    moments = [moment for moment in MOMENTS if scored[moment]]
    parts: dict[str, dict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for site in scored["before"]:
        own = {moment: scored[moment].get(site, {}).get("languages", {}) for moment in moments}
        for language in own["before"]:
            if all(language in own[moment] for moment in moments):
                for moment in moments:
                    parts[language][moment].append(own[moment][language])
    return {
        language: {
            "rows": sum(part["rows"] for part in parts[language]["before"]),
            **{moment: _pooled(scores, parts[language][moment]) for moment in MOMENTS},
        }
        for language in sorted(parts)
    }


def _pooled(scores: JobScores, parts: Sequence[Record]) -> dict[str, float]:
    names = names_in(parts[0]) if parts else ()
    return {name: found.value for name in names if (found := estimate(parts, scores[name]))}


def _across(languages: dict[str, Any], moment: str) -> dict[str, dict[str, float]]:
    """Each language counts once. The spread is the population standard deviation."""
    values = defaultdict(list)
    for scores in languages.values():
        for metric, value in scores[moment].items():
            values[metric].append(value)
    return {metric: {"mean": fmean(v), "spread": pstdev(v)} for metric, v in values.items()}


def _incidents(records: Sequence[Record]) -> list[str]:
    found: dict[str, list[str]] = defaultdict(list)
    for record in records:
        when = f"round {record['round']}" if "counted" in record else f"stage {record['stage']}"
        if "reason" in record:
            found[f"{record['site']} was left out, as {record['reason']}"].append(when)
        if "warning" in record:
            found[record["warning"].capitalize()].append(when)
    lines = []
    for what, whens in found.items():
        first, *others = dict.fromkeys(whens)
        lines.append(f"{what} ({first}{f' and {len(others)} more' if others else ''}).")
    return lines
