"""A regression term by term: each one's share of a prediction, and its effect over its columns' range."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from scipy.special import ndtri

from pyrometer.data.encoder import Encoded
from pyrometer.models.regression.belief import Belief, chunks
from pyrometer.models.regression.curves import Axis
from pyrometer.models.regression.layout import Layout, slices

BASELINE = "(baseline)"
_POINTS = 50  # along a number's range, besides its knots


def shares(belief: Belief, layout: Layout, rows: Encoded, index: pd.Index, level: float) -> pd.DataFrame:
    """A line for each row and term. A row's means add up to its predictor's."""
    terms = _terms(belief, layout)
    moments = np.concatenate([_moments(belief, layout, chunk, terms) for chunk in chunks(rows)])
    lines = pd.MultiIndex.from_product([index.to_flat_index(), list(terms)], names=[index.name, "term"])
    return _table(moments.reshape(-1, 2), lines, level)


def effect_curves(belief: Belief, layout: Layout, level: float) -> dict[str, pd.DataFrame]:
    """Each term on a grid: its index is the column's values or levels, or a pair's in two index levels."""
    encoder, terms = layout.encoder, _terms(belief, layout)
    grids: dict[str, tuple[Axis, ...]] = {}
    for j, number in enumerate(encoder.numbers):
        low, high = (np.array(number.span) - number.centre) / number.spread
        knots = [curve.axes[0].knots for curve in layout.curves if curve.name == number.name]
        between = np.linspace(low, high, 2 if number.kind == "yes_no" else _POINTS)
        grids[number.name] = (Axis(j, np.unique(np.concatenate([between, *knots]).round(12))),)
    grids |= {curve.name: curve.axes for curve in layout.curves if len(curve.axes) > 1}
    tables = {}
    for name, axes in grids.items():
        points = [grid.ravel() for grid in np.meshgrid(*(axis.knots for axis in axes), indexing="ij")]
        rows, labels = encoder.blank(len(points[0])), []
        for axis, values in zip(axes, points, strict=True):
            (rows.codes if axis.categorical else rows.numbers)[:, axis.column] = values
            labels.append((encoder.categories if axis.categorical else encoder.numbers)[axis.column].original(values))
        index = labels[0] if len(labels) == 1 else pd.MultiIndex.from_arrays(labels)
        tables[name] = _table(_moments(belief, layout, rows, {name: terms[name]})[:, 0], index, level)
    for effect in layout.effects:
        category, own = encoder.categories[effect.column], terms[effect.name]
        mean, sd = belief.apart.get(effect.site, (belief.mean[own], np.sqrt(belief.covariance[own, own])))
        unit = 1 if effect.slope_on is None else encoder.numbers[effect.slope_on].spread
        index = pd.Index(category.levels, name=category.name)
        tables[effect.name] = _table(np.column_stack([mean, sd**2 / unit]) / unit, index, level)
    return tables


def _terms(belief: Belief, layout: Layout) -> dict[str, np.ndarray]:
    """Each term's positions among the joint weights. A number's slope, gap and curve are one term."""
    where = {site: np.arange(part.start, part.stop) for site, part in slices(belief.joint).items()}
    numbers = layout.encoder.numbers
    parts: dict[str, list[Iterable[int]]] = {BASELINE: [where["intercept"]]}
    for position, j in enumerate([*range(len(numbers)), *layout.gaps]):
        parts.setdefault(numbers[j].name, []).append(where["beta"][[position]])
    for name, part in layout.curve_slices.items():
        parts.setdefault(name, []).append(where["curves"][part])
    parts |= {effect.name: [where.get(effect.site, [])] for effect in layout.effects}
    return {name: np.array([i for each in found for i in each], int) for name, found in parts.items()}


def _moments(belief: Belief, layout: Layout, rows: Encoded, terms: dict[str, np.ndarray]) -> np.ndarray:
    """(row, term, 2): each term's mean and variance."""
    design = layout.design(rows, belief.joint)
    moments = {name: np.stack(belief.linear(design, weights)) for name, weights in terms.items()}
    for effect in layout.effects:
        if effect.name in moments:
            moments[effect.name] += belief.beside(effect, rows)
    for number, variance in zip(layout.encoder.numbers, belief.unfilled(layout, rows).T, strict=True):
        if number.name in moments:
            moments[number.name][1] += variance
    return np.stack(list(moments.values())).transpose(2, 0, 1)


def _table(moments: np.ndarray, index: pd.Index, level: float) -> pd.DataFrame:
    mean, sd = moments[:, 0], np.sqrt(moments[:, 1])
    reach = ndtri(0.5 + level / 2) * sd
    return pd.DataFrame({"mean": mean, "sd": sd, "lower": mean - reach, "upper": mean + reach}, index)
