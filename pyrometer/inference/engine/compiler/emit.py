"""Loops as LLVM text."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any, NamedTuple

import torch

from pyrometer.inference.engine.compiler import special
from pyrometer.inference.engine.compiler.code import Code, Index, Lanes
from pyrometer.inference.engine.compiler.lowering import NEUTRAL, Statement
from pyrometer.inference.engine.graph import Buffer, Lookup, View

COMBINE: dict[str, Callable[[Lanes, Lanes], Lanes]] = {
    "add": operator.add,
    "mul": operator.mul,
    "max": special.maximum,
    "min": special.minimum,
}
Position = Index | int


class Home(NamedTuple):
    """Element i of a buffer starts at `pointer[(start + i) × pitch]`. Pitch 0: one number serves every lane."""

    pointer: str
    start: int
    pitch: int | str


class Memory:
    """Loads and stores of views, within one function."""

    def __init__(self, code: Code, homes: Mapping[Buffer, Home]) -> None:
        self.code, self.homes = code, homes
        self.held: dict[View, Lanes] = {}  # what this iteration of a fused loop has made or read

    @contextmanager
    def loops(self, shape: Sequence[int]) -> Iterator[list[Any]]:
        with ExitStack() as stack:
            yield [stack.enter_context(self.code.loop(size)) if size != 1 else 0 for size in shape]

    def load(self, view: View, *index: Position) -> Lanes:
        code, reals = self.code, self.code.module.reals
        if _scattered(view):
            value = "poison"
            for lane in range(code.module.lanes):
                element = code.fresh(f"load double, ptr {self._address(view, index, lane)}")
                value = code.fresh(f"insertelement {reals} {value}, double {element}, i32 {lane}")
            return Lanes(code, value)
        if self.homes[view.buffer].pitch == 0:
            load = code.fresh if self.homes[view.buffer].pointer == "%arena" else code.pure  # the rest never change
            return code.splat(load(f"load double, ptr {self._address(view, index)}"))
        return Lanes(code, code.fresh(f"load {reals}, ptr {self._address(view, index)}, align 8"))

    def store(self, view: View, value: Lanes, *index: Position) -> None:
        code, reals = self.code, self.code.module.reals
        pitch = self.homes[view.buffer].pitch
        if pitch and not _scattered(view):
            code.do(f"store {reals} {value.real}, ptr {self._address(view, index)}, align 8")
            return
        for lane in range(code.module.lanes if pitch else 1):
            element = code.pure(f"extractelement {reals} {value.real}, i32 {lane}")
            code.do(f"store double {element}, ptr {self._address(view, index, lane)}")

    def integer(self, view: View, *index: Position) -> Index:
        """An element of a constant that holds integers."""
        return Index(self.code, self.code.pure(f"load i64, ptr {self._address(view, index)}"))

    def read(self, view: View, index: Sequence[Position]) -> Lanes:
        if view not in self.held:
            self.held[view] = self.load(view, *index)
        return self.held[view]

    def _address(self, view: View, index: Sequence[Position], lane: int = 0) -> str:
        home = self.homes[view.buffer]
        terms = [*zip(index, view.strides, strict=True)]
        terms += [(self._position(lookup, index, lane), lookup.stride) for lookup in view.lookups]
        pitch = Index(self.code, home.pitch) if isinstance(home.pitch, str) else home.pitch or 1
        fixed = home.start + view.offset + sum(i * step for i, step in terms if isinstance(i, int))
        moving = sum(i * (step * pitch) for i, step in terms if isinstance(i, Index) and step)
        base = self.code.pure(f"getelementptr double, ptr {home.pointer}, i64 {moving}") if moving else home.pointer
        return self.code.pure(f"getelementptr double, ptr {base}, i64 {fixed * pitch + (lane if home.pitch else 0)}")

    def _position(self, lookup: Lookup, index: Sequence[Position], lane: int) -> Index:
        code, positions = self.code, lookup.positions
        if positions.buffer.dtype == torch.int64 and positions.buffer.data is not None:
            return self.integer(positions, *index)
        # A computed position is wrapped as Python's are, then held in range: a NaN must not reach an address.
        value = self.read(positions, index)
        value = (value < 0).where(value + lookup.size, value)
        value = ((value >= 0) & (value < lookup.size)).where(value, 0)
        element = code.pure(f"extractelement {code.module.reals} {value.real}, i32 {lane}")
        return Index(code, code.pure(f"fptosi double {element} to i64"))


def _scattered(view: View) -> bool:
    """Whether each lane has an address of its own."""
    return any(lookup.positions.buffer.varying for lookup in view.lookups)


def emit_loop(memory: Memory, shape: tuple[int, ...], statements: Sequence[Statement]) -> None:
    """One loop nest for all the statements. Reductions along the innermost loop stay in registers."""
    code = memory.code
    with memory.loops(shape[:-1]) as outer:
        totals = {
            each: code.variable(NEUTRAL[each.combine])
            for each in statements
            if shape and each.combine in COMBINE and not each.write.lookups and not each.write.strides[-1]
        }
        with memory.loops(shape[-1:]) as inner:
            for each in statements:
                value = _value(memory, each, outer + inner)
                if each in totals:
                    totals[each].set(COMBINE[each.combine](totals[each].get(), value))
                else:
                    _write(memory, each, value, outer + inner)
        for each, total in totals.items():
            _write(memory, each, total.get(), [*outer, 0])


def emit_unrolled(memory: Memory, shape: tuple[int, ...], statements: Sequence[Statement]) -> None:
    """The same, with every iteration written out."""
    for index in product(*map(range, shape)):
        memory.held = {}
        for each in statements:
            _write(memory, each, _value(memory, each, index), index)


def _value(memory: Memory, statement: Statement, index: Sequence[Position]) -> Lanes:
    return memory.code.lift(statement.fn(*(_operand(memory, read, index) for read in statement.reads)))


def _operand(memory: Memory, read: Any, index: Sequence[Position]) -> Any:
    if isinstance(read, View):
        return memory.read(read, index)
    return memory.code.lift(read) if isinstance(read, int | float) else read


def _write(memory: Memory, statement: Statement, value: Lanes, index: Sequence[Position]) -> None:
    view = statement.write
    if statement.combine in COMBINE:
        value = COMBINE[statement.combine](memory.load(view, *index), value)
    if view.buffer in memory.homes:
        memory.store(view, value, *index)
    if view.buffer.size == view.numel and statement.combine == "set" and not view.lookups:
        memory.held[view] = value
    else:
        memory.held = {held: lanes for held, lanes in memory.held.items() if held.buffer is not view.buffer}
