"""`Batched` calls and the control flow between them, written down as LLVM text for one group of chains.

The text holds no address and no size. It reads them from a table, so one compiled script serves every model.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from pyrometer.inference.engine.compiler import Compiled, random
from pyrometer.inference.engine.compiler.code import Code, Lanes, Module
from pyrometer.inference.engine.control import State
from pyrometer.inference.engine.packed import Layout, Packed, Staged

LINE = 8  # numbers in a cache line, on which every buffer begins
_COPY = "void @llvm.memcpy.p0.p0.i64(ptr {}, ptr {}, i64 {}, i1 {})"


class NotNative(Exception):
    """A call needs Python."""


class _Function(Code):
    """One function's text, in which a buffer can still be put in another's place."""

    def __init__(self, module: Module) -> None:
        super().__init__(module, inline=False)
        self.movable: dict[str, tuple[int, int]] = {}  # the line that places each buffer, and its size


class Script:
    """`table` is the numbers that the text reads. A thread needs a frame of `size` float64s, led by a seed a lane."""

    def __init__(self, lanes: int) -> None:
        self.module, self.lanes = Module(lanes), lanes
        self.module.parts |= random.generator(lanes) | {_COPY: f"declare {_COPY.format(*[''] * 4)}"}
        self.code = _Function(self.module)
        self.table: list[int] = []
        self.size, self.work = LINE, 0
        self.arenas: dict[Compiled, int] = {}  # which also keeps their code alive
        self._subroutines: dict[Hashable, tuple[int, Layout]] = {}

    def number(self, value: int) -> str:
        self.table.append(value)
        address = self.code.fresh(f"getelementptr i64, ptr %table, i64 {len(self.table) - 1}")
        return self.code.fresh(f"load i64, ptr {address}")

    def reserve(self, numbers: int) -> int:
        offset, self.size = self.size, self.size + numbers + -numbers % LINE
        return offset

    def at(self, offset: int) -> str:
        """A pointer into the frame."""
        return self.code.fresh(f"getelementptr double, ptr %frame, i64 {self.number(offset)}")

    def fresh(self, layout: Layout) -> Staged:
        pointer = self.at(self.reserve(layout.size * self.lanes))
        self.code.movable[pointer] = (len(self.code.lines) - 1, layout.size)
        return Staged(layout, self, pointer, varying=True)

    def copy(self, target: str, source: Any) -> None:
        size = self.number(8 * source.layout.size * self.lanes)
        self.code.do(f"call {_COPY.format(target, source.pointer, size, 'false')}")

    def call(self, batched: Any, args: Sequence[Staged]) -> Staged:
        program, gives, counts = batched.native(args, self.lanes)
        if not isinstance(program, Compiled) or program.ir_module.left_to_torch or self.lanes % program.lanes:
            raise NotNative
        if program not in self.arenas:
            self.arenas[program] = self.reserve((program.ir_module.arena_size + 1) * program.lanes)
            self.work += program.work
        out, code = self.fresh(gives), self.code
        pointers = [(each.pointer, each.varying) for each in (out, *args)]
        pointers += [(stream, True) for stream in self._noise(*counts)] if counts else []
        constants, stage = (
            code.fresh(f"inttoptr i64 {self.number(address)} to ptr")
            for address in (program.ir_module.constants.data_ptr(), *program.addresses)
        )
        for lane in range(0, self.lanes, program.lanes):
            shifted = [code.fresh(f"getelementptr double, ptr {at}, i64 {lane * varies}") for at, varies in pointers]
            first = f"ptr {self.at(self.arenas[program])}, ptr {constants}, i64 {self.lanes}"
            code.do(f"call void {stage}({first}, {', '.join(f'ptr {each}' for each in shifted)})")
        return out

    def _noise(self, normals: int, uniforms: int) -> tuple[str, str]:
        pairs = (normals + 1) // 2
        offset = self.reserve((2 * pairs + uniforms) * self.lanes)
        normal, counts = self.at(offset), {"pairs": self.number(pairs), "uniforms": self.number(uniforms)}
        self.code.do(f"call {random.DRAW.format(state='%frame', out=normal, **counts)}")
        return normal, self.at(offset + 2 * pairs * self.lanes)

    def _move(self, target: str, made: Any, since: int) -> None:
        """Have `made` end up at `target`. If it was made after line `since`, it is written there in the first place."""
        line, size = self.code.movable.pop(made.pointer, (-1, 0))
        if line >= since and size == made.layout.size:
            self.code.lines[line] = f"{made.pointer} = getelementptr double, ptr {target}, i64 0"
        else:
            self.copy(target, made)

    def _any_without(self, tested: Staged, flag: str) -> str:
        code, module = self.code, self.module
        row = self.number(tested.layout.fields[flag][0].start)
        address = code.fresh(f"getelementptr {module.reals}, ptr {tested.pointer}, i64 {row}")
        unset = ~Lanes(code, code.fresh(f"load {module.reals}, ptr {address}, align 8"))
        bits = code.fresh(f"bitcast {module.flags} {unset.flag} to i{self.lanes}")
        return code.fresh(f"icmp ne i{self.lanes} {bits}, 0")

    def unless(self, tested: Staged, flag: str, done: Staged, otherwise: Callable[[], Packed]) -> Staged:
        code, result, tag = self.code, self.fresh(done.layout), f"unless{len(self.code.lines)}"
        code.do(f"br i1 {self._any_without(tested, flag)}, label %{tag}, label %{tag}.done")
        code.do(f"{tag}:")
        since = len(code.lines)
        self._move(result.pointer, otherwise(), since)
        code.lines += [f"br label %{tag}.out", f"{tag}.done:"]
        self.copy(result.pointer, done)
        code.lines += [f"br label %{tag}.out", f"{tag}.out:"]
        return result

    def until(self, flag: str, step: Callable[..., State], state: Sequence[Any]) -> State:
        return self._loop(lambda _, first: self._any_without(first, flag), step, state)

    def repeated(self, count: Staged, step: Callable[..., State], state: Sequence[Any], history: str = "") -> State:
        """`history` gets a copy of each pass's first result."""
        code = self.code
        stop = code.fresh(f"fptosi double {code.fresh(f'load double, ptr {count.pointer}')} to i64")
        return self._loop(lambda index, _: code.fresh(f"icmp slt i64 {index}, {stop}"), step, state, history)

    def _loop(
        self, goes_on: Callable[[str, Staged], str], step: Callable[..., State], state: Sequence[Any], history: str = ""
    ) -> State:
        """Each pass writes to one of two buffers, and the next reads it."""
        code, tag = self.code, f"pass{len(self.code.lines)}"
        code.lines += [f"br label %{tag}.in", f"{tag}.in:", f"br label %{tag}", f"{tag}:"]
        index = code.fresh(f"phi i64 [0, %{tag}.in], [%{tag}.next, %{tag}.again]")
        spares = [f"%{tag}.spare{number}" for number in range(len(state))]
        now = [
            Staged(old.layout, self, code.fresh(f"phi ptr [{old.pointer}, %{tag}.in], [{spare}, %{tag}.again]"), True)
            for old, spare in zip(state, spares, strict=True)
        ]
        code.do(f"br i1 {goes_on(index, now[0])}, label %{tag}.body, label %{tag}.out")
        code.do(f"{tag}.body:")
        odd = code.fresh(f"trunc i64 {index} to i1")
        for old, spare in zip(state, spares, strict=True):
            first, second = (self.fresh(old.layout).pointer for _ in range(2))
            code.do(f"{spare} = select i1 {odd}, ptr {first}, ptr {second}")
        since = len(code.lines)
        for new, spare in zip(step(*now), spares, strict=True):
            self._move(spare, new, since)
        if history:
            row = code.fresh(f"mul i64 {index}, {self.number(now[0].layout.size * self.lanes)}")
            target = code.fresh(f"getelementptr double, ptr {history}, i64 {row}")
            self.copy(target, Staged(now[0].layout, self, spares[0], True))
        code.lines += [f"br label %{tag}.again", f"{tag}.again:", f"%{tag}.next = add i64 {index}, 1"]
        code.lines += [f"br label %{tag}", f"{tag}.out:"]
        return tuple(now)

    def subroutine(self, name: Hashable, fn: Callable[..., Packed], args: Sequence[Any]) -> Staged:
        if name not in self._subroutines:
            caller, self.code = self.code, _Function(self.module)
            own = [Staged(arg.layout, self, f"%in{number}", arg.varying) for number, arg in enumerate(args)]
            made = fn(*own)
            self._move("%out", made, 0)
            self._subroutines[name] = (len(self._subroutines), made.layout)
            signature = self._signature(name, "%out", own)
            self.module.parts[signature], self.code = self.code.define(f"internal {signature} noinline"), caller
        result = self.fresh(self._subroutines[name][1])
        self.code.do(f"call {self._signature(name, result.pointer, args)}")
        return result

    def _signature(self, name: Hashable, out: str, args: Sequence[Staged]) -> str:
        pointers = ["%frame", "%table", out, *(arg.pointer for arg in args)]
        return f"void @subroutine{self._subroutines[name][0]}({', '.join(f'ptr {each}' for each in pointers)})"

    def finished(self, parameters: Sequence[str]) -> tuple[str, np.ndarray]:
        """The text, whose function `main` takes the frame, the table and these pointers; and the table."""
        pointers = ", ".join(f"ptr {each}" for each in ("%frame", "%table", *parameters))
        return f"{self.module}\n{self.code.define(f'void @main({pointers})')}", np.array(self.table, np.int64)
