"""Operations that move elements: joining, padding, writing, gathering and scattering."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from pyrometer.inference.engine.compiler.lowering import Assembly, Lowering, Piece, same
from pyrometer.inference.engine.compiler.pointwise import POINTWISE
from pyrometer.inference.engine.compiler.rules.elementwise import convert
from pyrometer.inference.engine.compiler.rules.table import Rule, rule
from pyrometer.inference.engine.graph import ACCUMULATE, WRITE, Lookup, View

# Operations that put their first argument among zeros: the view that finds it there, and how many arguments that skips.
PLACINGS: dict[str, tuple[Callable[..., torch.Tensor], int]] = {
    "select_backward": (torch.select, 1),
    "slice_backward": (torch.ops.aten.slice, 1),
    "diagonal_backward": (torch.diagonal, 1),
    "diag_embed": (torch.diagonal, 0),
}
_MANY = 8


def placed(name: str, out: View, args: Sequence[Any]) -> View:
    """Where in `out` one of `PLACINGS`, given these further arguments, puts its first."""
    view_op, skip = PLACINGS[name]
    part = view_op(torch.empty_strided(out.shape, out.strides, dtype=torch.bool), *args[skip:])
    return View(out.buffer, tuple(part.shape), part.stride(), int(part.storage_offset()))


def _into_zeros(name: str, low: Lowering, out: View, x: View, *args: Any) -> Assembly:
    return Assembly([Piece(placed(name, out, args), x, "add")], from_zero=True)


for _name in PLACINGS:
    rule(_name)(partial(_into_zeros, _name))


@rule("unfold_backward")
def _overlapping_windows(low: Lowering, out: View, x: View, _: list[int], dim: int, size: int, step: int) -> Assembly:
    windows = torch.empty_strided(out.shape, out.strides, dtype=torch.bool).unfold(dim, size, step)
    return Assembly([Piece(View(out.buffer, tuple(windows.shape), windows.stride()), x, "add")], from_zero=True)


def _join(stacked: bool, low: Lowering, out: View, parts: list[View], dim: int) -> Assembly | View:
    """Many parts from one buffer, as a loop's results are, move in one statement."""
    groups: dict[Any, list[tuple[int, View]]] = defaultdict(list)
    start, dim = 0, dim % out.ndim
    for part in parts:
        if 0 not in part.shape:
            groups[part[:3] if part.buffer.data is None else part.shape].append((start, part))
            start += 1 if stacked else part.shape[dim]
    pieces = []
    for group in groups.values():
        (starts, alike), first = zip(*group, strict=True), group[0][1]
        target = out.without(dim) if stacked else out.narrow(dim, 0, first.shape[dim])
        if len(group) < _MANY:
            for start, part in group:
                moved = target._replace(offset=target.offset + start * out.strides[dim])
                pieces.append(Piece(moved, low.resolve(part), "place"))
            continue
        source = _stacked(low, alike)
        if stacked and len(group) == len(parts) and not source.lookups:
            return source.pick([*range(1, dim + 1), 0, *range(dim + 1, out.ndim)])
        pieces.append(Piece(_each_at(low, target, starts, out.strides[dim]), source, "place"))
    return Assembly(pieces, from_zero=False)


rule("cat", raw=True)(partial(_join, False))
rule("stack", raw=True)(partial(_join, True))


def _stacked(low: Lowering, parts: Sequence[View]) -> View:
    """Parts of one shape along a new first dimension. They are all constant, or differ only in their offsets."""
    if parts[0].buffer.data is not None:
        return low.constant(torch.stack([part.of(data) for part in parts if (data := part.buffer.data) is not None]))
    whole = low.resolve(parts[0].buffer.whole)
    first = whole._replace(shape=parts[0].shape, strides=tuple(n * whole.strides[0] for n in parts[0].strides))
    return _each_at(low, first, [part.offset for part in parts], whole.strides[0])


def _each_at(low: Lowering, view: View, positions: Sequence[int], stride: int) -> View:
    """`view`, moved to each of these positions along a new first dimension."""
    shape, step = (len(positions), *view.shape), positions[1] - positions[0]
    if step >= 0 and (np.diff(positions) == step).all():
        return View(view.buffer, shape, (step * stride, *view.strides), view.offset + positions[0] * stride)
    table = low.constant(torch.tensor(positions), torch.int64).pick([0, *[None] * view.ndim]).expand(shape)
    return View(view.buffer, shape, (0, *view.strides), view.offset, (Lookup(table, stride, max(positions) + 1),))


@rule("constant_pad_nd")
def _pad(low: Lowering, out: View, x: View, pads: list[int], value: float) -> Assembly:
    target = out
    for dim, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True), 1):
        x = x.narrow(-dim, max(-before, 0), x.shape[-dim] + min(before, 0) + min(after, 0))
        target = target.narrow(-dim, max(before, 0), x.shape[-dim])
    return Assembly([Piece(out, value, "set"), Piece(target, x, "set")], from_zero=False)


@rule("flip")
def _flip(low: Lowering, out: View, x: View, dims: list[int]) -> View:
    for dim in dims if x.ndim else []:
        x = x.flip(dim)
    return low.map(same, x)


