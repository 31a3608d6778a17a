"""Did a job help? Its result against a fair reference, at each site and over all test rows."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fedloom.masking import SUMMED
from fedloom.recipe import SiteRecipe
from fedloom.report.wording import counted
from fedloom.scores import TOP_SHARE, Score
from fedloom.scores.clinical import by_label
from fedloom.scores.job import JobScores, guess_of, names_in, scores_of
from server_app.outputs.estimates import (
    Estimate,
    Scores,
    estimate,
    gain,
    has,
    is_within_noise,
    standing,
)

Record = dict[str, Any]
_Pair = tuple[Scores | None, Scores | None]  # before and after

MOMENTS = ("before", "after")
ALL_NOISE = "the test scores are all privacy noise"
AT_HOME = "the scores stay at home, where the command fedloom scores shows them"

_COMMONEST_WORDS = "always giving each site's commonest label"
_TELLING_ROWS = 5  # fewer may well get one label from a good classifier


def given_scores(scores: JobScores, reply: Scores | None) -> Record:
    """With None for a score that is all noise, or that these rows do not give."""
    if reply is None:
        return {scores.loss.name: None}
    is_exact = not reply.get("deviations")
    clinical = [score.name for score in by_label(scores.listed) if has(reply, score)]

    def given(name: str) -> Any:
        is_sound = is_exact or name in clinical or estimate([reply], scores[name])
        return reply["means"].get(name) if is_sound else None

    return {name: given(name) for name in (*names_in(reply), *clinical)}


@dataclass(frozen=True)
class Comparison:
    score: Score
    reference: Estimate | None
    result: Estimate | None
    is_noised: bool

    @property
    def gain(self) -> Estimate | None:
        if self.reference is None or self.result is None:
            return None
        return gain(self.result, self.reference, self.score.sign)

    @property
    def verdict(self) -> str:
        return "not measurable" if is_within_noise(self.gain) else standing(self.gain)

    def as_json(self) -> Record:
        parts = {"reference": self.reference, "result": self.result, "gain": self.gain}
        found: Record = {
            name: one and {"value": one.value, "interval": one.interval}
            for name, one in parts.items()
        }
        if is_within_noise(self.gain):
            found["gain"]["value"] = None
        return found | {"verdict": self.verdict}


class Outcome:
    """Read from the records alone, so that a folder of any release gets the same judgement."""

    def __init__(
        self,
        recipe: SiteRecipe,
        sites: Sequence[str],
        records: Sequence[Record],
        scores: JobScores | None = None,
        counts_sites: bool = True,
    ) -> None:
        self._counts_sites = counts_sites  # in the headline
        self.scores = scores = scores or scores_of(recipe)
        self.score = scores.main
        self._guess = guess_of(scores, recipe)
        self._starts_able = not recipe.task.is_own and "prompts" in recipe.task.traits.offers
        scored = {(r["stage"], r["site"]): r for r in records if r["stage"] in MOMENTS}
        self.has_start = not recipe.method.traits.only_scores
        if not self.has_start:  # one scoring stands for both moments
            scored |= {("before", site): record for (_, site), record in scored.items()}
        self.replies = {site: [scored.get((m, site), {}) for m in MOMENTS] for site in sites}
        if any((moment, SUMMED) in scored for moment in MOMENTS):  # of those that showed none
            self.replies[SUMMED] = [scored.get((moment, SUMMED), {}) for moment in MOMENTS]
        self._pairs = {s: (b.get("scores"), a.get("scores")) for s, (b, a) in self.replies.items()}

    @cached_property
    def against_commonest(self) -> bool:
        """A new head is no fair reference. A model that classifies as it comes is one."""
        if not (self._guess and self._starts_able):
            return self._guess is not None
        beside = _compare(list(self._pairs.values()), self.score, self._guess)
        return beside.verdict not in ("better", "no score")

    @cached_property
    def sites(self) -> dict[str, Comparison]:
        return self.by_site(self.score)

    @cached_property
    def overall(self) -> Comparison:
        """Each test row counts once, so that a site with a handful does not decide it."""
        return self.over_all_sites(self.score)

    def by_site(self, score: Score) -> dict[str, Comparison]:
        reference, pairs = self._reference(score), self._pairs.items()
        return {site: _compare([pair], score, reference) for site, pair in pairs if site != SUMMED}

    @cached_property
    def at_home(self) -> list[str]:
        """The sites of a masked job that have shown no score of their own."""
        return self.unjudged().get(AT_HOME, [])

    def over_all_sites(self, score: Score) -> Comparison:
        return _compare(list(self._pairs.values()), score, self._reference(score))

    def result_at(
        self, sites: Iterable[str], score: Score, moment: str = "after"
    ) -> Estimate | None:
        parts = (self._pairs[site][MOMENTS.index(moment)] for site in sites)
        return estimate([part for part in parts if part], score)

    def groups(self, test_only: Sequence[str]) -> dict[str, list[str]]:
        """The sets of sites over which a score is pooled. A masked sum cannot be taken apart."""
        found = {"All rows": list(self._pairs)}
        if test_only and not set(test_only) & set(self.at_home):
            found["Test-only sites"] = list(test_only)
        return found

    def languages(self, score: Score) -> dict[str, Comparison]:
        return {name: _compare(pairs, score, score) for name, pairs in self.by_language().items()}

    def by_language(self) -> dict[str, list[_Pair]]:
        pairs: dict[str, list[_Pair]] = defaultdict(list)
        for before, after in self.replies.values():
            for language, scores in before.get("languages", {}).items():
                pairs[language].append((scores, after.get("languages", {}).get(language)))
        return dict(sorted(pairs.items()))

    @cached_property
    def gives_one_label(self) -> bool:
        scored = [after for _, after in self._pairs.values() if after]
        erring = [scores for scores in scored if scores["means"].get(self.score.name) != 1]
        return any(scores["rows"] >= _TELLING_ROWS for scores in erring) and all(
            scores["means"].get(TOP_SHARE) == 1 for scores in scored
        )

    @property
    def _cannot_be_beaten(self) -> bool:
        reference = self.overall.reference
        return reference is not None and reference.value == 1 and not reference.is_noised

    @property
    def has_learnt(self) -> bool | None:
        """Whether a classifier is shown to beat the commonest label. None if nothing tells."""
        if self.gives_one_label:
            return False
        if not self.against_commonest or self.overall.gain is None or self._cannot_be_beaten:
            return None
        return self.overall.verdict == "better"

    def why_unjudged(self, site: str) -> str | None:
        if self.sites[site].gain:
            return None
        before, after = self.replies[site]
        for reply, when in ((after, "the result"), (before, "the start")):
            if "reason" in reply or not reply:
                return f"{when} has not been scored"
            if reply.get("splits", {}).get("test", {}).get("rows") == 0:
                return "there are no test rows"
            if "scores" not in reply and reply.get("masked"):
                return AT_HOME
            if "scores" not in reply:
                return "there are too few test rows to release a score (allow.min_rows)"
        if self.sites[site].result and not has(before["scores"], self._reference(self.score)):
            return f"the commonest label's {self.score} was not reported, as by an earlier Fedloom"
        return ALL_NOISE if self.sites[site].is_noised else f"the test rows give no {self.score}"

    def unjudged(self) -> dict[str, list[str]]:
        """The sites, by reason."""
        found = defaultdict(list)
        for site in self.sites:
            if reason := self.why_unjudged(site):
                found[reason].append(site)
        return found

    def headline(self) -> str:
        if self.overall.result is None or not (self.overall.reference or self.against_commonest):
            if self.overall.is_noised:
                what = "the classifier has learnt" if self._guess else "the job gained"
                return (
                    f"Whether {what} anything is not measurable: its test scores are all privacy "
                    "noise."
                )
            if self.overall.result is None:
                return "The job has no test scores, so nothing shows whether it helped."
        return self._against_commonest() if self.against_commonest else self._against_start()

    def as_json(self) -> Record:
        return {
            "text": self.headline(),
            "score": self.score.name,
            "against": "commonest" if self.against_commonest else "start",
            "has_learnt": self.has_learnt,
            **self.overall.as_json(),
        }

    def _against_commonest(self) -> str:
        one = self.overall
        figures = f"Its test {self.score} is {self._shown(one.result)}"
        if one.reference:
            figures += f", against {self._shown(one.reference)} for {_COMMONEST_WORDS}"
        if self.gives_one_label:
            finding = "has learnt nothing: it gives all test rows of a site the same label"
        elif self._cannot_be_beaten:
            finding = "cannot be judged, since each site's test rows have only its commonest label"
        elif one.gain is None:
            return f"Whether the classifier beats {_COMMONEST_WORDS} is not known. {figures}."
        elif one.verdict == "better":
            finding = "beats the commonest label"
        elif one.verdict == "not measurable":
            finding = "has not been shown to have learnt anything: no gain is measurable"
        elif one.gain.value > 0:
            finding = "has not been shown to have learnt anything: its gain could be chance"
        else:
            finding = "has learnt nothing that beats the commonest label"
        return f"The classifier {finding}. {figures}."

    def _against_start(self) -> str:
        one, subject = self.overall, f"Test {self.score}"
        before, after = self._shown(one.reference), self._shown(one.result)
        if not self.has_start:
            return f"{subject} of the given model is {after}."
        if one.gain is None:
            return f"{subject} is {after}, and there is no earlier score to compare it with."
        if one.verdict == "not measurable":
            return f"The change in test {self.score} is not measurable under the privacy noise."
        if one.verdict == "unclear":
            return f"{subject} went from {before} to {after}, which could be chance."
        moved = "rose" if one.gain.value * self.score.sign > 0 else "fell"
        warning = "The result is worse than the starting model. " * (one.verdict == "worse")
        verdicts = [site.verdict for site in self.sites.values()]
        overall = f"{warning}{subject} {moved} from {before} to {after}."
        if self.at_home or not self._counts_sites:
            return overall
        return (
            f"{overall} Of {counted(len(verdicts), 'site')}, {verdicts.count('better')} clearly "
            f"gained and {verdicts.count('worse')} clearly lost."
        )

    def _shown(self, one: Estimate | None) -> str:
        if one is None:
            return "unknown"
        if not (one.is_noised and one.interval):
            return self.score.shown(one.value)
        figures = (self.score.shown(value, rough=True) for value in (one.value, *one.interval))
        return "{} ({} to {})".format(*figures)

    def _reference(self, score: Score) -> Score:
        is_guessed = self.against_commonest and score == self.score
        return self._guess if self._guess and is_guessed else score


def _compare(pairs: Sequence[_Pair], score: Score, reference: Score) -> Comparison:
    """On the same rows both times, if any part was scored both times."""
    both = [(b, a) for b, a in pairs if b and a and has(b, reference)]
    befores, afters = ([part for pair in both or pairs if (part := pair[n])] for n in (0, 1))
    result = estimate(afters, score)
    earlier = None if result and not both else estimate(befores, reference)
    return Comparison(score, earlier, result, any(part.get("deviations") for part in afters))
