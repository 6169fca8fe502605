"""Maps from unconstrained space to a site's support, including those that torch lacks."""

from collections.abc import Iterator
from math import isqrt, log, pi
from typing import Any

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import ComposeTransform, Distribution, Transform, biject_to, constraints

_ON_A_CIRCLE = (torch.distributions.VonMises, dist.SineBivariateVonMises, dist.SineSkewed)
_WRAPPERS = (torch.distributions.Independent, dist.MaskedDistribution)
LOCATION_SCALE = (dist.Normal, dist.StudentT, dist.Laplace, dist.Cauchy, dist.Logistic, dist.LogNormal)


def unwrapped(fn: Any) -> Any:
    """The distribution under `to_event` and `mask`."""
    while isinstance(fn, _WRAPPERS):
        fn = fn.base_dist
    return fn


def tensors_of(holder: Any) -> Iterator[Tensor]:
    for value in vars(holder).values():
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, Distribution | constraints.Constraint):
            yield from tensors_of(value)


def own_dtype(fn: Any) -> torch.dtype:
    return next((each.dtype for each in tensors_of(fn) if each.is_floating_point()), torch.get_default_dtype())


def own_device(fn: Any) -> torch.device:
    return next((each.device for each in tensors_of(fn)), torch.get_default_device())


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
    support = interval_of(base) or support
    if misstates_support(base):
        transform: Transform = ComposeTransform([to_support(base.base_dist), *base.transforms])
    elif isinstance(support, type(constraints.positive_definite)):
        transform = _PositiveDefinite()
    elif isinstance(innermost(support), type(constraints.simplex)):
        transform = _Simplex()
    else:
        transform = biject_to(support)
    spare = len(fn.event_shape) - transform.codomain.event_dim
    return torch.distributions.IndependentTransform(transform, spare) if spare > 0 else transform


def is_identity(transform: Transform) -> bool:
    while type(transform) is torch.distributions.IndependentTransform:
        transform = transform.base_transform
    return type(transform) is ComposeTransform and not transform.parts


def interval_of(fn: Any) -> Any:
    """The interval that each element lies in, if it is one. An angle's density repeats along the real line."""
    base = unwrapped(fn)
    if isinstance(unwrapped(getattr(base, "component_distribution", base)), _ON_A_CIRCLE):
        return constraints.interval(-pi, pi)
    support = innermost(base.support)
    return support if isinstance(support, constraints.interval) and not misstates_support(base) else None


def location_and_scale(base: Any) -> tuple[Tensor, Tensor] | None:
    """Roughly where, and how wide, a distribution is in unconstrained space. Any guess gives a valid centring.

    The log of a Gamma(a) has a variance near 1/a + 1/a². A Beta's logit is the difference of two such, and a
    Dirichlet breaks its stick by Betas.
    """
    if isinstance(base, LOCATION_SCALE):
        return base.loc, base.scale
    if isinstance(base, torch.distributions.MultivariateNormal):
        return base.loc, base.scale_tril.diagonal(0, -2, -1)
    if isinstance(base, torch.distributions.Gamma):
        a = base.concentration
        return (a / base.rate).log(), ((1 + 1 / a) / a).sqrt()
    if isinstance(base, torch.distributions.Beta):
        a, b, pieces = base.concentration1, base.concentration0, torch.ones(())
    elif isinstance(base, torch.distributions.Dirichlet):
        a, b = base.concentration[..., :-1], base.concentration[..., 1:].flip(-1).cumsum(-1).flip(-1)
        pieces = torch.arange(a.shape[-1], 0, -1, device=a.device)
    else:
        return None
    return (pieces * a / b).log(), ((1 + 1 / a) / a + (1 + 1 / b) / b).sqrt()


def _off_the_edges(chance: Tensor) -> Tensor:
    """Moves only what has rounded to 0 or 1.

    Torch clamps at its dtype's limits, which would stay in compiled code, though that computes in float64. A
    Beta(0.1, 0.1) has a tenth of its mass beyond float32's.
    """
    limits = torch.finfo(chance.dtype)
    return torch.where(chance == 1, 1 - limits.eps, torch.where(chance == 0, limits.tiny, chance))


class Rotated(Transform):
    """An interval as a circle, turned by a share of its length, so that its ends meet where there is no mass."""

    bijective = True

    def __init__(self, support: Any, turn: Tensor) -> None:
        super().__init__()
        self.domain = self.codomain = support
        self.low, self.length, self.turn = support.lower_bound, support.upper_bound - support.lower_bound, turn

    def _call(self, x: Tensor) -> Tensor:
        return self.low + self.length * (((x - self.low) / self.length + self.turn) % 1)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.low + self.length * (((y - self.low) / self.length - self.turn) % 1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.zeros_like(x)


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


def unconstrained_shape(transform: Transform, shape: torch.Size) -> torch.Size:
    """An elementwise map is not asked, since torch would import SymPy to answer."""
    while isinstance(transform, torch.distributions.IndependentTransform):
        transform = transform.base_transform
    return torch.Size(transform.inverse_shape(shape)) if transform.domain.event_dim else shape
