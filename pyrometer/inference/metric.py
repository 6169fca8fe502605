"""Linear maps that make a posterior look like a standard normal, fitted to draws and their gradients.

The covariance Σ that minimises the Fisher divergence to a standard normal solves Σ Cov(g) Σ = Cov(x). For a
Gaussian that is exact from any d + 1 points, mixed or not, which is why warm-up can be short. The idea is nutpie's.
"""

from typing import NamedTuple

import torch
from torch import Tensor

DENSE_UP_TO = 600
_RANK = 40


class Dense(NamedTuple):
    """x = factor u."""

    factor: Tensor

    def forward(self, u: Tensor) -> Tensor:
        return u @ self.factor.T

    def pull(self, gradient: Tensor) -> Tensor:
        """A gradient in x, as a gradient in u."""
        return gradient @ self.factor

    def inverse(self, x: Tensor) -> Tensor:
        return torch.linalg.solve(self.factor.T, x, left=False)

    def rescaled(self, by: Tensor) -> "Dense":
        return Dense(by[:, None] * self.factor)

    def refitted(self, positions: Tensor, gradients: Tensor) -> "Dense":
        """Corrected in the directions that these centred draws and gradients speak of, and kept in the rest."""
        basis, stretch = _stretches(self.inverse(positions), self.pull(gradients))
        return Dense(self.factor + (self.factor @ basis * (stretch - 1)) @ basis.T)


class LowRank(NamedTuple):
    """x = scale × (u, stretched along a few orthonormal directions)."""

    scale: Tensor
    basis: Tensor
    stretch: Tensor

    def _stretched(self, u: Tensor, by: Tensor) -> Tensor:
        return u + (u @ self.basis * (by - 1)) @ self.basis.T

    def forward(self, u: Tensor) -> Tensor:
        return self.scale * self._stretched(u, self.stretch)

    def pull(self, gradient: Tensor) -> Tensor:
        return self._stretched(self.scale * gradient, self.stretch)

    def inverse(self, x: Tensor) -> Tensor:
        return self._stretched(x / self.scale, 1 / self.stretch)

    def rescaled(self, by: Tensor) -> "LowRank":
        return self._replace(scale=by * self.scale)

    def refitted(self, positions: Tensor, gradients: Tensor) -> "LowRank":
        scale = fisher_scale(positions, gradients, self.scale)
        basis, stretch = _stretches(positions / scale, gradients * scale)
        strongest = stretch.log().abs().argsort(descending=True)[:_RANK]
        fitted = diagonal(scale)
        assert isinstance(fitted, LowRank)
        fitted.basis[:, : len(strongest)], fitted.stretch[: len(strongest)] = (basis[:, strongest], stretch[strongest])
        return fitted


Metric = Dense | LowRank


def diagonal(scale: Tensor) -> Metric:
    """A metric with these scales, of the kind that suits their number."""
    if len(scale) <= DENSE_UP_TO:
        return Dense(scale.diag())
    return LowRank(scale, scale.new_zeros(len(scale), _RANK), scale.new_ones(_RANK))


def fisher_scale(positions: Tensor, gradients: Tensor, otherwise: Tensor) -> Tensor:
    """The best diagonal for centred draws and gradients: (var x / var g)^¼."""
    scale = (positions.square().sum(0) / gradients.square().sum(0)) ** 0.25
    return torch.where(scale.isfinite() & (scale > 0), scale, otherwise)


def as_if_gaussian(positions: Tensor) -> Tensor:
    """The gradients of the Gaussian that fits these centred draws. A metric fitted to them is their covariance."""
    sd = positions.square().mean(0).sqrt().clamp(min=1e-300)
    return -len(positions) * torch.linalg.pinv(positions / sd, rtol=1e-6).T / sd


def _stretches(positions: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """Orthonormal directions, and by how much to stretch each."""
    count, size = positions.shape
    span = None
    if 2 * count < size:
        span = torch.linalg.qr(torch.cat([positions, gradients]).T).Q
        positions, gradients = positions @ span, gradients @ span
    # The ridge pulls towards no change. It matters where there are few draws for the dimension.
    ridge = torch.eye(positions.shape[1], dtype=positions.dtype, device=positions.device)
    ridge *= min(0.1 * (size / count) ** 2, 0.3)
    spread, steepness = (values.T @ values / count + ridge for values in (positions, gradients))
    root = torch.linalg.cholesky_ex(steepness).L
    middle, vectors = torch.linalg.eigh((root.T @ spread @ root).nan_to_num(0, 0, 0))
    half = torch.linalg.solve_triangular(root.T, vectors * middle.clamp(min=0) ** 0.25, upper=True)
    variances, basis = torch.linalg.eigh((half @ half.T).nan_to_num(0, 0, 0))
    stretch = torch.where(variances > 0, variances.sqrt(), 1).clamp(1e-4, 1e4)
    return basis if span is None else span @ basis, stretch
