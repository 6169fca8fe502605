"""Moves that switch genes on and off, and trade one for another, with the coefficients integrated out.

Given its coefficient, a local scale can only creep, and of two correlated genes the one in the model keeps
the other out. Changing two variances in D changes M by rank two, so by Woodbury's identity a move is cheap.
"""

import math
from typing import TypeVar

import numpy as np
import torch
from scipy.linalg.blas import dgemm

X = TypeVar("X", float, np.ndarray, torch.Tensor)

PAIRS = 48  # moves a sweep
NEIGHBOURS = 24
SIZES = (0.01, 1.0)  # the prior sds, on standardised data, that a gene is offered when it is switched on
LOG_RANGE = np.log(SIZES[1] / SIZES[0])


def variances(local: X, overall: X, slab: X) -> X:
    """The prior variance of each coefficient."""
    unbounded = (overall * local) ** 2
    return unbounded / (1 + unbounded / slab)


def log_half_cauchy(local: np.ndarray) -> np.ndarray:
    """The prior log density of log(local)."""
    return np.log(2 / np.pi * local / (1 + local * local))


class Exchange:
    """Picks genes by weights learned in warm-up and then fixed, which keeps the chain exact."""

    def __init__(self, x: np.ndarray, y: np.ndarray, random: np.random.Generator) -> None:
        self.x, self.y, self.random = x, y, random
        self.unit = x / np.maximum(np.linalg.norm(x, axis=0), 1e-12)
        self.chance = np.full(x.shape[1], 1 / x.shape[1])  # that each gene is switched on
        self.neighbours: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def learn(
        self, covariance: np.ndarray, local: np.ndarray, overall: np.ndarray, slab: np.ndarray, rate: float
    ) -> None:
        """Average in each gene's conditional chance of a sizeable variance, in one of the chains."""
        chain = self.random.integers(len(local))
        solved = np.linalg.inv(covariance[chain]) @ self.x
        leverage, score = np.einsum("ij,ij->j", solved, self.x), self.y @ solved
        rest = np.maximum(1 - variances(local[chain], overall[chain], slab[chain]) * leverage, 1e-9)
        leverage, score, size = leverage / rest, score / rest, 0.2**2  # as if the gene were out
        log_odds = np.log(overall[chain] / 0.1) + 0.5 * (
            size * score**2 / (1 + size * leverage) - np.log1p(size * leverage)
        )
        self.chance += rate**2 * 2 * (0.5 + 0.5 * np.tanh(log_odds / 2) - self.chance)

    def move(self, covariance: np.ndarray, local: np.ndarray, overall: np.ndarray, slab: np.ndarray) -> np.ndarray:
        """Update `local` in place. Takes M, and returns its change."""
        if self.x.shape[1] < 2:
            return np.zeros(1)
        weights = np.minimum(self.chance, 0.2) + 0.1 * self.chance.mean()
        firsts = self.random.choice(len(weights), min(PAIRS, len(weights)), p=weights / weights.sum())
        pairs = np.array([(gene, self._partner(gene)) for gene in firsts])
        genes, places = np.unique(pairs, return_inverse=True)
        columns = np.column_stack([self.x[:, genes], self.y])
        roots = torch.linalg.cholesky(torch.from_numpy(covariance))
        white = torch.linalg.solve_triangular(roots, torch.from_numpy(columns), upper=False)
        products = (white.mT @ white).contiguous().numpy()
        before = variances(local[:, genes], overall, slab)
        offers, bars = (self._offers(overall, len(pairs)), self.random.exponential(size=(len(local), len(pairs))))
        for chain, state in enumerate(local):
            scales = float(overall[chain, 0]), float(slab[chain, 0])
            steps = zip(
                pairs.tolist(),
                places.reshape(-1, 2).tolist(),
                offers[chain].tolist(),
                bars[chain].tolist(),
                strict=True,
            )
            for step, ((first, second), place, offer, bar) in enumerate(steps):
                old = state.item(first), state.item(second)
                new = old[::-1] if step % 2 else (offer, old[1])
                ratio = 0 if step % 2 else _log_excess(old[0], scales[0]) - _log_excess(offer, scales[0])
                change = [variances(a, *scales) - variances(b, *scales) for a, b in zip(new, old, strict=True)]
                if _try(products[chain], place, change, -bar - ratio):
                    state[first], state[second] = new
        change = variances(local[:, genes], overall, slab) - before
        return (columns[:, :-1] * change[:, None]) @ columns[:, :-1].T

    def _offers(self, overall: np.ndarray, count: int) -> np.ndarray:
        """Local scales: half from the prior, and half log-uniform over `SIZES`."""
        shape = len(overall), count
        large = SIZES[0] * np.exp(LOG_RANGE * self.random.random(shape)) / overall
        return np.where(self.random.random(shape) < 0.5, large, np.abs(self.random.standard_cauchy(shape)))

    def _partner(self, gene: int) -> int:
        if gene not in self.neighbours:
            closeness = np.abs(self.unit[:, gene] @ self.unit) + 1e-9
            closeness[gene] = 0
            nearest = np.argsort(-closeness)[: min(NEIGHBOURS, len(closeness) - 1)]
            self.neighbours[gene] = nearest, closeness[nearest] ** 4
        nearest, closeness = self.neighbours[gene]
        weights = (closeness * np.sqrt(self.chance[nearest] + 1e-9)).cumsum()
        return int(nearest[weights.searchsorted(self.random.random() * weights[-1])])


def _try(products: np.ndarray, place: list[int], change: list[float], needed: float) -> bool:
    """Add `change` to two variances if the log likelihood gains over `needed`, updating [X y]' M⁻¹ [X y].

    The 2 × 2 algebra is on plain floats, which at this size are ten times faster than arrays.
    """
    (i, j), (a, b), at = place, change, products.item
    first, second, shared = 1 + a * at(i, i), 1 + b * at(j, j), at(i, j)
    determinant = first * second - a * b * shared**2
    if determinant <= 0:  # by rounding alone
        return False
    ii, jj, ij = a * second / determinant, b * first / determinant, -a * b * shared / determinant
    p, q = at(i, -1), at(j, -1)
    if (ii * p * p + 2 * ij * p * q + jj * q * q - math.log(determinant)) / 2 <= needed:
        return False
    rows = products[place]
    dgemm(-1.0, rows.T, np.array([[ii, ij], [ij, jj]]) @ rows, 1.0, products.T, overwrite_c=True)
    return True


def _log_excess(local: float, overall: float) -> float:
    """The log of an offer's density over its prior density, up to a constant."""
    large = SIZES[0] <= local * overall <= SIZES[1]
    return math.log1p(large * math.pi / 2 * (local + 1 / local) / LOG_RANGE)
