"""A table's feature columns as standardised numbers and level indices, learned from training rows alone."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pyrometer.data import columns
from pyrometer.data.dates import DAY
from pyrometer.data.records import stored
from pyrometer.errors import InputError

UNSEEN = -1
_FEW_LEVELS = 200  # up to here levels are words, whose case is noise; beyond they are ids, whose case counts
_MOSTLY_DISTINCT = 0.95


@stored("number_column")
@dataclass(frozen=True)
class Number:
    """A column of numbers, dates (in days) or yes/no answers.

    `span` is the least and greatest value in training, and `gaps` whether there were empty cells.
    """

    name: str
    kind: str
    centre: float = 0.0
    spread: float = 1.0
    span: tuple[float, float] = (0.0, 0.0)
    gaps: bool = False
    day_first: bool | None = None

    def read(self, table: pd.DataFrame) -> np.ndarray:
        """Standardised values, NaN where empty."""
        cells = columns.column(table, self.name)
        if self.kind == "date":
            values = columns.as_dates(cells, empty=True, day_first=self.day_first)
        else:
            values = (columns.as_yes_no if self.kind == "yes_no" else columns.as_numbers)(cells, empty=True)
        return (values - self.centre) / self.spread

    def original(self, standardised: np.ndarray) -> pd.Index:
        """Standardised values in the column's own units."""
        values = standardised * self.spread + self.centre
        if self.kind == "date":
            return pd.Index(np.round(values * DAY).astype("datetime64[s]"), name=self.name)
        return pd.Index([float(f"{value:.12g}") for value in values], name=self.name)


@stored("category_column")
@dataclass(frozen=True)
class Category:
    """A column of names. An empty cell is the level "".

    Among a few `words`, "Car", "car" and "car." are one level. Ids are taken exactly.
    """

    name: str
    levels: list[str] = field(default_factory=list)
    words: bool = False

    @cached_property
    def _positions(self) -> dict[str, int]:
        return dict(zip(self._keys(self.levels), range(len(self.levels)), strict=True))

    def read(self, table: pd.DataFrame) -> np.ndarray:
        """Each row's position among the levels, or `UNSEEN`."""
        codes, names = self._names(table)
        return self._find(names)[codes]

    def grow(self, table: pd.DataFrame) -> tuple[Category, np.ndarray]:
        """This category with the table's new levels after its own, and each row's position."""
        codes, names = self._names(table)
        found = self._find(names)
        new = found == UNSEEN
        new[-1] &= (codes == -1).any()
        if not new.any():
            return self, found[codes]
        common_last = np.flatnonzero(new)[np.argsort(np.bincount(codes % len(names), minlength=len(names))[new])]
        spellings = dict(zip(self._keys(names[common_last]), names[common_last], strict=True))
        added = {key: i for i, key in enumerate(sorted(spellings), len(self.levels))}
        found[new] = [added[key] for key in self._keys(names[new])]
        grown = replace(self, levels=[*self.levels, *(spellings[key] for key in added)])
        vars(grown)["_positions"] = self._positions | added  # copying is far quicker than hashing again
        return grown, found[codes]

    def original(self, codes: np.ndarray) -> pd.Index:
        return pd.Index([self.levels[code] for code in codes], name=self.name)

    def _names(self, table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        codes, names = columns.id_codes(cells := columns.column(table, self.name))
        return codes, columns.respelled(cells, names, self.levels, self._positions)

    def _find(self, names: np.ndarray) -> np.ndarray:
        position = self._positions.get
        return np.array([position(key, UNSEEN) for key in self._keys(names)])

    def _keys(self, names: Iterable[str]) -> Iterable[str]:
        if not self.words:
            return names
        return (unicodedata.normalize("NFKC", name).casefold().removesuffix(".") or name for name in names)


@dataclass(frozen=True)
class Encoded:
    """Rows as standardised numbers (row, number), NaN where empty, and level indices (row, category)."""

    numbers: np.ndarray
    codes: np.ndarray

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Any) -> Encoded:
        return Encoded(self.numbers[rows], self.codes[rows])


