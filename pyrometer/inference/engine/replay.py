"""A traced graph on a GPU, replayed as one CUDA graph in place of a kernel launch for each operation.

A trace draws no random numbers, which are among its inputs, so a replay needs no generator.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from pyrometer.collector import uncollected
from pyrometer.inference.engine.graph import Call
from pyrometer.inference.engine.traced import Traced

_SOLVERS = ("linalg", "cholesky", "lu_", "triangular_solve", "geqrf", "ormqr")
_CAPTURABLE = ("linalg_cholesky_ex", "linalg_solve_triangular", "linalg_vector_norm", "linalg_cross")


class Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    slots: list[Tensor]
    output: Tensor


class Replayed:
    """Captures `traced` for each number of chains that comes twice. A graph that cannot be captured runs as it is."""

    def __init__(self, traced: Traced) -> None:
        self.traced = traced
        self.met: set[int] = set()
        self.captures: dict[int, Capture | None] = {}
        self.capturable = bool(traced.graph.calls) and not any(map(_may_wait_unseen, traced.graph.calls))

    def __call__(self, inputs: Sequence[Tensor], chains: int) -> Tensor:
        if chains not in self.captures:
            if self.capturable and chains in self.met:
                self.captures[chains] = self._capture(inputs, chains)
            self.met.add(chains)
        capture = self.captures.get(chains)
        if capture is None:
            return self.traced(inputs, chains)
        torch._foreach_copy_(capture.slots, list(inputs))  # one launch for them all
        capture.graph.replay()
        return capture.output.clone()

    def _capture(self, inputs: Sequence[Tensor], chains: int) -> Capture | None:
        slots = [value.clone(memory_format=torch.contiguous_format) for value in inputs]
        main, side = torch.cuda.current_stream(slots[0].device), _side_stream(slots[0].device)
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                _rehearse(lambda: self.traced(slots, chains))
                try:
                    graph, output = _captured(lambda: self.traced(slots, chains))
                except RuntimeError:
                    _captured(slots[0].new_ones(1).clone)  # torch's generator refuses to draw until a capture ends well
                    raise
            return Capture(graph, slots, output)
        except RuntimeError:
            self.capturable = False
            return None
        finally:
            main.wait_stream(side)


def _may_wait_unseen(call: Call) -> bool:
    """Factorisations and sparse products may wait on the host inside other libraries, where a rehearsal is blind."""
    sparse = any(isinstance(arg, Tensor) for arg in call.args)  # dense ones are views
    return sparse or (call.name not in _CAPTURABLE and any(solver in call.name for solver in _SOLVERS))


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


def _rehearse(run: Callable[[], Tensor]) -> None:
    """Let libraries set themselves up, which a capture forbids, and raise if `run` waits on the host.

    Found here, a wait does no harm. Inside a capture it leaves torch's allocator and generator in disorder.
    """
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode(before)


def _captured(run: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """`torch.cuda.graph` would empty the allocator's cache each time, and keep its stream current after a failure."""
    graph = torch.cuda.CUDAGraph()
    with uncollected():  # freeing an earlier fit's graphs would break the capture
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            return graph, run()
        finally:
            graph.capture_end()
