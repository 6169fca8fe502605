"""Undoing label switching: a mixture's components, put in one order in every draw."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pyrometer.data.records import stored

Sites = Mapping[str, np.ndarray]
Axis = tuple[str, int | None]  # a site's dimension; None for a weight w, which switches with 1 - w


@stored("symmetry")
@dataclass(frozen=True)
class Symmetry:
    """The components `members`, of `size` in all, can change places along all of `axes` at once.

    They are put in the order of `key`: one of the axes, and an element of its site's other dimensions. `latents`
    are the sites that keep a meaning then. Labels, and what is computed from them, do not.
    """

    axes: tuple[Axis, ...]
    members: tuple[int, ...]
    size: int
    key: tuple[Axis, int]
    latents: tuple[str, ...]


def relabelled(draws: Sites, symmetries: Sequence[Symmetry]) -> Sites:
    """`draws` as they are; or, if labels can switch, the continuous sites with components in one order."""
    if not symmetries:
        return draws
    free = {name: draws[name] for name in symmetries[0].latents if name in draws}
    for each in symmetries:
        members, (axis, element) = np.array(each.members), each.key
        keys = components(free, axis)[:, :, element]
        order = np.broadcast_to(np.arange(each.size), keys.shape).copy()
        order[..., members] = members[keys[..., members].argsort(-1)]
        for name, dim in each.axes:
            moved = _last(free[name], dim)
            moved = np.take_along_axis(moved, order.reshape(*order.shape[:2], *[1] * (moved.ndim - 3), -1), -1)
            free[name] = moved[..., 1] if dim is None else np.moveaxis(moved, -1, 2 + dim)
    return free


def _last(values: np.ndarray, dim: int | None) -> np.ndarray:
    return np.stack([1 - values, values], -1) if dim is None else np.moveaxis(values, 2 + dim, -1)


def components(draws: Sites, axis: Axis) -> np.ndarray:
    """As (chain, draw, element, component)."""
    moved = _last(draws[axis[0]], axis[1])
    return moved.reshape(*moved.shape[:2], -1, moved.shape[-1])
