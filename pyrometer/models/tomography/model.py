"""Each tilt image is the volume's projection, plus Gaussian noise."""

from collections.abc import Callable
from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor

from pyrometer.models.tomography.cosines import to_waves
from pyrometer.models.tomography.projector import centred, project

Energy = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Smooth:
    """A Gaussian field: the volume's cosine waves are independent, with these sds."""

    sd: Tensor

    def __call__(self, volume: Tensor) -> Tensor:
        return (to_waves(volume) / self.sd.to(volume)).square().sum() / 2


@dataclass(frozen=True)
class Edges:
    """Total variation, rounded at 0: a step costs its height in `slope`s, not the square of that.

    Differences leave the volume's level free, so that is held within about `level` of 0.
    """

    slope: float
    level: float

    def __call__(self, volume: Tensor) -> Tensor:
        squares = torch.stack(
            [F.pad(volume.diff(dim=-1 - axis).square(), [0, 0] * axis + [0, 1]) for axis in range(3)]
        ).sum(0)
        return torch.sqrt(squares / self.slope**2 + 0.25).sum() + (volume.mean() / self.level) ** 2 / 2


def tomogram(energy: Energy | None, rays: Tensor, images: Tensor, noise: float) -> None:
    """The prior's density is proportional to exp(-energy(volume))."""
    _, height, width = images.shape
    flat = dist.Normal(images.new_zeros(()), 1.0).expand([rays.shape[1] // width, height, width])
    volume = pyro.sample("volume", flat.to_event(3).mask(False))
    if energy is not None:
        pyro.factor("prior", -energy(volume))
    with pyro.plate("tilts", len(images)):
        pyro.sample("images", dist.Normal(project(rays, volume), noise).to_event(2), obs=centred(images))
