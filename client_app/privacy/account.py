"""One request's dealings with the ledger: admitted first, charged as it works, settled last."""

import math
from collections import Counter
from datetime import UTC, datetime
from functools import cached_property

from client_app.errors import SiteError
from client_app.privacy.ledger import Event, Ledger, spent
from fedloom.messages import Failure, Instructions, Spend
from fedloom.privacy.accounting import Release, epsilon_of
from fedloom.privacy.budget import TRAINING, Budget, plan_budget
from fedloom.privacy.terms import Terms
from fedloom.recipe import Role


class Account:
    """The site works out the noise itself. A request names an epsilon, and never a charge."""

    def __init__(self, ledger: Ledger, terms: Terms, asked: Instructions, role: Role) -> None:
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
        if self._privacy is None:
            if self.terms.demands_privacy:
                raise SiteError(Failure.PRIVACY_REQUIRED)
        elif self._privacy.unit not in (None, self._unit):
            raise SiteError(Failure.OTHER_UNIT, f"the site's unit is {self._unit or 'the row'}")
        else:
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
        self._require_room(events)
        for event in self._pending:
            self._ledger.append(data, event)
        total, main = spent(events, self._delta), self.budget.main
        return Spend(
            epsilon=total if math.isfinite(total) else None,
            job_epsilon=spent(self._of_job(events), self._delta),
            delta=self._delta,
            epsilon_cap=self.terms.epsilon_cap,
            unit=self._unit,
            public_splits=list(self.terms.public_splits),
            noise_multiplier=main.noise_multiplier,
            sample_rate=main.sample_rate,
        )

    def _require_room(self, events: list[Event]) -> None:
        """For all that the job may still release, so that it is not cut off halfway."""
        assert self._privacy is not None
        if other := next((e for e in events if e.private and e.unit != self._unit), None):
            raise SiteError(Failure.OTHER_UNIT, f"the ledger's unit is {other.unit or 'the row'}")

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
        if (cap := self.terms.epsilon_cap) is None:
            return
        total = epsilon_of([*(e.release for e in events), *to_come], self._delta)
        if math.isinf(total):
            raise SiteError(Failure.OVER_CAP, "the data set has been used without privacy")
        if total > cap:
            raise SiteError(
                Failure.OVER_CAP, f"epsilon would reach {total:.4g}; the cap is {cap:g}"
            )

    def _events(self) -> list[Event]:
        return self._ledger.events(self._asked.recipe.data.name) + self._pending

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
