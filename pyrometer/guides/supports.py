"""Maps from unconstrained space to a site's support, including those that torch lacks."""

from math import isqrt, log, pi
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints


def unwrapped(fn: Any) -> Any:
    """The distribution under `to_event` and `mask`."""
    while isinstance(fn, torch.distributions.Independent | dist.MaskedDistribution):
        fn = fn.base_dist
    return fn


def innermost(support: Any) -> Any:
    """The constraint on one element, under `to_event` and mixtures."""
    return innermost(support.base_constraint) if hasattr(support, "base_constraint") else support


def to_support(fn: Any) -> Transform:
    base = unwrapped(fn)
    support = base.support
    if isinstance(base, torch.distributions.MixtureSameFamily):
        support = base.component_distribution.support
    elif isinstance(base, torch.distributions.VonMises):  # its density repeats along the real line for ever
        support = constraints.interval(-pi, pi)
    definite = isinstance(support, type(constraints.positive_definite))
    transform = _PositiveDefinite() if definite else biject_to(support)
    spare = len(fn.event_shape) - transform.codomain.event_dim
    return torch.distributions.IndependentTransform(transform, spare) if spare > 0 else transform


class _PositiveDefinite(Transform):
    """From the entries of a Cholesky factor L, with the logarithms of its diagonal, to L Lᵀ."""

    domain = constraints.real_vector
    codomain = constraints.positive_definite
    bijective = True

    def forward_shape(self, shape: Any) -> Any:
        return (*shape[:-1], *[isqrt(2 * shape[-1])] * 2)

    def inverse_shape(self, shape: Any) -> Any:
        return (*shape[:-2], shape[-1] * (shape[-1] + 1) // 2)

    def _call(self, x: Tensor) -> Tensor:
        size = isqrt(2 * x.shape[-1])
        below = x.new_zeros(self.forward_shape(x.shape))
        rows, columns = torch.tril_indices(size, size, -1, device=x.device)
        below[..., rows, columns] = x[..., size:]
        factor = below + x[..., :size].exp().diag_embed()
        return factor @ factor.mT

    def _inverse(self, y: Tensor) -> Tensor:
        factor, size = torch.linalg.cholesky(y), y.shape[-1]
        rows, columns = torch.tril_indices(size, size, -1, device=y.device)
        return torch.cat([factor.diagonal(0, -2, -1).log(), factor[..., rows, columns]], -1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        size = y.shape[-1]
        return size * log(2) + (x[..., :size] * torch.arange(size + 1, 1, -1, device=x.device)).sum(-1)