def _write(combine: str, low: Lowering, out: View, target: View, value: View) -> Assembly | None:
    source = convert(low, target, value)
    assembly = Assembly([], from_zero=False)
    if target.numel < out.numel or combine == "add":
        assembly = low.starting_from(out, out._replace(buffer=target.buffer))
    assembly.pieces.append(Piece(target, source, combine))
    return assembly


rule(WRITE, raw=True)(partial(_write, "set"))
rule(ACCUMULATE, raw=True)(partial(_write, "add"))


def _lookup(low: Lowering, index: View, base: View, dim: int) -> Lookup:
    """`index`, a graph's view, into one dimension of `base`."""
    size, data = base.shape[dim], index.buffer.data
    positions = low.resolve(index) if data is None else low.constant(index.of(data) % max(size, 1), torch.int64)
    return Lookup(positions, base.strides[dim], size)


def _along(low: Lowering, base: View, dim: int, index: View) -> View:
    """`base` looked up as `gather` and `scatter` do."""
    if not base.ndim:
        return base.expand(index.shape)
    strides = tuple(0 if each == dim % base.ndim else step for each, step in enumerate(base.strides))
    index = index.expand([1]) if not index.ndim else index
    return View(base.buffer, index.shape, strides, base.offset, (_lookup(low, index, base, dim),))


def _indexed(low: Lowering, base: View, indices: Sequence[View | None]) -> View | None:
    """`base[indices]`, by NumPy's rules for integer and boolean arrays."""
    lookups: dict[int, Lookup] = {}
    dim = 0
    for index in indices:
        if index is not None and index.buffer.dtype == torch.bool:
            if index.buffer.data is None or not index.ndim:
                return None
            for positions in index.of(index.buffer.data).nonzero(as_tuple=True):
                lookups[dim] = Lookup(low.constant(positions, torch.int64), base.strides[dim], base.shape[dim])
                dim += 1
            continue
        if index is not None:
            lookups[dim] = _lookup(low, index, base, dim)
        dim += 1
    picked = np.broadcast_shapes(*(each.positions.shape for each in lookups.values()))
    rest = [dim for dim in range(base.ndim) if dim not in lookups]
    at = min(lookups) if max(lookups) - min(lookups) < len(lookups) else 0
    view = base.pick([*rest[:at], *[None] * len(picked), *rest[at:]])
    shape = (*view.shape[:at], *picked, *view.shape[at + len(picked) :])
    trailing = [*range(len(picked)), *[None] * (len(rest) - at)]
    spread = [e._replace(positions=e.positions.expand(picked).pick(trailing).expand(shape)) for e in lookups.values()]
    return view.expand(shape)._replace(lookups=tuple(spread))


@rule("index", raw=True)
def _index(low: Lowering, out: View, x: View, indices: list[View | None]) -> View | None:
    found = _indexed(low, low.resolve(x), indices)
    return found and low.map(same, found)


@rule("index_select", raw=True)
def _index_select(low: Lowering, out: View, x: View, dim: int, index: View) -> View | None:
    return _index(low, out, x, [*[None] * (dim % x.ndim), index.expand([index.numel])]) if x.ndim else None


@rule("embedding", raw=True)
def _embedding(low: Lowering, out: View, weight: View, index: View, *_: Any) -> View | None:
    return _index(low, out, weight, [index])


@rule("gather", raw=True)
def _gather(low: Lowering, out: View, x: View, dim: int, index: View, _: bool) -> View:
    found = low.map(same, _along(low, low.resolve(x), dim, index))
    return found if index.ndim or not found.ndim else found.without(0)


def _scattered(low: Lowering, out: View, x: View, target: View | None, values: Any, add: bool) -> Assembly | None:
    if target is None:
        return None
    source = low.resolve(values) if isinstance(values, View) else values
    if isinstance(source, View) and source.ndim > target.ndim:
        source = source.without(*range(source.ndim - target.ndim))
    assembly = low.starting_from(out, x)
    assembly.pieces.append(Piece(target, source, "add" if add else "set"))
    return assembly


@rule("index_put", raw=True)
def _index_put(low: Lowering, out: View, x: View, indices: Any, values: View, accumulate: bool) -> Any:
    mask = indices[0]
    if mask and mask.buffer.dtype == torch.bool and mask.shape == x.shape and values.numel == 1 and not accumulate:
        return low.map(POINTWISE["where"], low.resolve(mask), low.resolve(values).pick([]), low.resolve(x))
    return _scattered(low, out, x, _indexed(low, out, indices), values, accumulate)


@rule("index_add", raw=True)
def _index_add(low: Lowering, out: View, x: View, dim: int, index: View, values: View, alpha: float) -> Any:
    if alpha != 1 or not x.ndim:
        return None
    return _index_put(low, out, x, [*[None] * (dim % x.ndim), index.expand([index.numel])], values, True)


def _scatter(add: bool) -> Rule:
    def apply(low: Lowering, out: View, x: View, dim: int, index: View, values: Any, *reduce: Any) -> Any:
        if isinstance(values, View) and values.ndim == index.ndim:
            values = values._replace(shape=index.shape)
        return None if reduce else _scattered(low, out, x, _along(low, out, dim, index), values, add)

    return apply


rule("scatter", raw=True)(_scatter(add=False))
rule("scatter_add", raw=True)(_scatter(add=True))
