"""One request's dealings with the ledger: admitted first, charged as it works, settled last."""

import math
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cached_property

from client_app.gate.errors import SiteError
from client_app.store.ledger import Event, Ledger, spent
from fedloom.messages import Failure, Instructions, Spend
from fedloom.privacy.accounting import Release, epsilon_of
from fedloom.privacy.budget import TRAINING, Budget, plan_budget
from fedloom.privacy.terms import Terms
from fedloom.recipe import Role


class Account:
    """The site works out the noise itself. A request names an epsilon, and never a charge."""

    def __init__(
        self,
        ledger: Ledger,
        terms: Terms,
        asked: Instructions,
        role: Role,
        shared: Mapping[str, Terms],
    ) -> None:
        """`shared` has the other data sets with the same people, whose spend and terms count."""
        self._shared = shared
        self._all_terms = {asked.recipe.data.name: terms, **shared}
        if not all(other.shares_passes for other in shared.values()):
            terms = terms.model_copy(update={"share_passes": False})
        self.terms = terms
        self.role = role
        self._ledger = ledger
        self._asked = asked
        self._privacy = asked.recipe.privacy
        self._unit = terms.unit_for(asked.recipe)
        self._delta = terms.delta_for(asked.recipe)
        self._pending: list[Event] = []

    @cached_property
    def budget(self) -> Budget:
        return plan_budget(self._asked.recipe, self.terms, self.role, self._asked.turns)

    @property
    def has_charges(self) -> bool:
        return bool(self._pending)

    def admit(self) -> None:
        """Refuses a job that the terms forbid or that could not finish, before a row is read."""
        for name, terms in self._all_terms.items():
            if not terms.demands_privacy:
                continue
            cause = f"these people are in the data set {name}"
            if self._privacy is None:
                raise SiteError(Failure.PRIVACY_REQUIRED, cause)
            if terms.unit and not self._unit:
                raise SiteError(Failure.OTHER_UNIT, f"{cause}, whose unit is {terms.unit}")
            if self.terms.exposure and self.terms.exposure != terms.exposure:
                raise SiteError(Failure.POLICY, f"{cause}, which has other public splits")
        if self._privacy is not None:
            if self._privacy.unit not in (None, self._unit):
                raise SiteError(Failure.OTHER_UNIT, f"the site's unit is {self._unit or 'the row'}")
            self._require_same_unit()
            self._require_room(self._events())

    def charge(self, purpose: str, steps: int = 1) -> Release:
        """Notes a release that is about to be made, and returns how it must be noised."""
        if purpose not in self.budget.releases:
            raise SiteError(Failure.BAD_REQUEST, f"the job has no budget for {purpose}")
        if steps < 1:  # a request's options can scale the steps, and fewer than none would refund
            raise SiteError(Failure.BAD_REQUEST, f"{steps} steps")
        release = self.budget.releases[purpose]._replace(steps=steps)
        event = self._event(purpose, release)
        self._require_room([*self._events(), event])
        self._pending.append(event)
        return release

    def remember(self, result: float) -> None:
        """Files the last charge's result with it."""
        self._pending[-1] = self._pending[-1].model_copy(update={"result": result})

    def recall(self, purpose: str) -> float | None:
        found = (e.result for e in self._of_job(self._events()) if e.purpose == purpose)
        return next(found, None)

    def settle(self, steps: int | None = None) -> Spend | None:
        """Writes the charges, within the transaction that stores the reply.

        A job without privacy has none, and is recorded with the `steps` that it took.
        The limits are checked once more, as another process may have spent in the meantime.
        """
        data = self._asked.recipe.data.name
        if self._privacy is None:
            purpose = TRAINING if steps else "statistics"
            self._ledger.append(data, self._event(purpose, Release(0.0, 1.0, steps or 1)))
            return None
        events = self._events()
        self._require_same_unit()
        self._require_room(events)
        for event in self._pending:
            self._ledger.append(data, event)
        total, main = spent(events, self._delta), self.budget.main
        return Spend(
            epsilon=total if math.isfinite(total) else None,
            job_epsilon=spent(self._of_job(events), self._delta),
            delta=self._delta,
            epsilon_cap=min(filter(None, (t.cap for t in self._all_terms.values())), default=None),
            unit=self._unit,
            public_splits=list(self.terms.public_splits),
            noise_multiplier=main.noise_multiplier,
            sample_rate=main.sample_rate,
        )

    def _require_same_unit(self) -> None:
        """Another data set may have another name for the patient's column."""
        for name in self._all_terms:
            for unit in {event.unit for event in self._ledger.events(name) if event.private}:
                if unit != self._unit and not (unit and self._unit and name in self._shared):
                    cause = f"the unit in the ledger of {name} is {unit or 'the row'}"
                    raise SiteError(Failure.OTHER_UNIT, cause)

    def _require_room(self, events: list[Event]) -> None:
        """For all that the job may still release, so that it is not cut off halfway."""
        assert self._privacy is not None
        mine = self._of_job(events)
        used: Counter[str] = Counter()
        for event in mine:
            used[event.purpose] += event.steps
        to_come = [
            planned._replace(steps=max(planned.steps - used[purpose], 0))
            for purpose, planned in self.budget.releases.items()
        ]
        whole_job = epsilon_of([*(e.release for e in mine), *to_come], self._privacy.delta)
        if whole_job > self._privacy.epsilon:
            raise SiteError(Failure.JOB_BUDGET, f"the job would come to epsilon {whole_job:.4g}")
        for name, terms in self._all_terms.items():
            if terms.cap is None:
                continue
            # A site that takes up `required` after plain jobs has promised nothing about those.
            if terms.epsilon_cap and not all(event.private for event in events):
                names = " or ".join(self._all_terms)
                raise SiteError(Failure.OVER_CAP, f"{names} has been used without privacy")
            total = epsilon_of([*(e.release for e in events if e.private), *to_come], terms.delta)
            if total > terms.cap:
                cause = f"epsilon would reach {total:.4g}; the cap of {name} is {terms.cap:g}"
                raise SiteError(Failure.OVER_CAP, cause)

    def _events(self) -> list[Event]:
        return [e for name in self._all_terms for e in self._ledger.events(name)] + self._pending

    def _of_job(self, events: list[Event]) -> list[Event]:
        return [event for event in events if event.job == self._asked.job]

    def _event(self, purpose: str, release: Release) -> Event:
        return Event(
            **release._asdict(),
            **self._asked.model_dump(include={"job", "stage", "round"}),
            purpose=purpose,
            unit=self._unit,
            public_splits=list(self.terms.public_splits),
            delta=self._delta,
            time=datetime.now(UTC).isoformat(timespec="seconds"),
        )
