"""What all the rows so far say about the weights, as a quadratic: log p(rows | w) ≈ g·w − w·H·w / 2.

Its size does not depend on the number of rows, and it holds no prior. So new rows add to it, new levels pad
it with zeros, forgetting shrinks it, and the prior's scales can be tuned again at any time.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from pyrometer.data.records import stored
from pyrometer.models.regression.layout import Layout, slices
from pyrometer.models.regression.model import INTERCEPT_SD, LEVEL_SCALE, LOG_SCALE_SD

CURVE_SCALE = 0.05  # the prior median, in units, of a curve's sd about its straight line
Given = Mapping[str, tuple[np.ndarray, np.ndarray]]  # the user's priors by site: mean and sd (of a scale's log)


@stored("evidence")
@dataclass(frozen=True)
class Evidence:
    """`information` (g) and `curvature` (H) cover the `joint` sites. A site kept `apart` has its own g and
    diagonal H, as (2, level).

    `scales` are the prior sds of the curves and effects by name, and `noise` is the sd about the predictor.
    `rows` counts the residual degrees of freedom, or for yes/no rows the sum of p (1 − p).
    """

    joint: dict[str, int]
    information: np.ndarray
    curvature: np.ndarray
    apart: dict[str, np.ndarray]
    scales: dict[str, float]
    noise: float
    rows: float = 1.0

    @classmethod
    def none(cls, layout: Layout, like: Evidence | None = None) -> Evidence:
        """Before any rows, with such scales as `like` has learned."""
        joint = layout.joint()
        size = sum(joint.values())
        apart = {site: np.zeros((2, count)) for site, count in layout.sizes.items() if site not in joint}
        scales = {curve.name: CURVE_SCALE * layout.unit for curve in layout.curves}
        scales |= {effect.name: LEVEL_SCALE * layout.unit for effect in layout.effects}
        scales |= like.scales if like else {}
        return cls(
            joint, np.zeros(size), np.zeros((size, size)), apart, scales, like.noise if like else layout.unit / 2
        )

    def weighted(self, weight: float) -> Evidence:
        """As if every row counted `weight` times."""
        if weight == 1:
            return self
        apart = {site: weight * each for site, each in self.apart.items()}
        return replace(self, information=weight * self.information, curvature=weight * self.curvature, apart=apart)

    def grown(self, layout: Layout, given: Given) -> Evidence:
        """With room for the layout's new levels. A category that has grown too large moves apart."""
        joint, old = layout.joint(self.apart), slices(self.joint)
        source, target = (
            np.concatenate([np.arange(self.joint[site]) + where[site].start for site in joint])
            for where in (old, slices(joint))
        )
        information, curvature, apart = self.information, self.curvature, dict(self.apart)
        if leaving := [site for site in self.joint if site not in joint]:
            prior = Prior(layout, self, given)
            precision, pull = prior.joint()
            mean, covariance = prior.posterior()
            for site in leaving:
                own = np.diag(curvature)[old[site]]
                apart[site] = np.stack([(own + precision[old[site]]) * mean[old[site]] - pull[old[site]], own])
            marginal = np.zeros_like(curvature)
            marginal[np.ix_(source, source)] = invert(covariance[np.ix_(source, source)])
            information, curvature = marginal @ mean - pull, marginal - np.diag(precision)
        size = sum(joint.values())
        padded = replace(self, joint=joint, information=np.zeros(size), curvature=np.zeros((size, size)))
        padded.information[target] = information[source]
        padded.curvature[np.ix_(target, target)] = curvature[np.ix_(source, source)]
        apart = {site: np.pad(each, [(0, 0), (0, layout.sizes[site] - each.shape[1])]) for site, each in apart.items()}
        return replace(padded, apart=apart)


