"""The likelihood of all the rows so far as a quadratic, log p(rows | w) ≈ g·w − w·H·w / 2, and its posterior.

Its size does not depend on the number of rows, and it holds no prior. So new rows add to it, new levels pad
it with zeros, forgetting shrinks it, and the prior's scales can be tuned again at any time.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.linalg import cholesky, lapack

from pyrometer.data.records import stored
from pyrometer.models.regression.model import Gaussian, Model
from pyrometer.models.regression.terms.formula import slices


@stored("evidence")
@dataclass(frozen=True)
class Quadratic:
    """`information` (g) and `curvature` (H) are the dense block, over the `joint` sites. Each site in `apart` is a
    diagonal block, with its own g and H as (2, level).

    `scales` are the prior scales of the curves and effects by name, and `noise` is the model's `sigma`.
    `rows` counts the residual degrees of freedom, or with no `sigma` the sum of the rows' curvatures.
    """

    joint: dict[str, int]
    information: np.ndarray
    curvature: np.ndarray
    apart: dict[str, np.ndarray]
    scales: dict[str, float]
    noise: float
    rows: float = 1.0

    def weighted(self, weight: float) -> Self:
        """As if every row counted `weight` times."""
        if weight == 1:
            return self
        apart = {site: weight * each for site, each in self.apart.items()}
        return replace(self, information=weight * self.information, curvature=weight * self.curvature, apart=apart)


@dataclass(frozen=True)
class GaussianPosterior:
    """The quadratic times the model's prior on the weights, at the quadratic's scales."""

    model: Model
    quadratic: Quadratic

    @classmethod
    def of_no_rows(cls, model: Model, like: Quadratic | None = None) -> Self:
        """The prior, with each scale at its median or as `like` has learned it."""
        formula, dense = model.formula, model.formula.dense_sizes()
        size, noise = sum(dense.values()), like.noise if like else formula.unit / 2
        diagonal = {site: np.zeros((2, count)) for site, count in formula.sizes.items() if site not in dense}
        scales = {name: float(np.exp(median)) for name, (median, _) in model.scale_priors.items()}
        scales |= like.scales if like else {}
        return cls(model, Quadratic(dense, np.zeros(size), np.zeros((size, size)), diagonal, scales, noise))

    def changed(self, **fields: Any) -> Self:
        """With these fields of the quadratic replaced."""
        return replace(self, quadratic=replace(self.quadratic, **fields))

    def with_noise(self, squares: float, freedom: float) -> Self:
        """With the `sigma` that residuals of this sum of `squares` give, and the quadratic rescaled to it."""
        noise = max(float(np.sqrt(squares / freedom)), 1e-4 * self.model.formula.unit)  # leaves room for rounding
        quadratic = self.quadratic.weighted((self.quadratic.noise / noise) ** 2)
        return replace(self, quadratic=replace(quadratic, noise=noise, rows=freedom))

    @cached_property
    def priors(self) -> dict[str, Gaussian]:
        return self.model.priors(self.quadratic.scales)

    @cached_property
    def dense_prior(self) -> tuple[np.ndarray, np.ndarray]:
        """The dense block's prior: each weight's precision, and its precision times its mean."""
        mean, sd = np.hstack([self.priors[site] for site in self.quadratic.joint])
        return sd**-2, mean / sd**2

    @cached_property
    def dense(self) -> tuple[np.ndarray, np.ndarray]:
        """The dense block's mean and covariance."""
        precision, information = self.dense_prior
        covariance = invert(self.quadratic.curvature + np.diag(precision))
        return covariance @ (self.quadratic.information + information), covariance

    def diagonal(self, site: str, levels: np.ndarray | slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """The mean and variance of some levels of a diagonal block."""
        information, curvature, mean, sd = (each[levels] for each in (*self.quadratic.apart[site], *self.priors[site]))
        variance = 1 / (curvature + sd**-2)
        return variance * (information + mean / sd**2), variance

    def centring(self, site: str) -> np.ndarray:
        """For each level, the share of its precision that is due to its own rows."""
        quadratic, where = self.quadratic, slices(self.quadratic.joint)
        own = (np.diag(quadratic.curvature)[where[site]] if site in where else quadratic.apart[site][1]).clip(0)
        return own / (own + self.priors[site][1] ** -2)

    def grown(self, model: Model) -> Self:
        """With room for `model`'s new levels. A category that has grown too large becomes a diagonal block."""
        if model is self.model:
            return self
        past, sizes = self.quadratic, model.formula.sizes
        dense, old = model.formula.dense_sizes(past.apart), slices(past.joint)
        source, target = (
            np.concatenate([np.arange(past.joint[site]) + where[site].start for site in dense])
            for where in (old, slices(dense))
        )
        information, curvature, diagonal = past.information, past.curvature, dict(past.apart)
        if leaving := [site for site in past.joint if site not in dense]:
            (precision, prior_information), (mean, covariance) = self.dense_prior, self.dense
            own = np.diag(curvature)
            alone = np.stack([(own + precision) * mean - prior_information, own])
            diagonal |= {site: alone[:, old[site]] for site in leaving}
            marginal = np.zeros_like(curvature)
            marginal[np.ix_(source, source)] = invert(covariance[np.ix_(source, source)])
            information, curvature = marginal @ mean - prior_information, marginal - np.diag(precision)
        size = sum(dense.values())
        diagonal = {site: np.pad(each, [(0, 0), (0, sizes[site] - each.shape[1])]) for site, each in diagonal.items()}
        padded = Quadratic(dense, np.zeros(size), np.zeros((size, size)), diagonal, past.scales, past.noise, past.rows)
        padded.information[target] = information[source]
        padded.curvature[np.ix_(target, target)] = curvature[np.ix_(source, source)]
        return replace(self, model=model, quadratic=padded)

    def scale_steps(self) -> Iterator[tuple[str, float, float]]:
        """Each scale's name, the Fisher scoring step for its log, and that log's sd, with the weights integrated out.

        In weights z standardised by their prior, and with S = I − cov z, the log marginal likelihood has gradient
        |E z|² − trace S and Fisher information 2 |S|² (MacKay 1992, Bayesian interpolation).
        """
        formula, (mean, covariance), where = self.model.formula, self.dense, slices(self.quadratic.joint)
        terms = [(name, "curves", part) for name, part in formula.curve_slices.items()]
        for name, site, part in terms + [(effect.name, effect.site, slice(None)) for effect in formula.effects]:
            if site in self.model.given:
                continue
            prior_mean, prior_sd = (each[part] for each in self.priors[site])
            if site in where:
                weights, block = mean[where[site]][part], covariance[where[site], where[site]][part, part]
                shrinkage = np.eye(len(weights)) - block / np.outer(prior_sd, prior_sd)
                freedom = np.trace(shrinkage)
            else:
                weights, variance = self.diagonal(site)
                shrinkage = 1 - variance / prior_sd**2
                freedom = shrinkage.sum()
            centre, sd = self.model.scale_priors[name]
            size, fisher = np.square((weights - prior_mean) / prior_sd).sum(), 2 * np.square(shrinkage).sum()
            gradient = size - freedom - (np.log(self.quadratic.scales[name]) - centre) / sd**2
            # Weights larger than expected make the curvature larger too, and a plain step would overshoot.
            curvature = fisher * max(1, size / max(freedom, 1e-9)) + sd**-2
            yield name, float(gradient / curvature), float((fisher + sd**-2) ** -0.5)

    def tuned(self, names: Collection[str] | None = None) -> Self:
        """Empirical Bayes: each scale (or those in `names`) moved to within a tenth of an sd of its posterior mode."""
        current = self
        for _ in range(20 if names is None or names else 0):
            moves = [move for move in current.scale_steps() if names is None or move[0] in names]
            old = current.quadratic.scales
            new = {name: float(old[name] * np.exp(np.clip(step, -1, 1))) for name, step, _ in moves}
            current = current.changed(scales=old | new)
            if all(abs(step) < 0.1 * sd for _, step, sd in moves):
                break
        return current


def invert(matrix: np.ndarray) -> np.ndarray:
    """Of a positive definite matrix."""
    upper, _ = lapack.dpotri(cholesky(matrix, check_finite=False))
    return upper + np.triu(upper, 1).T
