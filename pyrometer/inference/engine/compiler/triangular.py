"""Cholesky factors, their inverses and triangular solves, in tiles whose sums stay in registers."""

from collections.abc import Iterator
from functools import partial
from itertools import product

from pyrometer.inference.engine.compiler import jit
from pyrometer.inference.engine.compiler.code import Code, Lanes
from pyrometer.inference.engine.compiler.emit import Memory, Position
from pyrometer.inference.engine.compiler.lowering import Kernel, Lowering, same
from pyrometer.inference.engine.graph import View

Span = list[Position]  # a tile's rows, or its columns
Tile = dict[tuple[int, int], Lanes]
_TILED_FROM = 16  # rows; below, a tile's longer code costs more to compile than it saves


class _Tiling:
    """Spans that cover `size` places. The first takes the remainder."""

    def __init__(self, code: Code, size: int) -> None:
        self.code, self.width = code, 1 if size < _TILED_FROM else 4 if jit.holds_eight() else 3
        self.count, self.rest = divmod(size, self.width)

    def all(self) -> Iterator[tuple[Span, Position]]:
        """A loop around each span, and the number of the next."""
        if self.rest:
            yield list(range(self.rest)), 0
        yield from self.after(0)

    def after(self, start: Position) -> Iterator[tuple[Span, Position]]:
        with self.code.loop(self.count, start=start) as number:
            yield [number * self.width + (self.rest + each) for each in range(self.width)], number + 1


class _Matrix:
    """One of a stack of matrices."""

    def __init__(self, memory: Memory, view: View, stack: list[Position]) -> None:
        self.memory, self.view, self.stack = memory, view, stack

    def __getitem__(self, place: tuple[Position, Position]) -> Lanes:
        return self.memory.load(self.view, *self.stack, *place)

    def __setitem__(self, place: tuple[Position, Position], value: Lanes) -> None:
        self.memory.store(self.view, value, *self.stack, *place)


def _less_dots(left: _Matrix, rows: Span, right: _Matrix, others: Span, start: Position, stop: Position) -> Tile:
    """-Σₖ left[i, k] right[j, k], for i in `rows` and j in `others`. An empty sum is -0, which changes nothing."""
    code = left.memory.code
    sums = {place: code.variable(-0.0) for place in product(range(len(rows)), range(len(others)))}
    with code.loop(stop, start=start) as k:
        lefts, rights = [-left[i, k] for i in rows], [right[j, k] for j in others]
        for (i, j), total in sums.items():
            total.set(lefts[i].fma(rights[j], total.get()))
    return {place: total.get() for place, total in sums.items()}


def _substituted(lower: _Matrix, span: Span, given: list[Lanes], unit: bool = False) -> list[Lanes]:
    """x such that a tile on the diagonal of `lower`, times x, is `given`."""
    found: list[Lanes] = []
    for i, rest in zip(span, given, strict=True):
        for k, known in zip(span, found, strict=False):
            rest = (-lower[i, k]).fma(known, rest)
        found.append(rest if unit else rest / lower[i, i])
    return found


