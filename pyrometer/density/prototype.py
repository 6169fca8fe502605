"""One run of a model, to learn its sites and to refuse data that it cannot have produced."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions.util import broadcast_shape
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Transform, constraints

from pyrometer.collector import uncollected
from pyrometer.density.influence import Influence
from pyrometer.density.joint import Site, as_numbers, is_deterministic, is_reparameterised, log_prob, sample_sites
from pyrometer.density.supports import (
    LOCATION_SCALE,
    bounds,
    innermost,
    interval_of,
    location_and_scale,
    misstates_support,
    own_dtype,
    support_of,
    tensors_of,
    to_support,
    unconstrained_shape,
    unwrapped,
)
from pyrometer.errors import InputError

# Validation off, but told apart from a model's own `validate_args=False`: a plate copies either onto its sites.
_NOT_ASKED_FOR: Any = 0


@dataclass(frozen=True)
class Latent:
    """A continuous site.

    shape: its unconstrained shape. transform: from there to its support, or None if that moves with other
    latents. centre and spread: where to look for starting points. hierarchical: whether its width
    there is itself latent. prior: its distribution, if that is proper and holds no latent. flat: whether it has an
    improper one. interval: its support, if that is one.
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
    prior: Any
    flat: bool
    interval: Any


def leaf_of(value: Any) -> Tensor:
    """The unconstrained tensor behind a `pyro.param`'s value."""
    value = getattr(value, "_pyro_unconstrained_param", value)
    return value.unconstrained() if hasattr(value, "unconstrained") else value


def is_discrete(fn: Any) -> bool:
    return fn.has_enumerate_support or (not constraints.is_dependent(support_of(fn)) and fn.support.is_discrete)


def _moves(fn: Any) -> bool:
    return misstates_support(fn) or any(bound.requires_grad for bound in tensors_of(support_of(fn)))


def _spanning(locs: Tensor, centre: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
    """A centre and spread from which starting points reach each of a mixture prior's `locs`, if they are far."""
    low, high = locs.to(centre).aminmax(dim=0)
    far = torch.maximum(high - centre, centre - low) > 10 * spread
    return torch.where(far, (low + high) / 2, centre), torch.where(far, spread.maximum((high - low) / 8), spread)


class Prototype(Messenger):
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
        self.moving: set[str] = set()  # observed sites whose support or value depends on a latent
        self.bounds: dict[str, list[Tensor]] = {}  # of the sites that a discrete latent could move
        self.classed: set[str] = set()  # latents whose centres one could move
        self.switching: set[str] = set()  # the sites whose bounds one does move
        self.masked: dict[str, Site] = {}
        self.childless: dict[str, Tensor] = {}
        self.params: dict[str, Any] = {}
        self.batch_dims = 0

    def _pyro_post_param(self, site: Site) -> None:
        if self.params.setdefault(site["name"], leaf_of(site["value"])) is not leaf_of(site["value"]):
            raise InputError(
                f"Two of the model's modules each have a parameter named {site['name']!r}. Make both attributes of "
                "one PyroModule, which names them apart."
            )

    def _pyro_sample(self, site: Site) -> None:
        name, fn = site["name"], site["fn"]
        if site_is_subsample(site):
            return
        if not hasattr(fn, "shape"):
            raise InputError(f"The site {name!r} needs a distribution from pyro.distributions, not {type(fn)}.")
        if is_deterministic(site) or is_reparameterised(site):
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
        shape, dtype = unconstrained_shape(transform, fn.shape()), self.dtype or own_dtype(fn)
        centre = torch.zeros(shape, dtype=torch.float64, device=self.device)
        spread = torch.ones_like(centre)
        located = isinstance(base, LOCATION_SCALE)
        if located and not base.loc.requires_grad:
            centre = centre + base.loc.to(self.device)
            self.classed |= {site["name"]} if self.discrete else set()
        if located and not base.scale.requires_grad:
            spread = spread.minimum(base.scale.to(self.device))
        if isinstance(base, torch.distributions.MixtureSameFamily) and innermost(fn.support) is constraints.real:
            locs = getattr(unwrapped(base.component_distribution), "loc", None)
            if locs is not None and not locs.requires_grad:
                centre, spread = _spanning(locs.movedim(-1 - len(base.event_shape), 0), centre, spread)
        frame = location_and_scale(base)
        flat = isinstance(base, dist.ImproperUniform) or site["mask"] is False or vars(fn).get("_mask") is False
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
            hierarchical=frame is not None and frame[1].requires_grad,
            unbounded=innermost(fn.support) is constraints.real and not (misstates_support(fn) or interval_of(fn)),
            prior=None if flat or any(each.requires_grad for each in tensors_of(fn)) else fn,
            flat=flat,
            interval=interval_of(fn),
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
        name, fn, value = site["name"], site["fn"], as_numbers(site["fn"], site["value"])
        support = support_of(fn)
        if constraints.is_dependent(support) or isinstance(fn, dist.Unit):
            return
        moves = value.requires_grad or _moves(fn) or name in self.switching
        bounded = innermost(support) is not constraints.real or misstates_support(fn)
        # The value may be computed from a discrete latent too, which no gradient shows.
        if bounded and (
            moves or (self.discrete and hasattr(innermost(support), "lower_bound") and not support.is_discrete)
        ):
            self.moving.add(name)
        if moves:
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
    shape = broadcast_shape(fn.shape(), value.shape)
    own = dict(enumerate(value.shape, -value.ndim))
    plates = {frame.dim - fn.event_dim for frame in site["cond_indep_stack"] if frame.vectorized}
    repeated = [dim for dim in range(-len(shape), 0) if shape[dim] > own.get(dim, 1)]
    return any(size == shape[other] and not {dim, other} <= plates for dim, size in own.items() for other in repeated)


def _probe_discrete(found: Prototype, run: Callable[[], Any]) -> None:
    """Find the supports and centres that discrete latents move. Only then can the data under them be checked."""
    centres = {name: [found.latents[name].centre] for name in found.classed}
    for end in (0, -1) if found.bounds or centres else ():
        with Prototype(found.dtype, found.device, end) as other, suppress(RuntimeError, ValueError, IndexError):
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


def _childless(found: Prototype, run: Callable[[], Any]) -> dict[str, Tensor]:
    """The latent counts on which no other site depends, such as missing observations, with a value of each."""
    counts = {
        name
        for name, site in found.discrete.items()
        if not site["fn"].has_enumerate_support or hasattr(unwrapped(site["fn"]), "total_count")
    }
    if not counts or not found.latents:
        return {}
    influence = Influence()

    class Marking(Messenger):
        def _pyro_post_sample(self, site: Site) -> None:
            if site["name"] in counts:
                influence.mark(site["value"], frozenset([site["name"]]))

    with influence, poutine.trace() as tracer, Marking(), Prototype(found.dtype, found.device):
        run()
    for site in sample_sites(tracer.trace):
        with influence:
            counts -= influence.of(log_prob(site)) - {site["name"]}
    return {name: found.discrete[name]["value"] for name in sorted(counts - influence.escaped)}


@uncollected()
def prototype(run: Callable[[], Any], dtype: torch.dtype | None, device: torch.device) -> Prototype:
    """Run the model with its latents in `dtype`; or, given None, each in its distribution's own."""
    with dist.validation_enabled(_NOT_ASKED_FOR), torch.enable_grad():
        with Prototype(dtype, device) as found:
            run()
        _probe_discrete(found, run)
        found.childless = _childless(found, run)
    for name, value in found.childless.items():  # they are drawn afterwards, as deterministic sites are computed
        found.deterministic[name] = value.shape
        del found.discrete[name]
    return found
