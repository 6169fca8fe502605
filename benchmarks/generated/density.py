"""A design's density in NumPy, with discrete latents enumerated and group effects integrated out by conjugacy.

Arrays broadcast over (point, regime, group's class, row's class, group, row).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special, stats

from benchmarks.generated.design import DEGREES_OF_FREEDOM, SCORES, Design, Membership
from benchmarks.generated.priors import Values

POINT, REGIME, GROUP_CLASS, ROW_CLASS, GROUP, ROW = range(6)
LINK = {"identity": lambda mean: mean, "log": np.log, "logit": special.logit}
INVERSE_LINK = {"identity": lambda eta: eta, "log": np.exp, "logit": special.expit}


@dataclass(frozen=True)
class Conditional:
    """The likelihood at each point, and the other latents' posterior, each given those on the axes before it.

    `effect` is a SciPy distribution and its arguments, given the regime and the group's class.
    """

    log_likelihood: np.ndarray
    regime: np.ndarray
    group_class: np.ndarray
    row_class: np.ndarray
    effect: tuple[Any, tuple[np.ndarray, ...]] | None


def constrain(design: Design, free: np.ndarray) -> tuple[Values, np.ndarray]:
    """The parameters at unconstrained (point, dimension), and the log Jacobian."""
    values, log_jacobian = {}, np.zeros(len(free))
    for name, parameter in design.parameters.items():
        own, free = np.split(free, [parameter.dimensions], axis=1)
        values[name], part = parameter.constrain(own, values)
        log_jacobian += part
    return values, log_jacobian


def log_prior(design: Design, values: Values) -> np.ndarray:
    return sum(parameter.log_density(values[name], values) for name, parameter in design.parameters.items())


def condition(design: Design, values: Values) -> Conditional:
    """Sum out the rows' classes, the groups' effects and classes, and the regime, from the inside out."""
    at = {name: _along(POINT, value) for name, value in values.items() if value.ndim == 1}
    group_prior, group_offset, group_present = _classes(design.group_class, GROUP_CLASS, values)
    row_prior, row_offset, row_present = _classes(design.row_class, ROW_CLASS, values)
    level = (LINK[design.link](at["intercept"]) if design.natural else at["intercept"]) + group_offset
    eta, present = level + _row_terms(design, at) + row_offset, group_present * row_present
    power = design.seen * (1.0 if design.scale is None else design.scale)

    if design.effects:
        by_group, effect = CONJUGATES[design.family](design, at, level, eta, present, power)
        row_class = np.ones(1)
    else:
        by_class = _log_likelihood(design, at, values, eta)
        if not present.all():
            by_class = np.where(present, by_class, np.where(design.y == 0, 0.0, -np.inf))
        by_row, row_class = _sum_out(row_prior + _tempered(by_class, power), ROW_CLASS)
        by_group, effect = _total(by_row), None
    by_group, group_class = _sum_out(group_prior + by_group, GROUP_CLASS)
    regime_prior = _along(REGIME, np.log(design.regime.probs if design.regime else [1.0]))
    whole, regime = _sum_out(regime_prior + by_group.sum(GROUP, keepdims=True), REGIME)
    return Conditional(whole.ravel(), regime, group_class, row_class, effect)


def _along(axis: int, values: Any) -> np.ndarray:
    return np.reshape(values, [-1 if each == axis else 1 for each in range(6)])


def _total(by_row: np.ndarray) -> np.ndarray:
    return by_row.sum(-1, keepdims=True)


def _tempered(log_likelihood: np.ndarray, power: np.ndarray) -> np.ndarray:
    return np.where(power > 0, log_likelihood, 0.0) * power


def _sum_out(log_joint: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The log of the sum over `axis`, and each term's share of it."""
    if log_joint.shape[axis] == 1:
        return log_joint, _along(axis, 1.0)
    peak = np.maximum(log_joint.max(axis, keepdims=True), -1e300)
    terms = np.exp(log_joint - peak)
    total = terms.sum(axis, keepdims=True)
    return peak + np.log(total), terms / np.maximum(total, 1.0)


def _classes(site: Membership | None, axis: int, values: Values) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each class's log probability, its offset, and whether it is present."""
    zero, one = _along(axis, 0.0), _along(axis, 1.0)
    if not site:
        return zero, zero, one
    probs = values[f"{site.name}_probs"]
    probs = np.stack([1 - probs, probs], axis=1) if site.law == "Bernoulli" else probs
    log_probs = np.expand_dims(np.log(probs), [each for each in range(1, 6) if each != axis])
    if site.offsets is None:
        return log_probs, zero, _along(axis, [0.0, 1.0])
    return log_probs, _along(axis, site.offsets), one


