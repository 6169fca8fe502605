"""A traced graph on a GPU, replayed as one CUDA graph in place of a kernel launch for each operation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyrometer.inference.engine.traced import Traced

Capture = tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]


class Replayed:
    """Captures `traced` once for each number of chains. A graph that cannot be captured runs as it is."""

    def __init__(self, traced: Traced) -> None:
        self.traced = traced
        self.captures: dict[int, Capture | None] = {}

    def __call__(self, inputs: Sequence[Tensor], chains: int) -> Tensor:
        if chains not in self.captures:
            self.captures[chains] = self._capture(inputs, chains)
        capture = self.captures[chains]
        if capture is None:
            return self.traced(inputs, chains)
        graph, slots, output = capture
        for slot, value in zip(slots, inputs, strict=True):
            slot.copy_(value)
        graph.replay()
        return output.clone()

    def _capture(self, inputs: Sequence[Tensor], chains: int) -> Capture | None:
        slots, graph, side = [value.clone() for value in inputs], torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # libraries set themselves up on first use, which a capture forbids
            self.traced(slots, chains)
        torch.cuda.current_stream().wait_stream(side)
        try:
            with torch.cuda.graph(graph):
                output = self.traced(slots, chains)
        except RuntimeError:  # one of its operations waits on the host
            return None
        return graph, slots, output
