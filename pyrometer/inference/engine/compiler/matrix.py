"""Products, factorisations, solves and scans: the operations that need loops of their own."""

import operator
from functools import partial
from typing import Any

import numpy as np
import scipy

from pyrometer.inference.engine.compiler import sparse
from pyrometer.inference.engine.compiler.emit import COMBINE, Memory
from pyrometer.inference.engine.compiler.lowering import NEUTRAL, Kernel, Lowering, same
from pyrometer.inference.engine.graph import Buffer, View

_PANEL = 6  # rows summed at once: with 8 lanes, 12 of AVX2's 16 registers
_SMALL = 256  # multiplications below which a product is an ordinary statement
_SPARSE = 0.35  # a gathered multiply-add costs about three dense ones


def product(low: Lowering, left: Any, right: Any) -> View | None:
    """`left @ right`, for vectors, matrices, or stacks of matrices. `left` may be a sparse constant."""
    if not isinstance(right, View):
        return None
    if right.ndim == 1:
        result = product(low, left, right.unsqueeze(1))
        return result and result.without(result.ndim - 1)
    if not isinstance(left, View):
        entries = left.to_sparse_coo().coalesce()
        matrix = scipy.sparse.coo_array((entries.values().numpy(), tuple(entries.indices().numpy())), tuple(left.shape))
        return sparse.product(low, sparse.by_rows(matrix), False, left.shape[0], right)
    if left.ndim == 1:
        result = product(low, left.unsqueeze(0), right)
        return result and result.without(0)
    if right.buffer.data is not None or (left.buffer.data is None and left.shape[-2] < right.shape[-1]):
        return _dense(low, right.transposed(), left.transposed()).transposed()
    return _dense(low, left, right)


