"""A Gaussian likelihood's rows, folded into as many as it has columns. Its cost then stops growing with the data.

Residuals y - X w lie in the span of the constant columns [1 X y] = Q R, so they can be held as their coordinates
in Q. Sums, multiples and inner products are the same there, and those are all that least squares and its gradient
do. Unlike XᵀX, R loses no precision to columns that are far from zero or nearly collinear.
"""

from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrometer.inference.engine.compiler.pointwise import POINTWISE
from pyrometer.inference.engine.graph import Buffer, Call, Graph, View

aten = torch.ops.aten
PRODUCTS = ("mv", "mm", "dot", "addmv", "addmm")
FEWEST_ROWS = 400
_ROW_WORK = 10  # what a row costs besides its columns
_REPAID_BY = 1000  # gradients
_CHUNK = 4_000_000  # numbers factorised at once


class Degree(IntEnum):
    """A value for each row: the same for all, linear in the columns, or a product of two such, fit only to sum."""

    UNIFORM = 0
    LINEAR = 1
    QUADRATIC = 2


class _Unfoldable(Exception):
    pass


class _Columns(NamedTuple):
    """A constant (row, column) matrix; or, with `levels`, the indicators of one column of indices."""

    values: Tensor
    levels: int = 0

    @property
    def width(self) -> int:
        return self.levels or self.values.shape[1]

    @property
    def row_work(self) -> float:
        return min(self.width, 3 * int(self.values.count_nonzero()) / len(self.values))

    def part(self, rows: slice) -> Tensor:
        values = self.values[rows]
        return (values % self.levels == torch.arange(self.levels) if self.levels else values).double()


def folded(graph: Graph) -> Graph:
    """`graph`, with each set of rows folded that allows it and would gain by it."""
    lengths = {view.numel for call in graph.calls for view in call.outputs if view.numel in view.shape}
    for rows in sorted(n for n in lengths if n >= FEWEST_ROWS):
        with suppress(_Unfoldable):
            first = _Folding(rows, {})
            first.rewrite(graph)
            graph = _Folding(rows, _coordinates(first.columns, rows)).rewrite(graph)
    return graph


