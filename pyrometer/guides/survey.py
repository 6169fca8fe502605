"""One run of a model, to learn its sites and to refuse data that it cannot have produced."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution, Transform, constraints

from pyrometer.errors import InputError
from pyrometer.guides.joint import Site, is_deterministic
from pyrometer.guides.supports import bounds, innermost, misstates_support, support_of, to_support, unwrapped

_LOCATION_SCALE = (dist.Normal, dist.StudentT, dist.Laplace, dist.Cauchy, dist.Logistic, dist.LogNormal)
# Validation off, but told apart from a model's own `validate_args=False`: a plate copies either onto its sites.
_NOT_ASKED_FOR: Any = 0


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
    return fn.has_enumerate_support or (not constraints.is_dependent(support_of(fn)) and fn.support.is_discrete)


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


def _moves(fn: Any) -> bool:
    return misstates_support(fn) or any(bound.requires_grad for bound in _tensors(support_of(fn)))


def _spanning(locs: Tensor, centre: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
    """A centre and spread from which starting points reach each of a mixture prior's `locs`, if they are far."""
    low, high = locs.to(centre).aminmax(dim=0)
    far = torch.maximum(high - centre, centre - low) > 10 * spread
    return torch.where(far, (low + high) / 2, centre), torch.where(far, spread.maximum((high - low) / 8), spread)


class Survey(Messenger):
    """Gives each latent a value that requires gradients, so that what depends on a latent shows itself.

    Discrete latents are drawn from their priors; or, with `end` 0 or -1, set to that end of their supports.
    """

    def __init__(self, dtype: torch.dtype | None, device: torch.device, end: int | None = None) -> None:
        super().__init__()
        self.dtype, self.device, self.end = dtype, device, end
        self.latents: dict[str, Latent] = {}
        self.discrete: dict[str, Site] = {}
        self.observed: dict[str, Site] = {}
        self.deterministic: dict[str, torch.Size] = {}
        self.moving: set[str] = set()  # observed sites whose support depends on a latent
        self.bounds: dict[str, list[Tensor]] = {}  # of the sites that a discrete latent could move
        self.classed: set[str] = set()  # latents whose centres one could move
        self.switching: set[str] = set()  # the sites whose bounds one does move
        self.masked: dict[str, Site] = {}
        self.params: set[str] = set()
        self.batch_dims = 0

    def _pyro_param(self, site: Site) -> None:
        self.params.add(site["name"])

    def _pyro_sample(self, site: Site) -> None:
        name, fn = site["name"], site["fn"]
        if site_is_subsample(site):
            return
        if not hasattr(fn, "shape"):
            raise InputError(f"The site {name!r} needs a distribution from pyro.distributions, not {type(fn)}.")
        if is_deterministic(site):
            self.deterministic[name] = site["value"].shape
            return
        if name in self.latents or name in self.discrete or name in self.observed:
            raise InputError(f"The model samples {name!r} twice. Give each site its own name.")
        plates = [-frame.dim for frame in site["cond_indep_stack"] if frame.vectorized]
        self.batch_dims = max(self.batch_dims, len(fn.batch_shape), *plates)
        if self.discrete and bounds(fn) and not _moves(fn):
            self.bounds[name] = bounds(fn)
        if site["is_observed"]:
            self.observed[name] = site
            self._check_shape(site)
            if name not in self.bounds and self.end is None:
                self.check_values(site)
        elif isinstance(unwrapped(fn), dist.Delta):
            self.deterministic[name] = fn.shape()
        elif is_discrete(fn):
            self.discrete[name] = site
            if self.end is not None:
                site["value"] = fn.enumerate_support()[self.end] if fn.has_enumerate_support else fn() - self.end
        else:
            site["value"] = self._place(site)

    def _place(self, site: Site) -> Tensor:
        fn, base = site["fn"], unwrapped(site["fn"])
        try:
            transform = to_support(fn)
        except NotImplementedError:
            raise InputError(
                f"The support of {site['name']!r}, {support_of(fn)}, has no map from unconstrained space. "
                "Write the site in terms of one that has."
            ) from None
        shape, dtype = torch.Size(transform.inverse_shape(fn.shape())), self.dtype or own_dtype(fn)
        centre = torch.zeros(shape, dtype=torch.float64, device=self.device)
        spread = torch.ones_like(centre)
        located = isinstance(base, _LOCATION_SCALE)
        if located and not base.loc.requires_grad:
            centre = centre + base.loc.to(self.device)
            self.classed |= {site["name"]} if self.discrete else set()
        if located and not base.scale.requires_grad:
            spread = spread.minimum(base.scale.to(self.device))
        if isinstance(base, torch.distributions.MixtureSameFamily) and innermost(fn.support) is constraints.real:
            locs = getattr(unwrapped(base.component_distribution), "loc", None)
            if locs is not None and not locs.requires_grad:
                centre, spread = _spanning(locs.movedim(-1 - len(base.event_shape), 0), centre, spread)
        joint = isinstance(base, dist.MultivariateNormal)
        if site["mask"] is not None and site["mask"] is not True:
            self.masked[site["name"]] = site
        self.latents[site["name"]] = Latent(
            shape,
            dtype,
            fn.event_dim,
            tuple(frame for frame in site["cond_indep_stack"] if frame.vectorized),
            None if _moves(fn) else transform,
            centre,
            spread,
            hierarchical=(located and base.scale.requires_grad) or (joint and base.scale_tril.requires_grad),
            unbounded=innermost(fn.support) is constraints.real and not misstates_support(fn),
        )
        return transform((centre + spread * (torch.rand_like(centre) - 0.5)).to(dtype).requires_grad_())

    def _check_shape(self, site: Site) -> None:
        name, fn, value = site["name"], site["fn"], site["value"]
        if not isinstance(value, Tensor):
            raise InputError(f"The data for {name!r} is a {type(value).__name__}: pass torch.tensor(...).")
        self.batch_dims = max(self.batch_dims, value.ndim - fn.event_dim)
        if any(1 not in (a, b) and a != b for a, b in zip(value.shape[::-1], fn.shape()[::-1], strict=False)):
            raise InputError(
                f"The data for {name!r} has shape {tuple(value.shape)}, but its distribution has {tuple(fn.shape())}."
            )
        if _crossed(site):
            raise InputError(
                f"The data for {name!r} has shape {tuple(value.shape)} and its distribution {tuple(fn.shape())}, so "
                "every row would be paired with every other. One of them is a column: squeeze(-1) it."
            )

    def check_values(self, site: Site) -> None:
        name, fn, value = site["name"], site["fn"], site["value"]
        support = support_of(fn)
        if constraints.is_dependent(support) or isinstance(fn, dist.Unit) or value.requires_grad:
            return
        if _moves(fn) or name in self.switching:
            self.moving.add(name)
            return
        if getattr(unwrapped(fn), "__dict__", {}).get("_validate_args") is False:  # the model's own choice
            return
        finite = value.isfinite().reshape(*value.shape[: value.ndim - fn.event_dim], -1) if value.numel() else None
        masked_within = isinstance(getattr(fn, "base_dist", None), dist.MaskedDistribution)
        if finite is None or masked_within or "NanMasked" in type(unwrapped(fn)).__name__:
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


