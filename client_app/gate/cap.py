"""Holds a data set to its cap, however the coordinator chooses its jobs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from client_app.store.ledger import RECOVERED, Event
from fedloom.privacy.accounting import Release, epsilon_of
from fedloom.privacy.filter import filtered_epsilon, order_for
from fedloom.privacy.terms import Terms


@dataclass(frozen=True)
class Claim:
    """What a job would bring a data set's private events to.

    The filter is looser than the accountant. But a first job is chosen before any result exists,
    so the accountant's figure is a bound for it, as long as its plan stays and no job follows.
    """

    terms: Terms
    events: Sequence[Event]
    to_come: Sequence[Release]
    job: str = ""
    plan: str | None = None  # a digest of its budget; None once it has gone beyond that

    @property
    def needs_whole_cap(self) -> bool:
        assert self.terms.cap is not None
        return self.filtered > self.terms.cap

    def why_refused(self) -> str | None:
        cap = self.terms.cap
        assert cap is not None
        if (total := epsilon_of(self._releases, self.terms.delta)) > cap:
            return f"epsilon would reach {total:.4g}"
        mine = [event for event in self.events if event.job == self.job]
        takers = {event.job for event in self.events if (event.whole_cap or 0) >= cap}
        if others := takers - {self.job}:
            return f"{min(others)} has taken all of the cap"
        if not (takers or self.needs_whole_cap):
            return None
        # An open job of the first release has noted no plan and met no filter, and may finish.
        is_older = mine and mine[0].plan is None and self.job != RECOVERED
        planned = {release[:2] for release in self.to_come}
        keeps_plan = self.plan and all(
            event.plan == self.plan if event.plan else event.release[:2] in planned
            for event in mine
        )
        if keeps_plan and (len(mine) == len(self.events) or is_older):
            return None
        return f"by the filter, epsilon would reach {self.filtered:.4g}"

    @property
    def _releases(self) -> list[Release]:
        return [*(event.as_capped(self.terms) for event in self.events), *self.to_come]

    @cached_property
    def order(self) -> float:
        """The first job under a cap settles it, before any result could steer the choice."""
        assert self.terms.cap is not None
        noted = ((event.orders or {}).get(str(self.terms.cap)) for event in self.events)
        first = next(filter(None, noted), None)
        return first or order_for(self._releases, self.terms.cap, self.terms.delta)

    @cached_property
    def filtered(self) -> float:
        return filtered_epsilon(self._releases, self.order, self.terms.delta)
