"""A graph as arrays, so that thousands of steps can be compared at once."""

from collections.abc import Collection, Hashable
from typing import Any

import numpy as np

from pyrometer.inference.engine.compiler.folding import FEWEST_ROWS, PRODUCTS
from pyrometer.inference.engine.compiler.loops.simplify import frozen
from pyrometer.inference.engine.compiler.rules import WRAPPING
from pyrometer.inference.engine.graph import ACCUMULATE, WRITE, Buffer, Call, Graph, View

_MOST_OPERANDS = 64  # a call with more joins a loop's results, and is no part of a step
_SCALING = {"add", "sub", "rsub", "mul", "div"}
_WORTH_UPDATING = 8  # times its part; a smaller buffer is better copied, which keeps it in registers


def takes_number(call: Call) -> bool:
    """Whether its second argument is a plain number that may differ from step to step, such as the time."""
    return call.name in _SCALING and type(call.args[1]) in (int, float) and call.outputs[0][0].dtype.is_floating_point


class Wiring:
    """Calls, buffers and operands, each numbered in order. Calls of one kind differ only in where they read.

    kinds: for each call; 0 if it cannot be part of a step. updates: whether it may change its first operand in place.
    views, reads, offsets, readers: for each operand, itself, its buffer, its offset and its call.
    targets: which operands are changed so.
    first: each call's first operand. made: each call's first output.
    maker, last: for each buffer, the call that makes it (or -1), and the last that reads it.
    """

    def __init__(self, graph: Graph, barred: Collection[Hashable]) -> None:
        self.calls, self.barred = graph.calls, barred
        operands = [call.views() for call in graph.calls]
        self.views = [view for each in operands for view in each]
        made = [view[0] for call in graph.calls for view in call.outputs]
        self.buffers: list[Buffer] = [*made, *graph.inputs, *graph.constants]
        self.numbers = {buffer: number for number, buffer in enumerate(self.buffers)}
        self.first = np.cumsum([0, *map(len, operands)])
        self.made = np.cumsum([0, *(len(call.outputs) for call in graph.calls)])
        self.reads = np.array([self.numbers[view[0]] for view in self.views])
        self.offsets = np.array([view[3] for view in self.views])
        order = np.arange(len(graph.calls))
        self.readers = np.repeat(order, np.diff(self.first))
        self.maker, self.last = np.full(len(self.buffers), -1), np.full(len(self.buffers), -1)
        self.maker[: len(made)] = np.repeat(order, np.diff(self.made))
        np.maximum.at(self.last, self.reads, self.readers)
        if graph.output.buffer in self.numbers:
            self.last[self.numbers[graph.output.buffer]] = len(graph.calls)
        self.updates = np.array([self._is_update(call, number) for number, call in enumerate(graph.calls)])
        self.targets = self.updates[self.readers] & (np.arange(len(self.views)) == self.first[self.readers])
        self._known: dict[Hashable, int] = {}
        self.kinds = np.array(list(map(self._kind, graph.calls, self.updates.tolist())))
        self.kinds[np.diff(self.first) > _MOST_OPERANDS] = 0

    def _is_update(self, call: Call, number: int) -> bool:
        if call.op is not WRITE and call.op is not ACCUMULATE:
            return False
        buffer, part = call.args[0].buffer, call.args[0].numel
        is_spent = buffer.data is not None or self.last[self.numbers[buffer]] == number
        return bool(is_spent and buffer.size >= _WORTH_UPDATING * part)

    def _kind(self, call: Call, is_update: bool) -> int:
        name, args, outputs = call.name, list(map(_form, call.args)), call.outputs
        if takes_number(call):
            args[1] = None
        elif name in (WRITE, ACCUMULATE) and not is_update:
            args.append(call.args[0].offset)
        elif name in PRODUCTS:  # these may fold, each by its own matrix
            args += [v for v in call.views() if v.buffer.data is not None and max(v.shape, default=0) >= FEWEST_ROWS]
        key = (id(call.op), call.checked, is_update, *args, *[(out[1:], out[0].size, out[0].dtype) for out in outputs])
        kind = self._known.get(key)
        if kind is None:
            is_barred = operation(call) in self.barred or outputs[0].buffer.dtype in WRAPPING
            is_barred |= not all(view.numel for view in (*call.views(), *outputs))
            kind = self._known[key] = 0 if is_barred else len(self._known) + 1
        return kind


def operation(call: Call) -> Hashable:
    """What is barred from loops, if this call proves unfit for them."""
    return call.name, call.outputs[0].buffer.dtype


def _form(arg: Any) -> Hashable:
    if type(arg) is View:
        return arg[1], arg[2], arg[0].dtype, arg[0].data is None
    return tuple(map(_form, arg)) if type(arg) is list else frozen(arg)
