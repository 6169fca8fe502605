"""A compiled graph, and the calls into it."""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from itertools import groupby
from math import prod
from typing import Any

import torch
from torch import Tensor

from pyrometer.inference.engine.compiler import jit
from pyrometer.inference.engine.compiler.code import Code, Module
from pyrometer.inference.engine.compiler.emit import Home, Memory, emit_loop
from pyrometer.inference.engine.compiler.folding import folded
from pyrometer.inference.engine.compiler.lowering import Kernel, Statement
from pyrometer.inference.engine.compiler.rules import lower
from pyrometer.inference.engine.compiler.schedule import Loop, allocate, fuse
from pyrometer.inference.engine.graph import Buffer, Graph, View
from pyrometer.inference.engine.traced import run_call

_LANES = 8
_WORTH_A_THREAD = 250_000  # operations a chain; waking a thread costs about 50 µs
_LONG_LOOP = 200


class Compiled:
    """Runs a graph on inputs of shape (size, chains), or (size,) where shared. Returns (size, chains).

    Chains run in groups of a vector's width. A heavy graph's groups are shared among torch's number of threads,
    which no chain's result depends on.
    """

    def __init__(self, graph: Graph, chains: int) -> None:
        self.size, self.inputs = graph.output.numel, graph.inputs
        output = View.dense(Buffer(self.size), [self.size])
        loops = fuse(lower(folded(graph), output).steps, output.buffer)
        self.work = sum(_work(step) for loop in loops for step in loop.steps)
        self.lanes = min(_LANES, 1 << (chains - 1).bit_length())
        if self.work >= _WORTH_A_THREAD and chains == _LANES and torch.get_num_threads() > 1:
            self.lanes //= 2
        self.varying = [True, *(buffer.varying for buffer in graph.inputs)]
        self.offsets, arena_size = allocate(loops, {output.buffer})
        self.blank = torch.empty(0, dtype=torch.float64, device="cpu")
        self.arenas = [self.blank.new_empty(arena_size + 1, self.lanes)]  # one for each thread
        self.pool: ThreadPoolExecutor | None = None
        self.constants, homes = _constants(loops)
        homes |= {buffer: Home("%arena", offset, self.lanes) for buffer, offset in self.offsets.items()}
        for number, buffer in enumerate([output.buffer, *graph.inputs]):
            homes[buffer] = Home(f"%io{number}", 0, "%chains" if buffer.varying else 0)
        self.stages = self._stages(loops, homes)
        self.usual, self.first = (self._shapes(self.lanes), (self.arenas[0].data_ptr(), self.constants.data_ptr()))

    def _stages(self, loops: list[Loop], homes: dict[Buffer, Home]) -> list[Callable[..., None]]:
        """Stretches of compiled code, and between them the operations that are left to torch."""
        module = Module(self.lanes)
        pointers = "".join(f", ptr noalias %io{number}" for number in range(len(self.varying)))
        parameters = f"(ptr noalias %arena, ptr noalias %constants, i64 %chains{pointers})"
        stages: list[Any] = []
        for left_to_torch, stretch in groupby(loops, lambda loop: getattr(loop.steps[0], "call", None) is not None):
            if left_to_torch:
                stages += [partial(self._run_in_torch, loop.steps[0]) for loop in stretch]
                continue
            name = f"stage{len(stages)}"
            module.parts[name] = _stage(module, name, parameters, list(stretch), homes)
            stages.append(name)
        self.engine = jit.load(str(module))
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (3 + len(self.varying)))
        return [signature(self.engine.get_function_address(s)) if isinstance(s, str) else s for s in stages]

    def __call__(self, inputs: Sequence[Tensor], chains: int) -> Tensor:
        if chains == self.lanes and [flat.shape for flat in inputs] == self.usual:  # a sampler's inner loop
            output = self.blank.new_empty(self.size, chains)
            for stage in self.stages:
                stage(*self.first, chains, output.data_ptr(), *map(Tensor.data_ptr, inputs))
            return output
        if [flat.shape for flat in inputs] != self._shapes(chains):
            raise ValueError("Compiled code was called with other shapes than it was made for.")
        if chains % self.lanes:
            again = torch.arange(chains + -chains % self.lanes) % chains
            padded = [flat[:, again].contiguous() if flat.ndim == 2 else flat for flat in inputs]
            return self(padded, len(again))[:, :chains].contiguous()
        tensors = (self.blank.new_empty(self.size, chains), *inputs)
        groups = chains // self.lanes
        threads = min(groups, torch.get_num_threads()) if self.work * groups >= 2 * _WORTH_A_THREAD else 1
        self.arenas += [torch.empty_like(self.arenas[0]) for _ in range(threads - len(self.arenas))]
        if threads > 1:
            self.pool = self.pool or ThreadPoolExecutor(torch.get_num_threads() - 1)
        others = [self.pool.submit(self._run, tensors, chains, n, threads) for n in range(1, threads) if self.pool]
        try:
            self._run(tensors, chains, 0, threads)
        finally:
            wait(others)
        for other in others:
            other.result()
        return tensors[0]

    def _shapes(self, chains: int) -> list[tuple[int, ...]]:
        return [(buffer.size, chains) if buffer.varying else (buffer.size,) for buffer in self.inputs]

    def _run(self, tensors: Sequence[Tensor], chains: int, thread: int, threads: int) -> None:
        arena, constants = self.arenas[thread].data_ptr(), self.constants.data_ptr()
        pointers = shifted = [tensor.data_ptr() for tensor in tensors]
        groups = chains // self.lanes
        for group in range(groups * thread // threads, groups * (thread + 1) // threads):
            if group:
                shift = 8 * self.lanes * group
                shifted = [pointer + shift * varies for pointer, varies in zip(pointers, self.varying, strict=True)]
            for stage in self.stages:
                stage(arena, constants, chains, *shifted)

    def _run_in_torch(self, kernel: Any, address: int, *_: int) -> None:
        arena = next(arena for arena in self.arenas if arena.data_ptr() == address)
        held = iter(kernel.reads)

        def in_arena(view: View) -> Tensor:
            return view.of(arena[self.offsets[view.buffer] :].t())

        def value_of(view: View) -> Tensor:
            if view.buffer.data is not None:
                return view.of(view.buffer.data)
            value = in_arena(next(held)) if view.numel else arena.new_empty(self.lanes, *next(held).shape)
            return value if view.buffer.dtype.is_floating_point else value.to(view.buffer.dtype)

        for view, value in zip(kernel.writes, run_call(kernel.call, value_of, double=True), strict=True):
            in_arena(view).copy_(value)


def _work(step: Statement | Kernel) -> int:
    return step.work if isinstance(step, Kernel) else step.write.numel


def _constants(loops: Sequence[Loop]) -> tuple[Tensor, dict[Buffer, Home]]:
    """All constants in one array, integers as their bits, and where each begins."""
    homes: dict[Buffer, Home] = {}
    parts, size = [torch.zeros(1, dtype=torch.float64)], 1
    for view in (view for loop in loops for step in loop.steps for view in step.views()):
        if view.buffer.data is not None and view.buffer not in homes:
            homes[view.buffer] = Home("%constants", size, 0)
            parts.append(view.buffer.data.view(torch.float64))
            size += view.buffer.size
    return torch.cat(parts), homes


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
