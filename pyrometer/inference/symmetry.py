"""Label switching in a user's own mixture model: found from the model, and sorted away."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pyro.distributions as dist
import torch
from torch.distributions import constraints

from pyrometer.guides.joint import sample_sites
from pyrometer.guides.placed import Placed
from pyrometer.guides.plates import rows
from pyrometer.guides.space import Space, placing
from pyrometer.guides.supports import unwrapped
from pyrometer.inference.posterior import Sites
from pyrometer.inference.problem import Problem

Axis = tuple[str, int | None]  # a site's dimension; None for a lone weight w, which switches with 1 - w
_MOST_COMPONENTS = 30
_MOST_AXES = 7
_known: WeakKeyDictionary[Problem, tuple[list[str], tuple[Axis, ...]]] = WeakKeyDictionary()


def without_labels(problem: Problem, draws: Sites) -> Sites:
    """`draws` as they are; or, if the model's components can swap labels, its continuous sites sorted along them."""
    key = problem.origin or problem
    if key not in _known:
        with placing(problem.device):
            space = Space(problem.model, *problem.args, **problem.kwargs)
        _known[key] = (list(space.latents), _switching_axes(space))
    latents, axes = _known[key]
    if not axes:
        return draws
    free = {name: draws[name] for name in latents if name in draws}
    for name, dim in axes:
        free[name] = np.minimum(free[name], 1 - free[name]) if dim is None else np.sort(free[name], 2 + dim)
    return free


def _switching_axes(space: Space) -> tuple[Axis, ...]:
    """The largest set of equally long axes along which two entries can swap with no change in the density."""
    hidden = (dist.Unit, torch.distributions.MixtureSameFamily)
    mixes = space.discrete or any(isinstance(unwrapped(site["fn"]), hidden) for site in space.found.observed.values())
    if not mixes or not space.size or space.enumeration_fault():
        return ()
    values = space.constrain(space.anywhere()).values
    with rows():
        supports = {site["name"]: site["fn"].support for site in sample_sites(space.trace(_given(space, values)))}
    weights: list[Axis] = [(n, None) for n in values if not values[n].ndim and supports[n] is constraints.unit_interval]
    level = space.log_density(_given(space, values))
    for size in sorted({n for value in values.values() for n in value.shape if 2 <= n <= _MOST_COMPONENTS}):
        axes: list[Axis] = [
            (n, dim) for n, value in values.items() for dim in range(value.ndim) if value.shape[dim] == size
        ]
        axes = (axes + (weights if size == 2 else []))[:_MOST_AXES]
        for chosen in (each for count in range(len(axes), 0, -1) for each in combinations(axes, count)):
            swapped = _swapped(values, chosen)
            inside = all(supports[name].check(value).all() for name, value in swapped.items())
            if inside and torch.isclose(space.log_density(_given(space, swapped)), level, rtol=1e-6, atol=1e-5):
                return chosen
    return ()


def _given(space: Space, values: Mapping[str, Any]) -> Placed:
    return Placed(space, torch.zeros(0, device=space.device), given=values)


def _swapped(values: Mapping[str, Any], axes: tuple[Axis, ...]) -> dict[str, Any]:
    swapped = dict(values)
    for name, dim in axes:
        value = swapped[name]
        order = [] if dim is None else [1, 0, *range(2, value.shape[dim])]
        swapped[name] = 1 - value if dim is None else value.index_select(dim, torch.tensor(order, device=value.device))
    return swapped