def _coordinates(columns: dict[Any, _Columns], rows: int) -> dict[Any, Tensor]:
    """Each matrix's part of R."""
    widths = [each.width for each in columns.values()]
    size, work = sum(widths), _ROW_WORK + sum(each.row_work for each in columns.values())
    if size < 2 or size**2 > work * min(rows / 3, 2 * _REPAID_BY):
        raise _Unfoldable
    factor, step = torch.zeros(size, size, dtype=torch.float64), max(_CHUNK // size, 4 * size)
    for start in range(0, rows, step):
        chunk = torch.cat([each.part(slice(start, start + step)) for each in columns.values()], 1)
        factor = torch.linalg.qr(torch.cat([factor, chunk]), mode="r").R
    if not factor.isfinite().all():
        raise _Unfoldable
    return dict(zip(columns, factor.split(widths, 1), strict=True))


def _constant(values: Tensor) -> View:
    return View.dense(Buffer(values.numel(), varying=False, data=values.flatten().contiguous()), values.shape)


class _Folding:
    """One pass over a graph. With no `coordinates` yet, it only finds the `columns`, or that they cannot fold."""

    def __init__(self, rows: int, coordinates: dict[Any, Tensor]) -> None:
        self.rows, self.coordinates = rows, coordinates
        self.size = len(coordinates["ones"]) if coordinates else 1
        self.columns: dict[Any, _Columns] = {}
        self.held: dict[Buffer, tuple[Buffer, Degree]] = {}
        self.calls: list[Call] = []
        # 1 in every row, as a value of each degree
        self.one = {
            Degree.LINEAR: self._rotated("ones", _Columns(torch.ones(1, 1).expand(rows, 1))).buffer,
            Degree.QUADRATIC: _constant(torch.full([self.size], rows / self.size, dtype=torch.float64)).buffer,
        }

    def rewrite(self, graph: Graph) -> Graph:
        for call in graph.calls:
            with suppress(_Unfoldable):  # which does no harm, unless it reads what is now folded
                call = self._call(call)
            if any(view.buffer in self.held for view in call.views()):
                raise _Unfoldable
            self.calls.append(call)
        if graph.output.buffer in self.held:
            raise _Unfoldable
        return replace(graph, calls=self.calls).pruned()

    def _call(self, call: Call) -> Call:
        name, args, out = call.name, call.args, call.outputs[0]
        if len(call.outputs) > 1 or not out.buffer.dtype.is_floating_point:
            raise _Unfoldable
        if name in PRODUCTS:
            return self._product(call)
        if name == "sum" and out.numel == 1 and self._is_long(args[0]):
            value, degree = self._operand(args[0])
            if degree != Degree.QUADRATIC:
                value = self._times_one(value, Degree(Degree.QUADRATIC - degree), args[0])
            return Call(call.op, [value, *args[1:]], [out])
        if name in ("index", "index_select") and self._is_long(out):
            indicators = self._indicators(args[0], args[-1])
            return Call(aten.mv.default, [indicators, args[0]], [self._hold(out, Degree.LINEAR)])
        if (name == "index_put" and args[3]) or (name == "index_add" and args[4] == 1):
            index, values = args[1:3] if name == "index_put" else args[2:4]
            indicators = self._indicators(args[0], index).transposed()
            return Call(aten.addmv.default, [args[0], indicators, self._linear(values, values), 1, 1], [out])
        if name == "select_backward" and self._is_long(args[0]):  # the gradient of column[:, 0]
            return self._pointwise(Call(aten.clone.default, [args[0].unsqueeze(args[2]), None], [out]))
        if (name in POINTWISE or name in ("clone", "_to_copy")) and self._is_long(out):
            return self._pointwise(call)
        raise _Unfoldable

    def _pointwise(self, call: Call) -> Call:
        args, degrees = map(list, zip(*map(self._operand, call.args), strict=True))
        top, out = max(degrees), call.outputs[0]
        match call.name:
            case _ if not top:
                degree = top
            case "add" | "sub" | "rsub" if min(degrees[:2]) in (top, Degree.UNIFORM):
                args[:2] = [a if d else self._times_one(a, top, out) for a, d in zip(args[:2], degrees, strict=False)]
                degree = top
            case "mul" | "neg" | "clone" | "_to_copy":
                degree = sum(degrees)
            case "div" if not degrees[1] and not any(args[2:]):
                degree = top
            case "pow" if isinstance(args[1], int | float) and args[1] in (1, 2):
                degree = top * int(args[1])
            case _:
                raise _Unfoldable
        if degree > Degree.QUADRATIC:
            raise _Unfoldable
        return Call(call.op, args, [self._hold(out, Degree(degree))])

    def _product(self, call: Call) -> Call:
        args, out = list(call.args), call.outputs[0]
        first = int(call.name.startswith("add"))
        long = [n for n in (first, first + 1) if isinstance(args[n], View) and self.rows in args[n].shape]
        if len(long) != (1 if self.rows in out.shape else 2) or not all(isinstance(a, View) for a in args[: first + 2]):
            raise _Unfoldable
        for n in long:
            args[n] = self._linear(args[n], args[n]) if self._is_long(args[n]) else self._matrix(args[n])
        if len(long) == 2:
            return Call(call.op, args, [out])
        if first:
            args[0] = self._linear(args[0], out)
        return Call(call.op, args, [self._hold(out, Degree.LINEAR)])

    def _is_long(self, view: View) -> bool:
        return view.numel == self.rows and self.rows in view.shape

    def _shape(self, like: View) -> list[int]:
        if not self._is_long(like):
            raise _Unfoldable
        return [self.size if n == self.rows else n for n in like.shape]

    def _hold(self, out: View, degree: Degree) -> View:
        view = View.dense(Buffer(self.size, varying=out.buffer.varying), self._shape(out))
        self.held[out.buffer] = view.buffer, degree
        return view

    def _operand(self, arg: Any) -> tuple[Any, Degree]:
        """What stands for `arg` once the rows are folded."""
        if not isinstance(arg, View) or (arg.numel == 1 and arg.buffer not in self.held):
            return arg, Degree.UNIFORM
        shape, dim, data = self._shape(arg), arg.shape.index(self.rows), arg.buffer.data
        if arg.buffer in self.held:
            if (arg.strides[dim], arg.offset) != (1, 0):
                raise _Unfoldable
            return View.dense(self.held[arg.buffer][0], shape), self.held[arg.buffer][1]
        if not arg.strides[dim] or (data is not None and (arg.of(data) == data[arg.offset]).all()):
            return arg.pick([]).expand(shape), Degree.UNIFORM
        return View.dense(self._matrix(arg.pick([dim, None])).buffer, shape), Degree.LINEAR

    def _linear(self, arg: View, like: View) -> View:
        value, degree = self._operand(arg)
        if degree == Degree.QUADRATIC:
            raise _Unfoldable
        return value if degree else self._times_one(value, Degree.LINEAR, like)

    def _times_one(self, value: Any, degree: Degree, like: View) -> View:
        shape = self._shape(like)
        out = View.dense(Buffer(self.size, varying=isinstance(value, View) and value.buffer.varying), shape)
        self.calls.append(Call(aten.mul.Tensor, [View.dense(self.one[degree], shape), value], [out]))
        return out

    def _matrix(self, view: View) -> View:
        if view.buffer.data is None or view.shape.count(self.rows) > 1:
            raise _Unfoldable
        if view.shape[0] != self.rows:
            return self._matrix(view.transposed()).transposed()
        return self._rotated(view, _Columns(view.of(view.buffer.data)))

    def _indicators(self, levels: View, index: Any) -> View:
        """The matrix that does what `levels[index]` does."""
        index = index[0] if isinstance(index, list) else index
        known = index is not None and index.buffer.data is not None and index.buffer.dtype != torch.bool
        if not known or index.shape != (self.rows,) or levels.ndim != 1 or levels.numel >= self.rows:
            raise _Unfoldable
        return self._rotated((index, levels.numel), _Columns(index.of(index.buffer.data)[:, None], levels.numel))

    def _rotated(self, key: Any, columns: _Columns) -> View:
        self.columns[key] = columns
        return _constant(self.coordinates[key] if self.coordinates else torch.zeros(1, columns.width))
