"""Putting a flat vector's values into a model as it runs."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyrometer.density.coordinates import Coordinates, joined
from pyrometer.density.joint import Site
from pyrometer.density.supports import is_identity, location_and_scale, to_support, unwrapped
from pyrometer.errors import Unsupported


def comes_and_goes(name: str) -> Unsupported:
    return Unsupported(
        f"The site {name!r} exists for some values of the latents and not for others, which "
        "no method serves. Sample it always, and switch it off with pyro.poutine.mask."
    )


class Substitute(Messenger):
    """Gives each continuous site its value from `flat`, unless it is `given`, as a discrete site may be.

    `centring` holds a weight c for each element of the hierarchical sites, whose coordinate u then stands for
    loc + scale¹⁻ᶜ (u - c loc): centred at 1, non-centred at 0 (Gorinova, Moore and Hoffman 2020).
    """

    def __init__(
        self,
        space: Coordinates,
        flat: Tensor,
        centring: Tensor | None = None,
        given: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.space, self.flat, self.centring = space, flat, centring
        self.values = dict(given or {})
        self.log_jacobian = flat.new_zeros((), dtype=torch.float64)
        self.locs: list[Tensor] = []
        self.log_scales: list[Tensor] = []
        self.part = space.parts(flat)
        if centring is not None:
            self._weight, self._rest = space.parts(centring), space.parts(1 - centring)
        self._frames: list[tuple[Tensor, Tensor, Tensor]] = []  # each recentred site's loc, log scale and 1 - c
        self._logs: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}  # holding a scale keeps its id its own

    def __exit__(self, *error: Any) -> None:
        """The recentred sites' Jacobian is summed for all at once."""
        super().__exit__(*error)
        if self._frames:
            loc, log_scale, rest = map(joined, zip(*self._frames, strict=True))
            self.locs.append(loc)
            self.log_scales.append(log_scale)
            self.log_jacobian = self.log_jacobian + (rest * log_scale).double().sum()
            self._frames = []

    def map(self, name: str, transform: Any, free: Tensor) -> None:
        if is_identity(transform):
            self.values[name] = free
            return
        self.values[name] = value = transform(free)
        self.log_jacobian = self.log_jacobian + transform.log_abs_det_jacobian(free, value).double().sum()

    def _pyro_sample(self, site: Site) -> None:
        name = site["name"]
        if name in self.space.latents and name not in self.values:
            latent, free = self.space.latents[name], self.part(name)
            if self.centring is not None and latent.hierarchical:
                free = self._recentred(unwrapped(site["fn"]), free, self._weight(name), self._rest(name))
            self.map(name, latent.transform or to_support(site["fn"]), free)
        if name in self.values:
            site["value"] = self.values[name]
            for frame in site["cond_indep_stack"]:
                if frame.vectorized and 0 < frame.size < frame.full_size:
                    site["value"] = _subsampled(site["value"], frame, site["fn"].event_dim)
        if name in self.space.prototype.childless and site["value"] is None:  # summed over its values, it gives 1
            site.update(value=self.space.prototype.childless[name].new_zeros(site["fn"].shape()), mask=False)
        known = name in self.space.discrete or name in self.space.prototype.deterministic
        if site["value"] is None and not known and not site_is_subsample(site):
            raise comes_and_goes(name)

    def _recentred(self, fn: Any, free: Tensor, weight: Tensor, rest: Tensor) -> Tensor:
        joint = isinstance(fn, torch.distributions.MultivariateNormal)
        loc, scale = cast(tuple[Tensor, Tensor], location_and_scale(fn))
        shape, dtype, key = free.shape, free.dtype, (id(scale), scale._version)
        if key not in self._logs:  # a loop's steps often share a scale
            self._logs[key] = scale, scale.to(dtype).log()
        loc, log_scale = _shaped(loc, shape, dtype), _shaped(self._logs[key][1], shape, dtype)
        self._frames.append((loc, log_scale, rest))
        deviation = (rest * log_scale).exp() * (free - weight * loc)
        if joint:  # earlier elements lend their correlation, as far as this one is non-centred
            deviation = deviation + rest * (fn.scale_tril.tril(-1) * (deviation / scale)[..., None, :]).sum(-1)
        return loc + deviation


def _shaped(value: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return value if value.shape == shape and value.dtype == dtype else value.to(dtype).expand(shape)


def _subsampled(value: Tensor, frame: Any, event_dim: int) -> Tensor:
    """The rows of `value` that the open plate of this frame has chosen, if it has all the plate's rows."""
    dim = frame.dim - event_dim
    if value.shape[dim] != frame.full_size:
        return value
    plate = next(each for each in poutine.runtime._PYRO_STACK if getattr(each, "name", None) == frame.name)
    return value.index_select(dim, plate.indices.to(value.device))