@dataclass(frozen=True)
class Prior:
    """The model's prior at the evidence's scales, and the Gaussian posterior that the two make."""

    layout: Layout
    evidence: Evidence
    given: Given = field(default_factory=dict)

    def site(self, site: str, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Each weight's precision, and its precision times its mean."""
        layout, scales = self.layout, self.evidence.scales
        mean: np.ndarray | float = 0.0
        sd: np.ndarray | float
        if site in self.given:  # levels that came after a prior was written for each level get the average
            mean, sd = (np.pad(each.ravel(), (0, size - each.size), "mean") for each in self.given[site])
        elif site == "intercept":
            mean, sd = layout.centre, INTERCEPT_SD * layout.unit
        elif site == "curves":
            sd = np.concatenate([np.full(curve.size, scales[curve.name]) for curve in layout.curves])
        else:
            sd = layout.unit if site == "beta" else scales[site.removesuffix(".effect")]
        return np.broadcast_to(sd**-2.0, size), np.broadcast_to(mean / sd**2, size)

    def joint(self) -> tuple[np.ndarray, np.ndarray]:
        precisions, pulls = zip(*(self.site(*each) for each in self.evidence.joint.items()), strict=True)
        return np.concatenate(precisions), np.concatenate(pulls)

    def posterior(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and covariance of the joint sites."""
        precision, pull = self.joint()
        covariance = invert(self.evidence.curvature + np.diag(precision))
        return covariance @ (self.evidence.information + pull), covariance

    def posterior_apart(self, site: str, levels: np.ndarray | slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """The mean and variance of some levels of a site kept apart."""
        information, curvature = self.evidence.apart[site]
        precision, pull = self.site(site, len(curvature))
        variance = 1 / (curvature[levels] + precision[levels])
        return variance * (information[levels] + pull[levels]), variance

    def scale_steps(self) -> Iterator[tuple[str, float, float]]:
        """Each scale's name, the Newton step for its log, and that log's sd, with the weights integrated out.

        With shrinkage matrix S = I − covariance / scale², the log marginal likelihood has slope
        |mean|² / scale² − trace(S) and Fisher information 2 |S|².
        """
        layout, (mean, covariance), where = self.layout, self.posterior(), slices(self.evidence.joint)
        terms = [(name, "curves", part, CURVE_SCALE) for name, part in layout.curve_slices.items()]
        terms += [(effect.name, effect.site, slice(None), LEVEL_SCALE) for effect in layout.effects]
        for name, site, part, usual in terms:
            if site in self.given:
                continue
            scale = self.evidence.scales[name]
            if site in where:
                weights = mean[where[site]][part]
                shrinkage = np.eye(len(weights)) - covariance[where[site], where[site]][part, part] / scale**2
                freedom = np.trace(shrinkage)
            else:
                weights, variance = self.posterior_apart(site)
                shrinkage = 1 - variance / scale**2
                freedom = shrinkage.sum()
            centre, sd = self.given.get(f"{name}.scale", (np.log(usual * layout.unit), LOG_SCALE_SD))
            size, fisher = weights @ weights / scale**2, 2 * np.square(shrinkage).sum()
            slope = size - freedom - (np.log(scale) - centre) / sd**2
            # Weights larger than expected make the curvature larger too, and a plain step would overshoot.
            bend = fisher * max(1, size / max(freedom, 1e-9)) + sd**-2
            yield name, float(slope / bend), float((fisher + sd**-2) ** -0.5)


def tuned(
    layout: Layout, evidence: Evidence, given: Given, steps: int = 20, names: Collection[str] | None = None
) -> Evidence:
    """`evidence` with each scale (or those in `names`) moved to within a tenth of an sd of its posterior mode."""
    if names is not None and not names:
        return evidence
    for _ in range(steps):
        moves = [move for move in Prior(layout, evidence, given).scale_steps() if names is None or move[0] in names]
        scales = {name: float(evidence.scales[name] * np.exp(np.clip(step, -1, 1))) for name, step, _ in moves}
        evidence = replace(evidence, scales=evidence.scales | scales)
        if all(abs(step) < 0.1 * sd for _, step, sd in moves):
            break
    return evidence


def invert(matrix: np.ndarray) -> np.ndarray:
    """Of a positive definite matrix."""
    return cho_solve(cho_factor(matrix, check_finite=False), np.eye(len(matrix)), check_finite=False)
