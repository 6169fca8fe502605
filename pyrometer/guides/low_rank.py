"""A Gaussian with a few directions of correlation."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyrometer.guides.normal import Normal
from pyrometer.guides.whitening import Mode


class LowRank(Normal):
    """q(x) = N(x | m, D² + W Wᵀ), where W has `rank` columns (Ong, Nott and Smith 2018).

    It finds the widest directions at a cost linear in the number of latents, and is too narrow in those that are
    left. The rank defaults to the square root of that number, and at most 20.
    """

    def __init__(self, model: Callable[..., Any], rank: int | None = None) -> None:
        super().__init__(model)
        self.rank = rank

    def build(self, modes: Sequence[Mode]) -> None:
        super().build(modes)
        size, factor = self.space.size, self.mode.factor
        rank = min(size, self.rank or min(20, max(2, round(size**0.5))))
        directions = 0.1 * self.mode.shrink * torch.randn(rank, size, dtype=torch.float64) / size**0.5
        if self.mode.whitening.dense:
            _, widths, axes = torch.linalg.svd(factor / self.unit[:, None])
            directions += axes[:rank] * (1 - widths[:rank, None] ** -2).clamp(min=0).sqrt()
        self.directions = nn.Parameter(directions * size**0.5)

    def draw(self) -> tuple[Tensor, Tensor]:
        columns = self.mode.whitening.forward(self.directions).T / self.space.size**0.5
        zero = torch.zeros_like(self.shift)
        family = torch.distributions.LowRankMultivariateNormal(zero, columns, self.scale**2, validate_args=False)
        deviation = family.rsample()
        return self.loc + deviation, family.log_prob(deviation)
