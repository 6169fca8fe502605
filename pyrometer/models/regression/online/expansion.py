"""A second pass over rows that are still at hand, which takes their quadratic again about the final posterior.

Newton's method met each batch under the posterior of its time, with rough variances. The pass removes both errors,
and gathers the `Remainder` by which the verdict gauges the rest.

A row's log likelihood has curvature w and third derivative w t: for yes/no, t = 2p − 1. Let T be the rows' tensor
of third derivatives in whitened weights, and v a row's predictor variance. Along any unit direction z,
|T(z, ·, ·)|² ≤ u = Σ w t² (x·z)² v. A Gaussian whose quadratic was averaged over that same Gaussian (Opper
and Archambeau 2009) then has a skewness of at most √u and a relative error of about u / 4 in its sd. Once later rows
have moved the weights by Δ, the mean is also off by (T(z, Δ, Δ) less its expectation) / 2.

These are leading terms, so they hold only while small, which is all that a verdict asks of them. A Gaussian
likelihood is its own quadratic, and needs only a sum of squares.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pyrometer.data.encoder import Encoded
from pyrometer.data.records import stored
from pyrometer.models.regression.online.quadratic import GaussianPosterior, Quadratic
from pyrometer.models.regression.terms.formula import slices

Rows = Callable[[], Iterable[tuple[Encoded, np.ndarray]]]
_MOST_PASSES = 6  # near a Gaussian one or two do, so more mean that it is far from one
_CONVERGED = 0.02  # in sds: what a further pass may be expected to change, well below the verdict's 0.15
_CHUNK = 2048  # rows, whose design then stays in the cache
_CHANCE = 1.5  # √u times this is about two sds of T(z, Δ, Δ) / 2, when Δ is as large as the sd that it resolves


@stored("regression_remainder")
@dataclass(frozen=True)
class Remainder:
    """Sums over the rows, each at the posterior under which it was expanded, where its predictor was η.

    rows, squares: their count, and the residual sum of squares at η = 0 for a Gaussian likelihood, or else Σ w η².
    variance: Σ w v.
    centres, cubes: Σ w η x, and Σ w |t| |x|³.
    shares: for each weight, the sum of each batch's share of its precision at the time.
    overshoot: for each weight, the most that terms past the third order have added to the gradient's error.
    skew: Σ w t² v x x'.
    """

    joint: dict[str, int]
    rows: float
    squares: float
    variance: float
    centres: np.ndarray
    cubes: np.ndarray
    shares: np.ndarray
    overshoot: np.ndarray
    skew: np.ndarray

    @classmethod
    def none(cls, joint: dict[str, int]) -> Self:
        size = sum(joint.values())
        centres, cubes, shares, overshoot = np.zeros((4, size))
        return cls(joint, 0.0, 0.0, 0.0, centres, cubes, shares, overshoot, np.zeros((size, size)))

    def carried(self, joint: dict[str, int], weight: float) -> Self:
        """With room for new levels, and as if every row counted `weight` times."""
        where, new = slices(joint), self.none(joint)
        places = np.concatenate([np.arange(size) + where[site].start for site, size in self.joint.items()])
        new.centres[places], new.cubes[places] = weight * self.centres, weight * self.cubes
        new.shares[places], new.skew[np.ix_(places, places)] = weight * self.shares, weight * self.skew
        new.overshoot[places] = weight * self.overshoot
        return replace(new, rows=weight * self.rows, squares=weight * self.squares, variance=weight * self.variance)

    def moved(self, curvature: np.ndarray, mean: np.ndarray) -> Self:
        """After later rows have moved the weights to `mean`. `curvature` is that of these rows alone.

        Where p is near 0 it grows as exp(δ) in the move δ, so rows that seemed to say nothing can come to matter.
        """
        own = np.diag(curvature).clip(1e-300)
        size = (self.cubes / own).clip(1e-9)  # of a typical x
        move = (np.abs(curvature @ mean - self.centres) / own * size).clip(max=30)
        return replace(self, overshoot=np.maximum(self.overshoot, own / size * (np.expm1(move) - move - move**2 / 2)))

    def plus(self, x: np.ndarray, mean: np.ndarray, variance: np.ndarray, w: np.ndarray, t2: np.ndarray) -> Self:
        """With rows whose predictors have these moments, and whose E t² is `t2`. `shares` is left to the caller."""
        asymmetry = t2 + variance / 4  # with the next order, for where t is 0
        cubed, rooted = np.abs(x * x * x), x * np.sqrt(w * asymmetry * variance)[:, None]
        return replace(
            self,
            rows=self.rows + len(x),
            squares=self.squares + float(w @ mean**2),
            variance=self.variance + float(w @ variance),
            centres=self.centres + (w * mean) @ x,
            cubes=self.cubes + (w * np.sqrt(asymmetry)) @ cubed,
            skew=self.skew + rooted.T @ rooted,
        )

    def skewness(self, covariance: np.ndarray) -> np.ndarray:
        """√u for each weight."""
        return np.sqrt((((covariance @ self.skew) * covariance).sum(1) / np.diag(covariance)).clip(0))

    def errors(self, posterior: GaussianPosterior) -> tuple[np.ndarray, np.ndarray]:
        """How far each weight's mean may be off in sds, and its sd as a share."""
        mean, covariance = posterior.dense
        curvature, skewness = posterior.quadratic.curvature, self.skewness(covariance)
        own = np.diag(curvature).clip(1e-300)
        precision = own + posterior.dense_prior[0]
        resolved = (1 - own / precision / self.shares.clip(1e-300)).clip(0, 1)  # of the variance at the time
        resolved = np.maximum(resolved, resolved[0])
        moved = mean @ curvature @ mean - 2 * mean @ self.centres + self.squares  # Σ w (the move in η)²
        excess = max(moved - (self.variance - (curvature * covariance).sum()), 0)
        # A move beyond the expected is drift, which may all lie along the most skewed weight.
        steepest = (self.cubes / own / np.sqrt(precision)).max()
        mean_error = skewness**2 / 2 + np.hypot(_CHANCE * resolved * skewness, steepest * excess / 2)
        mean_error += (self.overshoot / np.sqrt(precision)).max()
        return mean_error, skewness**2 / 2 + skewness * np.sqrt(resolved) / 2 + steepest * np.sqrt(excess) / 2


