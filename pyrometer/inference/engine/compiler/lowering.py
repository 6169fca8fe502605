"""Statements over loops, and the few ways in which rules may make them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyrometer.inference.engine.graph import Buffer, Call, View

NEUTRAL = {"add": 0.0, "mul": 1.0, "max": -inf, "min": inf}
Operand = View | float


def same(x: Any) -> Any:
    return x


def _is_beyond(x: Any, limit: Any) -> Any:
    return abs(x) > limit


def _unsigned_zero(x: Any) -> Any:
    return x + 0


@dataclass(eq=False)
class Statement:
    """For each index of `write`: `write[i] = fn(*(read[i] for read in reads))`, combined as `combine` says.

    "set" overwrites, "place" overwrites a part that no other "place" touches, and the rest are reductions.
    """

    write: View
    fn: Callable[..., Any]
    reads: tuple[Any, ...]
    combine: str = "set"

    def views(self) -> Iterator[View]:
        yield from (read for read in self.reads if isinstance(read, View))
        for view in (self.write, *self.reads):
            if isinstance(view, View):
                yield from (lookup.positions for lookup in view.lookups)

    @property
    def writes(self) -> list[View]:
        return [self.write]

    @property
    def work(self) -> int:
        return self.write.numel


@dataclass(eq=False)
class Kernel:
    """Loops of its own, written by `emit(memory, *writes, *reads)`; or, with `call`, an operation left to torch."""

    writes: list[View]
    reads: list[View]
    work: int
    emit: Callable[..., None] | None = None
    call: Call | None = None
    every_lane: bool = False  # whether its buffers must hold each lane, even where all are alike

    def views(self) -> Iterator[View]:
        return iter(self.reads)


class Piece(NamedTuple):
    target: View  # in the graph's own layout; its buffer is ignored
    source: Operand
    combine: str


@dataclass(eq=False)
class Assembly:
    """A buffer put together from pieces, and built only if it is read.

    Autograd makes a zeroed copy of a vector for every slice taken from it, and sums them. Joining the lists of
    pieces keeps a Python loop over a series linear in its length.
    """

    pieces: list[Piece]
    from_zero: bool

    @property
    def additive(self) -> bool:
        return self.from_zero and all(piece.combine == "add" for piece in self.pieces)


class Lowering:
    """Collects the steps of a program, and knows what each of the graph's buffers has become."""

    def __init__(self, inputs: Sequence[Buffer]) -> None:
        self.inputs = set(inputs)
        self.steps: list[Statement | Kernel] = []
        self.bound: dict[Buffer, tuple[View, View | Assembly]] = {}
        self.memo: dict[Any, Any] = {}
        self.unflattened: dict[Operand, View] = {}
        self.unchecked: set[Buffer] = set()  # factors that are read even if their factorisation failed
        self.compared: set[Buffer] = set()  # values whose last bit may decide a comparison or a rounding
        self.overflows: list[View] = []  # scalars, each true where an integer has outgrown its lane
        for buffer in inputs:
            self.bound[buffer] = (buffer.whole, buffer.whole)

    def fresh(self, shape: Sequence[int], *sources: Any) -> View:
        varying = any(b.varying for each in sources if isinstance(each, View) for b in each.buffers())
        return View.dense(Buffer(prod(shape), varying=varying), shape)

    def constant(self, tensor: Tensor, dtype: torch.dtype = torch.float64) -> View:
        """A view of the tensor's values, stored once along each dimension in which they do not change."""
        values = tensor.detach().to(dtype).numpy()
        for dim in range(values.ndim):
            first = values[(slice(None),) * dim + (slice(1),)]
            if values.size and (values.take([-1], dim) == first).all() and (values == first).all():
                values = first
        data = torch.from_numpy(np.ascontiguousarray(values).reshape(-1))
        buffer = Buffer(len(data), dtype, varying=False, data=data)
        if len(data) <= 64:
            buffer = self.memo.setdefault((dtype, data.numpy().tobytes()), buffer)
        return View.dense(buffer, values.shape).expand(tensor.shape)

    def put(self, write: View, fn: Callable[..., Any], *reads: Any, combine: str = "set") -> None:
        if write.numel:
            dims = [dim for dim, n in enumerate(write.shape) if n > 1]
            reads = tuple(r.expand(write.shape).pick(dims) if isinstance(r, View) else r for r in reads)
            self.steps.append(Statement(write.pick(dims), fn, reads, combine))

    def map(self, fn: Callable[..., Any], *operands: Any) -> View:
        """`fn` elementwise. Along a dimension in which no operand changes, it is computed once."""
        shapes = {each.shape for each in operands if isinstance(each, View)}
        shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        operands = tuple(each.expand(shape) if isinstance(each, View) else each for each in operands)
        if (fn, operands) not in self.memo:
            views = [each for each in operands if isinstance(each, View)]
            views += [lookup.positions for view in views for lookup in view.lookups]
            dims = [dim if any(view.strides[dim] for view in views) else None for dim in range(len(shape))]
            reads = [each.pick(dims) if isinstance(each, View) else each for each in operands]
            result = self.fresh(views[0].pick(dims).shape, *reads)
            self.put(result, fn, *reads)
            if result.ndim > 1:
                self.unflattened[View.dense(result.buffer, [result.numel])] = result
            self.memo[fn, operands] = result.expand(shape)
        return self.memo[fn, operands]

    def reduce(self, combine: str, view: View, dims: Sequence[int]) -> View:
        """`view` reduced over `dims`, which stay with size 1."""
        shape = [1 if dim in dims else n for dim, n in enumerate(view.shape)]
        if tuple(shape) == view.shape:
            return view
        result = self.fresh(shape, view)
        self.put(result, same, NEUTRAL[combine])
        self.put(result.expand(view.shape), same, view, combine=combine)
        return result

    def exact(self, integers: View, dtype: torch.dtype) -> View:
        """`integers`, noting where they would have wrapped around in torch, or been rounded here."""
        beyond = self.map(_is_beyond, integers, float(min(torch.iinfo(dtype).max, 2**53 - 1)))
        self.overflows.append(self.reduce("add", beyond, range(beyond.ndim)).pick([]))
        return self.map(_unsigned_zero, integers)

    def resolve(self, view: View) -> View:
        """Where the elements of one of the graph's views are to be found."""
        if view.buffer.data is not None:
            order = sorted(range(view.ndim), key=lambda dim: -view.strides[dim])  # one copy serves its transposes
            stored = view.pick(order)
            if stored not in self.memo:
                self.memo[stored] = self.constant(stored.of(view.buffer.data))
            return self.memo[stored].pick([order.index(dim) for dim in range(view.ndim)])
        layout, value = self.bound[view.buffer]
        if isinstance(value, View):
            found = _through(view, layout, value)
            if found is not None:
                return found
            value = Assembly([Piece(layout, value, "set")], from_zero=False)
        elif value.pieces and value.pieces[-1][::2] == (view._replace(buffer=value.pieces[-1].target.buffer), "set"):
            source = value.pieces[-1].source
            if isinstance(source, View) and not source.lookups:
                return source.expand(view.shape)
        built = Buffer(view.buffer.size, varying=view.buffer.varying)
        self.build(value, built)
        self.bound[view.buffer] = (View.dense(view.buffer, [built.size]), View.dense(built, [built.size]))
        return view._replace(buffer=built)

    def build(self, assembly: Assembly, buffer: Buffer) -> None:
        if assembly.from_zero:
            self.put(View.dense(buffer, [buffer.size]), same, 0.0)
        for piece in assembly.pieces:
            target, source = piece.target._replace(buffer=buffer), piece.source
            # Flattened, a result would be stored and then copied. In its own shape it is written where it belongs.
            if (shaped := self.unflattened.get(source)) and target.shape == (shaped.numel,) and not target.lookups:
                strides = tuple(stride * target.strides[0] for stride in shaped.strides)
                target, source = target._replace(shape=shaped.shape, strides=strides), shaped
            self.put(target, same, source, combine=piece.combine)

    def unbuilt(self, view: View) -> Assembly | None:
        """The assembly that `view` shows the whole of, if it has not been built."""
        layout, value = self.bound.get(view.buffer, (None, None))
        return value if isinstance(value, Assembly) and layout == view else None

    def starting_from(self, layout: View, initial: View) -> Assembly:
        """An assembly, laid out as `layout`, that holds the graph's view `initial`."""
        earlier = self.unbuilt(initial)
        if earlier and initial[1:] == layout[1:]:
            return Assembly(list(earlier.pieces), earlier.from_zero)
        source = self.resolve(initial)
        if source.buffer.data is not None and not source.buffer.data.any():
            return Assembly([], from_zero=True)
        return Assembly([Piece(layout, source, "set")], from_zero=False)


