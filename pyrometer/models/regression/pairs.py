"""Choosing the pairs of columns whose joint surface explains what the additive terms left over.

Every pair is screened on a grid of bins (Lou, Caruana, Gehrke and Hooker 2013). The best few are fitted to
the residuals, and the one that raises the marginal likelihood most is kept, if it does so decisively.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from pyrometer.data.encoder import Encoded, Encoder
from pyrometer.models.regression.curves import Axis, Curve


class Resolution(NamedTuple):
    knots: int
    reach: float
    rank: int
    tried: int  # how many of the best screened pairs are fitted in a round


RESOLUTIONS = (Resolution(7, 0.8, 12, 12), Resolution(24, 0.12, 110, 1))
MOST_WEIGHTS = 160  # over all the surfaces: samplers and full-rank guides pay for each
_MOST_COLUMNS = 40
_MOST_LEVELS = 16
_DECISIVE = 3.0  # nats: a Bayes factor of 20


def choose_pairs(
    encoder: Encoder, rows: Encoded, slope: np.ndarray, weight: np.ndarray, most: int, ranking: np.ndarray
) -> list[Curve]:
    """`slope` and `weight` are the log likelihood's derivatives at the additive fit.

    Of very many numbers, only those highest in `ranking` are tried.
    """
    strongest = sorted(np.argsort(-ranking)[:_MOST_COLUMNS].tolist())
    searches = [_Search(encoder, rows, strongest, resolution) for resolution in RESOLUTIONS]
    chosen: list[Curve] = []
    while len(chosen) < most:
        room = MOST_WEIGHTS - sum(curve.size for curve in chosen)
        taken = {curve.name for curve in chosen}
        fits = [
            (*_fit(curve, rows, slope, weight), curve)
            for search in searches
            if search.resolution.rank <= room
            for curve in search.best(slope, weight, taken)
        ]
        gain, fitted, curve = max(fits, key=lambda fit: fit[0], default=(0, None, None))
        if curve is None or gain < _DECISIVE:
            break
        chosen.append(curve)
        slope = slope - weight * fitted
    return chosen


class _Search:
    def __init__(self, encoder: Encoder, rows: Encoded, numbers: list[int], resolution: Resolution) -> None:
        self.rows, self.resolution = rows, resolution
        coarse = resolution is RESOLUTIONS[0]
        axes = {encoder.numbers[j].name: Axis.at_quantiles(rows, j, resolution.knots, tails=coarse) for j in numbers}
        for j, category in enumerate(encoder.categories):
            if coarse and len(category.levels) <= _MOST_LEVELS:
                axes[category.name] = Axis(j, np.arange(len(category.levels)), categorical=True)
        fewest = 2 if coarse else resolution.knots // 2
        self.axes = {name: axis for name, axis in axes.items() if len(axis.knots) >= fewest}
        self.pairs = {" × ".join(pair): pair for pair in combinations(self.axes, 2)}
        self.bins = {}
        for name, axis in self.axes.items():
            index, share = axis.locate(rows)
            self.bins[name] = np.take_along_axis(index, share.argmax(1)[:, None], 1)[:, 0]
        self.curves: dict[str, Curve] = {}

    def best(self, slope: np.ndarray, weight: np.ndarray, taken: set[str]) -> list[Curve]:
        scores = {name: self._screen(*pair, slope, weight) for name, pair in self.pairs.items() if name not in taken}
        best = sorted(scores, key=scores.__getitem__, reverse=True)[: self.resolution.tried]
        for name in set(best) - set(self.curves):
            axes = tuple(self.axes[each] for each in self.pairs[name])
            self.curves[name] = Curve.over(name, axes, self.rows, self.resolution.reach, self.resolution.rank)
        return [self.curves[name] for name in best if self.curves[name].size]

    def _screen(self, first: str, second: str, slope: np.ndarray, weight: np.ndarray) -> float:
        cell = self.bins[first] * len(self.axes[second].knots) + self.bins[second]
        return _evidence(np.bincount(cell, slope), np.bincount(cell, weight))[0]


def _fit(curve: Curve, rows: Encoded, slope: np.ndarray, weight: np.ndarray) -> tuple[float, np.ndarray]:
    """The gain in log marginal likelihood from adding `curve`, and its value at each row."""
    basis = curve.basis(rows)
    curvature, rotation = np.linalg.eigh(curve.loadings.T @ (basis.T @ (basis * weight[:, None]) @ curve.loadings))
    shapes = curve.loadings @ rotation
    gain, weights = _evidence(shapes.T @ (basis.T @ slope), curvature.clip(0))
    return gain, basis @ (shapes @ weights)


def _evidence(information: np.ndarray, curvature: np.ndarray) -> tuple[float, np.ndarray]:
    """The log Bayes factor and the means of independent weights, at the best of a range of prior scales."""
    precision = (curvature.mean() + 1e-12) * np.logspace(-3, 2, 16)[:, None]
    gains = (information**2 / (curvature + precision) - np.log1p(curvature / precision)).sum(1) / 2
    return float(gains.max()), information / (curvature + precision[gains.argmax()])
