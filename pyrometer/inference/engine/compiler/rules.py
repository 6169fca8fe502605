"""What each ATen operation means, as statements.

A rule takes the lowering, the call's first output and the call's arguments. It returns the outputs, or None to
leave the call to torch. Views arrive resolved, unless the rule is marked `raw`.
"""

import operator
from collections.abc import Callable, Sequence
from math import inf
from typing import Any

import torch

from pyrometer.inference.engine.compiler import matrix, special
from pyrometer.inference.engine.compiler.lowering import Assembly, Kernel, Lowering, Piece, same
from pyrometer.inference.engine.compiler.pointwise import POINTWISE, cross_entropy
from pyrometer.inference.engine.graph import WRITE, Call, Graph, Lookup, View

Rule = Callable[..., Any]
RULES: dict[str, tuple[Rule, bool]] = {}
_LITERALS = (0.0, 1.0, -1.0, 2.0, 0.5)  # constants that simplify arithmetic; all others stay out of the code


def rule(*names: str, raw: bool = False) -> Callable[[Rule], Rule]:
    def register(fn: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, (fn, raw)))
        return fn

    return register


def lower(graph: Graph, output: View) -> Lowering:
    """The steps that compute `graph` into `output`."""
    low = Lowering(graph.inputs)
    for call in graph.calls:
        results = _apply(low, call)
        results = _leave_to_torch(low, call) if results is None else results
        for layout, result in zip(
            call.outputs, results if isinstance(results, list) else [results], strict=False
        ):
            low.bound[layout.buffer] = (
                layout,
                result.expand(layout.shape) if isinstance(result, View) else result,
            )
    low.build(low.starting_from(output, graph.output), output.buffer)
    return low


def _apply(low: Lowering, call: Call) -> Any:
    out = call.outputs[0]
    if call.name in RULES:
        fn, raw = RULES[call.name]
        result = fn(low, out, *(call.args if raw else call.mapped(low.resolve)))
        if result is not None:
            return result
    name = call.name.replace("bitwise", "logical") if out.buffer.dtype == torch.bool else call.name
    if name not in POINTWISE:
        return None
    result = low.map(POINTWISE[name], *call.mapped(lambda view: _literal(low.resolve(view))))
    return low.map(_truth, result) if out.buffer.dtype == torch.bool and name == "add" else result


def _literal(view: View) -> View | float:
    data = view.buffer.data
    return data.item() if data is not None and len(data) == 1 and data.item() in _LITERALS else view


def _truth(x: Any) -> Any:
    return x.differs(0)


def _leave_to_torch(low: Lowering, call: Call) -> list[View]:
    tracked = [view for view in call.views() if view.buffer.data is None]
    reads = [low.map(same, low.resolve(view)) for view in tracked]
    writes = [low.fresh(output.shape, *reads) for output in call.outputs]
    low.steps.append(Kernel(writes, reads, sum(view.numel for view in reads + writes) * 10, call=call))
    return writes


def _dims(view: View, dims: Sequence[int] | int | None) -> list[int]:
    chosen = [dims] if isinstance(dims, int) else dims or range(view.ndim)
    return [dim % view.ndim for dim in chosen] if view.ndim else []


def _kept(result: View, dims: Sequence[int], out: View) -> View:
    return result if result.ndim == out.ndim else result.without(*dims)


# Elementwise operations that need more than a formula


@rule("clone", "_to_copy")
def _convert(low: Lowering, out: View, x: View, *_: Any) -> View:
    if out.buffer.dtype.is_floating_point:
        return x
    return low.map(_truth if out.buffer.dtype == torch.bool else POINTWISE["trunc"], x)


@rule("add", raw=True)
def _add(low: Lowering, out: View, x: Any, y: Any, alpha: float) -> Assembly | None:
    if alpha == 1 and isinstance(y, View) and x[1:] == y[1:] == out[1:]:
        left, right = low.unbuilt(x), low.unbuilt(y)
        if left and right and right.additive:
            return Assembly(left.pieces + right.pieces, left.from_zero)
    return None


@rule("div")
def _divide(low: Lowering, out: View, x: Any, y: Any, rounding: str | None = None) -> View | None:
    """One reciprocal and many products are much cheaper than many quotients."""
    if rounding or not isinstance(y, View) or out.numel < 32 or y.buffer.size * 4 > out.numel:
        return None
    return low.map(operator.mul, x, low.map(POINTWISE["reciprocal"], y))