def _dense(low: Lowering, left: View, right: View) -> View:
    (*stack, rows, inner), columns = left.shape, right.shape[-1]
    factors = (left.unsqueeze(-2), right.transposed().unsqueeze(-3))
    if inner == 1:
        return low.map(operator.mul, left, right)
    out = low.fresh([*stack, rows, columns], left, right)
    if rows * inner * columns <= _SMALL:
        low.put(out, same, 0.0)
        low.put(out.unsqueeze(-1).expand([*out.shape, inner]), operator.mul, *factors, combine="add")
        return out
    whole = rows - rows % _PANEL
    if left.buffer.data is not None and not stack and (found := _sparse(low, left, right)):
        return found
    for start, count, height in ((0, whole, _PANEL), (whole, rows - whole, rows - whole)):
        if count:
            panels, target = (_panels(view.narrow(-2, start, count), height) for view in (left, out))
            if left.buffer.data is not None:  # a constant is laid out in the order in which it is read
                data = panels.transposed().of(left.buffer.data).flatten()
                packed = Buffer(len(data), varying=False, data=data)
                panels = View.dense(packed, panels.transposed().shape).transposed()
            low.steps.append(Kernel([target], [panels, right], panels.numel * columns // 2, _emit_product))
    return out


def _panels(view: View, height: int) -> View:
    """(..., rows, columns) as (..., panels, height, columns)."""
    shape = (*view.shape[:-2], view.shape[-2] // height, height, view.shape[-1])
    return view._replace(shape=shape, strides=(*view.strides[:-2], view.strides[-2] * height, *view.strides[-2:]))


def _emit_product(memory: Memory, out: View, left: View, right: View) -> None:
    code = memory.code
    with memory.loops(out.shape[:-2]) as panel, code.loop(out.shape[-1]) as column:
        sums = [code.variable(0) for _ in range(out.shape[-2])]
        with code.loop(left.shape[-1]) as k:
            factor = memory.load(right, *panel[:-1], k, column)
            for row, total in enumerate(sums):
                total.set(memory.load(left, *panel, row, k).fma(factor, total.get()))
        for row, total in enumerate(sums):
            memory.store(out, total.get(), *panel, row, column)


def _sparse(low: Lowering, left: View, right: View) -> View | None:
    """The product by `sparse`, if the constant `left` is mostly zeros."""
    transposed = left.shape[0] < left.shape[1]
    tall = left.transposed() if transposed else left
    if (_sparse, tall) not in low.memo:
        assert tall.buffer.data is not None
        values = tall.of(tall.buffer.data).numpy()
        low.memo[_sparse, tall] = np.count_nonzero(values) < _SPARSE * values.size and sparse.by_rows(
            scipy.sparse.coo_array(values)
        )
    rows = low.memo[_sparse, tall]
    return sparse.dense_product(low, rows, transposed, left.shape[0], right) if rows else None


def cholesky(low: Lowering, x: View) -> list[View]:
    """The lower factor, and LAPACK's `info`: the order of the first leading minor that is not positive, or 0."""
    out, info = low.fresh(x.shape, x), low.fresh(x.shape[:-2], x)
    low.put(out, same, 0.0)
    low.steps.append(Kernel([out, info], [x], x.numel * x.shape[-1] // 3, _emit_cholesky))
    return [out, info]


def _emit_cholesky(memory: Memory, out: View, info: View, x: View) -> None:
    code, size = memory.code, x.shape[-1]
    with memory.loops(x.shape[:-2]) as stack:
        order, failed = code.variable(0), code.variable(0)
        with code.loop(size) as j:
            with code.loop(size, start=j) as i:
                rest = code.variable(memory.load(x, *stack, i, j))
                with code.loop(j) as k:
                    rest.set((-memory.load(out, *stack, i, k)).fma(memory.load(out, *stack, j, k), rest.get()))
                memory.store(out, rest.get(), *stack, i, j)
            pivot = memory.load(out, *stack, j, j)
            order.set(order.get() + 1)
            failed.set((failed.get() | (pivot > 0)).where(failed.get(), order.get()))
            root = pivot.intrinsic("sqrt")
            memory.store(out, root, *stack, j, j)
            scale = 1 / root
            with code.loop(size, start=j + 1) as i:
                memory.store(out, memory.load(out, *stack, i, j) * scale, *stack, i, j)
        memory.store(info, failed.get(), *stack)


def solve(low: Lowering, a: View, b: View, upper: bool, unit: bool) -> View:
    """x such that a x = b, for a triangular `a`."""
    out = target = low.fresh(b.shape, a, b)
    if upper:
        a, b, target = a.flip(-1).flip(-2), b.flip(-2), out.flip(-2)
    low.steps.append(Kernel([target], [a, b], b.numel * a.shape[-1], partial(_emit_solve, unit)))
    return out


def _emit_solve(unit: bool, memory: Memory, out: View, a: View, b: View) -> None:
    code = memory.code
    with memory.loops(b.shape) as (*stack, i, column):
        rest = code.variable(memory.load(b, *stack, i, column))
        with code.loop(i) as k:
            rest.set((-memory.load(a, *stack, i, k)).fma(memory.load(out, *stack, k, column), rest.get()))
        memory.store(out, rest.get() / (1 if unit else memory.load(a, *stack, i, i)), *stack, i, column)


def scan(low: Lowering, combine: str, x: View, dim: int) -> View:
    """Running sums or products along `dim`."""
    if not x.ndim:
        return x
    out = low.fresh(x.shape, x)
    order = [*(each for each in range(x.ndim) if each != dim % x.ndim), dim]
    low.steps.append(Kernel([out.pick(order)], [x.pick(order)], x.numel, partial(_emit_scan, combine)))
    return out


def _emit_scan(combine: str, memory: Memory, out: View, x: View) -> None:
    with memory.loops(x.shape[:-1]) as outer:
        total = memory.code.variable(NEUTRAL[combine])
        with memory.code.loop(x.shape[-1]) as i:
            total.set(COMBINE[combine](total.get(), memory.load(x, *outer, i)))
            memory.store(out, total.get(), *outer, i)
