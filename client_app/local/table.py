"""A site's rows as columns, for the methods that only add up sums."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import sparse

from client_app.gate.account import Account
from client_app.gate.errors import SiteError
from client_app.privacy.randomness import with_noise
from fedloom.messages import Failure, Instructions
from tasks.tables.frame import Floats, Frame

_VALUES_AT_ONCE = 2**22


class LocalTable:
    def __init__(self, frame: Frame, asked: Instructions, account: Account, floor: int) -> None:
        self._frame, self._asked, self._account = frame, asked, account
        self.variables = frame.variables
        self.floor = floor  # the fewest units behind any sum
        # Under masks only the cells of the sum show, so the coordinator's script looks after those.
        is_hidden = asked.masking and not asked.recipe.task.site_intercepts
        self.cell_floor = 1 if is_hidden else floor

    @property
    def rows(self) -> Frame:
        """Exact, and so not for a private job."""
        if self._asked.recipe.privacy:
            raise SiteError(Failure.BAD_REQUEST, "a private job takes no exact sums")
        return self._frame

    def has_enough(self, rows: Frame) -> bool:
        return self.floor == 1 or rows.unit_count >= self.floor

    def noisy_sum(self, name: str, values: Callable[[Frame], Any], complete: bool) -> Floats:
        """Releases the declared statistic `name`, of all rows or of the `complete` ones.

        `values` gives a line for each row, dense or sparse, which no other row may affect. A unit
        adds the mean of its rows, scaled down to a norm of at most 1.
        """
        if not (self._asked.recipe.privacy and name in self._asked.recipe.plan().statistics):
            raise SiteError(Failure.BAD_REQUEST, f"the job has no noisy statistic {name!r}")
        total = np.zeros(values(Frame.empty(self.variables)).shape[1])  # fails alike for any rows
        noise = self._account.charge(name).noise_multiplier
        frame = self._frame.complete() if complete else self._frame
        _, units, sizes = np.unique(frame.units, return_inverse=True, return_counts=True)
        at_once = max(_VALUES_AT_ONCE // len(total), 1)
        order, starts = np.argsort(units), np.append(0, sizes.cumsum())
        for first in range(0, len(sizes), at_once):
            rows = order[starts[first] : starts[min(first + at_once, len(sizes))]]
            shares = sparse.csr_array(
                (1 / sizes[units[rows]], (units[rows] - first, range(len(rows))))
            )
            with np.errstate(all="ignore"):
                total += _clipped_sum(shares @ values(frame.only(rows)))
        return with_noise(torch.from_numpy(total), noise).double().numpy()


def _clipped_sum(lines: Any) -> Any:
    """A line that is not finite counts as zero, since an error would tell of its unit."""
    norms = np.sqrt((lines * lines).sum(axis=1))
    usable = np.flatnonzero(np.isfinite(norms))
    return (1 / np.maximum(norms[usable], 1)) @ lines[usable]
