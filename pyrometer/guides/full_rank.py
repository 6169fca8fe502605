"""One Gaussian with any covariance."""

from collections.abc import Sequence
from math import log

import torch
from torch import Tensor, nn

from pyrometer.guides.base import Guide, parameter, standard_log_density
from pyrometer.guides.whitening import Mode


class Gaussian(nn.Module):
    """x = mode(shift + L ε), with L lower triangular, or diagonal if not `correlated`."""

    def __init__(self, mode: Mode, correlated: bool = True) -> None:
        super().__init__()
        size = len(mode.loc)
        self.mode, self.mode_log_det = mode, mode.log_det()
        self.shift, self.log_stretch = parameter(size), parameter(size, fill=log(mode.shrink))
        self.shear = parameter(size, size) if correlated else None

    def unit_lower(self) -> Tensor:
        assert self.shear is not None
        size = len(self.shear)
        # Divided, so that one step of each of a row's entries moves it as far as one step of its scale.
        return self.shear.tril(-1) * size**-0.5 + torch.eye(size, dtype=torch.float64, device=self.shear.device)

    def whitened(self, noise: Tensor) -> Tensor:
        return self.shift + self.log_stretch.exp() * (noise if self.shear is None else self.unit_lower() @ noise)

    def log_density(self, whitened: Tensor) -> Tensor:
        """Its gradient reaches the parameters only through `whitened`, and so has no noise at an exact fit."""
        log_stretch = self.log_stretch.detach()
        noise = (whitened - self.shift.detach()) / log_stretch.exp()
        if self.shear is not None:
            lower = self.shear.detach() * len(noise) ** -0.5  # the solve reads only what is below the diagonal
            noise = torch.linalg.solve_triangular(lower, noise[:, None], upper=False, unitriangular=True)[:, 0]
        return standard_log_density(noise) - log_stretch.sum() - self.mode_log_det


class FullRank(Guide):
    """q(x) = N(x | m, L Lᵀ): exact for a Gaussian posterior, at a cost that grows with the square of its size.

    It is full-rank ADVI (Kucukelbir et al. 2017), and breaks on skew, funnels and separate modes.
    """

    largest = 2000

    def build(self, modes: Sequence[Mode]) -> None:
        self.gaussian = Gaussian(modes[0])

    def draw(self) -> tuple[Tensor, Tensor]:
        whitened = self.gaussian.whitened(torch.randn_like(self.gaussian.shift))
        return self.gaussian.mode(whitened), self.gaussian.log_density(whitened)
