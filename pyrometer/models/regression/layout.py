"""Which terms a regression has, and where each one's weights sit."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import numpy as np

from pyrometer.data.encoder import UNSEEN, Encoded, Encoder
from pyrometer.data.records import stored
from pyrometer.models.regression.curves import Curve, Stack

JOINT_LEVELS = 200  # a category with more has its levels' uncertainty kept apart from the other weights'
JOINT_BUDGET = 500  # and so has any that would take all the categories past this


@stored("effect")
@dataclass(frozen=True)
class Effect:
    """A weight for each level of the encoder's `column`-th category: an intercept, or a slope on a number.

    The levels' common scale is a latent site if `sampled`, and is otherwise fixed at its posterior mode.
    """

    name: str
    column: int
    sampled: bool
    slope_on: int | None = None

    @property
    def site(self) -> str:
        return f"{self.name}.effect"

    def locate(self, rows: Encoded) -> tuple[np.ndarray, np.ndarray]:
        """Each row's level, and what multiplies that level's weight."""
        value = np.ones(len(rows)) if self.slope_on is None else np.nan_to_num(rows.numbers[:, self.slope_on])
        return rows.codes[:, self.column], value


@stored("layout")
@dataclass(frozen=True)
class Layout:
    """`centre` and `unit` are the typical value and spread of the linear predictor, which set the priors."""

    encoder: Encoder
    curves: tuple[Curve, ...]
    effects: tuple[Effect, ...]
    centre: float
    unit: float

    @cached_property
    def gaps(self) -> list[int]:
        """The numbers for which `beta` also has a weight for an empty cell, after all the slopes."""
        return [j for j, number in enumerate(self.encoder.numbers) if number.gaps]

    @cached_property
    def spreads(self) -> dict[str, float]:
        return {number.name: number.spread for number in self.encoder.numbers}

    @cached_property
    def sizes(self) -> dict[str, int]:
        """How many weights each site has. Sites with none are left out."""
        sizes = {
            "intercept": 1,
            "beta": len(self.encoder.numbers) + len(self.gaps),
            "curves": sum(curve.size for curve in self.curves),
        } | {effect.site: len(self.encoder.categories[effect.column].levels) for effect in self.effects}
        return {site: size for site, size in sizes.items() if size}

    @cached_property
    def curve_slices(self) -> dict[str, slice]:
        return slices({curve.name: curve.size for curve in self.curves})

    @cached_property
    def _stacked(self) -> tuple[Stack | None, tuple[Curve, ...]]:
        """The curves over one number, which come first, and the surfaces."""
        simple = list(takewhile(lambda curve: len(curve.axes) == 1, self.curves))
        return Stack(simple) if simple else None, self.curves[len(simple) :]

    def joint(self, apart: Iterable[str] = ()) -> dict[str, int]:
        """The sizes of the sites whose covariance with each other is tracked."""
        excluded, spent = set(apart), 0
        for site in sorted(
            (each.site for each in self.effects if each.site not in excluded), key=self.sizes.__getitem__
        ):
            spent += self.sizes[site]
            if self.sizes[site] > JOINT_LEVELS or spent > JOINT_BUDGET:
                excluded.add(site)
        return {site: size for site, size in self.sizes.items() if site not in excluded}

    def features(self, rows: Encoded) -> np.ndarray:
        """What `beta` multiplies. An empty cell counts as the column's mean."""
        empty = np.isnan(rows.numbers)
        return np.hstack([np.where(empty, 0, rows.numbers), empty[:, self.gaps]])

    def design(self, rows: Encoded, joint: dict[str, int]) -> np.ndarray:
        """(row, weight): what multiplies each weight of the `joint` sites, laid end to end."""
        design, where = np.zeros((len(rows), sum(joint.values()))), slices(joint)
        design[:, 0] = 1
        if "beta" in where:
            design[:, where["beta"]] = self.features(rows)
        stack, surfaces = self._stacked
        if stack:
            stack.write(rows, design[:, where["curves"]])
        for curve in surfaces:
            design[:, where["curves"]][:, self.curve_slices[curve.name]] = curve.shapes(rows)
        for effect in self.effects:
            if effect.site in where:
                level, value = effect.locate(rows)
                seen = np.flatnonzero(level != UNSEEN)
                design[seen, where[effect.site].start + level[seen]] = value[seen]
        return design


def slices(sizes: dict[str, int]) -> dict[str, slice]:
    """Where each part lies when the parts are laid end to end."""
    where, start = {}, 0
    for name, size in sizes.items():
        where[name] = slice(start, start + size)
        start += size
    return where
