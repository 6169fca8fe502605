"""Comparing a tier with the function itself, on a few chains."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from pyrometer.inference.engine.packed import Layout

TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-7}


def of_chain(flats: Sequence[Tensor], chain: int) -> list[Tensor]:
    return [flat[:, chain].contiguous() if flat.ndim == 2 else flat for flat in flats]


@dataclass(frozen=True)
class Probes:
    """Inputs for some chains, and the function's results there. Only finite results are held against a tier."""

    inputs: list[Tensor]
    wanted: Tensor
    layout: Layout
    dtype: torch.dtype  # the least precise that the function computes in
    catches: bool  # whether the function may go on where its trace faults

    def run(self, program: Callable[[Sequence[Tensor], int], Tensor]) -> Tensor:
        return program(self.inputs, self.wanted.shape[1])

    def compared(self, got: Tensor) -> Tensor:
        """Which elements of `got` say something about the tier."""
        if self._are_finite and not self.catches:
            return torch.ones_like(got, dtype=torch.bool)
        faulted = got.isnan().all(0) & (self.wanted.isnan().any(0) | self.catches)
        return self.wanted.isfinite() & ~faulted

    def roughly(self, got: Tensor) -> bool:
        """Whether each element is close, relative to the largest in its field. Cancellation cannot upset this."""
        return self._within(got, TOLERANCE[self.dtype] * (1 + self._largest))

    def but_for_cancellation(self, got: Tensor, program: Callable[[Sequence[Tensor], int], Tensor]) -> bool:
        """`roughly`, allowing for how much `program`'s own results vary over the inputs' last few digits."""
        moved = [replace(self, inputs=[each * (1 + 3e-14 * times) for each in self.inputs]) for times in range(1, 4)]
        noise = torch.stack([(each.run(program) - self.wanted).abs() for each in moved]).nan_to_num(0, 0).amax(0)
        return self._within(got, TOLERANCE[self.dtype] * (1 + self._largest) + 30 * noise)

    def to_rounding(self, got: Tensor) -> bool:
        """Whether no gap is much more than the rounding of its field's largest element."""
        return self._within(got, 20 * torch.finfo(self.dtype).eps * self._largest)

    def closely(self, got: Tensor) -> bool:
        """Whether each element is close, relative to its own size. A small one cannot hide behind a large one."""
        own = self._sizes.amax(1, keepdim=True)
        return self._within(got, TOLERANCE[self.dtype] * own + 2 * torch.finfo(self.dtype).eps * self._largest)

    def _within(self, got: Tensor, allowed: Tensor) -> bool:
        return bool((((got - self.wanted).abs() <= allowed) | ~self.compared(got)).all())

    @cached_property
    def _are_finite(self) -> bool:
        return bool(self.wanted.isfinite().all())

    @cached_property
    def _sizes(self) -> Tensor:
        return self.wanted.abs().nan_to_num(0, 0)

    @cached_property
    def _largest(self) -> Tensor:
        sizes = self._sizes.clone()
        for span, _, _ in self.layout.fields.values():
            if span.stop > span.start:
                sizes[span] = sizes[span].amax(0)
        return sizes
