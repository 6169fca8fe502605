"""Holding rows out: at random, by time, or by unit. Both parts keep the table's order and index."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from pyrometer.data.columns import as_ids, as_times, column
from pyrometer.errors import InputError

Split = tuple[pd.DataFrame, pd.DataFrame]


def split_at_random(table: pd.DataFrame, share: float, seed: int, strata: np.ndarray | None = None) -> Split:
    """A random `share` of the rows, and that share of each of the `strata` if a row's is given."""
    order = np.random.default_rng(seed).permutation(len(table))
    if strata is not None:
        order = order[np.argsort(strata[order], kind="stable")]
    count = _count(len(table), share, "rows")
    held = np.zeros(len(table), bool)
    held[order[((np.arange(count) + 0.5) * len(table) / count).astype(int)]] = True
    return table[~held], table[held]


def split_by_time(table: pd.DataFrame, time: Hashable, share: float) -> Split:
    """The latest `share` of the rows, as nearly as can be without parting rows of the same time."""
    times = as_times(column(table, time))
    distinct, counts = np.unique(times, return_counts=True)
    _count(len(distinct), share, f"distinct times in {time!r}")
    later = len(table) - counts.cumsum()[:-1]
    held = times > distinct[np.abs(later - share * len(table)).argmin()]
    return table[~held], table[held]


def split_by_unit(table: pd.DataFrame, unit: Hashable, share: float, seed: int) -> Split:
    """Every row of a random `share` of the units."""
    codes, units = pd.factorize(as_ids(column(table, unit)), sort=True)
    count = _count(len(units), share, f"units in {unit!r}")
    held = np.random.default_rng(seed).permutation(len(units))[codes] < count
    return table[~held], table[held]


def _count(total: int, share: float, things: str) -> int:
    if not 0 < share < 1:
        raise InputError(f"The share to hold out must lie between 0 and 1, such as 0.2, not {share!r}.")
    if total < 2:
        raise InputError(f"Holding data out takes at least 2 {things}, and there are {total}.")
    return min(max(round(share * total), 1), total - 1)
