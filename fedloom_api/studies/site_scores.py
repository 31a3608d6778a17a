"""Reads what each site and subgroup scored in a job, simulated or downloaded from a real one."""

from collections import defaultdict
from typing import Any, NamedTuple

from fedloom.scores import Score
from server_app.outputs.estimates import Estimate, Scores, estimate, has
from server_app.outputs.stored import StoredJob

# Within one site, a smaller subgroup counts only towards that subgroup over all sites.
MIN_ROWS_WITHIN_SITE = 30


class Subject(NamedTuple):
    """Who a verdict is about: a site, all sites, a subgroup at all sites, or one at one."""

    site: str | None
    subgroup: str | None = None
    replicate: int | None = None  # where each replicate draws other sites

    def __str__(self) -> str:
        parts = " at ".join(part for part in (self.subgroup, self.site) if part is not None)
        parts = parts or "all sites"
        return parts if self.replicate is None else f"{parts}, replicate {self.replicate}"


EVERYONE = Subject(None)


class ScoredJob(StoredJob):
    @property
    def role(self) -> str:
        has_own_factor = self.recipe.task.uses_lora and self.recipe.lora.rule.private_b
        role = self.summary.get("role", self.recipe.method.traits.role)
        return "personalised" if role == "federated" and has_own_factor else role

    def replies(self, moment: str) -> dict[str, dict[str, Any]]:
        return {r["site"]: r for r in self.records if r["stage"] == moment and "scores" in r}

    def sites_with(self, moment: str, score: Score) -> set[str]:
        return {site for site, r in self.replies(moment).items() if has(r["scores"], score)}

    def estimates(
        self, moment: str, score: Score, pooled: set[str]
    ) -> dict[Subject, Estimate | None]:
        """Every site is listed, with None if it gave no such score.

        A figure over several sites is of all those in `pooled` and no other, or it is None.
        """
        replies = self.replies(moment)
        pooled = pooled if pooled <= self.sites_with(moment, score) else set()
        found = {
            Subject(site): [replies[site]["scores"]] if site in replies else []
            for site in self.summary["sites"]
        }
        found[EVERYONE] = [replies[site]["scores"] for site in sorted(pooled)]
        parts: dict[str, list[Scores]] = defaultdict(list)
        within: dict[Subject, list[Scores]] = {}
        for site, reply in replies.items():
            for column, groups in self._subgroups(reply).items():
                for value, scores in groups.items():
                    parts[f"{column} {value}"] += [scores] * (site in pooled)
                    if len(groups) > 1 and scores["rows"] >= MIN_ROWS_WITHIN_SITE:
                        within[Subject(site, f"{column} {value}")] = [scores]
        found |= {Subject(None, name): parts[name] for name in sorted(parts)}
        return {
            subject: estimate(scores, self.scores[score.name], cautious=True)
            for subject, scores in (found | within).items()
        }

    def sites_withholding_subgroups(self) -> list[str]:
        """All of them for privacy, or those with too few units."""

        def withholds(reply: dict[str, Any]) -> bool:
            listed = sum(scores["rows"] for scores in reply.get("subgroups", {}).values())
            lacks_some = self.recipe.eval.subgroup and listed < reply["scores"]["rows"]
            return bool(lacks_some or reply["scores"].get("deviations"))

        return [site for site, reply in self.replies("after").items() if withholds(reply)]

    def _subgroups(self, reply: dict[str, Any]) -> dict[str, dict[str, Scores]]:
        column = self.recipe.eval.subgroup
        chosen = {column: reply.get("subgroups", {})} if column else {}
        return {"lang": reply.get("languages", {})} | chosen
