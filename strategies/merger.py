"""A merging rule applied to named sites: what each is sent, must return, and weighs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from fedloom.errors import JobError
from fedloom.messages import Reply
from fedloom.methods.base import Weighting
from fedloom.recipe import SiteRecipe
from fedloom.recipe.merge_rules import MERGE_RULES
from fedloom.tensors import Layout, Tensors, TensorView, find_defect, layout_of
from fedloom.tensors.lora import at_rank, factor_names, private_part, rank_of, uploaded_part
from strategies.merging import MERGES, Merged
from strategies.upload_store import Completed


@dataclass
class Merger:
    rule: str = "average"
    weighting: Weighting = "size"
    site_ranks: dict[str, int] = field(default_factory=dict)
    private: list[str] = field(default_factory=list)  # further weights that no site uploads
    # Remembered, because a paused site keeps its weight without reporting again.
    sizes: dict[str, int] = field(default_factory=dict)
    best_losses: dict[str, float] = field(default_factory=dict)

    @classmethod
    def from_recipe(cls, recipe: SiteRecipe) -> "Merger":
        weighting = recipe.method.weights or recipe.method.traits.weighting
        return cls(recipe.lora.merge, weighting, recipe.lora.site_ranks)

    @property
    def keeps_b_private(self) -> bool:
        return MERGE_RULES[self.rule].private_b

    def kind_of(self, site: str) -> tuple[int | None, bool]:
        """All about a site that its offer and expected upload depend on."""
        return self.site_ranks.get(site), self.keeps_b_private and site in self.sizes

    def offer(self, model: Tensors, site: str) -> Tensors:
        """The part of the global adapter that `site` trains from.

        A private B is sent, as its starting zeros, only until the site has trained its own.
        """
        sized = self._at_site_rank(model, site)
        private = private_part(sized, MERGE_RULES[self.rule]) if site in self.sizes else {}
        return {name: tensor for name, tensor in sized.items() if name not in private}

    def expected_upload(self, model: Tensors, site: str) -> Layout:
        uploaded = uploaded_part(self._at_site_rank(model, site), MERGE_RULES[self.rule])
        return layout_of({name: t for name, t in uploaded.items() if name not in self.private})

    def complete(self, model: Tensors, site: str, upload: TensorView) -> TensorView:
        """The site's adapter: its upload, and from `model` whatever it did not send."""
        return Completed(upload, self._at_site_rank(model, site))

    def note(self, replies: Mapping[str, Reply]) -> None:
        for site, reply in replies.items():
            if reply.report.train_rows is not None:
                self.sizes[site] = reply.report.train_rows
            if (loss := reply.report.validation_loss) is not None:
                self.best_losses[site] = min(loss, self.best_losses.get(site, math.inf))

    def weights(self, sites: list[str]) -> dict[str, float]:
        """Shares that add up to 1, in site order; empty if no site has any weight."""
        raw = dict.fromkeys(sorted(sites), 1.0)
        if self.weighting == "size":
            raw = {site: float(self.sizes.get(site, 0)) for site in raw}
        elif self.weighting == "loss":
            losses = [self.best_losses[site] for site in raw if site in self.best_losses]
            if sum(losses) > 0:  # equal until the first check
                typical = sum(losses) / len(losses)
                raw = {site: self.best_losses.get(site, typical) for site in raw}
        positive = {site: value for site, value in raw.items() if value > 0}
        total = sum(positive.values())
        return {site: value / total for site, value in positive.items()}

    def merge(
        self, model: Tensors, adapters: Mapping[str, TensorView], weights: Mapping[str, float]
    ) -> Merged:
        """The adapter that follows `model`, at the same rank."""
        chosen = [adapters[site] for site in weights]
        rank = rank_of(model)
        try:
            # Weights without LoRA factors are simply averaged.
            merged = MERGES[self.rule if rank else "average"](chosen, list(weights.values()), rank)
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            merged = None
        if merged is None or find_defect(merged.adapter, layout_of(model)):
            raise JobError(
                "The updates are too large to merge. Start a new job with a lower "
                "train.learning_rate."
            )
        starts = {name: model[name] for name in self.private}  # for a site that has none yet
        return Merged(
            _keep_unheld_rows(merged.adapter | starts, model), merged.error if rank else None
        )

    def _at_site_rank(self, model: Tensors, site: str) -> Tensors:
        return at_rank(model, self.site_ranks[site]) if site in self.site_ranks else model


def _keep_unheld_rows(merged: Tensors, previous: Tensors) -> Tensors:
    """Restores rows of A that no merged site held, as when the only high-rank site was late.

    Their columns of B are zero, so the product stays as it is; left at zero in both factors,
    those components could never be trained again.
    """
    restored = dict(merged)
    for _, name in factor_names(merged):
        unheld = ~merged[name].any(dim=1, keepdim=True)
        restored[name] = torch.where(unheld, previous[name], merged[name])
    return dict(sorted(restored.items()))