def _row_terms(design: Design, at: Values) -> np.ndarray | float:
    sloped = at["slope"] * design.x if "slope" in at else 0.0
    if not design.regime:
        return sloped
    state = _along(REGIME, np.arange(len(design.regime.probs)))
    return state * sloped if design.regime.name == "switch" else sloped + at["jump"] * (design.period > state)


def _log_likelihood(design: Design, at: Values, values: Values, eta: np.ndarray) -> np.ndarray:
    y, size = design.y, design.size
    match design.family:
        case "Normal":
            return _log_normal(y - eta, at["noise"])
        case "StudentT":
            df = DEGREES_OF_FREEDOM
            at_zero = -special.betaln(0.5, df / 2) - np.log(np.sqrt(df) * at["noise"])
            return at_zero - (df + 1) / 2 * np.log1p(((y - eta) / at["noise"]) ** 2 / df)
        case "Poisson":
            return y * eta - size * np.exp(eta) + (y * np.log(size) - special.gammaln(y + 1))
        case "Bernoulli" | "Binomial":
            return _log_choose(size, y) + y * eta - size * (np.maximum(eta, 0) + np.log1p(np.exp(-abs(eta))))
        case "Gamma" | "Exponential":
            shape = at.get("shape", 1.0)
            return shape * (np.log(shape) + np.log(y) - eta - y * np.exp(-eta)) - np.log(y) - special.gammaln(shape)
        case "Categorical":
            logits = [_along(POINT, np.log(values["shares"][:, k])) + eta * score for k, score in enumerate(SCORES)]
            return np.choose(y.astype(int), logits) - np.logaddexp(np.logaddexp(*logits[:2]), logits[2])


def _log_normal(residual: np.ndarray, sd: np.ndarray) -> np.ndarray:
    return -0.5 * (residual / sd) ** 2 - np.log(np.sqrt(2 * np.pi) * sd)


def _log_choose(n: np.ndarray, k: np.ndarray) -> np.ndarray:
    return -np.log1p(n) - special.betaln(n - k + 1, k + 1)


def _log_rising(a: np.ndarray, n: np.ndarray) -> np.ndarray:
    """log Γ(a + n) / Γ(a), in a form that survives a huge `a`."""
    return np.where(n > 0, special.gammaln(n) - special.betaln(a, n), 0.0)


def _normal_normal(
    design: Design, at: Values, level: np.ndarray, eta: np.ndarray, present: np.ndarray, power: np.ndarray
) -> tuple[np.ndarray, Any]:
    noise, spread, count = at["noise"], at["spread"], _total(power)
    average = _total(power * (design.y - eta)) / np.where(count > 0, count, 1.0)
    precision = count / noise**2
    shrinkage = 1 / (1 + spread**2 * precision)
    within = _total(power * _log_normal(design.y - eta - average, noise))
    marginal = within + 0.5 * np.log(shrinkage) - 0.5 * average**2 * precision * shrinkage
    mean, sd = spread * precision * shrinkage * average, np.sqrt(shrinkage)
    return marginal, (stats.norm, (level + spread * mean, spread * sd) if design.effects == "centred" else (mean, sd))


def _gamma_poisson(
    design: Design, at: Values, level: np.ndarray, eta: np.ndarray, present: np.ndarray, power: np.ndarray
) -> tuple[np.ndarray, Any]:
    shape, rate = at["spread"], present * design.size * np.exp(eta)
    events, expected = _total(power * design.y), _total(power * rate)
    marginal = _total(_tempered(special.xlogy(design.y, rate) - special.gammaln(design.y + 1), power))
    marginal = marginal + _log_rising(shape, events) - events * np.log(shape)
    marginal = marginal - (shape + events) * np.log1p(expected / shape)
    scale = (np.exp(level) if design.effects == "centred" else 1.0) / (shape + expected)
    return marginal, (stats.gamma, (shape + events, np.zeros(1), scale))


def _beta_binomial(
    design: Design, at: Values, level: np.ndarray, eta: np.ndarray, present: np.ndarray, power: np.ndarray
) -> tuple[np.ndarray, Any]:
    a, b = at["spread"] * special.expit(level), at["spread"] * special.expit(-level)
    successes, failures = _total(power * design.y), _total(power * (design.size - design.y))
    marginal = _log_rising(a, successes) + _log_rising(b, failures) - _log_rising(a + b, successes + failures)
    return marginal + _total(power * _log_choose(design.size, design.y)), (stats.beta, (a + successes, b + failures))


CONJUGATES = {"Normal": _normal_normal, "Poisson": _gamma_poisson, "Binomial": _beta_binomial}
