"""Adding a batch of rows to the evidence, by Newton's method (assumed-density filtering; Opper 1998).

The joint weights θ are few and dense. The levels u that are kept apart are many and sparse, and only those in
the batch take part. Each step solves for both at once, through the Schur complement of the levels' block.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from pyrometer.data.encoder import Encoded
from pyrometer.errors import InputError
from pyrometer.models.regression.evidence import Evidence, Prior, invert, tuned
from pyrometer.models.regression.families import Family

MOST_STEPS = 200
_STALE = 0.1  # the relative change in the rows' weights at which the curvature is computed again
_FREE_STEPS = 10  # after which the rows' variances are held, so that the objective is fixed and convex
_SWEEPS = 3  # of backfitting, where several categories are kept apart


def settle(
    prior: Prior, rows: Encoded, y: np.ndarray, family: Family, start: np.ndarray | None = None, rounds: int = 12
) -> tuple[Evidence, np.ndarray]:
    """`absorb` the rows and tune the scales in turn, until neither the scales nor the noise moves by 5%.

    The quadratic is taken about the fit, so one taken under the wrong scales would keep their bias for good.
    """
    for _ in range(rounds):
        past = prior.evidence
        evidence, fitted = absorb(prior, rows, y, family, start)
        evidence = tuned(prior.layout, evidence, prior.given)
        ratios = [evidence.scales[effect.name] / past.scales[effect.name] for effect in prior.layout.effects]
        if np.abs(np.log([evidence.noise / past.noise, *ratios])).max() < 0.05:
            break
        prior, start = (replace(prior, evidence=replace(past, scales=evidence.scales, noise=evidence.noise)), fitted)
    return evidence, fitted


def absorb(
    prior: Prior, rows: Encoded, y: np.ndarray, family: Family, start: np.ndarray | None = None
) -> tuple[Evidence, np.ndarray]:
    """The prior's evidence with these rows added, and their fitted predictor. `start` is a guess at that."""
    batch = _Batch(prior, rows)
    noise = prior.evidence.noise
    theta, u = batch.theta, batch.u
    fitted = batch.predictor(theta, u)
    guess = fitted if start is None else start
    _, weight = family.derivatives(y, guess, np.zeros(len(y)), noise)
    basis, curvature = weight, batch.curvature(weight)
    inverse = invert(curvature)
    if start is not None:  # one step of reweighted least squares from there
        slope, _ = family.derivatives(y, start, batch.variance(weight, curvature), noise)
        theta, u = map(np.add, (theta, u), batch.step(theta, u, slope + weight * (start - fitted), weight, inverse)[:2])
        fitted = batch.predictor(theta, u)
    for count in range(MOST_STEPS):
        if count < _FREE_STEPS:
            variance = batch.variance(weight, curvature)
        slope, weight = family.derivatives(y, fitted, variance, noise)
        if np.abs(weight - basis).sum() > _STALE * weight.sum():
            basis, curvature = weight, batch.curvature(weight)
            inverse = invert(curvature)
        d_theta, d_u, gain = batch.step(theta, u, slope, weight, inverse)
        change, length = batch.predictor(d_theta, d_u), 1.0
        before = family.loss(y, fitted, variance, noise) + batch.penalty(theta, u)
        while length > 1e-9 and before - length * gain / 4 < (
            family.loss(y, fitted + length * change, variance, noise)
            + batch.penalty(theta + length * d_theta, u + length * d_u)
        ):
            length /= 2
        theta, u, fitted = theta + length * d_theta, u + length * d_u, fitted + length * change
        if gain < 0.05 + 1e-5 * len(u):  # the squared length of the step, in posterior sds
            break
    else:
        raise InputError("These rows could not be fitted. Look for extreme values, or a change of units.")
    if not np.array_equal(weight, basis):
        curvature = batch.curvature(weight)
    evidence = batch.evidence(theta, u, weight, curvature)
    if not family.noisy:
        return replace(evidence, rows=evidence.rows + float(weight.sum())), fitted
    total = evidence.rows + max(len(y) - batch.freedom(weight, curvature), 0)
    learned = float(np.sqrt((evidence.rows * noise**2 + np.square(y - fitted).sum()) / total))
    learned = max(learned, 1e-4 * prior.layout.unit)  # a perfect fit would leave no room for rounding
    return replace(evidence.weighted((noise / learned) ** 2), noise=learned, rows=total), fitted


