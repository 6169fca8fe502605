"""A stretch of steps as one kernel: a loop over a table, whose rows say which block runs, and on what."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from pyrometer.inference.engine.compiler.code import Code, Index
from pyrometer.inference.engine.compiler.emit import Home, Memory, emit_loop, emit_unrolled
from pyrometer.inference.engine.compiler.loops.rolling import Block, Stretch
from pyrometer.inference.engine.compiler.loops.wiring import operation
from pyrometer.inference.engine.compiler.lowering import Kernel, Lowering, Statement, same
from pyrometer.inference.engine.compiler.rules import lower_call, refuse_large_integers
from pyrometer.inference.engine.compiler.rules.elementwise import convert
from pyrometer.inference.engine.compiler.rules.table import rule
from pyrometer.inference.engine.compiler.schedule import Loop, allocate, fuse
from pyrometer.inference.engine.graph import REPEAT, WRITE, Buffer, View

_IN_REGISTERS = 16  # elements; a loop over so few is written out, and LLVM then keeps its buffers out of memory
_MOST_WRITTEN_OUT = 1500  # elements of all a block's statements
_MOST_INLINED = 300


class Unrollable(Exception):
    """These operations cannot be part of a step, as they are left to torch or may overflow."""

    def __init__(self, operations: set[Hashable]) -> None:
        super().__init__(operations)
        self.operations = operations


class _Body(NamedTuple):
    """A block's loops, and where in the scratch buffer its own values lie."""

    block: Block
    loops: list[Loop]
    offsets: dict[Buffer, int]
    size: int

    @property
    def work(self) -> int:
        return sum(step.work for loop in self.loops for step in loop.steps)

    def constants(self) -> Iterator[View]:
        views = (view for loop in self.loops for step in loop.steps for view in step.views())
        return (view for view in views if view.buffer.data is not None)


@rule(REPEAT, raw=True)
def _repeat(low: Lowering, out: View, sources: list[View], copies: list[View], stretch: Stretch) -> list[View]:
    bodies = [_lowered(block, low) for block in stretch.blocks]
    pool, scratch = Buffer(out.numel).whole, Buffer(max(body.size for body in bodies) + 1).whole
    for start, copied in zip(stretch.starts, copies, strict=True):
        low.put(pool.narrow(0, start, copied.numel), same, low.resolve(copied), combine="place")
    held = _held(low, sources)
    shape = [sum(len(block.steps) for block in stretch.blocks), 1 + max(len(block.windows) for block in stretch.blocks)]
    table = View.dense(Buffer(prod(shape), torch.int64, False, torch.zeros(prod(shape), dtype=torch.int64)), shape)
    reads = [table, *{view.buffer: view for view in held}.values(), *(v for body in bodies for v in body.constants())]
    work = sum(body.work * len(body.block.steps) for body in bodies)
    low.steps.append(Kernel([pool, scratch], reads, work, partial(_emit, bodies, held), every_lane=True))
    return [pool] * stretch.dtypes


def _held(low: Lowering, sources: Sequence[View]) -> list[View]:
    """The sources as windows can see them: unbroken, and either in the arena or in one constant."""
    parts = [source.buffer.data for source in sources if source.buffer.data is not None]
    refuse_large_integers(parts)
    data = torch.cat([torch.zeros(1, dtype=torch.float64), *parts])
    constant, start, held = Buffer(len(data), varying=False, data=data), 1, []
    for source in sources:
        if source.buffer.data is not None:
            held.append(View(constant, source.shape, source.strides, start))
            start += source.numel
            continue
        found = low.resolve(source)
        if found.buffer in low.inputs or found.buffer.data is not None or (found.numel > 1 and found.strides != (1,)):
            held.append(Buffer(source.numel).whole)
            low.put(held[-1], same, found)
        else:
            held.append(found)
    return held


def _lowered(block: Block, outer: Lowering) -> _Body:
    windows = {window.buffer for window in block.windows}
    low, unfit = Lowering([window.buffer for window in block.windows]), set()
    low.memo = {key: value for key, value in outer.memo.items() if type(key) is View}  # constants already laid out
    low.unchecked = {call.outputs[0].buffer for call in block.calls if not call.checked}
    low.compared = {call.outputs[0].buffer for call in block.calls}  # for all that is known of later steps
    for call in block.calls:
        before = len(low.steps), len(low.overflows)
        lower_call(low, call)
        if len(low.overflows) > before[1] or any(getattr(step, "call", None) for step in low.steps[before[0] :]):
            unfit.add(operation(call))
    for layout, window in block.results:
        low.build(low.starting_from(layout, layout), window)
    values = []
    for update in block.updates:  # copied, as one update may overwrite what another reads
        before = len(low.steps), len(low.overflows)
        value = convert(low, *update.args)
        values.append(low.fresh(value.shape, value))
        low.put(values[-1], same, value)
        unfit |= {operation(update)} if len(low.overflows) > before[1] else set()
    if unfit:
        raise Unrollable(unfit)
    outer.memo.update((key, value) for key, value in low.memo.items() if type(key) is View and key[0].data is not None)
    loops, low.steps = fuse(low.steps, windows | {value.buffer for value in values}), []
    for update, value in zip(block.updates, values, strict=True):
        low.put(update.args[0], same, value, combine="set" if update.op == WRITE else "add")
    loops += [Loop(step.writes[0].shape, [step]) for step in low.steps]
    return _Body(block, loops, *allocate(loops, windows))