def _crossed(site: Site) -> bool:
    """Whether n data repeat n times along another dimension, as when (n, 1) meets (n,), with no plates for both."""
    fn, value = site["fn"], site["value"]
    shape = torch.broadcast_shapes(fn.shape(), value.shape)
    own = dict(enumerate(value.shape, -value.ndim))
    plates = {frame.dim - fn.event_dim for frame in site["cond_indep_stack"] if frame.vectorized}
    repeated = [dim for dim in range(-len(shape), 0) if shape[dim] > own.get(dim, 1)]
    return any(size == shape[other] and not {dim, other} <= plates for dim, size in own.items() for other in repeated)


def _probe_discrete(found: Survey, run: Callable[[], Any]) -> None:
    """Find the supports and centres that discrete latents move. Only then can the data under them be checked."""
    centres = {name: [found.latents[name].centre] for name in found.classed}
    for end in (0, -1) if found.bounds or centres else ():
        with Survey(found.dtype, found.device, end) as other, suppress(RuntimeError, ValueError, IndexError):
            run()
        for name in found.bounds.keys() & other.bounds.keys():
            if not all(map(torch.equal, found.bounds[name], other.bounds[name])):
                found.switching.add(name)
        for name in centres.keys() & other.classed:
            centres[name].append(other.latents[name].centre)
    for name, seen in centres.items():
        centre, spread = _spanning(torch.stack(seen), seen[0], found.latents[name].spread)
        found.latents[name] = replace(found.latents[name], centre=centre, spread=spread)
    for name in found.bounds:
        if name in found.observed:
            found.check_values(found.observed[name])
        elif name in found.latents and name in found.switching:
            found.latents[name] = replace(found.latents[name], transform=None)


def survey(run: Callable[[], Any], double: bool, device: torch.device) -> Survey:
    """Survey the model. If its data is in float64, so are its latents, unless the model cannot run so."""
    failure: Exception | None = None
    # Data in a closure is not seen until the model runs, so the other dtype always gets its turn.
    for dtype in [torch.float64, None] * 5 if double else [None] * 8 + [torch.float64] * 2:
        try:
            with dist.validation_enabled(_NOT_ASKED_FOR), torch.enable_grad():
                with Survey(dtype, device) as found:
                    run()
                _probe_discrete(found, run)
            return found
        except ZeroDivisionError as error:
            raise InputError(f"The model does not run: {error}. Look for a plate with no rows.") from error
        except RuntimeError as error:  # such as a matrix that is singular at this point
            failure = failure or error
    raise InputError(f"The model does not run: {failure}") from failure
