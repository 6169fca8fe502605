"""Whether the terms that the first rows chose still suit the rows that have come since."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pyrometer.data.columns import column, has_column, id_codes
from pyrometer.data.encoder import Encoded, Encoder
from pyrometer.data.records import stored
from pyrometer.diagnostics.findings import Diagnostics, check
from pyrometer.models.regression.pilot import knot_count

_MARGIN = 0.25  # of a column's first range, beyond which a value is far from every knot
_MOST_STRAYS = 0.1  # of the rows: about what lies between two knots


@stored("regression_coverage")
@dataclass(frozen=True)
class Coverage:
    """constants: the one value of each column that was left out for having no other.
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
    def of(cls, encoder: Encoder, table: pd.DataFrame) -> Coverage:
        used = {each.name for each in encoder.numbers} | {each.name for each in encoder.categories}
        values = {name: _values(table, name) for name in encoder.remarks if name not in used}
        constants = {name: each.pop() for name, each in values.items() if len(each) == 1}
        return cls(constants, (), len(table), len(table), np.zeros(len(encoder.numbers)))

    def plus(self, encoder: Encoder, table: pd.DataFrame, rows: Encoded, smooth: bool) -> Coverage:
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