def _emit(
    bodies: list[_Body], held: list[View], memory: Memory, pool: View, scratch: View, table: View, *_: View
) -> None:
    """Also fills in the table, whose addresses are known only now."""
    code = memory.code
    assert table.buffer.data is not None
    rows = table.of(table.buffer.data).numpy()
    homes = [memory.homes[view.buffer] for view in (*held, pool)]
    starts = np.array([(h.start + view.offset) * (h.pitch or 1) for h, view in zip(homes, (*held, pool), strict=True)])
    for number, body in enumerate(bodies):
        rows[body.block.steps, 0] = number
        for column, (_buffer, sources, offsets) in enumerate(body.block.windows, 1):
            rows[body.block.steps, column] = starts[sources] + offsets * (homes[sources[0]].pitch or 1)
    lanes, carried = code.module.lanes, _carried(bodies[0].block, rows) if len(bodies) == 1 else []
    registers = {buffer: Home(code.local(buffer.size), 0, lanes) for each in carried for buffer in each[:2]}
    for window, _result, first in carried:
        _copy(code, window.size, Home("%arena", first // lanes, lanes), registers[window])
    with code.loop(len(rows)) as step:
        for number, body in enumerate(bodies):
            with code.if_equal(memory.integer(table, step, 0), number) if len(bodies) > 1 else nullcontext():
                own = dict(memory.homes) | _own_homes(memory, body, scratch)
                for column, (buffer, sources, _offsets) in enumerate(body.block.windows, 1):
                    home, addresses = homes[sources[0]], rows[body.block.steps, column]
                    address: Index | int = memory.integer(table, step, column) if np.ptp(addresses) else addresses[0]
                    pointer = code.pure(f"getelementptr double, ptr {home.pointer}, i64 {address}")
                    own[buffer] = Home(pointer, 0, home.pitch)
                _emit_body(Memory(code, own | registers), body)
                for window, result, _first in carried:
                    _copy(code, result.size, registers[result], own[result])
                    _copy(code, window.size, registers[result], registers[window])


def _carried(block: Block, rows: np.ndarray) -> list[tuple[Buffer, Buffer, int]]:
    """Each small window that holds a result of the step before, that result, and the window's first address.

    A recursion waits on these, and would wait twice as long if they went through memory.
    """
    results = {window for _, window in block.results}
    small = {
        window.buffer: rows[:, column]
        for column, window in enumerate(block.windows, 1)
        if window.buffer.varying and window.buffer.size <= _IN_REGISTERS and not block.updates
    }
    return [
        (window, result, int(small[window][0]))
        for window in small
        for result in small
        if window not in results and result in results and window.size <= result.size
        if np.array_equal(small[window][1:], small[result][:-1])
    ]


def _copy(code: Code, size: int, source: Home, target: Home) -> None:
    old, new = Buffer(size), Buffer(size)
    memory = Memory(code, {old: source, new: target})
    for element in range(size):
        memory.store(new.whole, memory.load(old.whole, element), element)


def _own_homes(memory: Memory, body: _Body, scratch: View) -> dict[Buffer, Home]:
    home, lanes = memory.homes[scratch.buffer], memory.code.module.lanes
    return {
        buffer: Home(memory.code.local(buffer.size), 0, lanes)
        if buffer.size <= _IN_REGISTERS
        else home._replace(start=home.start + offset)
        for buffer, offset in body.offsets.items()
    }


def _emit_body(memory: Memory, body: _Body) -> None:
    code = memory.code
    small = [loop for loop in body.loops if loop.shape is not None and prod(loop.shape) <= _IN_REGISTERS]
    written_out = sum(step.work for loop in small for step in loop.steps)
    inline, code.inline = code.inline, written_out <= _MOST_INLINED
    for loop in body.loops:
        memory.held, first = {}, loop.steps[0]
        statements = [step for step in loop.steps if isinstance(step, Statement)]
        if isinstance(first, Kernel) and first.emit:
            first.emit(memory, *first.writes, *first.reads)
        elif loop.shape is not None:
            is_small = prod(loop.shape) <= _IN_REGISTERS and written_out <= _MOST_WRITTEN_OUT
            (emit_unrolled if is_small else emit_loop)(memory, loop.shape, statements)
    code.inline = inline