def _through(view: View, layout: View, value: View) -> View | None:
    """`view` of a buffer that is laid out as `layout` but held as `value`, if strides can express that.

    A position in the layout is a number in mixed radix, a digit for each dimension. Strides carry over so long
    as stepping through the view never carries from one digit into the next.
    """
    radix: list[tuple[int, int, int]] = []
    for step, size, held in sorted(zip(layout.strides, layout.shape, value.strides, strict=True)):
        if size == 1:
            continue
        if radix and (step, held) == (radix[-1][0] * radix[-1][1], radix[-1][2] * radix[-1][1]):
            radix[-1] = (radix[-1][0], radix[-1][1] * size, radix[-1][2])
        else:
            radix.append((step, size, held))
    if not view.numel:
        return View(value.buffer, view.shape, (0,) * view.ndim)
    reach, moves = [0] * len(radix), []
    for amount, count in [(view.offset - layout.offset, 2), *zip(view.strides, view.shape, strict=True)]:
        move, rest = 0, amount if count > 1 else 0
        for digit, (step, size, held) in reversed(list(enumerate(radix))):
            units, rest = divmod(rest, step)
            reach[digit] += units * (count - 1)
            move += units * held
            if reach[digit] >= size:
                return None
        if rest:
            return None
        moves.append(move)
    return View(value.buffer, view.shape, tuple(moves[1:]), value.offset + moves[0])
