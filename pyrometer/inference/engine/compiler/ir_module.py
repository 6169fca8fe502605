"""A graph as LLVM text, with all else that running it takes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import groupby
from math import inf, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrometer.inference.engine.compiler import jit
from pyrometer.inference.engine.compiler.code import Code, Module
from pyrometer.inference.engine.compiler.emit import Home, Memory, emit_loop
from pyrometer.inference.engine.compiler.folding import folded
from pyrometer.inference.engine.compiler.loops.repeat import Unrollable
from pyrometer.inference.engine.compiler.loops.rolling import rolled
from pyrometer.inference.engine.compiler.lowering import Kernel, Statement
from pyrometer.inference.engine.compiler.rules import lower
from pyrometer.inference.engine.compiler.schedule import Loop, allocate, fuse, uniform
from pyrometer.inference.engine.graph import Buffer, Graph, View
from pyrometer.inference.engine.traced import run_call

WORTH_A_THREAD = 250_000  # operations a chain; waking a thread costs 50 µs, or 300 on some virtual machines
_LANES = 8
_BEYOND_CACHE = 500_000  # vectors, which at eight lanes take 32 MB
_LONG_LOOP = 200


class IRModule(NamedTuple):
    """Its stages run in order. Each is the name of a function in `text`, or torch's work on the arena, which
    adds to a set the lanes for which it raised.

    A function takes the arena, the constants, the number of chains, the output and then each input.
    """

    text: str
    stages: list[str | Callable[[Tensor, set[int]], None]]
    constants: Tensor
    inputs: list[tuple[int, bool]]  # each one's size, and whether it varies by chain
    size: int  # of the output
    arena_size: int
    lanes: int
    work: int

    @property
    def left_to_torch(self) -> list[str]:
        """The names of the operations that were not compiled."""
        return [stage.args[0].call.name for stage in self.stages if isinstance(stage, partial)]

    def as_json(self) -> dict[str, Any]:
        """For an IR module that leaves nothing to torch."""
        return self._asdict() | {"constants": self.constants.view(torch.int64).tolist()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "IRModule":
        return cls(**fields)._replace(constants=torch.tensor(fields["constants"], device="cpu").view(torch.float64))


def listed(graph: Graph, chains: int, few: bool = False, keep: Callable[[Graph], None] | None = None) -> IRModule:
    """`keep` is given the graph with its loops rolled, from which the same module can be made again."""
    output = View.dense(Buffer(graph.output.numel), [graph.output.numel])
    graph, steps = _lowered(graph, output)
    if keep:
        keep(graph)
    loops = fuse(steps, {output.buffer})
    work = sum(step.work for loop in loops for step in loop.steps)
    lanes = min(_LANES, 1 << (chains - 1).bit_length())
    # Where a register holds all eight chains, four take 0.8 of their time, which does not pay for a second thread;
    # unless the time goes to memory.
    offsets, arena_size = allocate(loops, {output.buffer})
    halved = arena_size > _BEYOND_CACHE or work >= WORTH_A_THREAD * (1 if not jit.holds_eight() else 4 if few else inf)
    if halved and chains == _LANES and torch.get_num_threads() > 1:
        lanes //= 2
    homes = _constants(loops)
    alike = uniform(loops, graph.inputs)
    for buffer, offset in offsets.items():
        homes[buffer] = Home("%arena", offset * lanes, 0) if buffer in alike else Home("%arena", offset, lanes)
    for number, buffer in enumerate([output.buffer, *graph.inputs]):
        homes[buffer] = Home(f"%io{number}", 0, "%chains" if buffer.varying else 0)
    module = Module(lanes)
    pointers = "".join(f", ptr noalias %io{number}" for number in range(1 + len(graph.inputs)))
    parameters = f"(ptr noalias %arena, ptr noalias %constants, i64 %chains{pointers})"
    stages: list[str | Callable[[Tensor, set[int]], None]] = []
    for left_to_torch, stretch in groupby(loops, lambda loop: getattr(loop.steps[0], "call", None) is not None):
        if left_to_torch:
            stages += [partial(_run_in_torch, loop.steps[0], offsets) for loop in stretch]
            continue
        name = f"stage{len(stages)}"
        module.parts[name] = _stage(module, name, parameters, list(stretch), homes)
        stages.append(name)
    inputs = [(buffer.size, buffer.varying) for buffer in graph.inputs]
    parts = [buffer.data.view(torch.float64) for buffer in homes if buffer.data is not None]
    constants = torch.cat([torch.zeros(1, dtype=torch.float64), *parts])  # only now, as a loop's table holds addresses
    return IRModule(str(module), stages, constants, inputs, output.numel, arena_size, lanes, work)


def _lowered(graph: Graph, output: View) -> tuple[Graph, list[Statement | Kernel]]:
    barred: set[Hashable] = set()
    while True:
        try:
            compact = rolled(graph, barred)
            return compact, lower(folded(compact), output).steps
        except Unrollable as unfit:
            if unfit.operations <= barred:
                raise RuntimeError("one of its loops cannot be compiled") from None
            barred |= unfit.operations


def _run_in_torch(kernel: Any, offsets: Mapping[Buffer, int], arena: Tensor, faulted: set[int]) -> None:
    held = iter(kernel.reads)

    def in_arena(view: View) -> Tensor:
        return view.of(arena[offsets[view.buffer] :].t())

    def value_of(view: View) -> Tensor:
        if view.buffer.data is not None:
            return view.of(view.buffer.data)
        value = in_arena(next(held)) if view.numel else arena.new_empty(arena.shape[1], *next(held).shape)
        return value if view.buffer.dtype.is_floating_point else value.to(view.buffer.dtype)

    for view, value in zip(kernel.writes, run_call(kernel.call, value_of, True, faulted), strict=True):
        in_arena(view).copy_(value)


def _constants(loops: Sequence[Loop]) -> dict[Buffer, Home]:
    """Where each constant begins in one array of them all, which holds integers as their bits."""
    homes: dict[Buffer, Home] = {}
    size = 1
    for view in (view for loop in loops for step in loop.steps for view in step.views()):
        if view.buffer.data is not None and view.buffer not in homes:
            homes[view.buffer] = Home("%constants", size, 0)
            size += view.buffer.size
    return homes


def _stage(module: Module, name: str, parameters: str, loops: list[Loop], homes: dict[Buffer, Home]) -> str:
    """The function that runs `loops`. They are spread over several others, to keep each short."""
    stage, part = Code(module, inline=False), Code(module, inline=False)
    for number, loop in enumerate(loops, 1):
        memory, first = Memory(part, homes), loop.steps[0]
        if isinstance(first, Kernel) and first.emit:
            first.emit(memory, *first.writes, *first.reads)
        elif loop.shape is not None:
            part.inline = prod(loop.shape) >= _LONG_LOOP
            emit_loop(memory, loop.shape, [step for step in loop.steps if isinstance(step, Statement)])
        if len(part.lines) > 400 or number == len(loops):
            function = f"void @{name}.{number}{parameters}"
            module.parts[function] = part.define(f"internal {function} noinline")
            stage.do(f"call {function}")
            part = Code(module, inline=False)
    return stage.define(f"void @{name}{parameters}")
