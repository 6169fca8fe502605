"""Products with a constant matrix that is mostly zeros, such as a spline basis."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array

from pyrometer.inference.engine.compiler.code import Index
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


def by_rows(matrix: coo_array) -> Rows:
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


def product(low: Lowering, rows: Rows, transposed: bool, size: int, right: View) -> View:
    """`rows @ right`, or `rows.T @ right`, which has `size` rows."""
    out = low.fresh([size, right.shape[1]], right)
    if transposed:
        low.put(out, same, 0.0)
    low.steps.append(Kernel([out], [*rows, right], rows.values.numel * right.shape[1], partial(_emit, transposed)))
    return out


def _emit(transposed: bool, memory: Memory, out: View, starts: View, columns: View, values: View, right: View) -> None:
    code, width = memory.code, values.shape[1]
    bits = 64 // width
    with memory.loops([starts.shape[0] - 1, out.shape[1]]) as (row, column):
        given = memory.load(right, row, column) if transposed else None
        sums = [code.variable(0) for _ in range(width)]  # several, so that none waits on the last
        with code.loop(memory.integer(starts, row + 1), start=memory.integer(starts, row)) as group:
            word = memory.integer(columns, group)
            for k, total in enumerate(sums):
                place = Index(code, code.pure(f"and i64 {code.pure(f'lshr i64 {word}, {k * bits}')}, {2**bits - 1}"))
                value = memory.load(values, group, k)
                if given is None:
                    total.set(value.fma(memory.load(right, place, column), total.get()))
                else:
                    memory.store(out, value.fma(given, memory.load(out, place, column)), place, column)
        if given is None:
            memory.store(out, sum((total.get() for total in sums[1:]), sums[0].get()), row, column)
