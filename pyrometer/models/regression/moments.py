"""A regression's posterior as means and covariances, from which predictions cost no draws.

The predictor is linear in the weights, so its mean and variance are exact for any method's posterior.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from pyrometer.data.encoder import UNSEEN, Encoded
from pyrometer.data.records import stored
from pyrometer.inference.posterior import Posterior, Sites
from pyrometer.models.regression.online.quadratic import GaussianPosterior
from pyrometer.models.regression.terms.formula import Formula, slices

WHOLE = "(all terms)"
_DRAWS = 4000
_MOST_VALUES = 20_000_000  # in `draws`, which are fewer where there are very many levels
_CHUNK = 4096  # rows whose design matrix is held at once


@stored("regression_belief")
@dataclass(frozen=True, eq=False)
class Moments(Posterior):
    """A Gaussian with a dense block over the `joint` sites, and a diagonal block for each site in `apart`.

    apart: by site, (mean, sd) as (2, level).
    scales: by site (`sigma`, `user.scale`), the mean and sd of its log.
    newcomers: by effect site, the mean and sd of a level never seen.
    spreads: each number's sd, which turns `beta` into slopes in the user's units.
    """

    joint: dict[str, int]
    mean: np.ndarray
    covariance: np.ndarray
    apart: dict[str, np.ndarray]
    scales: dict[str, tuple[float, float]]
    newcomers: dict[str, tuple[float, float]]
    spreads: dict[str, float]

    @classmethod
    def of_gaussian(cls, posterior: GaussianPosterior) -> Self:
        model, formula, quadratic = posterior.model, posterior.model.formula, posterior.quadratic
        mean, covariance = posterior.dense[0], posterior.dense[1].copy()
        sds = {name: sd for name, _, sd in posterior.scale_steps()}
        sampled = [effect.name for effect in formula.effects if effect.sampled]
        scales = {f"{name}.scale": (float(np.log(quadratic.scales[name])), sds[name]) for name in sampled}
        if model.noisy:
            scales["sigma"] = float(np.log(quadratic.noise)), (2 * quadratic.rows) ** -0.5
        diagonal = {}
        for effect in (effect for effect in formula.effects if effect.site in quadratic.apart):
            level_mean, variance = posterior.diagonal(effect.site)
            diagonal[effect.site] = np.stack([level_mean, np.sqrt(variance)])
            # Batches that meet the same levels again seem to pin down the weight that those levels vary
            # about, which can be known no better than their average.
            shared, prior = 0 if effect.slope_on is None else 1 + effect.slope_on, posterior.priors[effect.site][1] ** 2
            floor = prior.mean() / max((1 - variance / prior).sum(), 1)
            covariance[shared, shared] = max(covariance[shared, shared], floor)
        newcomers = _newcomers(posterior, scales)
        return cls(quadratic.joint, mean, covariance, diagonal, scales, newcomers, formula.spreads)

    @classmethod
    def of_draws(cls, posterior: Posterior, gaussian: GaussianPosterior) -> Self:
        """Of any method's `posterior`. `gaussian` has the model, and the scales that are no sites."""
        formula, sites = gaussian.model.formula, posterior.draws()
        dense = formula.dense_sizes()
        weights = np.hstack([posterior.pooled(site).reshape(-1, size) for site, size in dense.items()], dtype=float)
        covariance = np.atleast_2d(np.cov(weights, rowvar=False, bias=True))
        diagonal = {site: np.stack(posterior.moments(site)) for site in formula.sizes if site not in dense}
        names = ["sigma", *(f"{effect.name}.scale" for effect in formula.effects)]
        logs = {name: np.log(posterior.pooled(name), dtype=float) for name in names if name in sites}
        scales = {name: (float(log.mean()), float(log.std())) for name, log in logs.items()}
        newcomers = _newcomers(gaussian, scales)
        for effect in (each for each in formula.effects if f"{each.name}.centres" in sites):  # of an unknown segment
            shares, centres = posterior.pooled("segment_shares"), posterior.pooled(f"{effect.name}.centres")
            centre = float(np.average(centres, weights=shares))
            between = np.average(np.square(centres - centre), weights=shares)
            newcomers[effect.site] = centre, float(np.sqrt(newcomers[effect.site][1] ** 2 + between))
        return cls(dense, weights.mean(0), covariance, diagonal, scales, newcomers, formula.spreads)

    def draws(self) -> Sites:
        return self._draws

    def moments(self, site: str) -> tuple[np.ndarray, np.ndarray]:
        return (self.apart[site][0], self.apart[site][1]) if site in self.apart else super().moments(site)

    @cached_property
    def _draws(self) -> Sites:
        size = len(self.mean) + sum(each.shape[1] for each in self.apart.values())
        random, count = np.random.default_rng(0), int(np.clip(_MOST_VALUES // size, 20, _DRAWS))
        weights = random.multivariate_normal(self.mean, self.covariance, count, method="cholesky")
        sites = {site: weights[:, part] for site, part in slices(self.joint).items()}
        sites["intercept"] = weights[:, 0]
        sites |= {f"{name}.slope": sites["beta"][:, j] / sd for j, (name, sd) in enumerate(self.spreads.items())}
        sites |= {site: random.normal(mean, sd, (count, len(mean))) for site, (mean, sd) in self.apart.items()}
        sites |= {site: random.lognormal(*log, count) for site, log in self.scales.items()}
        return {site: values[None] for site, values in sites.items()}

    def terms(self, formula: Formula, rows: Encoded, places: Mapping[str, np.ndarray | slice]) -> np.ndarray:
        """(mean or variance, row, term), for terms at these `places` in the dense block. `WHOLE` is the predictor."""
        found, numbers = np.zeros((2, len(rows), len(places))), slices(dict.fromkeys(formula.spreads, 1))
        for part in (slice(start, start + _CHUNK) for start in range(0, len(rows), _CHUNK)):
            design, chunk = formula.design(rows[part], self.joint), rows[part]
            # An empty cell, in a column that had none in training, may have been any value.
            unknown = np.isnan(chunk.numbers) * np.square(self.mean[1 : 1 + len(formula.spreads)])
            unknown[:, formula.gaps] = 0
            for j, (name, own) in enumerate(places.items()):
                x, blanks = design[:, own], unknown if name == WHOLE else unknown[:, numbers.get(name, slice(0))]
                variance = np.einsum("ij,ij->i", x @ self.covariance[own][:, own], x).clip(0)
                found[:, part, j] = x @ self.mean[own], variance + blanks.sum(1)
                for effect in (each for each in formula.effects if name in (WHOLE, each.name)):
                    level, value = effect.locate(chunk)
                    known = self.apart[effect.site][:, level] if effect.site in self.apart else 0
                    mean, sd = np.where(level == UNSEEN, np.array(self.newcomers[effect.site])[:, None], known) * value
                    found[:, part, j] += mean, sd**2
        return found


def _newcomers(gaussian: GaussianPosterior, logs: dict[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
    """The model's prior for each effect, at the root mean square of a scale whose log has the moments in `logs`."""
    sampled = {site.removesuffix(".scale"): np.exp(log + sd**2) for site, (log, sd) in logs.items() if site != "sigma"}
    priors, effects = gaussian.model.priors(gaussian.quadratic.scales | sampled), gaussian.model.formula.effects
    return {each.site: (float(priors[each.site][0].mean()), float(priors[each.site][1].mean())) for each in effects}