@rule("binary_cross_entropy_with_logits")
def _cross_entropy(low: Lowering, out: View, logit: View, target: View, *options: Any) -> View | None:
    return low.map(cross_entropy, logit, target) if options == (None, None, 0) else None


@rule("log_sigmoid_backward", raw=True)
def _log_sigmoid_backward(low: Lowering, out: View, grad: View, x: View, _scratch: View) -> View:
    return low.map(lambda g, x: g * special.sigmoid(-x), low.resolve(grad), low.resolve(x))


# Reductions


def _reduction(combine: str) -> Rule:
    def apply(low: Lowering, out: View, x: View, dims: Any = None, *_: Any) -> View:
        dims = _dims(x, None if isinstance(dims, torch.dtype) else dims)
        return _kept(low.reduce(combine, x, dims), dims, out)

    return apply


for _name, _combine in {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}.items():
    rule(_name)(_reduction(_combine))


@rule("any")
def _any(low: Lowering, out: View, x: View, *options: Any) -> View:
    return low.map(_truth, _reduction("add")(low, out, low.map(_truth, x), *options))


@rule("all")
def _all(low: Lowering, out: View, x: View, *options: Any) -> View:
    return _reduction("mul")(low, out, low.map(_truth, x), *options)


@rule("mean")
def _mean(low: Lowering, out: View, x: View, *options: Any) -> View:
    return low.map(operator.truediv, _reduction("add")(low, out, x, *options), x.numel / max(out.numel, 1))


def _extreme(combine: str, position_only: bool) -> Rule:
    def apply(low: Lowering, out: View, x: View, dim: Any = None, *_: Any) -> Any:
        if dim is None:
            return None if position_only else _reduction(combine)(low, out, x)
        if isinstance(dim, View) or not x.ndim:
            return None
        [dim] = _dims(x, dim)
        best, last = low.reduce(combine, x, [dim]), x.shape[dim] - 1
        order = low.constant(torch.arange(last + 1).reshape(-1, *[1] * (x.ndim - 1 - dim)))
        first = low.reduce(
            "min", low.map(lambda x, best, i: x.equals(best).where(i, last), x, best, order), [dim]
        )
        return [_kept(result, [dim], out) for result in ([first] if position_only else [best, first])]

    return apply


for _combine in ("max", "min"):
    rule(_combine)(_extreme(_combine, position_only=False))
    rule(f"arg{_combine}")(_extreme(_combine, position_only=True))


def _shifted_exp(low: Lowering, x: View, dims: Sequence[int]) -> tuple[View, View, View]:
    """A shift that keeps exp(x - shift) from overflowing, those terms, and their sum."""
    shift = low.map(lambda top: (abs(top) < inf).where(top, 0), low.reduce("max", x, dims))
    terms = low.map(lambda x, shift: special.exp(x - shift), x, shift)
    return shift, terms, low.reduce("add", terms, dims)


@rule("logsumexp")
def _logsumexp(low: Lowering, out: View, x: View, dims: Any, *_: Any) -> View:
    shift, _, total = _shifted_exp(low, x, _dims(x, dims))
    return _kept(low.map(lambda shift, total: shift + special.log(total), shift, total), _dims(x, dims), out)


@rule("_log_softmax")
def _log_softmax(low: Lowering, out: View, x: View, dim: int, _: bool) -> View:
    return low.map(operator.sub, x, _logsumexp(low, x, x, dim))


@rule("_softmax")
def _softmax(low: Lowering, out: View, x: View, dim: int, _: bool) -> View:
    return low.map(operator.truediv, *_shifted_exp(low, x, _dims(x, dim))[1:])


@rule("_log_softmax_backward_data")
def _log_softmax_backward(low: Lowering, out: View, grad: View, y: View, dim: int, _: Any) -> View:
    return low.map(
        lambda g, y, total: g - special.exp(y) * total, grad, y, low.reduce("add", grad, _dims(y, dim))
    )


@rule("_softmax_backward_data")
def _softmax_backward(low: Lowering, out: View, grad: View, y: View, dim: int, _: Any) -> View:
    total = low.reduce("add", low.map(operator.mul, grad, y), _dims(y, dim))
    return low.map(lambda g, y, total: y * (g - total), grad, y, total)


rule("cumsum")(lambda low, out, x, dim, _: matrix.scan(low, "add", x, dim))
rule("cumprod")(lambda low, out, x, dim, _: matrix.scan(low, "mul", x, dim))


# Matrices


