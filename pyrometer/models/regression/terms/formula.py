"""Which terms a regression has, and where each one's weights sit."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from pyrometer.data.encoder import UNSEEN, Encoded, Encoder
from pyrometer.data.records import stored
from pyrometer.models.regression.terms.curves import Curve

DENSE_LEVELS = 200  # a category with more is a diagonal block, as the dense one costs its size squared for each row
DENSE_BUDGET = 500  # and so is any that would take all the categories past this
_CHUNK = 512  # rows, whose work then stays in the cache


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
class Formula:
    """`centre` and `unit` are the linear predictor's typical value and scale, which the model's priors follow."""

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
    def _ramps(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, sparse.csr_array]:
        """The curves over one number, as one product: each is the sum of its rises, times the share of each passed."""
        curves = [curve for curve in self.curves if len(curve.axes) == 1]
        knots = [np.append(-1e100, curve.axes[0].knots) for curve in curves]  # the first rise is always passed
        columns = np.repeat([curve.axes[0].column for curve in curves], [len(each) - 1 for each in knots])
        starts, spans = np.hstack([[each[:-1], np.append(1, np.diff(each[1:]))] for each in knots])[..., None]
        rises = [sparse.csr_array(np.diff(curve.loadings, axis=0, prepend=0).T) for curve in curves]
        return columns, starts, spans, sparse.block_diag(rises, "csr")

    def scale_sites(self, scales: Mapping[str, float]) -> dict[str, np.ndarray]:
        """The terms' `scales` (1 unless given) as values of the model's sites."""
        sites = {f"{effect.name}.scale": np.array(scales.get(effect.name, 1.0)) for effect in self.effects}
        curves = np.array([scales.get(curve.name, 1.0) for curve in self.curves])
        return sites | {"curve_scales": curves} if self.curves else sites

    def dense_sizes(self, diagonal: Iterable[str] = ()) -> dict[str, int]:
        """The sizes of the sites in the dense block, whose covariance with each other is tracked."""
        excluded, spent = set(diagonal), 0
        for site in sorted(
            (each.site for each in self.effects if each.site not in excluded), key=self.sizes.__getitem__
        ):
            spent += self.sizes[site]
            if self.sizes[site] > DENSE_LEVELS or spent > DENSE_BUDGET:
                excluded.add(site)
        return {site: size for site, size in self.sizes.items() if site not in excluded}

    def features(self, rows: Encoded) -> np.ndarray:
        """What `beta` multiplies. An empty cell counts as the column's mean."""
        empty = np.isnan(rows.numbers)
        return np.hstack([np.where(empty, 0, rows.numbers), empty[:, self.gaps]])

    def design(self, rows: Encoded, dense: dict[str, int]) -> np.ndarray:
        """(row, weight): what multiplies each weight of the `dense` sites, laid end to end."""
        design, where = np.zeros((len(rows), sum(dense.values()))), slices(dense)
        design[:, 0] = 1
        if "beta" in where:
            design[:, where["beta"]] = self.features(rows)
        if self.curves:
            (columns, starts, spans, rises), curves = self._ramps, design[:, where["curves"]]
            for part in (slice(start, start + _CHUNK) for start in range(0, len(rows), _CHUNK)):
                passed = np.minimum(np.fmax((rows.numbers[part].T[columns] - starts) / spans, 0), 1)
                curves[part, : rises.shape[0]] = (rises @ passed).T
            for surface in (curve for curve in self.curves if len(curve.axes) > 1):
                curves[:, self.curve_slices[surface.name]] = surface.basis(rows) @ surface.loadings
        for effect in self.effects:
            if effect.site in where:
                level, value = effect.locate(rows)
                seen = np.flatnonzero(level != UNSEEN)
                design[seen, where[effect.site].start + level[seen]] = value[seen]
        return design

    def plain(self, rows: Encoded) -> sparse.csr_array:
        """The design of a point estimate: straight lines, and a weight for each level."""
        parts = [sparse.csr_array(np.column_stack([np.ones(len(rows)), self.features(rows)]))]
        for category, codes in zip(self.encoder.categories, rows.codes.T, strict=True):
            index = np.int32(codes.clip(0)), np.arange(len(rows) + 1, dtype=np.int32)  # as scikit-learn needs
            parts.append(sparse.csr_array(((codes != UNSEEN) * 1.0, *index), (len(rows), len(category.levels))))
        return sparse.hstack(parts, "csr")


def slices(sizes: dict[str, int]) -> dict[str, slice]:
    """Where each part lies when the parts are laid end to end."""
    where, start = {}, 0
    for name, size in sizes.items():
        where[name] = slice(start, start + size)
        start += size
    return where
