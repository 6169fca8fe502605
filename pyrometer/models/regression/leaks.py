"""Features that give the target away: a copy of it, in other units, rounded, banded or under other names."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from pyrometer.data.encoder import Encoded, Encoder

_MOST_ROWS = 20_000
_FEWEST_ROWS = 8  # that differ from the commonest target; fewer could fall in order by chance
_ROWS_A_LEVEL = 3
_IN_ORDER = 0.995  # which lets a few cells be wrong
_FINE_ENOUGH = 0.6  # of the variance of the target's ranks; two equal bands carry 0.75


def copies(encoder: Encoder, rows: Encoded, y: np.ndarray) -> Iterator[str]:
    """The columns whose values, levels or empty cells put the rows in the target's order."""
    kept = np.random.default_rng(0).permutation(len(y))[:_MOST_ROWS]
    kept = kept[np.argsort(y[kept])]
    ranks = pd.Series(y[kept]).rank().to_numpy()
    for number, values in zip(encoder.numbers, rows.numbers[kept].T, strict=True):
        empty = np.isnan(values)
        if _orders(values[~empty], ranks[~empty]) or (number.gaps and _orders(empty, ranks)):
            yield number.name
    for category, codes in zip(encoder.categories, rows.codes[kept].T, strict=True):
        levels = pd.Series(ranks).groupby(codes)
        if len(ranks) >= _ROWS_A_LEVEL * levels.ngroups and _orders(levels.transform("mean").to_numpy(), ranks):
            yield category.name


def _orders(values: np.ndarray, ranks: np.ndarray) -> bool:
    """Whether the rising `ranks` are nearly what they would be if they rose, or fell, with `values`."""
    if not len(ranks) or (ranks != ranks[len(ranks) // 2]).sum() < _FEWEST_ROWS:
        return False
    _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
    ranks = ranks - ranks.mean()
    sums = np.bincount(group, ranks)
    for ordered in (ranks, ranks[::-1]):
        ideal = np.add.reduceat(ordered, sizes.cumsum() - sizes)
        most = ideal @ (ideal / sizes)
        if most >= _FINE_ENOUGH * (ranks @ ranks) and sums @ (ideal / sizes) >= _IN_ORDER * most:
            return True
    return False
