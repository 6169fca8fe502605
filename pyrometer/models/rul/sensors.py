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
        cls,
        table: pd.DataFrame,
        fleet: Fleet,
        life: np.ndarray,
        skipped: Sequence[str],
        categorical: Sequence[str],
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
                found = sorted(set(as_ids(cells, empty=True)) - {""})
                if len(found) > _MOST_LEVELS:
                    unused[name] = f"it is text with more than {_MOST_LEVELS} levels"
                else:
                    levels[name] = found
            else:
                values = (as_yes_no if kind == "yes_no" else as_numbers)(cells, empty=True)
                if _foretells(values[fleet.order], life, fleet):
                    unused[name] = "it is made from the time of failure, which is not known beforehand"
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
    """Whether a column is the remaining life (perhaps capped, or in classes), or the time of failure."""
    known = np.isfinite(values + life)
    values, life, time = values[known], life[known], fleet.time[known]
    if len(np.unique(life)) == len(life) or not np.ptp(values):
        return len(life) > 20 and bool(np.ptp(values)) and np.allclose(values, life)
    by_life = np.argsort(life, kind="stable")
    tied = np.diff(life[by_life]) == 0
    follows_life = tied.sum() > 20 and not np.diff(values[by_life])[tied].any() and np.ptp(life + time) > 0
    return bool(follows_life or np.allclose(values, life) or np.allclose(values, life + time, rtol=1e-9))
