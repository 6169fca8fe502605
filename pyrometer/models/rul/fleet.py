"""A long table as units in time order, and what it says of their lives."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pyrometer.data.columns import as_ids, as_times, column
from pyrometer.errors import InputError


@dataclass(frozen=True)
class Fleet:
    """Rows sorted by unit, then time. `order` is their place in the table, and `first` their unit's start."""

    order: np.ndarray
    unit: np.ndarray
    time: np.ndarray
    first: np.ndarray

    @classmethod
    def of(cls, table: pd.DataFrame, unit: str, time: str) -> "Fleet":
        ids, times = as_ids(column(table, unit)), as_times(column(table, time))
        codes = pd.factorize(ids, sort=True)[0]
        order = np.lexsort((times, codes))
        codes, times = codes[order], times[order]
        twice = np.flatnonzero((np.diff(codes) == 0) & (np.diff(times) == 0))
        if len(twice):
            one, other = order[twice[0] : twice[0] + 2]
            raise InputError(
                f"Unit {ids[one]!r} has {time} {column(table, time).iloc[one]} twice, in rows {one + 1:,} "
                f"and {other + 1:,}. Keep one row for each unit and time, and give each life its own {unit}."
            )
        return cls(order, codes, times, np.searchsorted(codes, codes))

    def __len__(self) -> int:
        return len(self.order)

    @property
    def units(self) -> int:
        return int(self.unit[-1]) + 1

    @property
    def last(self) -> np.ndarray:
        return np.searchsorted(self.unit, self.unit, side="right") - 1

    @property
    def follows(self) -> np.ndarray:
        """Whether each row has an earlier one in its unit."""
        return np.arange(len(self)) > self.first

    def unsorted(self, values: np.ndarray) -> np.ndarray:
        """`values`, a row for each of these, in the table's order."""
        restored = np.empty_like(values)
        restored[self.order] = values
        return restored

    def sums(self, values: np.ndarray, start: np.ndarray) -> np.ndarray:
        """The sum of `values` from row `start` to each row. No unit's rounding reaches another."""
        parts = np.split(values, np.flatnonzero(~self.follows)[1:])
        totals = np.concatenate([part.cumsum(0) for part in parts])
        return totals - np.where((start > self.first)[:, None], totals[start - 1], 0)

    def filled(self, values: np.ndarray) -> np.ndarray:
        """`values`, with each NaN replaced by the unit's last reading, or by 0 before its first."""
        known = np.maximum.accumulate(np.where(np.isnan(values), -1, np.arange(len(self))[:, None]))
        return np.where(known >= self.first[:, None], np.take_along_axis(values, known, 0), 0)
