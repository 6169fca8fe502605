"""Which columns are sensors, and their readings as numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pyrometer.data.columns import as_ids, as_numbers, as_yes_no, column, find_column, kind_of
from pyrometer.data.records import stored
from pyrometer.errors import InputError
from pyrometer.models.rul.fleet import Fleet

_MOST_LEVELS = 30
_FEWEST_ROWS = 20  # from which a likeness is no accident
_ROUNDING = 0.00501  # of a share written to two places
_FORETELLS = "it is made from the time of failure, which is not known beforehand"


@stored("rul.sensors")
@dataclass(frozen=True)
class Sensors:
    """Columns of `numbers` and of `answers` (yes or no), then an indicator for each of the `levels`."""

    numbers: Sequence[Any]
    answers: Sequence[Any]
    levels: Mapping[Any, Sequence[str]]
    unused: Mapping[Any, str]

    @classmethod
    def learn(
        cls, table: pd.DataFrame, fleet: Fleet, life: np.ndarray, skipped: Sequence[str], categorical: Sequence[str]
    ) -> "Sensors":
        skip, named = ({find_column(table, name) for name in each} for each in (skipped, categorical))
        numbers, answers, levels, unused = list[Any](), list[Any](), {}, {}
        for name in (name for name in table.columns if name not in skip):
            cells = table[name]
            kind = "category" if name in named else kind_of(cells)
            if kind == "empty" or cells.nunique() < 2:
                unused[name] = "it is constant"
            elif kind == "date":
                unused[name] = "it holds dates"
            elif kind == "category":
                ids = as_ids(cells, empty=True)
                found = sorted(set(ids) - {""})
                if len(found) > _MOST_LEVELS:
                    unused[name] = f"it is text or ids with more than {_MOST_LEVELS} levels"
                elif _follows(pd.factorize(ids)[0][fleet.order], life, fleet):
                    unused[name] = _FORETELLS
                else:
                    levels[name] = found
            else:
                values = (as_yes_no if kind == "yes_no" else as_numbers)(cells, empty=True)
                if _foretells(values[fleet.order], life, fleet):
                    unused[name] = _FORETELLS
                else:
                    (answers if kind == "yes_no" else numbers).append(name)
        if not (numbers or answers or levels):
            raise InputError("The table has no sensor that varies. Add a column of readings.")
        return cls(numbers, answers, levels, unused)

    @property
    def names(self) -> list[str]:
        indicators = [f"{name}={level}" for name, found in self.levels.items() for level in found]
        return [*map(str, [*self.numbers, *self.answers]), *indicators]

    def __call__(self, table: pd.DataFrame) -> np.ndarray:
        """(row, sensor), with NaN for an empty cell."""
        parts = [as_numbers(column(table, name), empty=True) for name in self.numbers]
        parts += [as_yes_no(column(table, name), empty=True) for name in self.answers]
        for name, found in self.levels.items():
            ids = as_ids(column(table, name), empty=True)
            parts += [np.where(ids == "", np.nan, ids == level) for level in found]
        return np.column_stack(parts)


def _foretells(values: np.ndarray, life: np.ndarray, fleet: Fleet) -> bool:
    """Whether a column is made from the remaining life, the time of failure, or the share of life used."""
    if _follows(values, life, fleet) or _counts_down(values, fleet):
        return True
    known = np.isfinite(values + life)
    if known.sum() <= _FEWEST_ROWS or not np.ptp(values[known]):
        return False
    values, life, time, start = values[known], life[known], fleet.time[known], fleet.time[fleet.first][known]
    made = np.allclose(values, life)
    for age in (time, time - start):
        whole = age + life
        used = np.divide(age, whole, out=np.ones(len(age)), where=whole != 0)
        shares = (np.abs(values / unit - share).max() < _ROUNDING for share in (used, 1 - used) for unit in (1, 100))
        made |= np.ptp(whole) > 0 and (np.allclose(values, whole, rtol=1e-9) or any(shares))
    return bool(made)


def _follows(values: np.ndarray, life: np.ndarray, fleet: Fleet) -> bool:
    """Whether rows of equal life always have equal values, as when the life is capped or put in classes."""
    known = np.flatnonzero(np.isfinite(values + life))
    rows = known[np.argsort(life[known], kind="stable")]
    tied = np.diff(life[rows]) == 0
    if tied.sum() <= _FEWEST_ROWS or not np.ptp(values[rows]):
        return False
    return bool(np.ptp((life + fleet.time)[rows]) and not np.diff(values[rows])[tied].any())


def _counts_down(values: np.ndarray, fleet: Fleet) -> bool:
    """Whether a column falls as time rises, as a remaining life does that runs past the unit's last row."""
    pairs = fleet.follows[1:] & np.isfinite(np.diff(values))
    falls, rises = -np.diff(values)[pairs], np.diff(fleet.time)[pairs]
    return len(falls) > _FEWEST_ROWS and np.allclose(falls, rises, rtol=1e-4, atol=0)
