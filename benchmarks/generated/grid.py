"""Adaptive quadrature over a few unconstrained dimensions.

Each axis is `centre + width · sinh(t)` for evenly spaced t. The trapezoid rule in t converges geometrically for a
smooth density, and a few more nodes reach far into even a Cauchy's tail.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy import special
from scipy.stats import qmc

LogDensity = Callable[[np.ndarray], np.ndarray]

EDGE_MASS = 1e-8
ALIASING = 0.015  # the error allowed to a grid with half the nodes, which is far more than the whole grid has
MOST_POINTS = 150_000
CHUNK = 2048


class Unsettled(Exception):
    """No affordable grid both holds the mass and resolves it."""


@dataclass(frozen=True)
class Axis:
    centre: float
    width: float
    step: float
    low: float
    high: float

    @property
    def t(self) -> np.ndarray:
        return self.step * np.arange(np.floor(self.low / self.step), np.ceil(self.high / self.step) + 1)

    def at(self, t: np.ndarray) -> np.ndarray:
        return self.centre + self.width * np.sinh(t)


@dataclass(frozen=True)
class Grid:
    """Nodes as (point, dimension), and their shares of the mass with one array axis to a dimension."""

    axes: list[Axis]
    points: np.ndarray
    mass: np.ndarray
    log_evidence: float

    def marginal(self, dimension: int) -> np.ndarray:
        return self.mass.sum(tuple(each for each in range(self.mass.ndim) if each != dimension))

    def sample(self, power: int) -> np.ndarray:
        """2**power quasi-random points, each spread evenly over its cell so that quantiles fall between nodes."""
        uniform = qmc.Sobol(len(self.axes) + 1, seed=0).random_base2(power)
        cells = np.unravel_index(resample(self.mass.ravel(), uniform[:, 0]), self.mass.shape)
        spread = zip(self.axes, cells, uniform.T[1:], strict=True)
        return np.column_stack([axis.at(axis.t[cell] + axis.step * (u - 0.5)) for axis, cell, u in spread])


def resample(mass: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    cumulative = np.cumsum(mass)
    return np.searchsorted(cumulative, uniform * cumulative[-1])


def integrate(log_density: LogDensity, start: list[float], least_widths: list[float]) -> Grid:
    """Close in on the mass from `start`, then widen until the edges are empty and refine until the moments settle.

    The nodes stay nearly as dense as at the centre for a few `least_widths`, so that a second mode there is found.
    """
    axes = [Axis(centre, 1.0, 0.5, -2.5, 2.5) for centre in start]
    for _ in range(3):
        grid = _evaluate(log_density, axes)
        axes = [_recentred(axis, grid.marginal(k)) for k, axis in enumerate(axes)]
    axes = [_stretched(axis, least) for axis, least in zip(axes, least_widths, strict=True)]
    for _ in range(25):
        grid = _evaluate(log_density, axes)
        coarse = _too_coarse(grid)
        axes = [_widened(axis, grid.marginal(k)) for k, axis in enumerate(axes)]
        axes = [replace(axis, step=axis.step / 1.5) if k in coarse else axis for k, axis in enumerate(axes)]
        if axes == grid.axes:
            return grid
    raise Unsettled


def _evaluate(log_density: LogDensity, axes: list[Axis]) -> Grid:
    shape = [len(axis.t) for axis in axes]
    if np.prod(shape, dtype=float) > MOST_POINTS:
        raise Unsettled
    points = np.stack(np.meshgrid(*(axis.at(axis.t) for axis in axes), indexing="ij"), -1).reshape(-1, len(axes))
    logs = np.concatenate([log_density(points[k : k + CHUNK]) for k in range(0, len(points), CHUNK)])
    logs = np.where(np.isfinite(logs), logs, -np.inf).reshape(shape)  # overflow, far out in a tail
    logs = logs + sum(np.ix_(*(np.log(axis.step * axis.width * np.cosh(axis.t)) for axis in axes)))
    log_evidence = special.logsumexp(logs)
    if not np.isfinite(log_evidence):
        raise Unsettled
    return Grid(axes, points, np.exp(logs - log_evidence), log_evidence)


def _moments(values: np.ndarray, mass: np.ndarray) -> tuple[float, float]:
    mean = mass @ values
    return mean, np.sqrt(mass @ (values - mean) ** 2)


def _recentred(axis: Axis, mass: np.ndarray) -> Axis:
    """A posterior that fits within one cell has no measurable width, so the axis shrinks by a bounded factor."""
    t, sd = _moments(axis.t, mass)
    return replace(axis, centre=axis.at(t), width=1.5 * axis.width * np.cosh(t) * max(sd, axis.step / 4))


def _stretched(axis: Axis, least_width: float) -> Axis:
    width = max(axis.width, least_width)
    return Axis(axis.centre, width, 0.28 * axis.width / width, -2.7, 2.7)


def _widened(axis: Axis, mass: np.ndarray) -> Axis:
    low, high = (0.8 * (edge > EDGE_MASS * axis.step) for edge in mass[[0, -1]])
    return replace(axis, low=axis.low - low, high=axis.high + high)


def _too_coarse(grid: Grid) -> set[int]:
    """The axes with under two nodes to an sd, or on which alternate nodes disagree about the mass, means or sds.

    Nodes alternate in stripes along each axis and in chequers across several, which catches a diagonal ridge.
    """
    coarse, scores = set(), []
    for k, axis in enumerate(grid.axes):
        mean, sd = _moments(axis.t, grid.marginal(k))
        scores.append((axis.t - mean) / max(sd, axis.step))
        if sd < 2 * axis.step:
            coarse.add(k)
    probes = [1.0, *np.ix_(*scores), *np.ix_(*(score**2 / 2 for score in scores))]
    indices = np.ix_(*map(np.arange, grid.mass.shape))
    for pattern in product([False, True], repeat=len(grid.axes)):
        alternating = set(np.flatnonzero(pattern))
        if alternating and not alternating & coarse:
            signed = grid.mass * (1 - 2 * (sum(indices[k] for k in alternating) % 2))
            if max(abs((signed * probe).sum()) for probe in probes) > ALIASING:
                coarse |= alternating
    return coarse
