"""A quick Gaussian fit to the training rows, which settles the model's terms and how smooth each is."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pyrometer.data.encoder import Encoded, Encoder
from pyrometer.models.regression.curves import Axis, Curve
from pyrometer.models.regression.evidence import Evidence, Prior
from pyrometer.models.regression.families import Family
from pyrometer.models.regression.layout import Effect, Layout
from pyrometer.models.regression.leaks import copies
from pyrometer.models.regression.newton import settle
from pyrometer.models.regression.pairs import choose_pairs

KNOTS = 9
REACH = 0.5  # the share of a column's knots over which its curve stays alike
MOST_CURVE_WEIGHTS = 300
SAMPLED_LEVELS = 30  # from here a category's scale is well enough determined to sample without a funnel
_ROWS_A_KNOT = 15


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


def fit_pilot(layout: Layout, rows: Encoded, y: np.ndarray, family: Family, pairs: int) -> tuple[Layout, Evidence]:
    """The layout with up to `pairs` surfaces added, and the rows' evidence at tuned scales."""
    evidence, fitted = settle(Prior(layout, Evidence.none(layout)), rows, y, family)
    if not pairs:
        return layout, evidence
    slope, weight = family.derivatives(y, fitted, np.zeros(len(y)), evidence.noise)
    slopes = Prior(layout, evidence).posterior()[0][1:]
    ranking = np.array(
        [abs(slopes[j]) + evidence.scales.get(each.name, 0) for j, each in enumerate(layout.encoder.numbers)]
    )
    if surfaces := choose_pairs(layout.encoder, rows, slope, weight, pairs, ranking):
        layout = replace(layout, curves=(*layout.curves, *surfaces))
        evidence, _ = settle(Prior(layout, Evidence.none(layout, evidence)), rows, y, family, fitted)
    return layout, evidence


def notes(encoder: Encoder, rows: Encoded, y: np.ndarray) -> tuple[str, ...]:
    """What a user should know about the columns."""
    found = [
        f"Column {name} gives the target away, as a copy or a recoding of it would, so the scores may be far too "
        "good. Unless it is known before the target is, name it in ignore=."
        for name in copies(encoder, rows, y)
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
