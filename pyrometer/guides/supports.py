"""Maps from unconstrained space to a site's support, including those that torch lacks."""

from math import isqrt, log, pi
from typing import Any

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import ComposeTransform, Transform, biject_to, constraints


def unwrapped(fn: Any) -> Any:
    """The distribution under `to_event` and `mask`."""
    while isinstance(fn, torch.distributions.Independent | dist.MaskedDistribution):
        fn = fn.base_dist
    return fn


def innermost(support: Any) -> Any:
    """The constraint on one element, under `to_event` and mixtures."""
    return innermost(support.base_constraint) if hasattr(support, "base_constraint") else support


def support_of(fn: Any) -> Any:
    """Its support, or `dependent` for a user's own likelihood that states none."""
    try:
        return fn.support or constraints.dependent
    except NotImplementedError:
        return constraints.dependent


def misstates_support(fn: Any) -> bool:
    """Torch gives a transformed distribution the whole range of its last map: all reals, for 3 + Exponential."""
    base = unwrapped(fn)
    if type(base) not in (dist.TransformedDistribution, torch.distributions.TransformedDistribution):
        return False
    reached = [base.base_dist.support, *(each.codomain for each in base.transforms)]
    return all(each.bijective for each in base.transforms) and (
        misstates_support(base.base_dist)
        or any(innermost(a) is not innermost(b.domain) for a, b in zip(reached, base.transforms, strict=False))
    )


def bounds(fn: Any) -> list[Tensor]:
    """The tensors that limit its support, and so could differ from one run of the model to the next."""
    return [each for each in vars(innermost(support_of(fn))).values() if isinstance(each, Tensor)]


def inside(fn: Any, value: Tensor) -> Tensor:
    """Whether `value` is in the support, in the shape of its log density."""
    if not misstates_support(fn):
        return fn.support.check(value)
    base = unwrapped(fn)
    found = inside(base.base_dist, ComposeTransform(base.transforms).inv(value))
    batch = max(value.ndim - fn.event_dim, len(fn.batch_shape))
    return found.reshape(*found.shape[:batch], -1).all(-1)


def to_support(fn: Any) -> Transform:
    base = unwrapped(fn)
    support = base.support
    if isinstance(base, torch.distributions.MixtureSameFamily):
        support = base.component_distribution.support
    elif isinstance(base, torch.distributions.VonMises):  # its density repeats along the real line for ever
        support = constraints.interval(-pi, pi)
    if misstates_support(base):
        transform: Transform = ComposeTransform([to_support(base.base_dist), *base.transforms])
    elif isinstance(support, type(constraints.positive_definite)):
        transform = _PositiveDefinite()
    elif isinstance(innermost(support), type(constraints.simplex)):
        transform = _Simplex()
    else:
        transform = _Probability() if innermost(support) is constraints.unit_interval else biject_to(support)
    spare = len(fn.event_shape) - transform.codomain.event_dim
    return torch.distributions.IndependentTransform(transform, spare) if spare > 0 else transform


def _off_the_edges(chance: Tensor) -> Tensor:
    """Moves only what has rounded to 0 or 1.

    Torch clamps at its dtype's limits, which would stay in compiled code, though that computes in float64. A
    Beta(0.1, 0.1) has a tenth of its mass beyond float32's.
    """
    limits = torch.finfo(chance.dtype)
    return torch.where(chance == 1, 1 - limits.eps, torch.where(chance == 0, limits.tiny, chance))


class _Probability(torch.distributions.SigmoidTransform):
    def _call(self, x: Tensor) -> Tensor:
        return _off_the_edges(x.sigmoid())


class _Simplex(torch.distributions.StickBreakingTransform):
    """Torch's stick breaking, in logarithms, so that what is left of the stick never rounds to nothing."""

    def _logs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The log of each piece, and of the share of the stick that each break leaves."""
        x = x - torch.arange(x.shape[-1], 0, -1, dtype=x.dtype, device=x.device).log()
        left = F.logsigmoid(-x)
        return F.pad(F.logsigmoid(x), [0, 1]) + F.pad(left.cumsum(-1), [1, 0]), left

    def _call(self, x: Tensor) -> Tensor:
        return _off_the_edges(self._logs(x)[0].exp())

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        pieces, left = self._logs(x)
        return (pieces[..., :-1] + left).sum(-1)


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
