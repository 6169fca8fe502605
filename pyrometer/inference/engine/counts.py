"""Poisson and binomial draws as pure operations: torch's own samplers, seeded by one uniform number."""

import torch
from torch import Tensor

_library = torch.library.Library("pyrometer", "DEF")
_library.define("count(Tensor seed, Tensor size, Tensor? chance) -> Tensor")


def _count(seed: Tensor, size: Tensor, chance: Tensor | None) -> Tensor:
    generator = torch.Generator(size.device).manual_seed(int(seed.nan_to_num(0).item() * 2**53))
    return torch.poisson(size, generator) if chance is None else torch.binomial(size, chance, generator)


_library.impl("count", _count, "CompositeExplicitAutograd")


def count(seed: Tensor, size: Tensor, chance: Tensor | None = None) -> Tensor:
    """Poisson with the mean `size`; or, given a `chance`, binomial with that many trials."""
    return torch.ops.pyrometer.count(seed, size, chance)
