"""A sampler's metric: a whitening, fitted to draws and their gradients.

The covariance Σ that minimises the Fisher divergence to a standard normal solves Σ Cov(g) Σ = Cov(x). For a
Gaussian that is exact from any d + 1 points, mixed or not, which is why warm-up can be short. The idea is nutpie's.
"""

import torch
from torch import Tensor

from pyrometer.guides.whitening import Whitening

DENSE_UP_TO = 600  # latents; past that, a dense metric costs a step more than a typical gradient does
_RANKS = (0, 8, 24, 64)  # few, since each is compiled apart
_ROUND_ENOUGH = 1.25  # a stretch that is within the noise of its own estimate


def diagonal(scale: Tensor) -> Whitening:
    """A metric with these scales, of the kind that suits their number."""
    return Whitening.of(scale.diag() if len(scale) <= DENSE_UP_TO else scale)


def refitted(metric: Whitening, positions: Tensor, gradients: Tensor, work: float) -> Whitening:
    """From centred draws and gradients, a chain after another. `work` is what the rest of a step costs.

    A dense metric is corrected in the directions that they speak of alone. A low-rank one takes its directions from
    half of the chains, and their stretches from the other half, since noise alone makes some look wide or narrow.
    """
    if metric.dense:
        basis, stretch = _stretches(metric.inverse(positions), metric.transposed(gradients))
        return Whitening.of(metric.factor + (metric.factor @ basis * (stretch - 1)) @ basis.T)
    scale, half = fisher_scale(positions, gradients, metric.factor), len(positions) // 2
    scaled = [each.nan_to_num(0, 0, 0) for each in (positions / scale, gradients * scale)]
    most = min(_RANKS[-1], half // 8)
    if not most:
        return Whitening.of(scale)
    span = torch.linalg.qr(torch.cat([torch.svd_lowrank(each[:half], most)[2] for each in scaled], 1)).Q
    basis, stretch = _stretches(*(each[half:] @ span for each in scaled))
    return _cheapest(scale, span @ basis, stretch, work)[0]


def economical(metric: Whitening, work: float) -> Whitening:
    """A dense metric's diagonal and strongest directions, if the steps that they save are not worth the rest."""
    dense = (work + 2 * metric.factor.numel()) * _ROUND_ENOUGH**2
    if not metric.dense or metric.factor.numel() < work / 8:
        return metric
    scale = (metric.factor.norm(dim=1) / torch.linalg.inv_ex(metric.factor).inverse.norm(dim=0)).sqrt()
    scaled = (metric.factor / scale[:, None]).nan_to_num(0, 0, 0)
    variances, basis = torch.linalg.eigh(scaled @ scaled.T)
    cheapest, cost = _cheapest(scale, basis, variances.sqrt(), work)
    return cheapest if cost < dense and (variances > 1e-10).all() else metric


def _cheapest(scale: Tensor, basis: Tensor, stretch: Tensor, work: float) -> tuple[Whitening, float]:
    """At the rank that makes a trajectory cheapest, and that cost.

    The narrowest direction that is left sets its step, and the widest its length.
    """
    order, costs = stretch.log().abs().argsort(descending=True), {}
    for rank in (rank for rank in _RANKS if rank <= len(order)):
        left = torch.cat([stretch[order[rank:]], stretch.new_tensor([_ROUND_ENOUGH, 1 / _ROUND_ENOUGH])])
        costs[rank] = (work + 4 * rank * len(scale)) * (left.max() / left.min()).item()
    best = min(costs, key=costs.__getitem__)
    return Whitening(scale, basis[:, order[:best]], stretch[order[:best]]), costs[best]


def widest(metric: Whitening, positions: Tensor) -> float:
    """The greatest whitened sd of these draws: along an axis, or along a direction that half of them find."""
    whitened, half = metric.inverse(positions - positions.mean(0)).nan_to_num(0, 0, 0), len(positions) // 2
    directions = torch.svd_lowrank(whitened[:half], min(4, half))[2]
    return max(each.square().mean(0).max().item() for each in (whitened, whitened[half:] @ directions)) ** 0.5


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
