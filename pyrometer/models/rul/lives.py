"""What a table says of its units' remaining lives."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pyrometer.data.columns import as_numbers, as_yes_no, column, refuse
from pyrometer.errors import InputError
from pyrometer.models.rul.fleet import Fleet


@dataclass(frozen=True)
class Lives:
    """For each sorted row, the time `left` (NaN if not given) and whether it `ends` in failure."""

    left: np.ndarray
    ends: np.ndarray
    cap: float

    @classmethod
    def of(cls, fleet: Fleet, table: pd.DataFrame, target: str | None, failed: str | None, cap: float) -> "Lives":
        if target is None:
            left = fleet.time[fleet.last] - fleet.time
        else:
            left = as_numbers(cells := column(table, target), empty=True)[fleet.order]
            fault = "and a remaining life cannot be negative"
            refuse(cells, fleet.unsorted(left < 0), fault, "Remove rows after the failure.")
            if np.isnan(left).all():
                raise InputError(f"Column {target!r} is empty. A C-MAPSS test file needs its RUL file beside it.")
        if failed is None:
            return cls(left, np.ones(len(fleet), bool), cap)
        marks = as_yes_no(cells := column(table, failed), empty=True)[fleet.order]
        ended = fleet.sums((marks == 1)[:, None], fleet.first)[:, 0] > 0
        revived = fleet.unsorted(ended & (marks == 0))
        refuse(cells, revived, "after its unit has failed", "Give each life its own unit.")
        return cls(left, ended[fleet.last], cap)

    def __getitem__(self, rows: np.ndarray) -> "Lives":
        return Lives(self.left[rows], self.ends[rows], self.cap)

    @property
    def given(self) -> np.ndarray:
        """The rows that have a life."""
        return np.flatnonzero(~np.isnan(self.left))

    @property
    def bound(self) -> np.ndarray:
        """Life is exactly this where the row `failed`, and elsewhere censored at it."""
        return np.minimum(self.left, self.cap)

    @property
    def failed(self) -> np.ndarray:
        return self.ends & (self.left < self.cap)

    @property
    def observed(self) -> np.ndarray:
        """min(life, cap), and NaN where a running unit has not yet shown it."""
        return np.where(self.ends | (self.left >= self.cap), self.bound, np.nan)
