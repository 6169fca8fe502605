"""Generators that a function seeds, or brings along, itself."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

_MARK = 0x5DEE_CE66_D1CE_4E5B  # a seed that no model would choose


@contextmanager
def marked() -> Iterator[None]:
    """Inside, `own_state` can tell torch's global generator from any that has been seeded since."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(_MARK)
        yield


def own_state(generator: torch.Generator | None) -> bytes | None:
    """The state from which a draw would be made; None if that is the global stream, as `marked` left it."""
    generator = generator or torch.default_generator
    return None if generator.initial_seed() == _MARK else bytes(generator.get_state().tolist())


def foreign_state() -> object:
    """Changes with each draw from Python's or NumPy's global generator."""
    state = np.random.get_state(legacy=False)["state"]
    return random.getstate(), [np.asarray(part).tobytes() for part in state.values()]


class Reseeding:
    """Keeps a function that calls `torch.manual_seed` from making its caller's draws repeat.

    Such a function gives itself away by leaving the generator in the same state twice.
    """

    def __init__(self) -> None:
        self.last_move: tuple[Tensor, Tensor] | None = None

    @contextmanager
    def undone(self) -> Iterator[None]:
        generator = torch.default_generator
        before = generator.get_state()
        try:
            yield
        finally:
            after = generator.get_state()
            moved = not torch.equal(before, after)
            if self.last_move and torch.equal(after, self.last_move[1]):
                generator.set_state(before if moved else self.last_move[0])
                generator.manual_seed(int(torch.randint(1 << 62, (), device="cpu")))  # past what the function drew
            elif moved:
                self.last_move = before, after