@rule("mm", "bmm", "mv", "dot")
def _product(low: Lowering, out: View, left: Any, right: Any) -> View | None:
    return matrix.product(low, left, right)


@rule("addmm", "addmv", "baddbmm")
def _add_product(
    low: Lowering, out: View, x: View, left: Any, right: Any, beta: float, alpha: float
) -> View | None:
    product = matrix.product(low, left, right)
    if product is None or not beta:
        return product and low.map(operator.mul, product, alpha)
    return low.map(lambda x, product: beta * x + alpha * product, x, product)


@rule("linalg_cholesky_ex")
def _cholesky(low: Lowering, out: View, x: View, upper: bool, _: bool) -> list[View] | None:
    return None if upper else [matrix.cholesky(low, x), low.constant(torch.zeros(()))]


@rule("linalg_solve_triangular")
def _solve(low: Lowering, out: View, a: View, b: View, upper: bool, left: bool, unit: bool) -> View:
    a, b = a.expand((*out.shape[:-2], *a.shape[-2:])), b.expand(out.shape)
    if left:
        return matrix.solve(low, a, b, upper, unit)
    return matrix.solve(low, a.transposed(), b.transposed(), not upper, unit).transposed()


def _triangle(cut: Callable[..., torch.Tensor]) -> Rule:
    def apply(low: Lowering, out: View, x: View, diagonal: int) -> View:
        return low.map(POINTWISE["where"], low.constant(cut(torch.ones(x.shape[-2:]), diagonal)), x, 0)

    return apply


rule("tril")(_triangle(torch.tril))
rule("triu")(_triangle(torch.triu))


# Moving elements


def _part(out: View, select: Callable[[torch.Tensor], torch.Tensor]) -> View:
    """The part of `out` that `select` would take from a tensor."""
    part = select(torch.empty_strided(out.shape, out.strides, dtype=torch.bool))
    return View(out.buffer, tuple(part.shape), part.stride(), int(part.storage_offset()))


def _into_zeros(view_op: Any, skip: int = 1) -> Rule:
    def apply(low: Lowering, out: View, x: View, *args: Any) -> Assembly:
        return Assembly(
            [Piece(_part(out, lambda whole: view_op(whole, *args[skip:])), x, "add")], from_zero=True
        )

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
    dtypes = (value.buffer.dtype, target.buffer.dtype)
    source = low.resolve(value) if dtypes[0] == dtypes[1] else _convert(low, target, low.resolve(value))
    assembly = Assembly([], from_zero=False)
    if target.numel < out.numel:
        assembly = low.starting_from(out, out._replace(buffer=target.buffer))
    assembly.pieces.append(Piece(target, source, "set"))
    return assembly


def _lookup(low: Lowering, index: View, base: View, dim: int) -> Lookup:
    """`index`, a graph's view, into one dimension of `base`."""
    size, data = base.shape[dim], index.buffer.data
    positions = (
        low.resolve(index) if data is None else low.constant(index.of(data) % max(size, 1), torch.int64)
    )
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
                lookups[dim] = Lookup(
                    low.constant(positions, torch.int64), base.strides[dim], base.shape[dim]
                )
                dim += 1
            continue
        if index is not None:
            lookups[dim] = _lookup(low, index, base, dim)
        dim += 1
    picked = torch.broadcast_shapes(*(each.positions.shape for each in lookups.values()))
    rest = [dim for dim in range(base.ndim) if dim not in lookups]
    at = min(lookups) if max(lookups) - min(lookups) < len(lookups) else 0
    view = base.pick([*rest[:at], *[None] * len(picked), *rest[at:]])
    shape = (*view.shape[:at], *picked, *view.shape[at + len(picked) :])
    trailing = [*range(len(picked)), *[None] * (len(rest) - at)]
    spread = [
        e._replace(positions=e.positions.expand(picked).pick(trailing).expand(shape))
        for e in lookups.values()
    ]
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


def _scattered(
    low: Lowering, out: View, x: View, target: View | None, values: Any, add: bool
) -> Assembly | None:
    if target is None:
        return None
    source = low.resolve(values) if isinstance(values, View) else values
    if isinstance(source, View) and source.ndim > target.ndim:
        source = source.without(*range(source.ndim - target.ndim))
    assembly = low.starting_from(out, x)
    assembly.pieces.append(Piece(target, source, "add" if add else "set"))
    return assembly


@rule("index_put", raw=True)
def _index_put(
    low: Lowering, out: View, x: View, indices: Any, values: View, accumulate: bool
) -> Assembly | None:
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
