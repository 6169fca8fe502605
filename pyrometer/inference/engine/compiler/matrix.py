"""Products and scans, which need loops of their own."""

import operator
from functools import partial
from typing import Any

import numpy as np
import scipy

from pyrometer.inference.engine.compiler import jit, sparse
from pyrometer.inference.engine.compiler.emit import COMBINE, Memory
from pyrometer.inference.engine.compiler.lowering import NEUTRAL, Kernel, Lowering, same
from pyrometer.inference.engine.graph import Buffer, View

_PANEL = 6  # rows summed at once: with 8 lanes, 12 of AVX2's 16 registers. AVX-512 has room for twice as many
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
    panel = _PANEL * (1 + jit.holds_eight())
    whole = rows - rows % panel
    if left.buffer.data is not None and not stack and (found := _sparse(low, left, right)):
        return found
    for start, count, height in ((0, whole, panel), (whole, rows - whole, rows - whole)):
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
