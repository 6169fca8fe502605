"""Adding a batch of rows to the quadratic, by Newton's method (assumed-density filtering; Opper 1998).

It minimises −Σ E log p(y | x θ + z u) under the Gaussian of the earlier rows. The dense weights θ are few. The levels u
of diagonal blocks are many and sparse, and only those in the batch take part. Each step solves for both at once,
through the Schur complement of the levels' block, which no general optimiser would use.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg
from threadpoolctl import ThreadpoolController

from pyrometer.data.encoder import Encoded
from pyrometer.errors import InputError
from pyrometer.models.regression.online.quadratic import GaussianPosterior, invert

MOST_STEPS = 200  # a guard only: the objective is convex, so the steps converge
_STALE = 0.1  # the relative change in the rows' weights at which the curvature is computed again
_FREE_STEPS = 10  # after which the rows' variances are held, so that the objective is fixed and convex
_SWEEPS = 3  # of backfitting, where several categories are diagonal blocks
_WIDE = 500  # columns of numbers, from which products are large enough to repay threads
_pools = cache(ThreadpoolController)


def threads_for(numbers: int) -> AbstractContextManager[object]:
    """NumPy and SciPy each bring a pool of BLAS threads. On small matrices they only fight, up to 50 times slower."""
    return nullcontext() if numbers >= _WIDE else _pools().limit(limits=1, user_api="blas")


def empirical_bayes(
    prior: GaussianPosterior, rows: Encoded, y: np.ndarray, start: np.ndarray | None = None, rounds: int = 12
) -> tuple[GaussianPosterior, np.ndarray]:
    """Add the rows and tune the scales in turn, until neither the scales nor the noise moves by 5%.

    The quadratic is taken about the fit, so one taken under the wrong scales would keep their bias for good.
    """
    for _ in range(rounds):
        posterior, fitted = assumed_density_update(prior, rows, y, start)
        posterior = posterior.tuned()
        old, new = prior.quadratic, posterior.quadratic
        ratios = [new.scales[effect.name] / old.scales[effect.name] for effect in prior.model.formula.effects]
        if np.abs(np.log([new.noise / old.noise, *ratios])).max() < 0.05:
            break
        prior, start = prior.changed(scales=new.scales, noise=new.noise), fitted
    return posterior, fitted


def assumed_density_update(
    prior: GaussianPosterior, rows: Encoded, y: np.ndarray, start: np.ndarray | None = None
) -> tuple[GaussianPosterior, np.ndarray]:
    """`prior` with these rows added, and their fitted predictor. `start` is a guess at that."""
    batch, model, noise = _Batch(prior, rows), prior.model, prior.quadratic.noise
    theta, u, fitted = batch.theta, batch.u, batch.predictor(batch.theta, batch.u)
    _, weight = model.derivatives(y, fitted if start is None else start, np.zeros(len(y)), noise)
    basis, curvature = weight, batch.curvature(weight)
    inverse = invert(curvature)
    if start is not None:  # one step of reweighted least squares from there
        gradient, _ = model.derivatives(y, start, batch.variance(weight, curvature), noise)
        d_theta, d_u, _ = batch.step(theta, u, gradient + weight * (start - fitted), weight, inverse)
        theta, u, fitted = theta + d_theta, u + d_u, fitted + batch.predictor(d_theta, d_u)
    for count in range(MOST_STEPS):
        if count < _FREE_STEPS:
            variance = batch.variance(weight, curvature)
        gradient, weight = model.derivatives(y, fitted, variance, noise)
        if np.abs(weight - basis).sum() > _STALE * weight.sum():
            basis, curvature = weight, batch.curvature(weight)
            inverse = invert(curvature)
        d_theta, d_u, gain = batch.step(theta, u, gradient, weight, inverse)
        change, length = batch.predictor(d_theta, d_u), 1.0
        converged = gain < 0.05 + 1e-5 * len(u)  # `gain` is the squared length of the step, in posterior sds
        if not (converged or model.noisy):  # Armijo's backtracking, which a quadratic does not need
            before = model.loss(y, fitted, variance, noise) + batch.penalty(theta, u)
            while length > 1e-9 and before - length * gain / 4 < (
                model.loss(y, fitted + length * change, variance, noise)
                + batch.penalty(theta + length * d_theta, u + length * d_u)
            ):
                length /= 2
        theta, u, fitted = theta + length * d_theta, u + length * d_u, fitted + length * change
        if converged:
            break
    else:
        raise InputError("These rows could not be fitted. Look for extreme values, or a change of units.")
    if not np.array_equal(weight, basis):
        curvature = batch.curvature(weight)
    posterior = batch.posterior(theta, u, weight, curvature)
    counted = prior.quadratic.rows
    if not model.noisy:
        return posterior.changed(rows=counted + float(weight.sum())), fitted
    total = counted + max(len(y) - batch.freedom(weight, curvature), 0)
    return posterior.with_noise(counted * noise**2 + model.squares(y, fitted), total), fitted


class _Batch:
    """predictor = x @ θ + z @ u, where before these rows θ and u have the given means and precisions."""

    def __init__(self, prior: GaussianPosterior, rows: Encoded) -> None:
        self.prior, quadratic = prior, prior.quadratic
        self.x = prior.model.formula.design(rows, quadratic.joint)
        self.precision = quadratic.curvature + np.diag(prior.dense_prior[0])
        self.theta, _ = prior.dense
        self.touched: dict[str, np.ndarray] = {}
        self.blocks = []
        moments = [np.zeros((2, 0))]
        for effect in prior.model.formula.effects:
            if effect.site in quadratic.apart:
                level, value = effect.locate(rows)
                self.touched[effect.site], local = np.unique(level, return_inverse=True)
                self.blocks.append(sparse.csr_array((value, local, np.arange(len(rows) + 1))))
                moments.append(np.stack(prior.diagonal(effect.site, self.touched[effect.site])))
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
        """Of each row's predictor, as if the weights were independent. A Gaussian's derivatives do not depend on it."""
        if self.prior.model.noisy:
            return np.zeros(len(weight))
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
        self, theta: np.ndarray, u: np.ndarray, row_gradient: np.ndarray, weight: np.ndarray, inverse: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """The Newton step in θ and in u, and its product with the gradient."""
        gradient_u = self.z.T @ row_gradient - self.u_precision * (u - self.u)
        alone = self._solve(gradient_u, weight)
        left = row_gradient - weight * (self.z @ alone)
        gradient = left @ self.x - self.precision @ (theta - self.theta)
        d_theta = inverse @ gradient
        d_u = alone - self._solve(self.z.T @ (weight * (self.x @ d_theta)), weight) if self.blocks else alone
        return d_theta, d_u, float(gradient @ d_theta + gradient_u @ alone)

    def _solve(self, gradient: np.ndarray, weight: np.ndarray) -> np.ndarray:
        diagonal = self.diagonal(weight)
        if len(self.blocks) < 2:
            return gradient / diagonal
        hessian = LinearOperator(
            (len(gradient),) * 2, lambda v: self.u_precision * v + self.z.T @ (weight * (self.z @ v)), dtype=float
        )
        return cg(hessian, gradient, rtol=1e-3, maxiter=100, M=sparse.diags_array(1 / diagonal))[0]

    def freedom(self, weight: np.ndarray, curvature: np.ndarray) -> float:
        """The degrees of freedom that fitting these rows used up."""
        joint = len(curvature) - (invert(curvature) * self.precision).sum()
        return float(joint + (1 - self.u_precision / self.diagonal(weight)).sum())

    def posterior(self, theta: np.ndarray, u: np.ndarray, weight: np.ndarray, total: np.ndarray) -> GaussianPosterior:
        """The one with this mode, and with the `total` curvature in θ."""
        past, (precision, information) = self.prior.quadratic, self.prior.dense_prior
        diagonal = self.diagonal(weight)
        added = np.stack([diagonal * u - self.u_precision * self.u, diagonal - self.u_precision])
        apart = {site: each.copy() for site, each in past.apart.items()}
        for (site, levels), part in zip(self.touched.items(), np.split(added, self.ends, axis=1), strict=False):
            apart[site][:, levels] += part
        information, curvature = total @ theta - information, total - np.diag(precision)
        return self.prior.changed(information=information, curvature=curvature, apart=apart)
