"""Operations that move elements: joining, padding, writing, gathering and scattering."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from pyrometer.inference.engine.compiler.lowering import Assembly, Lowering, Piece, same
from pyrometer.inference.engine.compiler.pointwise import POINTWISE
from pyrometer.inference.engine.compiler.rules.elementwise import convert
from pyrometer.inference.engine.compiler.rules.table import Rule, rule
from pyrometer.inference.engine.graph import WRITE, Lookup, View


def _part(out: View, select: Callable[[torch.Tensor], torch.Tensor]) -> View:
    """The part of `out` that `select` would take from a tensor."""
    part = select(torch.empty_strided(out.shape, out.strides, dtype=torch.bool))
    return View(out.buffer, tuple(part.shape), part.stride(), int(part.storage_offset()))


def _into_zeros(view_op: Any, skip: int = 1) -> Rule:
    def apply(low: Lowering, out: View, x: View, *args: Any) -> Assembly:
        return Assembly([Piece(_part(out, lambda whole: view_op(whole, *args[skip:])), x, "add")], from_zero=True)

    return apply


rule("select_backward")(_into_zeros(torch.select))
rule("slice_backward")(_into_zeros(torch.ops.aten.slice))
rule("diagonal_backward")(_into_zeros(torch.diagonal))
rule("diag_embed")(_into_zeros(torch.diagonal, skip=0))


@rule("cat")
def _cat(low: Lowering, out: View, parts: list[View], dim: int) -> Assembly:
    pieces, start = [], 0
    for part in (part for part in parts if part.numel):
        pieces.append(Piece(out.narrow(dim, start, part.shape[dim]), part, "place"))
        start += part.shape[dim]
    return Assembly(pieces, from_zero=False)


@rule("stack")
def _stack(low: Lowering, out: View, parts: list[View], dim: int) -> Assembly:
    return _cat(low, out, [part.unsqueeze(dim) for part in parts], dim)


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


@rule(WRITE, raw=True)
def _write(low: Lowering, out: View, target: View, value: View) -> Assembly | None:
    source = convert(low, target, value)
    assembly = Assembly([], from_zero=False)
    if target.numel < out.numel:
        assembly = low.starting_from(out, out._replace(buffer=target.buffer))
    assembly.pieces.append(Piece(target, source, "set"))
    return assembly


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