def reexpanded(
    guess: GaussianPosterior, past: Quadratic, before: Remainder, rows: Rows, free: Collection[str]
) -> tuple[GaussianPosterior, Remainder | None]:
    """`past` with `rows` added, starting from `guess`. The scales in `free` are tuned.

    Each pass is a fixed-point step of the variational Gaussian (Opper and Archambeau 2009): H = Σ E[−ℓ″] x x′ and
    g = Σ E[ℓ′] x + H mean. If the passes do not converge, it is `guess` itself, with no remainder.
    """
    current, last = guess, np.inf
    for _ in range(_MOST_PASSES):
        mean, covariance = current.dense
        expanded, remainder = _one_pass(current, past, before, rows)
        step, curvature = expanded.dense[0] - mean, expanded.quadratic.curvature
        if (gain := step @ curvature @ step) > max(last, 1):  # the steps are undamped, and may diverge
            break
        current, last = expanded.tuned(free), gain
        step, sd = current.dense[0] - mean, np.sqrt(np.diag(covariance))
        mean, covariance = current.dense
        length = np.sqrt(step @ curvature @ step + current.dense_prior[0] @ step**2)
        widening = np.abs(np.sqrt(np.diag(covariance)) / sd - 1).max()
        skewness = remainder.skewness(covariance).max()
        if skewness > 1:  # the leading terms no longer gauge anything
            break
        if skewness * (length**2 / 2 + skewness * length + widening) < _CONVERGED:
            return current, replace(remainder, overshoot=before.moved(past.curvature, mean).overshoot)
    return guess, None


def extrapolated(prior: GaussianPosterior, rows: Encoded, y: np.ndarray) -> GaussianPosterior:
    """A cheap guess at the posterior given also these rows, as if they were like the earlier ones."""
    past, (mean, _) = prior.quadratic, prior.dense
    x = prior.model.formula.design(rows, past.joint)
    gradient, weight = prior.model.derivatives(y, x @ mean, np.zeros(len(y)), past.noise)
    more = weight.sum() / past.curvature[0, 0] * past.curvature
    more += np.diag((np.einsum("i,ij,ij->j", weight, x, x) - np.diag(more)).clip(0))  # new levels, above all
    return prior.changed(information=past.information + gradient @ x + more @ mean, curvature=past.curvature + more)


def _one_pass(
    about: GaussianPosterior, past: Quadratic, remainder: Remainder, rows: Rows
) -> tuple[GaussianPosterior, Remainder]:
    model, (mean, covariance) = about.model, about.dense
    information, curvature = past.information.copy(), past.curvature.copy()
    for encoded, y in rows():
        for part in (slice(start, start + _CHUNK) for start in range(0, len(y), _CHUNK)):
            x = model.formula.design(encoded[part], past.joint)
            centre, variance = x @ mean, np.einsum("ij,ij->i", x @ covariance, x).clip(0)
            gradient, weight, third = model.derivatives(y[part], centre, variance, past.noise, third=True)
            information += (gradient + weight * centre) @ x
            remainder = remainder.plus(x, centre, variance, weight, third)
            x *= np.sqrt(weight)[:, None]
            curvature += x.T @ x
    added = np.diag(curvature) - np.diag(past.curvature)
    remainder = replace(remainder, shares=remainder.shares + added / (np.diag(curvature) + about.dense_prior[0]))
    return about.changed(information=information, curvature=curvature, rows=past.rows + added[0]), remainder


def with_exact_noise(posterior: GaussianPosterior, remainder: Remainder, free: Collection[str]) -> GaussianPosterior:
    """With the noise that all the rows' residuals give, at the weights as they now are.

    A batch alone cannot see how much worse the earlier rows fit once it has moved the weights.
    """
    for _ in range(_MOST_PASSES):
        posterior = posterior.tuned(free)
        quadratic, (mean, covariance) = posterior.quadratic, posterior.dense
        explained = quadratic.noise**2 * mean @ (2 * quadratic.information - quadratic.curvature @ mean)
        freedom = max(remainder.rows - float((quadratic.curvature * covariance).sum()), 1)
        posterior = posterior.with_noise(max(remainder.squares - explained, 0), freedom)
        if abs(quadratic.noise / posterior.quadratic.noise - 1) < 0.01:
            break
    return posterior
