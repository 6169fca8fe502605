"""From a wide table to a standardised matrix, without a pass through pandas for each column."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from pyrometer.data.columns import as_ids, column, find_column, is_named_as_id, kind_of, number_columns
from pyrometer.data.records import stored
from pyrometer.errors import InputError


@stored("gene_matrix")
@dataclass(frozen=True, eq=False)
class Matrix:
    """The numeric columns, then an indicator for each level of each category, all standardised.

    An empty cell stands at its column's mean. `unused` names the columns that were left out, with the reason.
    """

    numeric: list[Hashable]
    levels: dict[Hashable, list[str]]
    centre: np.ndarray
    scale: np.ndarray
    unused: dict[Hashable, str]

    @classmethod
    def learn(cls, table: pd.DataFrame, skip: Sequence[Hashable], categorical: Sequence[Hashable]) -> "Matrix":
        skipped, chosen = ({find_column(table, name) for name in names} for names in (skip, categorical))
        numeric, levels, unused = [], {}, {}
        for name, dtype in table.dtypes.items():
            if name in skipped:
                continue
            plain = dtype.kind in "biuf" and not is_named_as_id(name)
            kind = "category" if name in chosen else "number" if plain else kind_of(table[name])
            if kind == "number":
                numeric.append(name)
            elif len(found := sorted(set(as_ids(table[name], empty=True)) - {""})) <= len(table) / 2 or name in chosen:
                levels[name] = found
            else:
                unused[name] = "it names the samples"
        raw = np.ma.masked_invalid(cls(numeric, levels, np.zeros(0), np.zeros(0), unused)._raw(table))
        varies = (raw.max(0) > raw.min(0)).filled(False) if raw.size else np.zeros(0, bool)
        if not varies.any():
            raise InputError("No column varies between the samples, so there is nothing to predict from.")
        return cls(numeric, levels, raw.mean(0).filled(0), np.where(varies, raw.std(0).filled(0), np.inf), unused)

    @property
    def names(self) -> list[str]:
        return [*map(str, self.numeric), *(f"{name}={level}" for name, found in self.levels.items() for level in found)]

    def __call__(self, table: pd.DataFrame) -> np.ndarray:
        return np.nan_to_num((self._raw(table) - self.centre) / self.scale)

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self.numeric)

    def _raw(self, table: pd.DataFrame) -> np.ndarray:
        indicators = []
        for name, found in self.levels.items():
            labels = as_ids(column(table, name), empty=True)[:, None]
            known = np.isin(labels, found)
            indicators.append(np.where(known, labels == np.array(found, object), np.nan))
        return np.column_stack([number_columns(table, self._index), *indicators])
