"""One run of a model, to learn its sites and to refuse data that it cannot have produced."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution, Transform, constraints

from pyrometer.errors import InputError
from pyrometer.guides.joint import Site
from pyrometer.guides.supports import innermost, to_support, unwrapped

_LOCATION_SCALE = (dist.Normal, dist.StudentT, dist.Laplace, dist.Cauchy, dist.Logistic, dist.LogNormal)


@dataclass(frozen=True)
class Latent:
    """A continuous site.

    shape: its unconstrained shape. transform: from there to its support, or None if that moves with other
    latents. centre and spread: where to look for starting points. hierarchical: whether it is a location-scale
    site whose scale is itself latent.
    """

    shape: torch.Size
    dtype: torch.dtype
    event_dim: int
    frames: tuple[Any, ...]
    transform: Transform | None
    centre: Tensor
    spread: Tensor
    hierarchical: bool
    unbounded: bool


def is_discrete(fn: Any) -> bool:
    return fn.has_enumerate_support or (not constraints.is_dependent(fn.support) and fn.support.is_discrete)


def _tensors(holder: Any) -> Iterator[Tensor]:
    for value in vars(holder).values():
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, Distribution | constraints.Constraint):
            yield from _tensors(value)


def own_dtype(fn: Any) -> torch.dtype:
    return next((each.dtype for each in _tensors(fn) if each.is_floating_point()), torch.get_default_dtype())


def own_device(fn: Any) -> torch.device:
    return next((each.device for each in _tensors(fn)), torch.get_default_device())


def _moves(support: Any) -> bool:
    return any(bound.requires_grad for bound in _tensors(support))


class Survey(Messenger):
    """Gives each latent a value that requires gradients, so that what depends on a latent shows itself."""

    def __init__(self, dtype: torch.dtype | None, device: torch.device) -> None:
        super().__init__()
        self.dtype, self.device = dtype, device
        self.latents: dict[str, Latent] = {}
        self.discrete: dict[str, Site] = {}
        self.observed: dict[str, Site] = {}
        self.deterministic: dict[str, torch.Size] = {}
        self.moving: set[str] = set()  # observed sites whose support depends on a latent
        self.masked: dict[str, Site] = {}
        self.params: set[str] = set()
        self.batch_dims = 0

    def _pyro_param(self, site: Site) -> None:
        self.params.add(site["name"])

    def _pyro_sample(self, site: Site) -> None:
        name, fn = site["name"], site["fn"]
        if site_is_subsample(site):
            return
        if site["infer"].get("_deterministic"):
            self.deterministic[name] = site["value"].shape
            return
        if name in self.latents or name in self.discrete or name in self.observed:
            raise InputError(f"The model samples {name!r} twice. Give each site its own name.")
        plates = [-frame.dim for frame in site["cond_indep_stack"] if frame.vectorized]
        self.batch_dims = max(self.batch_dims, len(fn.batch_shape), *plates)
        if site["is_observed"]:
            self.observed[name] = site
            self._check_observed(site)
        elif isinstance(unwrapped(fn), dist.Delta):
            self.deterministic[name] = fn.shape()
        elif is_discrete(fn):
            self.discrete[name] = site
        else:
            site["value"] = self._place(site)

    def _place(self, site: Site) -> Tensor:
        fn, base = site["fn"], unwrapped(site["fn"])
        try:
            transform = to_support(fn)
        except NotImplementedError:
            raise InputError(
                f"The support of {site['name']!r}, {fn.support}, has no map from unconstrained space. "
                "Write the site in terms of one that has."
            ) from None
        shape, dtype = torch.Size(transform.inverse_shape(fn.shape())), self.dtype or own_dtype(fn)
        centre = torch.zeros(shape, dtype=torch.float64, device=self.device)
        spread = torch.ones_like(centre)
        located = isinstance(base, _LOCATION_SCALE)
        if located and not base.loc.requires_grad:
            centre = centre + base.loc.to(self.device)
        if located and not base.scale.requires_grad:
            spread = spread.minimum(base.scale.to(self.device))
        joint = isinstance(base, dist.MultivariateNormal)
        if site["mask"] is not None and site["mask"] is not True:
            self.masked[site["name"]] = site
        self.latents[site["name"]] = Latent(
            shape,
            dtype,
            fn.event_dim,
            tuple(frame for frame in site["cond_indep_stack"] if frame.vectorized),
            None if _moves(fn.support) else transform,
            centre,
            spread,
            hierarchical=(located and base.scale.requires_grad) or (joint and base.scale_tril.requires_grad),
            unbounded=innermost(fn.support) is constraints.real,
        )
        return transform((centre + spread * (torch.rand_like(centre) - 0.5)).to(dtype).requires_grad_())

    def _check_observed(self, site: Site) -> None:
        name, fn, value = site["name"], site["fn"], site["value"]
        if not isinstance(value, Tensor):
            raise InputError(f"The data for {name!r} is a {type(value).__name__}: pass torch.tensor(...).")
        self.batch_dims = max(self.batch_dims, value.ndim - fn.event_dim)
        if any(1 not in (a, b) and a != b for a, b in zip(value.shape[::-1], fn.shape()[::-1], strict=False)):
            raise InputError(
                f"The data for {name!r} has shape {tuple(value.shape)}, but its distribution has {tuple(fn.shape())}."
            )
        support = getattr(fn, "support", constraints.dependent)
        if constraints.is_dependent(support) or isinstance(fn, dist.Unit) or value.requires_grad:
            return
        if _moves(support):
            self.moving.add(name)
            return
        if getattr(unwrapped(fn), "__dict__", {}).get("_validate_args") is False:  # the model's own choice
            return
        finite = (
            value.isfinite().reshape(*value.shape[: value.ndim - fn.event_dim], -1) if value.numel() else None
        )
        if finite is None or "NanMasked" in type(unwrapped(fn)).__name__:
            return
        bad = ~(support.check(value) & finite.all(-1))
        for mask in (site["mask"], getattr(fn, "_mask", None)):
            bad = bad if mask is None else bad & mask
        if bad.any():
            position = tuple(bad.nonzero()[0].tolist())
            found = value.expand(bad.shape + value.shape[value.ndim - fn.event_dim :])[position]
            raise InputError(
                f"The data for {name!r} holds {found.tolist()} at position {list(position)}, which a "
                f"{type(unwrapped(fn)).__name__} cannot produce ({int(bad.sum())} such in all). Mend or mask them."
            )


def survey(run: Callable[[], Any], double: bool, device: torch.device) -> Survey:
    """Survey the model. If its data is in float64, so are its latents, unless the model cannot run so."""
    failure: Exception | None = None
    for dtype in [torch.float64, None] * 5 if double else [None] * 10:
        try:
            with Survey(dtype, device) as found, torch.enable_grad():
                run()
            return found
        except RuntimeError as error:  # such as a matrix that is singular at this point
            failure = error
    raise InputError(f"The model does not run: {failure}") from failure
