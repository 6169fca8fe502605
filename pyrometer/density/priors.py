"""`priors={site: distribution}`: the user's priors in place of a model's own."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger

from pyrometer.density.space import Space
from pyrometer.density.supports import innermost, own_device, own_dtype
from pyrometer.errors import InputError, unknown


class WithPriors:
    """`model`, with each named site drawn from the given distribution, broadcast to the site's shape."""

    def __init__(self, model: Callable[..., Any], priors: Mapping[str, Any]) -> None:
        self.model, self.priors = model, priors

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with _Replace(self.priors):
            return self.model(*args, **kwargs)

    def check(self, /, *args: Any, **kwargs: Any) -> None:
        """Refuse a name that is no latent site of the model, and a prior that does not fit its site."""
        with torch.random.fork_rng([]):
            space = Space(self, *args, **kwargs)
        latent = [*space.latents, *space.discrete]
        for name in self.priors:
            if name not in latent:
                raise unknown("prior site", name, latent)


class _Replace(Messenger):
    def __init__(self, priors: Mapping[str, Any]) -> None:
        super().__init__()
        self.priors = priors

    def _pyro_sample(self, site: dict[str, Any]) -> None:
        if site["name"] in self.priors and not site["is_observed"]:
            site["fn"] = _shaped_like(site["fn"], self.priors[site["name"]], site["name"])


def _shaped_like(own: Any, prior: Any, name: str) -> Any:
    if not isinstance(prior, dist.Distribution):
        raise InputError(f"The prior for {name!r} is a {type(prior).__name__}: give one from pyro.distributions.")
    spare = own.event_dim - prior.event_dim
    shape = own.batch_shape + own.event_shape[: max(spare, 0)]
    fits = spare >= 0 and prior.event_shape == own.event_shape[spare:] and len(prior.batch_shape) <= len(shape)
    if not fits or any(given not in (1, n) for given, n in zip(prior.batch_shape[::-1], shape[::-1], strict=False)):
        raise InputError(
            f"The prior for {name!r} has shape {tuple(prior.shape())}, but the site has {tuple(own.shape())}."
        )
    for bound, beyond, default in (("lower_bound", torch.lt, -torch.inf), ("upper_bound", torch.gt, torch.inf)):
        limit, reach = (getattr(innermost(each.support), bound, default) for each in (own, prior))
        if beyond(torch.as_tensor(reach), torch.as_tensor(limit)).any():
            raise InputError(
                f"The prior for {name!r} allows values that the model does not: it needs {innermost(own.support)}."
            )
    return _cast(prior, own_dtype(own), own_device(own)).expand(shape).to_event(spare)


def _cast(holder: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """A copy of a distribution in the model's precision and place: one written with plain numbers is float32."""
    if isinstance(holder, torch.Tensor):
        return holder.to(device, dtype) if holder.is_floating_point() else holder.to(device)
    if not isinstance(holder, torch.distributions.Distribution):
        return holder
    cast = copy(holder)
    vars(cast).update({name: _cast(value, dtype, device) for name, value in vars(holder).items()})
    return cast
