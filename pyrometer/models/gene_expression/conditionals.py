"""Gibbs for the horseshoe, at rows² × genes a sweep.

With the coefficients integrated out, y ~ N(0, M) where M = noise² I + X D X', and D holds their prior
variances. The scales move on that small matrix (Johndrow, Orenstein and Bhattacharya 2020), and the
coefficients are then drawn in one block (Bhattacharya, Chakraborty and Mallick 2016).
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch.distributions import HalfCauchy, Normal

from pyrometer.diagnostics.findings import Diagnostics
from pyrometer.inference.gibbs import Conditionals
from pyrometer.inference.mcmc.sampler import Plan, Record
from pyrometer.inference.method import Context
from pyrometer.models.gene_expression.exchange import Exchange, log_half_cauchy, variances
from pyrometer.models.restatement import Values

SCALES = ("noise", "global_scale", "slab_variance")
NOISE, GLOBAL, SLAB = range(3)
WIDE = 500  # genes


def assumed(x: torch.Tensor, priors: Mapping[str, Any], at: Values) -> dict[str, Any]:
    """The distribution of each site under which the sweep is right."""
    variance = variances(at["local_scale"], at["global_scale"], at["slab_variance"])
    zero, y = x.new_zeros(()), Normal(at["intercept"] + x @ at["beta"], at["noise"])
    fixed = {"intercept": Normal(zero, 1), "local_scale": HalfCauchy(zero + 1)}
    return {**priors, **fixed, "beta": Normal(zero, variance.sqrt()), "y": y}


class HorseshoeChains(Conditionals):
    """`x` has centred columns. `priors` holds the model's distribution for each of `SCALES`."""

    def __init__(self, x: np.ndarray, y: np.ndarray, priors: Mapping[str, Any], context: Context) -> None:
        self.rows, self.mean, self.priors, self.context = len(y), y.mean(), priors, context
        # The data count only through the span of x, which for a tall table is much smaller than its rows.
        basis, singular, right = np.linalg.svd(x, full_matrices=False)
        rank = min(self.rows - 1, x.shape[1])
        self.x, self.y = singular[:rank, None] * right[:rank], basis[:, :rank].T @ (y - self.mean)
        self.spare_rows = self.rows - 1 - rank
        self.spare_squares = max(np.sum((y - self.mean) ** 2) - self.y @ self.y, 0) if self.spare_rows else 0
        self.random = np.random.default_rng(int(torch.randint(2**62, ())))
        self.exchange = Exchange(self.x, self.y, self.random)
        # Draws of a wide table are thinned, since keeping and checking one costs as much as a sweep.
        wide = x.shape[1] > WIDE
        self.plan = Plan(draws=450, max_draws=650, thin=6) if wide else Plan(draws=1000, max_draws=4000, thin=2)
        self.threads = ThreadpoolController()
        self.steps = np.full(2, 0.5)
        self.coarse = self.x.astype(np.float32)
        self.scratch = np.empty_like(self.coarse)
        self.accepted: list[float] = []

    def start(self, chains: int | None, warmup: int | None) -> None:
        chains, warmup = chains or 4, 300 if warmup is None else warmup
        draws = [self.priors[name].sample((15, chains)).median(0).values.numpy() for name in SCALES]
        self.scales = np.stack(draws, 1) * np.exp(self.random.uniform(-0.7, 0, (chains, 3)))
        self.local = np.abs(self.random.standard_cauchy((chains, self.x.shape[1])))
        with self.context.bar("Gibbs warm-up", warmup) as bar, self.threads.limit(limits=1):
            for sweep in range(warmup):
                self._sweep(learning_rate=1 / np.sqrt(sweep + 4))
                bar.update()
        self.accepted.clear()

    def step(self) -> Record:
        with self.threads.limit(limits=1):  # on small matrices, NumPy's and torch's pools only fight
            beta = self._sweep()
        precision = 1 + self.rows / self.scales[:, NOISE] ** 2
        intercept = self.random.normal(self.mean * (1 - 1 / precision), precision**-0.5)
        values = dict(zip(SCALES, self.scales.T, strict=True))
        values |= {"intercept": intercept, "local_scale": self.local, "beta": beta}
        return {name: torch.tensor(value, dtype=torch.float32) for name, value in values.items()}

    def review(self, kept: Record) -> Diagnostics:
        return Diagnostics(figures={"acceptance": float(np.mean(self.accepted))})

    def _sweep(self, learning_rate: float = 0) -> np.ndarray:
        gram = self._draw_scales(learning_rate)
        overall, slab = self.scales[:, GLOBAL, None], self.scales[:, SLAB, None]
        covariance = self._covariance(self.scales, gram)
        if learning_rate:
            self.exchange.learn(covariance, self.local, overall, slab, learning_rate)
        covariance += self.exchange.move(covariance, self.local, overall, slab)
        variance = variances(self.local, overall, slab)
        beta = np.sqrt(variance) * self.random.standard_normal(variance.shape)
        noise = self.scales[:, NOISE, None] * self.random.standard_normal((len(beta), len(self.y)))
        residual = self.y - beta @ self.x.T - noise
        beta += variance * (np.linalg.solve(covariance, residual[..., None])[..., 0] @ self.x)
        self._draw_given(beta, variance)
        return beta

    def _draw_scales(self, learning_rate: float) -> np.ndarray:
        """Metropolis for the global scale and the noise, with the coefficients integrated out."""
        gram = self._gram(self.scales)
        density = self._log_density(self.scales, gram)
        for which in (GLOBAL, NOISE):
            proposed = self._proposal(which, self.steps[which])
            new_gram = gram if which == NOISE else self._gram(proposed)
            new_density = self._log_density(proposed, new_gram)
            accept = self._accept(new_density - density)
            self.scales[accept] = proposed[accept]
            gram[accept], density[accept] = new_gram[accept], new_density[accept]
            self.steps[which] *= np.exp(learning_rate * (accept.mean() - 0.44))
            self.accepted.append(accept.mean())
        return gram

    def _draw_given(self, beta: np.ndarray, variance: np.ndarray) -> None:
        """Metropolis for the slab and then each local scale, given the coefficients."""

        def gain(new: np.ndarray) -> np.ndarray:
            return 0.5 * (np.log(variance / new) + beta**2 * (1 / variance - 1 / new))

        overall, proposed = self.scales[:, GLOBAL, None], self._proposal(SLAB, 1.0)
        new = variances(self.local, overall, proposed[:, SLAB, None])
        accept = self._accept(gain(new).sum(1) + self._log_prior(proposed, SLAB) - self._log_prior(self.scales, SLAB))
        self.scales[accept], variance[accept] = proposed[accept], new[accept]
        local = self.local * np.exp(self.random.uniform(-3, 3, beta.shape))
        new = variances(local, overall, self.scales[:, SLAB, None])
        accept = self._accept(gain(new) + log_half_cauchy(local) - log_half_cauchy(self.local))
        self.local = np.where(accept, local, self.local)

    def _proposal(self, which: int, step: float) -> np.ndarray:
        proposed = self.scales.copy()
        proposed[:, which] *= np.exp(step * self.random.normal(size=len(proposed)))
        return proposed

    def _accept(self, log_ratio: np.ndarray) -> np.ndarray:
        return self.random.exponential(size=log_ratio.shape) > -log_ratio

    def _gram(self, scales: np.ndarray) -> np.ndarray:
        """X D X' for each chain. The many genes of tiny variance need only float32, at half the cost."""
        grams = []
        for variance in variances(self.local, scales[:, GLOBAL, None], scales[:, SLAB, None]):
            large = variance > 1e-4
            few = self.x[:, large] * np.sqrt(variance[large])
            many = np.multiply(self.coarse, np.sqrt(variance * ~large, dtype=np.float32), out=self.scratch)
            grams.append(few @ few.T + many @ many.T)
        return np.stack(grams)

    def _log_prior(self, scales: np.ndarray, which: int) -> np.ndarray:
        """Of the log of one scale."""
        prior, values = self.priors[SCALES[which]], torch.from_numpy(scales[:, which])
        return torch.where(prior.support.check(values), prior.log_prob(values) + values.log(), -np.inf).numpy()

    def _covariance(self, scales: np.ndarray, gram: np.ndarray) -> np.ndarray:
        return gram + scales[:, NOISE, None, None] ** 2 * np.eye(len(self.y))

    def _log_density(self, scales: np.ndarray, gram: np.ndarray) -> np.ndarray:
        """Of the logs of the noise and the global scale, given the other scales."""
        roots, failed = torch.linalg.cholesky_ex(torch.from_numpy(self._covariance(scales, gram)))
        white = torch.linalg.solve_triangular(roots, torch.from_numpy(self.y)[:, None], upper=False)
        density = -roots.diagonal(0, 1, 2).log().sum(1) - 0.5 * white.square().sum((1, 2))
        prior = self._log_prior(scales, NOISE) + self._log_prior(scales, GLOBAL)
        noise = scales[:, NOISE] ** 2
        spare = self.spare_rows * np.log(noise) + self.spare_squares / noise
        level = np.log(noise + self.rows) + self.rows * self.mean**2 / (noise + self.rows)
        return torch.where(failed > 0, -np.inf, density).numpy() + prior - 0.5 * (spare + level)