class _Batch:
    """predictor = x @ θ + z @ u, where before these rows θ and u have the given means and precisions."""

    def __init__(self, prior: Prior, rows: Encoded) -> None:
        self.prior, evidence = prior, prior.evidence
        self.x = prior.layout.design(rows, evidence.joint)
        self.precision = evidence.curvature + np.diag(prior.joint()[0])
        self.theta, _ = prior.posterior()
        self.touched: dict[str, np.ndarray] = {}
        self.blocks = []
        moments = [np.zeros((2, 0))]
        for effect in prior.layout.effects:
            if effect.site in evidence.apart:
                level, value = effect.locate(rows)
                self.touched[effect.site], local = np.unique(level, return_inverse=True)
                self.blocks.append(sparse.csr_array((value, local, np.arange(len(rows) + 1))))
                moments.append(np.stack(prior.posterior_apart(effect.site, self.touched[effect.site])))
        self.u, variance = np.hstack(moments)
        self.u_precision = 1 / variance
        self.ends = np.cumsum([block.shape[1] for block in self.blocks], dtype=int)[:-1]
        self.z = sparse.hstack([sparse.csr_array((len(rows), 0)), *self.blocks], format="csr")
        self.z_squared = self.z.power(2)

    def predictor(self, theta: np.ndarray, u: np.ndarray) -> np.ndarray:
        return self.x @ theta + self.z @ u

    def penalty(self, theta: np.ndarray, u: np.ndarray) -> float:
        shift = theta - self.theta
        return float(shift @ self.precision @ shift + self.u_precision @ np.square(u - self.u)) / 2

    def diagonal(self, weight: np.ndarray) -> np.ndarray:
        return self.u_precision + self.z_squared.T @ weight

    def variance(self, weight: np.ndarray, curvature: np.ndarray) -> np.ndarray:
        """Of each row's predictor, as if the weights were independent."""
        joint = np.einsum("ij,ij,j->i", self.x, self.x, 1 / np.diag(curvature))
        return joint + self.z_squared @ (1 / self.diagonal(weight))

    def curvature(self, weight: np.ndarray) -> np.ndarray:
        """θ's precision with u integrated out: that of what is left of x once the levels have fitted it."""
        root = np.sqrt(weight)
        left = self.x * root[:, None]
        curvature = self.precision.copy()
        if self.blocks:
            blocks = [sparse.diags_array(root) @ block for block in self.blocks]
            priors, totals = (np.split(each[:, None], self.ends) for each in (self.u_precision, self.diagonal(weight)))
            fits = [np.zeros((block.shape[1], left.shape[1])) for block in blocks]
            for _ in range(_SWEEPS if len(blocks) > 1 else 1):
                for block, fit, own, total in zip(blocks, fits, priors, totals, strict=True):
                    change = block.T @ left
                    change -= own * fit
                    change /= total
                    fit += change
                    left -= block @ change
            for fit, own in zip(fits, priors, strict=True):
                fit *= np.sqrt(own)
                curvature += fit.T @ fit
        return curvature + left.T @ left

    def step(
        self, theta: np.ndarray, u: np.ndarray, slope: np.ndarray, weight: np.ndarray, inverse: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """The Newton step in θ and in u, and its product with the gradient."""
        pull_u = self.z.T @ slope - self.u_precision * (u - self.u)
        alone = self._solve(pull_u, weight)
        left = slope - weight * (self.z @ alone)
        pull = left @ self.x - self.precision @ (theta - self.theta)
        d_theta = inverse @ pull
        d_u = alone - self._solve(self.z.T @ (weight * (self.x @ d_theta)), weight) if self.blocks else alone
        return d_theta, d_u, float(pull @ d_theta + pull_u @ alone)

    def _solve(self, pull: np.ndarray, weight: np.ndarray) -> np.ndarray:
        diagonal = self.diagonal(weight)
        if len(self.blocks) < 2:
            return pull / diagonal
        hessian = LinearOperator(
            (len(pull),) * 2, lambda v: self.u_precision * v + self.z.T @ (weight * (self.z @ v)), dtype=float
        )
        return cg(hessian, pull, rtol=1e-3, maxiter=100, M=sparse.diags_array(1 / diagonal))[0]

    def freedom(self, weight: np.ndarray, curvature: np.ndarray) -> float:
        """The degrees of freedom that fitting these rows used up."""
        joint = len(curvature) - (invert(curvature) * self.precision).sum()
        return float(joint + (1 - self.u_precision / self.diagonal(weight)).sum())

    def evidence(self, theta: np.ndarray, u: np.ndarray, weight: np.ndarray, curvature: np.ndarray) -> Evidence:
        """The evidence that, with the prior, has this mode and curvature."""
        past, (precision, pull) = self.prior.evidence, self.prior.joint()
        diagonal = self.diagonal(weight)
        added = np.stack([diagonal * u - self.u_precision * self.u, diagonal - self.u_precision])
        apart = {site: each.copy() for site, each in past.apart.items()}
        for (site, levels), part in zip(self.touched.items(), np.split(added, self.ends, axis=1), strict=False):
            apart[site][:, levels] += part
        return replace(
            past, information=curvature @ theta - pull, curvature=curvature - np.diag(precision), apart=apart
        )
