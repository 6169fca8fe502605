"""LLVM functions written as Python arithmetic on `Lanes` and `Index` values."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, wraps


def bits_of(number: float) -> int:
    return struct.unpack("<q", struct.pack("<d", number))[0]


class Module:
    """The functions of one program, for vectors of `lanes` chains."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.reals, self.integers, self.flags = (f"<{lanes} x {kind}>" for kind in ("double", "i64", "i1"))
        self.parts: dict[str, str] = {}

    def __str__(self) -> str:
        return "\n".join(self.parts.values())


class Code:
    """The body of one function. A pure instruction is emitted once, however often it is asked for."""

    def __init__(self, module: Module, inline: bool) -> None:
        self.module, self.inline = module, inline
        self.head: list[str] = []
        self.lines: list[str] = []
        self.known: dict[str, str] = {}

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def fresh(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        name = self.known.get(instruction)
        if name is None:
            name = self.known[instruction] = self.fresh(instruction)
        return name

    @contextmanager
    def _block(self) -> Iterator[None]:
        """What is computed inside cannot be used after it."""
        count = len(self.known)
        yield
        while len(self.known) > count:
            self.known.popitem()

    def lift(self, value: Number) -> Lanes:
        if isinstance(value, Lanes):
            return value
        return Lanes(self, f"splat (double 0x{bits_of(value) % (1 << 64):016X})", literal=float(value))

    def splat(self, scalar: str) -> Lanes:
        reals, lanes = self.module.reals, self.module.lanes
        first = self.pure(f"insertelement {reals} poison, double {scalar}, i32 0")
        return Lanes(self, self.pure(f"shufflevector {reals} {first}, {reals} poison, <{lanes} x i32> zeroinitializer"))

    def variable(self, initial: Number) -> Variable:
        variable = Variable(self, f"%a{len(self.head)}")
        self.head.append(f"{variable.pointer} = alloca {self.module.reals}")
        variable.set(initial)
        return variable

    def local(self, size: int) -> str:
        """A pointer to room for so many vectors. LLVM keeps them in registers, if every index is fixed."""
        self.head.append(f"%a{len(self.head)} = alloca [{size} x {self.module.reals}]")
        return f"%a{len(self.head) - 1}"

    @contextmanager
    def loop(self, stop: Index | int, start: Index | int = 0) -> Iterator[Index]:
        tag = f"loop{len(self.lines)}"
        self.lines += [f"br label %{tag}.in", f"{tag}.in:", f"br label %{tag}", f"{tag}:"]
        index = self.fresh(f"phi i64 [{start}, %{tag}.in], [%{tag}.next, %{tag}.again]")
        more = self.fresh(f"icmp slt i64 {index}, {stop}")
        self.lines += [f"br i1 {more}, label %{tag}.body, label %{tag}.out", f"{tag}.body:"]
        with self._block():
            yield Index(self, index)
        self.lines += [f"br label %{tag}.again", f"{tag}.again:", f"%{tag}.next = add nsw i64 {index}, 1"]
        self.lines += [f"br label %{tag}", f"{tag}.out:"]

    @contextmanager
    def if_any(self, rare: Lanes) -> Iterator[None]:
        """A branch that all lanes take if one needs it."""
        bits = f"i{self.module.lanes}"
        needed = self.pure(f"icmp ne {bits} {self.pure(f'bitcast {self.module.flags} {rare.flag} to {bits}')}, 0")
        with self._if(needed, ', !prof !{!"branch_weights", i32 1, i32 1000}'):
            yield

    def if_equal(self, index: Index, number: int) -> AbstractContextManager[None]:
        return self._if(self.pure(f"icmp eq i64 {index}, {number}"))

    @contextmanager
    def _if(self, test: str, weights: str = "") -> Iterator[None]:
        tag = f"if{len(self.lines)}"
        self.lines += [f"br i1 {test}, label %{tag}, label %{tag}.out{weights}", f"{tag}:"]
        with self._block():
            yield
        self.lines += [f"br label %{tag}.out", f"{tag}.out:"]

    def amended(self, value: Lanes, rare: Lanes, amend: Callable[[], Lanes]) -> Lanes:
        """`rare.where(amend(), value)`, at no cost unless some lane needs it."""
        result = self.variable(value)
        with self.if_any(rare):
            inline, self.inline = self.inline, False  # what is seldom run is better short
            result.set(rare.where(amend(), value))
            self.inline = inline
        return result.get()

    def define(self, signature: str, result: str = "void") -> str:
        return "\n".join([f"define {signature} nounwind {{", *self.head, *self.lines, f"ret {result}", "}"])


@dataclass(frozen=True)
class Index:
    """An integer known only at run time."""

    code: Code
    name: str

    def __str__(self) -> str:
        return self.name

    def __add__(self, other: Index | int) -> Index:
        return self if other == 0 else Index(self.code, self.code.pure(f"add nsw i64 {self}, {other}"))

    def __mul__(self, other: Index | int) -> Index:
        return self if other == 1 else Index(self.code, self.code.pure(f"mul nsw i64 {self}, {other}"))

    __radd__, __rmul__ = __add__, __mul__


@dataclass(frozen=True)
class Variable:
    """A value that a loop changes. LLVM keeps it in a register."""

    code: Code
    pointer: str

    def get(self) -> Lanes:
        return Lanes(self.code, self.code.fresh(f"load {self.code.module.reals}, ptr {self.pointer}"))

    def set(self, value: Number) -> None:
        self.code.do(f"store {self.code.module.reals} {self.code.lift(value).real}, ptr {self.pointer}")


def _is(value: Lanes, number: float | None) -> bool:
    """By its bits, which tell 0 from -0."""
    return value.literal is not None and number is not None and bits_of(value.literal) == bits_of(number)


def _arithmetic(op: str, neutral: float | None, swap: bool = False) -> Callable[[Lanes, Number], Lanes]:
    def apply(self: Lanes, other: Number) -> Lanes:
        left, right = (self.code.lift(other), self) if swap else (self, self.code.lift(other))
        if _is(right, neutral):
            return left
        if _is(left, neutral) and op in ("fadd", "fmul"):
            return right
        # Each is rounded by itself, as in torch. Fused, x * x - y * y could be negative at x = y.
        return Lanes(self.code, self.code.pure(f"{op} {self.code.module.reals} {left.real}, {right.real}"))

    return apply


def _comparison(test: str) -> Callable[[Lanes, Number], Lanes]:
    def apply(self: Lanes, other: Number) -> Lanes:
        operands = f"{self.code.module.reals} {self.real}, {self.code.lift(other).real}"
        return Lanes(self.code, self.code.pure(f"fcmp {test} {operands}"), is_flag=True)

    return apply


def _logic(op: str) -> Callable[[Lanes, Number], Lanes]:
    def apply(self: Lanes, other: Number) -> Lanes:
        operands = f"{self.code.module.flags} {self.flag}, {self.code.lift(other).flag}"
        return Lanes(self.code, self.code.pure(f"{op} {operands}"), is_flag=True)

    return apply


@dataclass(frozen=True, eq=False)
class Lanes:
    """One number for each chain. Integers and booleans are numbers too: 1 is true, and 0 false."""

    code: Code
    name: str
    is_flag: bool = False
    literal: float | None = None

    @property
    def real(self) -> str:
        return self.where(1, 0).name if self.is_flag else self.name

    @property
    def flag(self) -> str:
        return self.name if self.is_flag else self.differs(0).name

    __add__, __radd__ = _arithmetic("fadd", -0.0), _arithmetic("fadd", -0.0, swap=True)
    __sub__, __rsub__ = _arithmetic("fsub", 0), _arithmetic("fsub", 0, swap=True)
    __mul__, __rmul__ = _arithmetic("fmul", 1), _arithmetic("fmul", 1, swap=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", 1), _arithmetic("fdiv", 1, swap=True)
    fmod = _arithmetic("frem", None)
    __lt__, __le__, __gt__, __ge__ = (_comparison(test) for test in ("olt", "ole", "ogt", "oge"))
    equals, differs = _comparison("oeq"), _comparison("une")
    __and__, __or__, __xor__ = _logic("and"), _logic("or"), _logic("xor")

    def __neg__(self) -> Lanes:
        return Lanes(self.code, self.code.pure(f"fneg {self.code.module.reals} {self.real}"))

    def __invert__(self) -> Lanes:
        return self ^ 1

    def __abs__(self) -> Lanes:
        return self.intrinsic("fabs")

    def where(self, yes: Number, no: Number) -> Lanes:
        code, module = self.code, self.code.module
        choices = f"{module.reals} {code.lift(yes).real}, {module.reals} {code.lift(no).real}"
        return Lanes(code, code.pure(f"select {module.flags} {self.flag}, {choices}"))

    def intrinsic(self, name: str, *others: Number) -> Lanes:
        module = self.code.module
        function = f"{module.reals} @llvm.{name}.v{module.lanes}f64"
        operands = [f"{module.reals} {self.code.lift(each).real}" for each in (self, *others)]
        module.parts[function] = f"declare {function}({', '.join([module.reals] * len(operands))})"
        return Lanes(self.code, self.code.pure(f"call {function}({', '.join(operands)})"))

    def fma(self, factor: Number, term: Number) -> Lanes:
        """`self * factor + term`, rounded once where the CPU can."""
        return self.intrinsic("fmuladd", factor, term)

    def on_bits(self, *steps: tuple[str, int | Lanes]) -> Lanes:
        """The number whose bits are this one's after some integer operations, such as `("shl", 52)`."""
        code, module = self.code, self.code.module
        bits = code.pure(f"bitcast {module.reals} {self.real} to {module.integers}")
        for op, operand in steps:
            other = f"splat (i64 {operand})"
            if isinstance(operand, Lanes):
                other = code.pure(f"bitcast {module.reals} {operand.real} to {module.integers}")
            bits = code.pure(f"{op} {module.integers} {bits}, {other}")
        return Lanes(code, code.pure(f"bitcast {module.integers} {bits} to {module.reals}"))


Number = Lanes | float


def subroutine(body: Callable[[Lanes], Lanes]) -> Callable[[Lanes], Lanes]:
    """Written out in long loops, where a call would slow them, and called elsewhere, to compile sooner."""

    @cache
    def defined(lanes: int) -> dict[str, str]:
        """Its text, and that of all that it calls."""
        module = Module(lanes)
        code, function = Code(module, inline=False), f"fastcc {module.reals} @pyrometer.{body.__name__}"
        result = f"{module.reals} {body(Lanes(code, '%x')).real}"
        return module.parts | {function: code.define(f"internal {function}({module.reals} %x)", result)}

    @wraps(body)
    def apply(x: Lanes) -> Lanes:
        if x.code.inline:
            return body(x)
        module = x.code.module
        function = f"fastcc {module.reals} @pyrometer.{body.__name__}"
        if function not in module.parts:
            module.parts |= defined(module.lanes)
        return Lanes(x.code, x.code.pure(f"call {function}({module.reals} {x.real})"))

    return apply
