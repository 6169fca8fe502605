"""A compiled graph, and the calls into it."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import nan
from typing import Any

import torch
from torch import Tensor

from pyrometer.inference.engine.compiler import jit
from pyrometer.inference.engine.compiler.ir_module import WORTH_A_THREAD, IRModule
from pyrometer.inference.engine.traced import EVERY_CHAIN
from pyrometer.threads import share


class Compiled:
    """Runs an IR module on inputs of shape (size, chains), or (size,) where shared. Returns (size, chains).

    Chains run in groups of a vector's width. A heavy graph's groups are shared among torch's number of threads,
    which no chain's result depends on.
    """

    def __init__(self, ir_module: IRModule) -> None:
        self.ir_module, self.size, self.lanes, self.work = ir_module, ir_module.size, ir_module.lanes, ir_module.work
        self.varying = [True, *(varies for _, varies in ir_module.inputs)]
        self.blank = torch.empty(0, dtype=torch.float64, device="cpu")
        self.arenas = [self.blank.new_empty(ir_module.arena_size + 1, self.lanes)]  # one for each thread
        self.faulted: dict[int, set[int]] = defaultdict(set)  # lanes, by their arena's address
        self.engine = jit.load(ir_module.text)
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (3 + len(self.varying)))
        self.stages: list[Callable[..., None]] = [
            signature(self.engine.get_function_address(stage))
            if isinstance(stage, str)
            else partial(_on_arena, stage, self.arenas, self.faulted)
            for stage in ir_module.stages
        ]
        if ir_module.left_to_torch:
            self.stages.append(partial(_blank_faulted, self.faulted, self.size, self.lanes))
        self.usual = self._shapes(self.lanes)
        self.first = (self.arenas[0].data_ptr(), ir_module.constants.data_ptr())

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
        threads = min(groups, torch.get_num_threads()) if self.work * groups >= 2 * WORTH_A_THREAD else 1
        self.arenas += [torch.empty_like(self.arenas[0]) for _ in range(threads - len(self.arenas))]
        share(partial(self._run, tensors, chains), groups, threads)
        return tensors[0]

    @property
    def addresses(self) -> list[int]:
        """Of its stages, for machine code to call. Those left to torch have none."""
        return [self.engine.get_function_address(stage) for stage in self.ir_module.stages if isinstance(stage, str)]

    def _shapes(self, chains: int) -> list[tuple[int, ...]]:
        return [(size, chains) if varies else (size,) for size, varies in self.ir_module.inputs]

    def _run(self, tensors: Sequence[Tensor], chains: int, thread: int, groups: Iterator[int]) -> None:
        arena, constants = self.arenas[thread].data_ptr(), self.ir_module.constants.data_ptr()
        pointers = [tensor.data_ptr() for tensor in tensors]
        for group in groups:
            shift = 8 * self.lanes * group
            shifted = [pointer + shift * varies for pointer, varies in zip(pointers, self.varying, strict=True)]
            for stage in self.stages:
                stage(arena, constants, chains, *shifted)


def _on_arena(stage: Any, arenas: list[Tensor], faulted: dict[int, set[int]], address: int, *_: object) -> None:
    stage(next(arena for arena in arenas if arena.data_ptr() == address), faulted[address])


def _blank_faulted(faulted: dict[int, set[int]], size: int, lanes: int, *given: Any) -> None:
    """The last stage: NaN for all of a lane's output, if torch raised for it."""
    address, _, chains, output = given[:4]
    if failed := faulted.pop(address, None):
        numbers = ctypes.cast(output, ctypes.POINTER(ctypes.c_double))
        for lane in range(lanes) if EVERY_CHAIN in failed else failed:
            for row in range(size):
                numbers[row * chains + lane] = nan
