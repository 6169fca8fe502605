"""Products with a constant matrix that is mostly zeros, such as a spline basis."""

from collections.abc import Iterator
from functools import partial
from math import inf, nan
from typing import NamedTuple

import numpy as np
import scipy
import torch

from pyrometer.inference.engine.compiler.code import Index, Lanes
from pyrometer.inference.engine.compiler.emit import Memory
from pyrometer.inference.engine.compiler.lowering import Kernel, Lowering, same
from pyrometer.inference.engine.graph import Buffer, View


class Rows(NamedTuple):
    """A matrix row by row, in groups of entries whose column numbers share one 64-bit word.

    These products wait on memory, so entries are kept small, and one copy serves a matrix and its transpose.
    """

    starts: View
    columns: View
    values: View


def by_rows(matrix: "scipy.sparse.coo_array") -> Rows:
    rows, kind = matrix.tocsr(), np.dtype("<u2" if matrix.shape[1] <= 1 << 16 else "<u4")
    width, counts = 8 // kind.itemsize, np.diff(rows.indptr)
    starts = np.concatenate([[0], np.cumsum(-(-counts // width))]).astype(np.int64)
    places = np.arange(rows.nnz) + np.repeat(width * starts[:-1] - rows.indptr[:-1], counts)
    columns, values = np.zeros((starts[-1] + 1, width), kind), np.zeros((starts[-1] + 1, width))
    columns.flat[places], values.flat[places] = rows.indices, rows.data
    # Padding repeats a column of its row, where 0 × ∞ spoils only what is already not finite.
    padding = np.ones(columns.shape, bool)
    padding.flat[places] = False
    columns = np.where(padding, columns[:, :1], columns)
    tensors = [torch.from_numpy(each) for each in (starts, columns.view(np.int64)[:, 0], values)]
    return Rows(*(View.dense(Buffer(each.numel(), each.dtype, False, each.flatten()), each.shape) for each in tensors))


def product(low: Lowering, rows: Rows, transposed: bool, size: int, right: View, start: View | None = None) -> View:
    """`start + rows @ right`, or with `rows.T`, which has `size` rows. `start` is one row, and 0 if not given."""
    out = low.fresh([size, right.shape[1]], right)
    start = start or low.constant(torch.zeros(1, right.shape[1]))
    if transposed:
        low.put(out, same, start)
    work = rows.values.numel * right.shape[1]
    low.steps.append(Kernel([out], [*rows, right, start], work, partial(_emit, transposed)))
    return out


def dense_product(low: Lowering, rows: Rows, transposed: bool, size: int, right: View) -> View:
    """`product`, for a matrix that torch holds dense. The zeros that are skipped here turn NaN and ∞ into NaN there."""
    infinities = low.reduce("add", low.map(_one_if_infinite, right), [0])
    out = product(low, rows, transposed, size, right, low.map(_times_zero, infinities))
    met = low.fresh(out.shape, right)
    low.steps.append(Kernel([out, met], [*rows, right, infinities], 0, partial(_emit_infinite, transposed)))
    return out


def _times_zero(x: Lanes) -> Lanes:
    return x * 0


def _one_if_infinite(x: Lanes) -> Lanes:
    """NaN stays NaN."""
    return abs(x).equals(inf).where(1, x * 0)


def _entries(memory: Memory, rows: Rows, row: Index | int) -> Iterator[tuple[int, Index, Lanes]]:
    """A loop over the row's groups, around each entry's place in its group, its column and its value."""
    code, width = memory.code, rows.values.shape[1]
    bits = 64 // width
    with code.loop(memory.integer(rows.starts, row + 1), start=memory.integer(rows.starts, row)) as group:
        word = memory.integer(rows.columns, group)
        for k in range(width):
            place = Index(code, code.pure(f"and i64 {code.pure(f'lshr i64 {word}, {k * bits}')}, {2**bits - 1}"))
            yield k, place, memory.load(rows.values, group, k)


def _emit(transposed: bool, memory: Memory, out: View, *reads: View) -> None:
    rows, (right, start) = Rows(*reads[:3]), reads[3:]
    with memory.loops([rows.starts.shape[0] - 1, out.shape[1]]) as (row, column):
        if transposed:
            given = memory.load(right, row, column)
            for _, place, value in _entries(memory, rows, row):
                memory.store(out, value.fma(given, memory.load(out, place, column)), place, column)
        else:
            # Several sums, so that none waits on the last.
            sums = [
                memory.code.variable(0 if k else memory.load(start, 0, column)) for k in range(rows.values.shape[1])
            ]
            for k, place, value in _entries(memory, rows, row):
                sums[k].set(value.fma(memory.load(right, place, column), sums[k].get()))
            memory.store(out, sum((total.get() for total in sums[1:]), sums[0].get()), row, column)


def _emit_infinite(transposed: bool, memory: Memory, out: View, met: View, *reads: View) -> None:
    """Where `right` has infinities: a row whose entries meet them all is their sum, and any other is NaN."""
    code, rows, (right, infinities) = memory.code, Rows(*reads[:3]), reads[3:]
    with code.loop(out.shape[1]) as column:
        count = memory.load(infinities, 0, column)
        with code.if_any(count > 0):
            with code.loop(out.shape[0]) as i:
                memory.store(out, (count > 0).where(0, memory.load(out, i, column)), i, column)
                memory.store(met, code.lift(0), i, column)
            with code.loop(rows.starts.shape[0] - 1) as row:
                for _, place, value in _entries(memory, rows, row):
                    i, k = (place, row) if transposed else (row, place)
                    factor, total = memory.load(right, k, column), memory.load(out, i, column)
                    meets = (count > 0) & abs(factor).equals(inf) & value.differs(0)
                    memory.store(out, meets.where(total + value * factor, total), i, column)
                    memory.store(met, memory.load(met, i, column) + meets, i, column)
            with code.loop(out.shape[0]) as i:
                missed = memory.load(met, i, column) < count
                memory.store(out, missed.where(nan, memory.load(out, i, column)), i, column)