@stored("encoder")
@dataclass(frozen=True)
class Encoder:
    """`remarks` says, by column, what was done with it that the user may not expect."""

    numbers: tuple[Number, ...]
    categories: tuple[Category, ...]
    remarks: dict[str, str]

    @classmethod
    def learn(
        cls, table: pd.DataFrame, ignore: Iterable[str] = (), categorical: Iterable[str] = (), ids: Iterable[str] = ()
    ) -> Encoder:
        """Every column not in `ignore` is a feature, of the kind that most of its cells show.

        `categorical` and `ids` are categories whatever they hold, and in `ids` no two spellings are merged.
        """
        ignored = {columns.find_column(table, name) for name in columns.names(ignore)}
        exact = {columns.find_column(table, name) for name in columns.names(ids)}
        declared = exact | {columns.find_column(table, name) for name in columns.names(categorical)}
        numbers, categories, remarks = [], [], {}
        for label in (label for label in table.columns if label not in ignored):
            name = str(label)
            kind = "category" if label in declared else columns.kind_of(table[label])
            if kind == "empty":
                remarks[name] = "is left out: it is empty"
            elif kind == "category":
                category, remark = _category(name, table, label in declared, label in exact)
                categories += [category] if category else []
                remarks |= {name: remark} if remark else {}
            elif number := _standardised(name, kind, table):
                numbers.append(number)
            else:
                remarks[name] = "is left out: it is the same in every row"
        return cls(tuple(numbers), tuple(categories), remarks)

    def encode(self, table: pd.DataFrame) -> Encoded:
        """Finds columns by name, so they may come in any order and among others."""
        return self._encoded(table, [category.read(table) for category in self.categories])

    def grow(self, table: pd.DataFrame) -> tuple[Encoder, Encoded]:
        """An encoder that also knows the table's new levels, and the table encoded by it."""
        grown = [category.grow(table) for category in self.categories]
        encoder = replace(self, categories=tuple(category for category, _ in grown))
        return encoder, self._encoded(table, [codes for _, codes in grown])

    def notes(self) -> tuple[str, ...]:
        return tuple(f"Column {name} {remark}." for name, remark in self.remarks.items())

    def blank(self, rows: int) -> Encoded:
        """Rows with every number empty and every level unseen."""
        return Encoded(np.full((rows, len(self.numbers)), np.nan), np.full((rows, len(self.categories)), UNSEEN))

    @cached_property
    def _plain(self) -> tuple[np.ndarray, pd.Index, np.ndarray]:
        """Which numbers are neither dates nor answers, their names, and their centres and spreads."""
        chosen = [number for number in self.numbers if number.kind == "number"]
        scales = np.array([(number.centre, number.spread) for number in chosen]).reshape(-1, 2).T
        names = pd.Index([number.name for number in chosen])
        return np.array([number.kind == "number" for number in self.numbers], bool), names, scales

    def _encoded(self, table: pd.DataFrame, codes: list[np.ndarray]) -> Encoded:
        plain, names, (centres, spreads) = self._plain
        numbers = np.empty((len(table), len(self.numbers)), order="F")
        numbers[:, plain] = (columns.number_columns(table, names) - centres) / spreads
        for place in np.flatnonzero(~plain):
            numbers[:, place] = self.numbers[place].read(table)
        return Encoded(numbers, np.array(codes, int).reshape(-1, len(table)).T)


def _category(name: str, table: pd.DataFrame, declared: bool, ids: bool) -> tuple[Category | None, str]:
    """The category, unless it can carry no information, and any remark on it."""
    category, _ = Category(name).grow(table)
    count = len(category.levels)
    if not declared and count == 1:
        return None, "is left out: it is the same in every row"
    if not declared and count > max(_MOSTLY_DISTINCT * len(table), 20):
        return None, "is left out: nearly every row has its own value, as with an id"
    if not ids and count <= _FEW_LEVELS:
        category, _ = Category(name, words=True).grow(table)
    if len(category.levels) < count:
        return category, "has names that differ only in case or a full stop, which count as one"
    if not declared and columns.is_named_as_id(name):
        return category, "is read as categories, since it is named as an id"
    padded = not declared and any(map(columns.is_padded, category.levels))
    return category, "is read as categories, since some of its numbers start with 0" if padded else ""


def _standardised(name: str, kind: str, table: pd.DataFrame) -> Number | None:
    day_first = columns.date_order(columns.column(table, name)) if kind == "date" else None
    number = Number(name, kind, day_first=day_first)
    try:
        values = number.read(table)
    except InputError as error:
        raise InputError(f"{error} If the column holds categories, name it in categorical=.") from None
    filled = values[~np.isnan(values)]
    gaps = len(filled) < len(values)
    number = replace(number, span=(float(filled.min()), float(filled.max())))
    size = float(np.abs(filled).max())  # dividing by it first keeps the squares in range
    if filled.min() == filled.max():  # then all that can matter is whether the cell is filled
        return replace(number, centre=float(filled[0]), spread=size or 1.0, gaps=True) if gaps else None
    unit = filled / size
    return replace(number, centre=float(unit.mean()) * size, spread=float(unit.std()) * size, gaps=gaps)
