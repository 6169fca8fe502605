"""What to tell the user of the terms: columns that are collinear or give the target away, and terms outgrown."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from pyrometer.data.columns import column, has_column, id_codes
from pyrometer.data.encoder import Encoded, Encoder
from pyrometer.data.records import stored
from pyrometer.diagnostics.findings import Diagnostics, check
from pyrometer.models.regression.terms.selection import knot_count

_MARGIN = 0.25  # of a column's first range, beyond which a value is far from every knot
_MOST_STRAYS = 0.1  # of the rows: about what lies between two knots
_MOST_ROWS = 20_000
_FEWEST_ROWS = 8  # that differ from the commonest target; fewer could fall in order by chance
_ROWS_A_LEVEL = 3
_IN_ORDER = 0.995  # which lets a few cells be wrong
_FINE_ENOUGH = 0.6  # of the variance of the target's ranks; two equal bands carry 0.75


@stored("regression_coverage")
@dataclass(frozen=True)
class Coverage:
    """Whether the terms that the first rows chose still suit the rows that have come since.

    constants: the one value of each column that was left out for having no other.
    varied: those of them that have since had another.
    first, rows: how many rows chose the terms, and how many there are now.
    strays: for each number, how many rows were far out of its first range, or empty where none was.
    """

    constants: dict[str, str]
    varied: tuple[str, ...]
    first: int
    rows: int
    strays: np.ndarray

    @classmethod
    def of(cls, encoder: Encoder, table: pd.DataFrame) -> Self:
        used = {each.name for each in encoder.numbers} | {each.name for each in encoder.categories}
        values = {name: _values(table, name) for name in encoder.remarks if name not in used}
        constants = {name: each.pop() for name, each in values.items() if len(each) == 1}
        return cls(constants, (), len(table), len(table), np.zeros(len(encoder.numbers)))

    def plus(self, encoder: Encoder, table: pd.DataFrame, rows: Encoded, smooth: bool) -> Self:
        varied = [
            name
            for name, value in self.constants.items()
            if name in self.varied or (has_column(table, name) and _values(table, name) - {value, ""})
        ]
        strays = np.isnan(rows.numbers).sum(0) * np.array([not each.gaps for each in encoder.numbers], bool)
        if smooth and encoder.numbers:
            low, high = np.array([(np.array(each.span) - each.centre) / each.spread for each in encoder.numbers]).T
            margin = _MARGIN * (high - low)
            strays += ((rows.numbers < low - margin) | (rows.numbers > high + margin)).sum(0)
        return replace(self, varied=tuple(varied), rows=self.rows + len(rows), strays=self.strays + strays)

    def review(self, encoder: Encoder, smooth: bool) -> Diagnostics:
        names = [each.name for each in encoder.numbers]
        strayed = [name for name, count in zip(names, self.strays, strict=True) if count > _MOST_STRAYS * self.rows]
        then, now = (knot_count(rows, len(names)) for rows in (self.first, self.rows))
        bends = smooth and any(each.kind != "yes_no" for each in encoder.numbers)
        return (
            check(
                not self.varied,
                "column_left_out",
                f"The model leaves out {', '.join(self.varied)}, which had one value in the rows that chose its "
                "terms, and has had others since. Fit all the rows afresh.",
            )
            + check(
                not strayed,
                "terms_outgrown",
                f"Over {_MOST_STRAYS:.0%} of the rows have {', '.join(strayed)} far outside the range of the first "
                "rows, or empty where those had none. The terms chosen then cannot follow. Fit all the rows afresh.",
            )
            + check(
                not bends or now < max(3, 2 * then),
                "terms_outgrown",
                f"The curves were chosen on only {self.first} rows, and {self.rows:,} would allow finer ones. "
                "Fit all the rows afresh.",
            )
        )


def _values(table: pd.DataFrame, name: str) -> set[str]:
    codes, names = id_codes(column(table, name))
    return {str(each).casefold() for each in names[np.unique(codes)]}


def notes(encoder: Encoder, rows: Encoded, y: np.ndarray) -> tuple[str, ...]:
    """What a user should know about the columns."""
    found = [
        f"Column {name} gives the target away, as a copy or a recoding of it would, so the scores may be far too "
        "good. Unless it is known before the target is, name it in ignore=."
        for name in _copies(encoder, rows, y)
    ]
    found += [
        f"Columns {', '.join(names[:-1])} and {names[-1]} are collinear, so their slopes are known only "
        "together. Predictions are not harmed; to read the slopes, ignore one of them."
        for names in _collinear(encoder, rows)
    ]
    return (*found, *encoder.notes())


def _collinear(encoder: Encoder, rows: Encoded) -> list[list[str]]:
    """Each set of numbers in which the last is, to within 1% of its variance, a combination of the others."""
    numbers = np.nan_to_num(rows.numbers)
    gram, found = numbers.T @ numbers / len(rows), []
    independent: list[int] = []
    whitening = np.zeros_like(gram)  # row i makes the i-th independent number uncorrelated with those before
    for j in range(min(len(gram), len(rows) // 2)):  # with too few rows, any column is such a combination
        known = whitening[: len(independent)]
        weights = known.T @ (known @ gram[:, j])
        left = gram[j, j] - weights @ gram[:, j]
        if left > 0.01 * gram[j, j]:
            whitening[len(independent)] = (np.eye(1, len(gram), j)[0] - weights) / np.sqrt(left)
            independent.append(j)
        elif gram[j, j]:
            found.append([encoder.numbers[i].name for i in [*np.flatnonzero(np.abs(weights) > 0.05), j]])
    return found


def _copies(encoder: Encoder, rows: Encoded, y: np.ndarray) -> Iterator[str]:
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
