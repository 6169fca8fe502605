"""Independent Gaussians."""

from collections.abc import Sequence
from math import log

import torch
from torch import Tensor

from pyrometer.guides.base import Guide, parameter, standard_log_density
from pyrometer.guides.whitening import Mode


class Normal(Guide):
    """q(x) = Π N(xᵢ | mᵢ, sᵢ²): the family of Pyro's `AutoNormal` (Kucukelbir et al. 2017).

    It gets the means of a Gaussian posterior right, but each sᵢ is the sd with all other latents held fixed, so
    where latents are correlated it is too narrow. The mean moves in the start's whitened coordinates, so that
    correlation does not slow it.
    """

    def build(self, modes: Sequence[Mode]) -> None:
        self.mode, self.unit = modes[0], modes[0].conditional_sd()
        self.shift = parameter(self.space.size)
        self.log_stretch = parameter(self.space.size, fill=log(self.mode.shrink))

    @property
    def loc(self) -> Tensor:
        return self.mode(self.shift)

    @property
    def scale(self) -> Tensor:
        return self.unit * self.log_stretch.exp()

    def draw(self) -> tuple[Tensor, Tensor]:
        scale = self.scale
        deviation = scale * torch.randn_like(scale)
        # With the density's own parameters detached, the scales' gradient has no noise at an exact fit (Roeder,
        # Wu and Duvenaud 2017). The mean is left out of that: on correlated posteriors it would add noise.
        fixed = scale.detach()
        return self.loc + deviation, standard_log_density(deviation / fixed) - fixed.log().sum()
