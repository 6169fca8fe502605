"""Smooth functions of one column or two: linear splines whose values at the knots have a smooth prior."""

from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np
from scipy import sparse

from pyrometer.data.encoder import Encoded
from pyrometer.data.records import stored

_MASS = 0.2  # a value that this share of rows has, such as "none", may differ by a jump from its neighbour


@stored("axis")
@dataclass(frozen=True)
class Axis:
    """Knots along the encoder's `column`-th number, or the first levels of its `column`-th category."""

    column: int
    knots: np.ndarray
    categorical: bool = False

    @classmethod
    def at_quantiles(cls, rows: Encoded, column: int, count: int, *, tails: bool = True) -> Self:
        """About `count` knots, closer together in the `tails` so that outliers bend only their own end."""
        values = rows.numbers[:, column]
        distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
        if len(distinct) <= count + 2:
            return cls(column, distinct)
        even = np.linspace(0, 1, count)
        levels = (1 - np.cos(np.pi * even)) / 2 if tails else even
        below = np.minimum(counts, counts.sum() / count).cumsum()  # a common value takes one knot, not many
        common = np.flatnonzero(counts > _MASS * counts.sum())
        chosen = np.concatenate([np.searchsorted(below, levels * below[-1]), common, common + 1])
        return cls(column, distinct[np.unique(chosen.clip(max=len(distinct) - 1))])

    def locate(self, rows: Encoded) -> tuple[np.ndarray, np.ndarray]:
        """Each row's neighbouring knots and their weights, as (row, neighbour). Unknown values weigh 0."""
        if self.categorical:
            codes = rows.codes[:, self.column, None]
            known = (codes >= 0) & (codes < len(self.knots))
            return codes * known, known.astype(float)
        position = np.interp(rows.numbers[:, self.column, None], self.knots, np.arange(len(self.knots)))
        known = position == position
        position = np.where(known, position, 0)
        index = np.minimum(position.astype(int), len(self.knots) - 2) + np.arange(2)
        return index, (1 - np.abs(position - index)) * known

    def kernel(self, rows: Encoded, reach: float) -> np.ndarray:
        """The prior covariance of the knot values, less their mean over `rows`: Matérn 3/2 in the knots' rank."""
        rank = np.linspace(0, 1, len(self.knots))
        distance = np.sqrt(3) * np.abs(rank[:, None] - rank) / reach
        kernel = np.eye(len(rank)) if self.categorical else (1 + distance) * np.exp(-distance)
        index, weight = self.locate(rows)
        centring = np.eye(len(rank)) - np.bincount(index.ravel(), weight.ravel(), len(rank)) / weight.sum()
        return centring @ kernel @ centring.T


@stored("curve")
@dataclass(frozen=True)
class Curve:
    """f(row) = basis(row) @ loadings @ weights, where `loadings` transforms independent weights to knot values.

    Over the training rows f has mean 0 and no straight-line trend, which the intercept and slopes keep, and
    unit sd for weights of unit sd. Beyond the outer knots it is constant.
    """

    name: str
    axes: tuple[Axis, ...]
    loadings: np.ndarray

    @classmethod
    def over(cls, name: str, axes: tuple[Axis, ...], rows: Encoded, reach: float, rank: int) -> Self:
        """Keeps the `rank` shapes that vary most over the rows, which are uncorrelated there."""
        basis = cls(name, axes, np.empty((0, 0))).basis(rows)
        gram = (basis.T @ basis).toarray() / len(rows)
        root = reduce(np.kron, [_root(axis.kernel(rows, reach)) for axis in axes])
        grids = np.meshgrid(*(axis.knots for axis in axes), indexing="ij")
        trends = [grid.ravel() for grid, axis in zip(grids, axes, strict=True) if not axis.categorical]
        lines = np.column_stack([np.ones(len(root)), *trends])
        root -= lines @ np.linalg.lstsq(lines.T @ gram @ lines, lines.T @ gram @ root, rcond=1e-8)[0]
        variances, shapes = np.linalg.eigh(root.T @ gram @ root)
        kept = np.flatnonzero(variances > 1e-12)[::-1][:rank]
        loadings = root @ shapes[:, kept] / np.sqrt(variances[kept].sum())
        # An eigenvector's sign is arbitrary, and a seed's draws should not depend on it.
        return cls(name, axes, loadings * np.sign(np.sqrt(np.arange(len(root)) + 1) @ loadings + 1e-300))

    @property
    def size(self) -> int:
        return self.loadings.shape[1]

    def basis(self, rows: Encoded) -> sparse.csr_array:
        """(row, knot): a row's weights on the knots around it."""
        index, weight = self.axes[0].locate(rows)
        for axis in self.axes[1:]:
            inner, share = axis.locate(rows)
            index = (index[:, :, None] * len(axis.knots) + inner[:, None]).reshape(len(rows), -1)
            weight = (weight[:, :, None] * share[:, None]).reshape(len(rows), -1)
        shape = len(rows), int(np.prod([len(axis.knots) for axis in self.axes]))
        return sparse.csr_array((weight.ravel(), index.ravel(), np.arange(len(rows) + 1) * index.shape[1]), shape)


def _root(kernel: np.ndarray) -> np.ndarray:
    variances, directions = np.linalg.eigh(kernel)
    return directions[:, 1:] * np.sqrt(variances[1:].clip(0))  # centring leaves the first with no variance
