"""A second pass over rows that are still at hand, which takes their quadratic again about the final posterior.

Newton's method met each batch under the posterior of its time, with rough variances. The pass removes both errors,
and gathers the `Remainder` by which the verdict gauges the rest.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

import numpy as np
from scipy.special import expit

from pyrometer.data.encoder import Encoded
from pyrometer.models.regression.evidence import Evidence, Prior, tuned
from pyrometer.models.regression.families import Bernoulli
from pyrometer.models.regression.remainder import Remainder

Rows = Callable[[], Iterable[tuple[Encoded, np.ndarray]]]
_MOST_PASSES = 6
_SETTLED = 0.02  # in sds: what a further pass may be expected to change
_CHUNK = 2048  # rows, whose design then stays in the cache


def reexpanded(
    prior: Prior, past: Evidence, before: Remainder, rows: Rows, free: Collection[str]
) -> tuple[Evidence, Remainder | None]:
    """`past` with yes/no `rows` added, starting from `prior`'s posterior. The scales in `free` are tuned.

    If the passes do not settle, it is `prior`'s own evidence, with no remainder.
    """
    current, (mean, covariance) = prior, prior.posterior()
    last = np.inf
    for _ in range(_MOST_PASSES):
        evidence, remainder = _one_pass(current, mean, covariance, past, before, rows)
        step = replace(prior, evidence=evidence).posterior()[0] - mean
        if (gain := step @ evidence.curvature @ step) > max(last, 1):  # the steps are undamped, and may diverge
            break
        last = gain
        current = replace(prior, evidence=tuned(prior.layout, evidence, prior.given, names=free))
        step, sd = -mean, np.sqrt(np.diag(covariance))
        mean, covariance = current.posterior()
        step += mean
        length = np.sqrt(step @ evidence.curvature @ step + current.joint()[0] @ step**2)
        widening = np.abs(np.sqrt(np.diag(covariance)) / sd - 1).max()
        skewness = remainder.skewness(covariance).max()
        if skewness > 1:  # the leading terms no longer gauge anything
            break
        if skewness * (length**2 / 2 + skewness * length + widening) < _SETTLED:
            return current.evidence, replace(remainder, overshoot=before.moved(past.curvature, mean).overshoot)
    return prior.evidence, None


def extrapolated(prior: Prior, rows: Encoded, y: np.ndarray) -> Prior:
    """A cheap guess at the posterior given also these yes/no rows, as if they were like the earlier ones."""
    past, (mean, _) = prior.evidence, prior.posterior()
    x = prior.layout.design(rows, past.joint)
    probability = expit(x @ mean)
    weight = probability * (1 - probability)
    more = weight.sum() / past.curvature[0, 0] * past.curvature
    more += np.diag((np.einsum("i,ij,ij->j", weight, x, x) - np.diag(more)).clip(0))  # new levels, above all
    information = past.information + (y - probability) @ x + more @ mean
    return replace(prior, evidence=replace(past, information=information, curvature=past.curvature + more))


def _one_pass(
    prior: Prior, mean: np.ndarray, covariance: np.ndarray, past: Evidence, remainder: Remainder, rows: Rows
) -> tuple[Evidence, Remainder]:
    information, curvature = past.information.copy(), past.curvature.copy()
    for encoded, y in rows():
        for start in range(0, len(y), _CHUNK):
            x = prior.layout.design(encoded[start : start + _CHUNK], past.joint)
            centre, variance = x @ mean, np.einsum("ij,ij->i", x @ covariance, x).clip(0)
            slope, weight = Bernoulli().derivatives(y[start : start + _CHUNK], centre, variance, 1.0)
            information += (slope + weight * centre) @ x
            remainder = remainder.plus(x, centre, variance, weight)
            x *= np.sqrt(weight)[:, None]
            curvature += x.T @ x
    shares = np.diag(curvature - past.curvature) / (np.diag(curvature) + prior.joint()[0])
    evidence = replace(
        prior.evidence,
        information=information,
        curvature=curvature,
        rows=past.rows + curvature[0, 0] - past.curvature[0, 0],
    )
    return evidence, replace(remainder, shares=remainder.shares + shares)


def with_exact_noise(prior: Prior, remainder: Remainder, free: Collection[str]) -> Evidence:
    """The evidence with the noise that all the rows' residuals give, at the weights as they now are.

    A batch alone cannot see how much worse the earlier rows fit once it has moved the weights.
    """
    for _ in range(_MOST_PASSES):
        evidence = tuned(prior.layout, prior.evidence, prior.given, names=free)
        mean, covariance = replace(prior, evidence=evidence).posterior()
        explained = evidence.noise**2 * mean @ (2 * evidence.information - evidence.curvature @ mean)
        freedom = max(remainder.rows - float((evidence.curvature * covariance).sum()), 1)
        noise = max(float(np.sqrt(max(remainder.squares - explained, 0) / freedom)), 1e-4 * prior.layout.unit)
        ratio = evidence.noise / noise
        prior = replace(prior, evidence=replace(evidence.weighted(ratio**2), noise=noise, rows=freedom))
        if abs(ratio - 1) < 0.01:
            break
    return prior.evidence
