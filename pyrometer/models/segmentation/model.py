"""Each pixel is foreground with a probability that a small U-Net reads from the image."""

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from pyro import poutine
from torch import Tensor, nn

from pyrometer.models.networks import bayesian, mini_batch

PRIOR_SD = 0.3
PIXEL_WEIGHT = 0.25  # neighbouring pixels are far from independent
MULTIPLE = 4  # an image's sides must divide by this


def _convolution(inputs: int, outputs: int) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, 3, padding=1)
    nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(layer, nn.LeakyReLU(0.1, inplace=True))


class UNet(nn.Module):
    """From images (image, channel, y, x) to logits (image, y, x) (Ronneberger, Fischer and Brox 2015)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fine = _convolution(channels, 8)
        self.middle = nn.Sequential(_convolution(8, 16), _convolution(16, 16))
        self.coarse = nn.Sequential(_convolution(16, 32), _convolution(32, 16))
        self.middle_up, self.fine_up = _convolution(32, 8), _convolution(16, 8)
        self.head = nn.Conv2d(8, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        fine = self.fine(images).contiguous(memory_format=torch.channels_last)
        middle = self.middle(F.max_pool2d(fine, 2))
        coarse = self.coarse(F.max_pool2d(middle, 2))
        middle = self.middle_up(torch.cat([middle, F.interpolate(coarse, scale_factor=2)], 1))
        return self.head(self.fine_up(torch.cat([fine, F.interpolate(middle, scale_factor=2)], 1)))[:, 0]


def u_net(network: UNet, tiles: Tensor, masks: Tensor, inside: Tensor, batch: int | None = None) -> None:
    """`inside` is false on the padding of an image smaller than a tile. Mini-batches are varied."""
    logits = bayesian(network, tiles.new_tensor(PRIOR_SD))
    with mini_batch("tiles", len(tiles), batch, tiles.device) as rows, poutine.scale(scale=PIXEL_WEIGHT):
        images, labels, counted = tiles[rows], masks[rows].to(tiles.dtype), inside[rows]
        if batch:
            images, labels, counted = _varied(images, labels, counted)
        pyro.sample("mask", dist.Bernoulli(logits=logits(images)).mask(counted).to_event(2), obs=labels)


def _varied(images: Tensor, *alike: Tensor) -> list[Tensor]:
    """One of the square's eight symmetries, and a random contrast for each image."""
    turn = int(torch.randint(8, ()))
    gain = (0.2 * torch.randn_like(images[:, :1, :1, :1])).exp()
    return [(each.mT if turn > 3 else each).rot90(turn, (-2, -1)).contiguous() for each in (gain * images, *alike)]
