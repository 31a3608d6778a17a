"""What a cohort adds up. It follows from the signed statements, so every member finds the same."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from fedloom.masking import LEAST_SITES
from fedloom.masking.figures import BREAKDOWNS
from fedloom.messages.masking import Cells, Statement, Update


@dataclass(frozen=True)
class SummedFigure:
    cells: Cells
    sites: list[str]


@dataclass(frozen=True)
class Cohort:
    statements: Mapping[str, Statement]
    weighting: str

    def digest(self, context: str) -> str:
        signed = [one.signed_text(site, context).decode() for site, one in self._in_order]
        return hashlib.sha256(json.dumps([self.weighting, signed]).encode()).hexdigest()

    @cached_property
    def updates(self) -> dict[str, Update]:
        return {site: one.update for site, one in self._in_order if one.update}

    @property
    def is_consistent(self) -> bool:
        """Whether all updates are of one kind, and from one model."""
        kinds = {
            (self.statements[site].start, one.layout, one.narrow, one.wide, one.noise is None)
            for site, one in self.updates.items()
        }
        return len(kinds) <= 1

    @property
    def lacking_updates(self) -> int:
        """How many more sites must train. Repeated updates were summed before, and hide none."""
        new = sum(update.is_new for update in self.updates.values())
        return max(LEAST_SITES - (new or len(self.updates) or LEAST_SITES), 0)

    @property
    def lane_sizes(self) -> tuple[int, int]:
        return next(((one.narrow, one.wide) for one in self.updates.values()), (0, 0))

    def weight(self, size: int) -> int:
        return size if self.weighting == "size" else 1

    @property
    def most_weight(self) -> int:
        """By the rounded sizes. The exact weights are summed too, and so correct for that."""
        return max(sum(self.weight(one.size) for one in self.updates.values()), 1)

    @property
    def honest(self) -> int:
        """The members whose shares of the noise must suffice by themselves."""
        return max(len(self.updates) - max(one.colluders for one in self.updates.values()), 1)

    @property
    def noise_share(self) -> float:
        """The noise multiplier of each member."""
        return float(max(one.noise or 0 for one in self.updates.values()) / self.honest**0.5)

    @cached_property
    def figures(self) -> dict[str, SummedFigure]:
        """Those that enough sites have measured alike, on one model."""
        alike: dict[tuple[str, str], list[str]] = defaultdict(list)
        for site, one in self._in_order:
            for name, cells in one.figures.items():
                alike[name, json.dumps([one.start, cells], sort_keys=True)].append(site)
        summed = {
            name: SummedFigure(self.statements[sites[0]].figures[name], sites)
            for (name, _), sites in sorted(alike.items(), key=lambda item: (len(item[1]), item[0]))
            if len(sites) >= LEAST_SITES and self.statements[sites[0]].figures[name]
        }
        if not all(update.is_new for update in self.updates.values()):
            summed.pop("train_loss", None)  # or a like job without the pause would show that site's
        for kind in BREAKDOWNS:
            parts = [name for name in summed if name.startswith(f"{kind}/")]
            # The whole less its summed parts is a sum too, and must not be that of a site or two.
            while parts and 0 < self._sites_left_over(kind, summed) < LEAST_SITES:
                del summed[parts.pop(0)]
        return dict(sorted(summed.items()))

    @property
    def figure_count(self) -> int:
        return sum(sum(figure.cells.values()) for figure in self.figures.values())

    def _sites_left_over(self, kind: str, summed: Mapping[str, SummedFigure]) -> int:
        return sum(
            any(
                name.startswith(f"{kind}/") and not (name in summed and site in summed[name].sites)
                for name in one.figures
            )
            for site, one in self._in_order
        )

    @cached_property
    def _in_order(self) -> list[tuple[str, Statement]]:
        return sorted(self.statements.items())
