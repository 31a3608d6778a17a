"""Asks the sites for one sum after another, each a stage of its own."""

import json
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from fedloom.errors import JobError
from fedloom.messages import Options, Reply
from fedloom.privacy.budget import plan_budget
from fedloom.privacy.terms import Terms
from fedloom.report.wording import listed
from fedloom.tensors import Tensors, layout_of
from fedloom.tensors.exact_sums import Sums, added_up, as_digits
from server_app.job import Job
from strategies.base import Order
from tasks.tables.frame import Floats


class Summing:
    """Every sum is of the same sites, or a step would mix the likelihoods of different rows."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.asked = [site for site in job.sites if site not in job.recipe.federation.test_only]
        self.sites: list[str] = []  # those that have added to the first sum
        self.replies: dict[str, Reply] = {}  # to the last request

    def total(
        self,
        action: str,
        title: str,
        like: Sums,
        sent: Mapping[str, Floats] | None = None,
        number: int | None = None,
        **lists: Sequence[str],
    ) -> Sums:
        """`like` has the shapes of a site's sums. `number` tells the stages of one action apart."""
        order = Order(action, as_tensors(sent or {}), as_options(lists), layout_of(as_digits(like)))
        stage = action if number is None else f"{action}-{number}"
        self.replies = self.job.ask(stage, title, dict.fromkeys(self.sites or self.asked, order))
        uploads = {site: reply.tensors for site, reply in self.replies.items() if reply.tensors}
        if not uploads:
            raise JobError(
                "No site has enough usable rows: a real site needs as many patients as its "
                "allow.min_rows, and a regression uses only rows without a missing value."
            )
        if absent := [site for site in self.sites if site not in uploads]:
            raise JobError(
                f"{title}: {listed(absent)} did not take part, and every sum must be of the same "
                "sites, whatever federation.quorum says. Resume once they are back."
            )
        self.sites = list(uploads)
        return added_up(uploads.values())

    def noisy_total(
        self,
        name: str,
        title: str,
        size: int,
        sent: Mapping[str, Floats] | None = None,
        number: int | None = None,
        **lists: Sequence[str],
    ) -> tuple[Floats, float]:
        """Of a private statistic. With it comes the deviation of the noise in each cell."""
        found = self.total(f"noisy-{name}", title, {name: np.zeros(size)}, sent, number, **lists)
        noise = plan_budget(self.job.recipe, Terms()).releases[name].noise_multiplier
        return found[name], noise * len(self.sites) ** 0.5


def as_tensors(arrays: Mapping[str, Floats]) -> Tensors:
    return {name: torch.tensor(array, dtype=torch.float64) for name, array in arrays.items()}


def as_options(lists: Mapping[str, Sequence[str]]) -> Options:
    return {name: json.dumps(list(names)) for name, names in lists.items()}
