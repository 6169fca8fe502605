"""Term selection: a quick Gaussian fit to the training rows decides the model's terms, and how smooth each is.

Every pair of columns is screened on a grid of bins (Lou, Caruana, Gehrke and Hooker 2013). The best few are
fitted to the residuals, and the one that raises the marginal likelihood most is kept, if it does so decisively.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from pyrometer.data.encoder import Encoded, Encoder
from pyrometer.models.regression.model import Model
from pyrometer.models.regression.online.newton import empirical_bayes
from pyrometer.models.regression.online.quadratic import GaussianPosterior
from pyrometer.models.regression.terms.curves import Axis, Curve
from pyrometer.models.regression.terms.formula import Effect


class Resolution(NamedTuple):
    knots: int
    reach: float
    rank: int
    tried: int  # how many of the best screened pairs are fitted in a round


RESOLUTIONS = (Resolution(7, 0.8, 12, 12), Resolution(24, 0.12, 110, 1))
MOST_WEIGHTS = 160  # over all the surfaces: samplers and full-rank guides pay for each
_MOST_COLUMNS = 40  # which makes 780 pairs to screen in each round
_MOST_LEVELS = 16  # of a category in a pair, so that the screen's bins still hold rows
_DECISIVE = 3.0  # nats: a Bayes factor of 20, which Kass and Raftery (1995) call strong
KNOTS = 9  # about mgcv's default of 10: the prior, and not the count, sets the smoothness
REACH = 0.5  # the share of a column's knots over which its curve stays alike
MOST_CURVE_WEIGHTS = 300  # over all the curves, as the dense block costs their square for each row
SAMPLED_LEVELS = 30  # from here a category's scale is well enough determined to sample without a funnel
_ROWS_A_KNOT = 15  # the usual rule of 10 to 20 rows for each parameter


def knot_count(rows: int, numbers: int) -> int:
    return min(KNOTS, rows // _ROWS_A_KNOT, MOST_CURVE_WEIGHTS // max(numbers, 1) + 2)


def smooth_curves(encoder: Encoder, rows: Encoded) -> tuple[Curve, ...]:
    """A curve for each number with three values or more. Short or wide tables get fewer knots."""
    count = knot_count(len(rows), len(encoder.numbers))
    if count < 3:
        return ()
    axes = {number.name: Axis.at_quantiles(rows, j, count) for j, number in enumerate(encoder.numbers)}
    curves = [Curve.over(name, (axis,), rows, REACH, count) for name, axis in axes.items() if len(axis.knots) > 2]
    return tuple(curve for curve in curves if curve.size)


def level_effects(encoder: Encoder, groups: Sequence[str], slopes: Sequence[str]) -> tuple[Effect, ...]:
    """An intercept for each level of each category, and `slopes` for each level of the first of `groups`."""
    numbers = [number.name for number in encoder.numbers]
    effects = []
    for j, category in enumerate(encoder.categories):
        name = category.name
        effects.append(Effect(name, j, name in groups or len(category.levels) >= SAMPLED_LEVELS))
        if name in groups[:1]:
            effects += [Effect(f"{name}:{slope}", j, True, numbers.index(slope)) for slope in slopes]
    return tuple(effects)


def select(model: Model, rows: Encoded, y: np.ndarray, pairs: int) -> GaussianPosterior:
    """The rows' posterior at tuned scales, under the model with up to `pairs` surfaces added."""
    additive, fitted = empirical_bayes(GaussianPosterior.of_no_rows(model), rows, y)
    if not pairs:
        return additive
    formula, quadratic, slopes = model.formula, additive.quadratic, np.abs(additive.dense[0][1:])
    derivatives = model.derivatives(y, fitted, np.zeros(len(y)), quadratic.noise)
    ranking = np.array([slopes[j] + quadratic.scales.get(name, 0) for j, name in enumerate(formula.spreads)])
    if surfaces := _choose_pairs(formula.encoder, rows, derivatives, pairs, ranking):
        model = replace(model, formula=replace(formula, curves=(*formula.curves, *surfaces)))
        return empirical_bayes(GaussianPosterior.of_no_rows(model, quadratic), rows, y, fitted)[0]
    return additive


def _choose_pairs(encoder: Encoder, rows: Encoded, derivatives: np.ndarray, most: int, rank: np.ndarray) -> list[Curve]:
    """`derivatives` are the rows' at the additive fit. Of very many numbers, only the highest in `rank` are tried."""
    (gradient, weight), strongest = derivatives, sorted(np.argsort(-rank)[:_MOST_COLUMNS].tolist())
    searches = [_Search(encoder, rows, strongest, resolution) for resolution in RESOLUTIONS]
    chosen: list[Curve] = []
    while len(chosen) < most:
        room = MOST_WEIGHTS - sum(curve.size for curve in chosen)
        taken = {curve.name for curve in chosen}
        fits = [
            (*_fit(curve, rows, gradient, weight), curve)
            for search in searches
            if search.resolution.rank <= room
            for curve in search.best(gradient, weight, taken)
        ]
        gain, fitted, curve = max(fits, key=lambda fit: fit[0], default=(0, None, None))
        if curve is None or gain < _DECISIVE:
            break
        chosen.append(curve)
        gradient = gradient - weight * fitted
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

    def best(self, gradient: np.ndarray, weight: np.ndarray, taken: set[str]) -> list[Curve]:
        scores = {name: self._screen(*pair, gradient, weight) for name, pair in self.pairs.items() if name not in taken}
        best = sorted(scores, key=scores.__getitem__, reverse=True)[: self.resolution.tried]
        for name in set(best) - set(self.curves):
            axes = tuple(self.axes[each] for each in self.pairs[name])
            self.curves[name] = Curve.over(name, axes, self.rows, self.resolution.reach, self.resolution.rank)
        return [self.curves[name] for name in best if self.curves[name].size]

    def _screen(self, first: str, second: str, gradient: np.ndarray, weight: np.ndarray) -> float:
        cell = self.bins[first] * len(self.axes[second].knots) + self.bins[second]
        return _bayes_factor(np.bincount(cell, gradient), np.bincount(cell, weight))[0]


def _fit(curve: Curve, rows: Encoded, gradient: np.ndarray, weight: np.ndarray) -> tuple[float, np.ndarray]:
    """The gain in log marginal likelihood from adding `curve`, and its value at each row."""
    basis = curve.basis(rows)
    curvature, rotation = np.linalg.eigh(curve.loadings.T @ (basis.T @ (basis * weight[:, None]) @ curve.loadings))
    shapes = curve.loadings @ rotation
    gain, weights = _bayes_factor(shapes.T @ (basis.T @ gradient), curvature.clip(0))
    return gain, basis @ (shapes @ weights)


def _bayes_factor(information: np.ndarray, curvature: np.ndarray) -> tuple[float, np.ndarray]:
    """The log Bayes factor and the means of independent weights, at the best of a range of prior scales."""
    precision = (curvature.mean() + 1e-12) * np.logspace(-3, 2, 16)[:, None]
    gains = (information**2 / (curvature + precision) - np.log1p(curvature / precision)).sum(1) / 2
    return float(gains.max()), information / (curvature + precision[gains.argmax()])
