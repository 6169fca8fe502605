"""Running sums that gauge what the evidence's quadratic leaves out of the likelihood, with no row kept.

A yes/no row's log likelihood has curvature w = p (1 − p) and third derivative w (2p − 1). Let T be the rows' tensor
of third derivatives in whitened weights, and v a row's predictor variance. Along any unit direction z,
|T(z, ·, ·)|² ≤ u = Σ w (1 − 2p)² (x·z)² v. A Gaussian whose quadratic was averaged over that same Gaussian (Opper
and Archambeau 2009) then has a skewness of at most √u and a relative error of about u / 4 in its sd. Once later rows
have moved the weights by Δ, the mean is also off by (T(z, Δ, Δ) less its expectation) / 2.

These are leading terms, so they hold only while small, which is all that a verdict asks of them. A Gaussian
likelihood is its own quadratic, and needs only the targets' sum of squares.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from pyrometer.data.records import stored
from pyrometer.models.regression.evidence import Prior
from pyrometer.models.regression.layout import slices

_CHANCE = 1.5  # √u times this is about two sds of T(z, Δ, Δ) / 2, when Δ is as large as the doubt that it settles


@stored("regression_remainder")
@dataclass(frozen=True)
class Remainder:
    """Sums over the rows, each at the posterior under which it was expanded, where its predictor was η.

    rows, squares: their count, and Σ y² for a Gaussian likelihood or Σ w η² for yes/no.
    variance: Σ w v.
    centres, cubes: Σ w η x, and Σ w |1 − 2p| |x|³.
    shares: for each weight, the sum of each batch's share of its precision at the time.
    overshoot: for each weight, the most that terms past the third order have added to the gradient's error.
    skew: Σ w (1 − 2p)² v x x'.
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
    def none(cls, joint: dict[str, int]) -> Remainder:
        size = sum(joint.values())
        centres, cubes, shares, overshoot = np.zeros((4, size))
        return cls(joint, 0.0, 0.0, 0.0, centres, cubes, shares, overshoot, np.zeros((size, size)))

    def carried(self, joint: dict[str, int], weight: float) -> Remainder:
        """With room for new levels, and as if every row counted `weight` times."""
        where, new = slices(joint), Remainder.none(joint)
        places = np.concatenate([np.arange(size) + where[site].start for site, size in self.joint.items()])
        new.centres[places], new.cubes[places] = weight * self.centres, weight * self.cubes
        new.shares[places], new.skew[np.ix_(places, places)] = weight * self.shares, weight * self.skew
        new.overshoot[places] = weight * self.overshoot
        return replace(new, rows=weight * self.rows, squares=weight * self.squares, variance=weight * self.variance)

    def moved(self, curvature: np.ndarray, mean: np.ndarray) -> Remainder:
        """After later rows have moved the weights to `mean`. `curvature` is that of these rows alone.

        Where p is near 0 it grows as exp(δ) in the move δ, so rows that seemed to say nothing can come to matter.
        """
        own = np.diag(curvature).clip(1e-300)
        size = (self.cubes / own).clip(1e-9)  # of a typical x
        move = (np.abs(curvature @ mean - self.centres) / own * size).clip(max=30)
        return replace(self, overshoot=np.maximum(self.overshoot, own / size * (np.expm1(move) - move - move**2 / 2)))

    def plus(self, x: np.ndarray, mean: np.ndarray, variance: np.ndarray, weight: np.ndarray) -> Remainder:
        """With yes/no rows whose predictors have these moments. `shares` is left to the caller."""
        lean = (1 - 4 * weight).clip(0) + variance / 4  # (1 − 2p)², and the next order for where that is 0
        cubed, rooted = np.abs(x * x * x), x * np.sqrt(weight * lean * variance)[:, None]
        return replace(
            self,
            rows=self.rows + len(x),
            squares=self.squares + float(weight @ mean**2),
            variance=self.variance + float(weight @ variance),
            centres=self.centres + (weight * mean) @ x,
            cubes=self.cubes + (weight * np.sqrt(lean)) @ cubed,
            skew=self.skew + rooted.T @ rooted,
        )

    def skewness(self, covariance: np.ndarray) -> np.ndarray:
        """√u for each weight."""
        return np.sqrt((((covariance @ self.skew) * covariance).sum(1) / np.diag(covariance)).clip(0))

    def errors(self, prior: Prior, mean: np.ndarray, covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For yes/no rows, how far each weight's mean may be off in sds, and its sd as a share."""
        curvature, skewness = prior.evidence.curvature, self.skewness(covariance)
        own = np.diag(curvature).clip(1e-300)
        precision = own + prior.joint()[0]
        settled = (1 - own / precision / self.shares.clip(1e-300)).clip(0, 1)  # of the doubt at the time
        settled = np.maximum(settled, settled[0])
        moved = mean @ curvature @ mean - 2 * mean @ self.centres + self.squares  # Σ w (the move in η)²
        excess = max(moved - (self.variance - (curvature * covariance).sum()), 0)
        # A move beyond the expected is drift, which may all lie along the most skewed weight.
        steepest = (self.cubes / own / np.sqrt(precision)).max()
        mean_error = skewness**2 / 2 + np.hypot(_CHANCE * settled * skewness, steepest * excess / 2)
        mean_error += (self.overshoot / np.sqrt(precision)).max()
        return mean_error, skewness**2 / 2 + skewness * np.sqrt(settled) / 2 + steepest * np.sqrt(excess) / 2
