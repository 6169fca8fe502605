"""The plain tier: the function itself, a chain at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyrometer.errors import InputError
from pyrometer.inference.engine.noise import Noise
from pyrometer.inference.engine.packed import Layout
from pyrometer.inference.engine.probes import of_chain
from pyrometer.inference.engine.seeding import Reseeding


def is_fault(error: Exception) -> bool:
    """Whether it is the kind that torch raises for a tensor's values."""
    others = InputError | NotImplementedError | RecursionError | torch.OutOfMemoryError
    return isinstance(error, IndexError | RuntimeError | ValueError) and not isinstance(error, others)


class Plain:
    """Runs `fn` on inputs of shape (size, chains), or (size,) where shared. Returns (size, chains)."""

    takes: list[Layout]
    gives: Layout

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn, self.has_returned = fn, False
        self.seeded: set[int] = set()  # as `Noise` takes it
        self.reseeding = Reseeding()
        self.ready: dict[int, Tensor] = {}  # results that are already known for the next inputs, by chain

    def __call__(self, inputs: Sequence[Tensor], chains: int, strict: bool) -> Tensor:
        """Idle chains get NaNs for no work. So do those that fault, unless `strict` or `fn` has never returned."""
        live = _live(inputs, chains) or ([] if self.has_returned else list(range(chains)))  # to learn the layout
        if strict:
            results = {chain: self.one(inputs, chain) for chain in live}
        else:
            results = self._results(inputs, live, chains, insist=not self.has_returned)
        blank = inputs[0].new_full((self.gives.size,), torch.nan)
        return torch.stack([results.get(chain, blank) for chain in range(chains)], 1)

    def flat(self, *flats: Tensor) -> Tensor:
        """`fn` on one chain's flat inputs, which end with its noise if it has been given any."""
        args = [layout.unpack(flat) for layout, flat in zip(self.takes, flats, strict=False)]
        if len(flats) > len(args) or self.seeded:
            with Noise(flats[len(args) :], self.seeded):
                result = self.fn(*args)
        else:
            result = self.fn(*args)
        self.gives = Layout.of(result)
        return self.gives.pack(result).detach()

    def one(self, inputs: Sequence[Tensor], chain: int) -> Tensor:
        with self.reseeding.undone():
            result = self.ready.pop(chain) if chain in self.ready else self.flat(*of_chain(inputs, chain))
        self.has_returned = True
        return result

    def first_results(self, inputs: Sequence[Tensor], order: Sequence[int], count: int) -> dict[int, Tensor]:
        """For the first `count` chains in `order` that neither idle nor fault. Raises if they all fault."""
        live = set(_live(inputs, max(order) + 1))
        return self._results(inputs, [chain for chain in order if chain in live] or order, count, insist=True)

    def rescued(self, program: Callable[..., Tensor], inputs: Sequence[Tensor], chains: int, strict: bool) -> Tensor:
        """`program`'s result, but `fn`'s own wherever a chain faulted: its exception, or what its handler gives."""
        flat = program(inputs, chains)
        if not len(flat) or not flat[0].isnan().any():
            return flat
        blank = flat.isnan().all(0).tolist()
        faulted = [chain for chain in _live(inputs, chains) if blank[chain]]
        results = {c: self.one(inputs, c) for c in faulted} if strict else self._results(inputs, faulted, chains, False)
        flat = flat.clone()
        for chain, result in results.items():
            flat[:, chain] = result
        return flat

    def _results(self, inputs: Sequence[Tensor], order: Sequence[int], count: int, insist: bool) -> dict[int, Tensor]:
        results: dict[int, Tensor] = {}
        for chain in order:
            try:
                results[chain] = self.one(inputs, chain)
            except Exception as error:
                if not is_fault(error) or (insist and not results and chain == order[-1]):
                    raise
            if len(results) == count:
                break
        return results


def _live(inputs: Sequence[Tensor], chains: int) -> list[int]:
    """The chains whose first input does not start with NaN."""
    idle = inputs[0][0].isnan().tolist() if inputs[0].ndim == 2 and len(inputs[0]) else [False] * chains
    return [chain for chain in range(chains) if not idle[chain]]
