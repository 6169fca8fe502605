"""Label switching in a user's own mixture model: found from the model itself."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrometer.collector import uncollected
from pyrometer.density.space import Space, WideSpace, placing
from pyrometer.density.substitute import Substitute
from pyrometer.density.supports import unwrapped
from pyrometer.diagnostics.labels import Axis, Sites, Symmetry, components
from pyrometer.inference.problem import Problem

Swap = Callable[[Sequence[Axis], int, int], bool]
_MOST_COMPONENTS = 30  # a longer axis is more likely rows or groups
_MOST_AXES = 7  # each of their 127 sets costs runs of the model
_SAME = 1e-3  # nats


def find_symmetries(problem: Problem, draws: Sites) -> tuple[Symmetry, ...]:
    """Those that leave the density as it is at the draws. Elsewhere, a prior that tells labels apart may not show."""
    if all(values.ndim == 2 or max(values.shape[2:]) < 2 for values in draws.values()):
        return ()
    with placing(problem.device):
        space = WideSpace(problem.model, *problem.args, **problem.kwargs)
    mixes = space.discrete or any(_may_mix(site["fn"]) for site in space.prototype.observed.values())
    if not mixes or not space.size or not space.latents.keys() <= draws.keys():
        return ()
    draws = {name: draws[name] for name in space.latents}
    swaps, found = _swapper(space, draws), []
    weights: list[Axis] = [(n, None) for n, latent in space.latents.items() if _is_weight(latent.interval)]
    for size in sorted({n for values in draws.values() for n in values.shape[2:] if 2 <= n <= _MOST_COMPONENTS}):
        axes: list[Axis] = [(n, dim) for n, v in draws.items() for dim, each in enumerate(v.shape[2:]) if each == size]
        for chosen in _largest((axes + (weights if size == 2 else []))[:_MOST_AXES], size, swaps):
            for members in _classes(chosen, size, swaps):
                found.append(Symmetry(chosen, members, size, _key(draws, chosen, members), tuple(space.latents)))
    return () if not found or space.enumeration_fault() else tuple(found)


def _may_mix(fn: Any) -> bool:
    """Whether it may sum over components that it does not show, as a factor or a user's own likelihood may."""
    kind = type(unwrapped(fn))
    foreign = not kind.__module__.startswith(("pyro.", "torch."))
    return foreign or kind is dist.Unit or "Mixture" in kind.__name__ or "HMM" in kind.__name__


def _is_weight(interval: Any) -> bool:
    return interval is not None and bool(
        torch.as_tensor((interval.lower_bound == 0) & (interval.upper_bound == 1)).all()
    )


def _swapper(space: Space, draws: Sites) -> Swap:
    """Whether two components can change places along some axes, at each of three draws."""

    @uncollected()
    def density(values: Mapping[str, Tensor]) -> float:
        # A swap may leave the support, and the discrete sites may not be fit to sum out.
        with torch.no_grad(), suppress(RuntimeError, ValueError, IndexError):
            return space.log_density(Substitute(space, torch.zeros(0, device=space.device), given=values)).item()
        return np.nan

    points = [
        {
            name: torch.tensor(draws[name][chain, index]).to(space.device, latent.dtype)
            for name, latent in space.latents.items()
        }
        for chain, index in ((0, 0), (-1, -1), (0, next(iter(draws.values())).shape[1] // 2))
    ]
    level_at = cache(lambda number: density(points[number]))
    rounding = 30 * max(torch.finfo(latent.dtype).eps for latent in space.latents.values())

    def swaps(axes: Sequence[Axis], first: int, second: int) -> bool:
        if any(_is_ordered(space.latents[name].transform, dim, draws[name].ndim - 2) for name, dim in axes):
            return False
        return all(
            abs(density(_swapped(point, axes, first, second)) - level_at(n)) <= _SAME + rounding * abs(level_at(n))
            for n, point in enumerate(points)
        )

    return swaps


def _is_ordered(transform: Any, dim: int | None, ndim: int) -> bool:
    """Whether the site's values must increase along `dim`, so that none of them can change places."""
    parts = getattr(getattr(transform, "base_transform", transform), "parts", [transform])
    return dim == ndim - 1 and any(isinstance(part, dist.transforms.OrderedTransform) for part in parts)


def _swapped(values: Mapping[str, Tensor], axes: Sequence[Axis], first: int, second: int) -> dict[str, Tensor]:
    swapped = dict(values)
    for name, dim in axes:
        if dim is None:
            swapped[name] = 1 - swapped[name]
        else:
            order = torch.arange(swapped[name].shape[dim], device=swapped[name].device)
            order[first], order[second] = second, first
            swapped[name] = swapped[name].index_select(dim, order)
    return swapped


def _largest(axes: list[Axis], size: int, swaps: Swap) -> Iterator[tuple[Axis, ...]]:
    """The largest sets of axes along which two of the outermost components can change places."""
    used: set[Axis] = set()
    for chosen in (each for count in range(len(axes), 0, -1) for each in combinations(axes, count)):
        free = not used & set(chosen) and any(dim is not None for _, dim in chosen)
        if free and any(swaps(chosen, *pair) for pair in sorted({(0, 1), (0, size - 1), (size - 2, size - 1)})):
            used |= set(chosen)
            yield chosen


def _classes(axes: Sequence[Axis], size: int, swaps: Swap) -> list[tuple[int, ...]]:
    """The sets of components within which any two can change places."""
    classes: list[list[int]] = []
    for component in range(size):
        home = next((each for each in classes if swaps(axes, each[0], component)), None)
        home.append(component) if home else classes.append([component])
    return [tuple(each) for each in classes if len(each) > 1]


def _key(draws: Sites, axes: Sequence[Axis], members: tuple[int, ...]) -> tuple[Axis, int]:
    """The element in which the components lie furthest apart, in their own sds."""
    lone = [axis for axis in axes if sum(name == axis[0] for name, _ in axes) == 1]
    gaps: dict[tuple[Axis, int], float] = {}
    for axis in lone or axes:
        values = np.sort(components(draws, axis)[..., members])
        with np.errstate(all="ignore"):
            apart = np.diff(values.mean((0, 1))) / np.hypot(
                *(part.std((0, 1)) for part in (values[..., 1:], values[..., :-1]))
            )
        gaps |= {(axis, element): gap for element, gap in enumerate(np.nan_to_num(apart).min(1))}
    return max(gaps, key=gaps.__getitem__)
