"""A sampler's metric: a whitening, fitted to draws and their gradients.

The covariance Σ that minimises the Fisher divergence to a standard normal solves Σ Cov(g) Σ = Cov(x). For a
Gaussian that is exact from any d + 1 points, mixed or not, which is why warm-up can be short. The idea is nutpie's.
"""

import torch
from torch import Tensor

from pyrometer.guides.whitening import Whitening

DENSE_UP_TO = 600  # latents; past that, a dense metric costs a step more than a typical gradient does
_RANK = 40  # directions, each of which costs a step two passes over the latents


def diagonal(scale: Tensor) -> Whitening:
    """A metric with these scales, of the kind that suits their number."""
    return Whitening.of(scale.diag()) if len(scale) <= DENSE_UP_TO else Whitening.of(scale, _RANK)


def refitted(metric: Whitening, positions: Tensor, gradients: Tensor) -> Whitening:
    """From centred draws and gradients. A dense one is corrected in the directions that they speak of alone."""
    if metric.dense:
        basis, stretch = _stretches(metric.inverse(positions), metric.transposed(gradients))
        return Whitening.of(metric.factor + (metric.factor @ basis * (stretch - 1)) @ basis.T)
    fitted = Whitening.of(fisher_scale(positions, gradients, metric.factor), _RANK)
    basis, stretch = _stretches(positions / fitted.factor, gradients * fitted.factor)
    strongest = stretch.log().abs().argsort(descending=True)[:_RANK]
    fitted.basis[:, : len(strongest)], fitted.stretch[: len(strongest)] = basis[:, strongest], stretch[strongest]
    return fitted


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
