"""The marginal posterior of each latent scalar of a design.

Moments and class probabilities are sums over the grid. Quantiles come from draws, and are good to about 0.03 sd.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.generated.density import (
    GROUP,
    GROUP_CLASS,
    INVERSE_LINK,
    POINT,
    REGIME,
    ROW_CLASS,
    Conditional,
    condition,
    constrain,
    log_prior,
)
from benchmarks.generated.design import Design
from benchmarks.generated.grid import Grid, integrate, resample
from benchmarks.generated.priors import Values

LEVELS = (0.16, 0.5, 0.84)
HEAVY_KURTOSIS = 10.0
LOG2_DRAWS = 15
NEGLIGIBLE = 1e-13


@dataclass(frozen=True)
class Continuous:
    """`quantiles` are at `LEVELS`. Where tails are heavy, the moments may be those of a truncated infinity."""

    mean: float
    sd: float
    kurtosis: float
    quantiles: np.ndarray

    @property
    def heavy(self) -> bool:
        return not self.kurtosis <= HEAVY_KURTOSIS


@dataclass(frozen=True)
class Discrete:
    probs: np.ndarray


Truth = dict[str, list[Continuous] | list[Discrete]]  # each site's scalars, in row-major order


def posterior_grid(design: Design) -> Grid:
    def log_density(free: np.ndarray) -> np.ndarray:
        values, log_jacobian = constrain(design, free)
        return log_jacobian + log_prior(design, values) + condition(design, values).log_likelihood

    # Relabelling every class by one offset, and moving the intercept back, gives a second mode.
    relabels = any(site and site.offsets is not None for site in (design.group_class, design.row_class))
    start, least_widths = [], []
    for name, parameter in design.parameters.items():
        start += parameter.start()
        least_widths += [0.7 if relabels and name == "intercept" else 0.0] * parameter.dimensions
    with np.errstate(all="ignore"):
        return integrate(log_density, start, least_widths)


def solve(design: Design) -> Truth:
    grid = posterior_grid(design)
    held = grid.mass.ravel() > NEGLIGIBLE
    mass = grid.mass.ravel()[held]
    with np.errstate(all="ignore"):
        values, draws = (constrain(design, free)[0] for free in (grid.points[held], grid.sample(LOG2_DRAWS)))
        truth: Truth = _globals(design, mass, values, draws)
        if design.discrete or design.effects:
            truth |= _locals(design, mass, condition(design, values))
    return truth


def _globals(design: Design, mass: np.ndarray, values: Values, draws: Values) -> Truth:
    sites = {name: (values[name], draws[name]) for name, prior in design.parameters.items() if prior.dimensions}
    if design.has_baseline:
        sites["baseline"] = tuple(map(INVERSE_LINK[design.link], sites["intercept"]))
    return {
        name: [_mixture(mass, *column) for column in zip(*(np.atleast_2d(each.T) for each in pair), strict=True)]
        for name, pair in sites.items()
    }


def _locals(design: Design, mass: np.ndarray, given: Conditional) -> Truth:
    regime = mass.reshape(-1, 1, 1, 1, 1, 1) * given.regime
    group_class, truth = regime * given.group_class, {}
    if design.regime:
        truth[design.regime.name] = _classes(regime, REGIME)
    if design.group_class:
        truth[design.group_class.name] = _classes(group_class, GROUP_CLASS)
    if design.row_class:
        truth[design.row_class.name] = _classes(group_class * given.row_class, ROW_CLASS)
    if given.effect:
        law, shapes = given.effect
        by_group = np.moveaxis(np.broadcast_arrays(group_class, *shapes), 1 + GROUP, 0)
        truth["effect"] = [_effect(law, *columns.reshape(len(columns), -1)) for columns in by_group]
    return truth


def _classes(joint: np.ndarray, axis: int) -> list[Discrete]:
    probs = joint.sum(tuple({POINT, REGIME, GROUP_CLASS, ROW_CLASS} - {axis}))
    return [Discrete(each) for each in probs.reshape(len(probs), -1).T]


def _effect(law: Any, mass: np.ndarray, *shapes: np.ndarray) -> Continuous:
    held = mass > NEGLIGIBLE
    mass, shapes = mass[held], [each[held] for each in shapes]
    chosen = resample(mass, (np.arange(2**LOG2_DRAWS) + 0.5) / 2**LOG2_DRAWS)
    draws = law.rvs(*(each[chosen] for each in shapes), random_state=np.random.default_rng(0))
    means, *higher = law.stats(*shapes, moments="mvsk")
    return _mixture(mass, means, draws, *higher)


def _mixture(
    mass: np.ndarray, means: np.ndarray, draws: np.ndarray, variance: Any = 0.0, skew: Any = 0.0, excess: Any = 0.0
) -> Continuous:
    """A mixture of components that have these moments, and by default of point masses."""
    mass = mass / mass.sum()
    mean = mass @ means
    gap = means - mean
    second = mass @ (gap**2 + variance)
    fourth = mass @ (gap**4 + 6 * gap**2 * variance + 4 * gap * skew * variance**1.5 + (excess + 3) * variance**2)
    return Continuous(mean, np.sqrt(second), fourth / second**2, np.quantile(draws, LEVELS))
