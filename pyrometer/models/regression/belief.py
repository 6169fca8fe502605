"""A regression's posterior as means and covariances, from which predictions cost no draws.

The predictor is linear in the weights, so its mean and variance are exact for any method's posterior.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pyrometer.data.encoder import UNSEEN, Encoded
from pyrometer.data.records import stored
from pyrometer.inference.posterior import Posterior, Sites
from pyrometer.models.regression.evidence import Prior
from pyrometer.models.regression.layout import Effect, Layout, slices
from pyrometer.models.summaries import once

_DRAWS = 4000
_MOST_VALUES = 20_000_000  # in `draws`, which are fewer where there are very many levels
_CHUNK = 4096  # rows whose design matrix is held at once


@stored("regression_belief")
@dataclass(frozen=True, eq=False)
class Belief(Posterior):
    """A Gaussian over the `joint` sites, and one for each level of the sites kept `apart`.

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
    def from_evidence(cls, prior: Prior, noisy: bool) -> Belief:
        layout, evidence = prior.layout, prior.evidence
        mean, covariance = prior.posterior()
        doubt = {name: sd for name, _, sd in prior.scale_steps()}
        sampled = [effect.name for effect in layout.effects if effect.sampled]
        scales = {f"{name}.scale": (float(np.log(evidence.scales[name])), doubt[name]) for name in sampled}
        if noisy:
            scales["sigma"] = float(np.log(evidence.noise)), (2 * evidence.rows) ** -0.5
        apart = {}
        for effect in (effect for effect in layout.effects if effect.site in evidence.apart):
            level_mean, variance = prior.posterior_apart(effect.site)
            apart[effect.site] = np.stack([level_mean, np.sqrt(variance)])
            # Batches that meet the same levels again seem to pin down the weight that those levels vary
            # about, which can be known no better than their average.
            shared, scale = (0 if effect.slope_on is None else 1 + effect.slope_on, evidence.scales[effect.name])
            floor = scale**2 / max((1 - variance / scale**2).sum(), 1)
            covariance[shared, shared] = max(covariance[shared, shared], floor)
        newcomers = {each.site: (0.0, _typical(each, scales, evidence.scales)) for each in layout.effects}
        return cls(evidence.joint, mean, covariance, apart, scales, newcomers, layout.spreads)

    @classmethod
    def of(cls, posterior: Posterior, layout: Layout, fixed: dict[str, float]) -> Belief:
        """The moments of any method's posterior, computed once. `fixed` has the scales that are no sites."""
        if isinstance(posterior, Belief):
            return posterior
        return once(posterior, "belief", lambda: cls._summarise(posterior, layout, fixed))

    @classmethod
    def _summarise(cls, posterior: Posterior, layout: Layout, fixed: dict[str, float]) -> Belief:
        joint, sites = layout.joint(), posterior.draws()
        weights = np.hstack([posterior.pooled(site).reshape(-1, size) for site, size in joint.items()], dtype=float)
        covariance = np.atleast_2d(np.cov(weights, rowvar=False, bias=True))
        apart = {site: np.stack(posterior.moments(site)) for site in layout.sizes if site not in joint}
        names = ["sigma", *(f"{effect.name}.scale" for effect in layout.effects)]
        logs = {name: np.log(posterior.pooled(name), dtype=float) for name in names if name in sites}
        scales = {name: (float(log.mean()), float(log.std())) for name, log in logs.items()}
        newcomers = {}
        for effect in layout.effects:
            centre, variance = 0.0, _typical(effect, scales, fixed) ** 2
            if f"{effect.name}.centres" in sites:  # a newcomer's segment is unknown too
                shares, centres = (posterior.pooled("segment_shares"), posterior.pooled(f"{effect.name}.centres"))
                centre = float(np.average(centres, weights=shares))
                variance += np.average(np.square(centres - centre), weights=shares)
            newcomers[effect.site] = centre, float(np.sqrt(variance))
        return cls(joint, weights.mean(0), covariance, apart, scales, newcomers, layout.spreads)

    def draws(self) -> Sites:
        return self._draws

    def moments(self, site: str) -> tuple[np.ndarray, np.ndarray]:
        if site in self.apart:
            return self.apart[site][0], self.apart[site][1]
        return super().moments(site)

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

    def predictor(self, layout: Layout, rows: Encoded) -> tuple[np.ndarray, np.ndarray]:
        """The mean and sd of each row's predictor."""
        parts = []
        for chunk in chunks(rows):
            mean, variance = self.linear(layout.design(chunk, self.joint), slice(None))
            for effect in layout.effects:
                extra = self.beside(effect, chunk)
                mean, variance = mean + extra[0], variance + extra[1]
            parts.append((mean, np.sqrt(variance + self.unfilled(layout, chunk).sum(1))))
        mean, sd = np.hstack(parts)
        return mean, sd

    def linear(self, design: np.ndarray, weights: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """The mean and variance of the part of the predictor that is due to some of the joint `weights`."""
        part = design[:, weights]
        variance = np.einsum("ij,ij->i", part @ self.covariance[weights][:, weights], part)
        return part @ self.mean[weights], variance.clip(0)

    def beside(self, effect: Effect, rows: Encoded) -> tuple[np.ndarray, np.ndarray]:
        """The mean and variance that an effect adds to the joint weights': of new levels and those apart."""
        level, value = effect.locate(rows)
        known = self.apart[effect.site][:, level] if effect.site in self.apart else 0
        mean, sd = np.where(level == UNSEEN, np.array(self.newcomers[effect.site])[:, None], known) * value
        return mean, sd**2

    def unfilled(self, layout: Layout, rows: Encoded) -> np.ndarray:
        """(row, number): the variance due to an empty cell in a column that had none in training."""
        unknown = np.isnan(rows.numbers)
        unknown[:, layout.gaps] = False
        return unknown * np.square(self.mean[1 : 1 + unknown.shape[1]])


def chunks(rows: Encoded) -> Iterator[Encoded]:
    return (rows[start : start + _CHUNK] for start in range(0, len(rows), _CHUNK))


def _typical(effect: Effect, scales: dict[str, tuple[float, float]], fixed: dict[str, float]) -> float:
    """The root mean square of the effect's scale."""
    if not effect.sampled:
        return fixed[effect.name]
    log, sd = scales[f"{effect.name}.scale"]
    return float(np.exp(log + sd**2))