def cholesky(low: Lowering, x: View) -> list[View]:
    """The lower factor, and LAPACK's `info`: the order of the first leading minor that is not positive, or 0."""
    out, info = low.fresh(x.shape, x), low.fresh(x.shape[:-2], x)
    low.put(out, same, 0.0)
    low.steps.append(Kernel([out, info], [x], x.numel * x.shape[-1] // 6, _emit_cholesky))
    return [out, info]


def _emit_cholesky(memory: Memory, out: View, info: View, given: View) -> None:
    code, tiling = memory.code, _Tiling(memory.code, given.shape[-1])
    with memory.loops(given.shape[:-2]) as stack:
        lower, x = _Matrix(memory, out, stack), _Matrix(memory, given, stack)
        order, failed = code.variable(0), code.variable(0)
        for columns, following in tiling.all():
            known = _less_dots(lower, columns, lower, columns, 0, columns[0])
            for a, i in enumerate(columns):
                rests = [x[i, j] + known[a, b] for b, j in enumerate(columns[: a + 1])]
                pivot = rests.pop()
                for j, entry in zip(columns, _substituted(lower, columns[:a], rests), strict=False):
                    lower[i, j], pivot = entry, (-entry).fma(entry, pivot)
                order.set(order.get() + 1)
                failed.set((failed.get() | (pivot > 0)).where(failed.get(), order.get()))
                lower[i, i] = pivot.intrinsic("sqrt")
            for rows, _ in tiling.after(following):
                known = _less_dots(lower, rows, lower, columns, 0, columns[0])
                for a, i in enumerate(rows):
                    rests = [x[i, j] + known[a, b] for b, j in enumerate(columns)]
                    for j, entry in zip(columns, _substituted(lower, columns, rests), strict=True):
                        lower[i, j] = entry
        memory.store(info, failed.get(), *stack)


def cholesky_inverse(low: Lowering, lower: View) -> View:
    """The inverse of L Lᵀ, as U Uᵀ with U the inverse of Lᵀ."""
    out, upper = low.fresh(lower.shape, lower), low.fresh(lower.shape, lower)
    diagonal = lower.without(lower.ndim - 1)._replace(strides=(*lower.strides[:-2], sum(lower.strides[-2:])))
    low.overflows.append(low.reduce("add", low.map(_is_zero, diagonal), range(diagonal.ndim)).pick([]))  # torch raises
    low.steps.append(Kernel([out, upper], [lower], lower.numel * lower.shape[-1] // 3, _emit_cholesky_inverse))
    return out


def _is_zero(x: Lanes) -> Lanes:
    return x.equals(0)


def _emit_cholesky_inverse(memory: Memory, *views: View) -> None:
    code, size = memory.code, views[0].shape[-1]
    tiling = _Tiling(code, size)
    with memory.loops(views[0].shape[:-2]) as stack:
        out, upper, lower = (_Matrix(memory, view, stack) for view in views)
        for rows, following in tiling.all():
            for a, i in enumerate(rows):
                axis = [code.lift(a == b) for b in range(len(rows))]
                for j, entry in zip(rows, _substituted(lower, rows, axis), strict=True):
                    upper[i, j] = entry
            for columns, _ in tiling.after(following):
                known = _less_dots(upper, rows, lower, columns, rows[0], columns[0])
                for a, i in enumerate(rows):
                    rests = [known[a, b] for b in range(len(columns))]
                    for j, entry in zip(columns, _substituted(lower, columns, rests), strict=True):
                        upper[i, j] = entry

        def fill(rows: Span, columns: Span) -> None:
            for (a, b), entry in _less_dots(upper, rows, upper, columns, columns[0], size).items():
                out[rows[a], columns[b]] = out[columns[b], rows[a]] = -entry

        for rows, following in tiling.all():
            fill(rows, rows)
            for columns, _ in tiling.after(following):
                fill(rows, columns)


def solve(low: Lowering, a: View, b: View, upper: bool, unit: bool) -> View:
    """x such that a x = b, for a triangular `a`."""
    out = target = low.fresh(b.transposed().shape, a, b).transposed()  # so that a column lies together
    if upper:
        a, b, target = a.flip(-1).flip(-2), b.flip(-2), out.flip(-2)
    low.steps.append(Kernel([target], [a, b], b.numel * a.shape[-1] // 2, partial(_emit_solve, unit)))
    return out


def _emit_solve(unit: bool, memory: Memory, out: View, a: View, b: View) -> None:
    with memory.loops(b.shape[:-2]) as stack:
        x, lower, given = (_Matrix(memory, view, stack) for view in (out.transposed(), a, b))
        for columns, _ in _Tiling(memory.code, b.shape[-1]).all():
            for rows, _ in _Tiling(memory.code, b.shape[-2]).all():
                known = _less_dots(lower, rows, x, columns, 0, rows[0])
                for c, column in enumerate(columns):
                    rests = [given[i, column] + known[r, c] for r, i in enumerate(rows)]
                    for i, entry in zip(rows, _substituted(lower, rows, rests, unit), strict=True):
                        x[column, i] = entry
