"""A regression term by term: each one's share of a prediction, and its effect over its columns' range."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from scipy.special import ndtri

from pyrometer.data.encoder import Encoded
from pyrometer.errors import Unsupported
from pyrometer.models.regression.model import Model
from pyrometer.models.regression.moments import Moments
from pyrometer.models.regression.terms.curves import Axis
from pyrometer.models.regression.terms.formula import Formula, slices

BASELINE = "(baseline)"
_POINTS = 50  # along a number's range, besides its knots


def shares(moments: Moments, model: Model, rows: Encoded, index: pd.Index, level: float) -> pd.DataFrame:
    """A line for each row and term. A row's means add up to its log amount's or its log odds'."""
    target = model.at(grid := np.linspace(-4, 4, 9))
    offsets = np.asarray(target.loc if model.noisy else target.logits)[:, 0] - grid
    if np.ptp(offsets) > 1e-6:
        raise Unsupported("The model transforms the sum of its terms, so their shares would not add up.")
    terms = _terms(moments, model.formula)
    found = moments.terms(model.formula, rows, terms)
    found[0, :, 0] += offsets.mean()
    lines = pd.MultiIndex.from_product([index.to_flat_index(), list(terms)], names=[index.name, "term"])
    return _table(found[0].ravel(), found[1].ravel(), lines, level)


def effect_curves(moments: Moments, formula: Formula, level: float) -> dict[str, pd.DataFrame]:
    """Each term on a grid: its index is the column's values or levels, or a pair's in two index levels."""
    encoder, terms = formula.encoder, _terms(moments, formula)
    grids: dict[str, tuple[Axis, ...]] = {}
    for j, number in enumerate(encoder.numbers):
        low, high = (np.array(number.span) - number.centre) / number.spread
        knots = [curve.axes[0].knots for curve in formula.curves if curve.name == number.name]
        between = np.linspace(low, high, 2 if number.kind == "yes_no" else _POINTS)
        grids[number.name] = (Axis(j, np.unique(np.concatenate([between, *knots]).round(12))),)
    grids |= {curve.name: curve.axes for curve in formula.curves if len(curve.axes) > 1}
    tables = {}
    for name, axes in grids.items():
        points = [grid.ravel() for grid in np.meshgrid(*(axis.knots for axis in axes), indexing="ij")]
        rows, labels = encoder.blank(len(points[0])), []
        for axis, values in zip(axes, points, strict=True):
            (rows.codes if axis.categorical else rows.numbers)[:, axis.column] = values
            labels.append((encoder.categories if axis.categorical else encoder.numbers)[axis.column].original(values))
        index = labels[0] if len(labels) == 1 else pd.MultiIndex.from_arrays(labels)
        mean, variance = moments.terms(formula, rows, {name: terms[name]})[..., 0]
        tables[name] = _table(mean, variance, index, level)
    for effect in formula.effects:
        category, own = encoder.categories[effect.column], terms[effect.name]
        mean, sd = moments.apart.get(effect.site, (moments.mean[own], np.sqrt(moments.covariance[own, own])))
        spread = 1 if effect.slope_on is None else encoder.numbers[effect.slope_on].spread
        index = pd.Index(category.levels, name=category.name)
        tables[effect.name] = _table(mean / spread, (sd / spread) ** 2, index, level)
    return tables


def _terms(moments: Moments, formula: Formula) -> dict[str, np.ndarray]:
    """Each term's positions in the dense block. A number's slope, gap and curve are one term."""
    where = {site: np.arange(part.start, part.stop) for site, part in slices(moments.joint).items()}
    numbers = formula.encoder.numbers
    parts: dict[str, list[Iterable[int]]] = {BASELINE: [where["intercept"]]}
    for position, j in enumerate([*range(len(numbers)), *formula.gaps]):
        parts.setdefault(numbers[j].name, []).append(where["beta"][[position]])
    for name, part in formula.curve_slices.items():
        parts.setdefault(name, []).append(where["curves"][part])
    parts |= {effect.name: [where.get(effect.site, [])] for effect in formula.effects}
    return {name: np.array([i for each in found for i in each], int) for name, found in parts.items()}


def _table(mean: np.ndarray, variance: np.ndarray, index: pd.Index, level: float) -> pd.DataFrame:
    sd, z = np.sqrt(variance), ndtri(0.5 + level / 2)
    return pd.DataFrame({"mean": mean, "sd": sd, "lower": mean - z * sd, "upper": mean + z * sd}, index)
