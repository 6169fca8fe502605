"""A fixed run of `Batched` calls, repeated without the Python between them."""

from collections.abc import Callable
from ctypes import c_void_p
from typing import Any

from torch import Tensor

from pyrometer.inference.engine.batched import Taped, taping
from pyrometer.inference.engine.compiler import Compiled
from pyrometer.inference.engine.noise import Supply
from pyrometer.inference.engine.packed import Packed

_LIGHT = 50_000  # operations a chain; beside more, the Python around a call is negligible


class CallTape:
    """`fn`, which takes `Packed`s and only hands them, or their heads, from one `Batched` to the next.

    On a small model a call spends ten times as long in Python as in its machine code. So the first run notes which
    code was called on which memory, and later runs make just those calls, with the same results to the last bit.
    As in a trace, `fn` may not branch on values, and a `Packed` that is no argument must never change.
    """

    def __init__(self, fn: Callable[..., Packed]) -> None:
        self.fn = fn
        self._replay: _Replay | None = None
        self._tried = False

    def __call__(self, *args: Packed) -> Packed:
        if self._replay and [arg.flat.shape for arg in args] == self._replay.shapes:
            return self._replay(args)
        if self._tried:
            return self.fn(*args)
        self._tried = True
        args = tuple(Packed(arg.layout, arg.flat.clone()) for arg in args)  # so that no two share an address
        with taping() as tape:
            result = self.fn(*args)
        if all(map(_is_light, tape)):
            self._replay = _Replay(tape, args, result)
        return result


def _is_light(call: Taped) -> bool:
    program = call.program
    return isinstance(program, Compiled) and program.lanes == call.output.shape[1] and program.work < _LIGHT


class _Replay:
    """The taped calls, with one pointer for each tensor. Those to arguments, noise and the result move each time."""

    def __init__(self, tape: list[Taped], args: tuple[Packed, ...], result: Packed) -> None:
        self.tape, self.result = tape, result  # which keep the memory between the calls alive
        self.shapes = [arg.flat.shape for arg in args]
        pointers: dict[int, c_void_p] = {}

        def pointer(flat: Tensor) -> c_void_p:
            return pointers.setdefault(flat.data_ptr(), c_void_p(flat.data_ptr()))

        self.inputs, self.output = [pointer(arg.flat) for arg in args], pointer(result.flat)
        self.calls: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        self.noises: list[tuple[Supply, tuple[c_void_p, ...]]] = []
        for program, inputs, output, supply in tape:
            assert isinstance(program, Compiled)
            noise = (c_void_p(), c_void_p()) if supply else ()
            if supply:
                self.noises.append((supply, noise))
            given = (*program.first, program.lanes, pointer(output), *map(pointer, inputs), *noise)
            self.calls += [(stage, given) for stage in program.stages]

    def __call__(self, args: tuple[Packed, ...]) -> Packed:
        flat = self.result.flat.new_empty(self.result.flat.shape)
        self.output.value = flat.data_ptr()
        for pointer, arg in zip(self.inputs, args, strict=True):
            pointer.value = arg.flat.data_ptr()
        blocks = []  # a supply may move on to its next block before the last has been read
        for supply, (normal, uniform) in self.noises:
            block, number = supply.next(flat.shape[1], flat.device)
            normal.value, uniform.value = block.addresses(number)
            blocks.append(block)
        for stage, given in self.calls:
            stage(*given)
        return Packed(self.result.layout, flat)
