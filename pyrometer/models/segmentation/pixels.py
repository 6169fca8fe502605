"""Images of any size, depth and polarity, as the network's inputs."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pyrometer.data.images import Picture

TILE = 48


def is_colour(picture: Picture) -> bool:
    return bool((picture.pixels != picture.pixels[..., :1]).any())


def standardised(picture: Picture, colour: bool) -> Tensor:
    """(channel, y, x): brightness, and with `colour` how far red and blue depart from it.

    The background is set to 0 and the foreground made light, at about 2, whatever the polarity and depth.
    An inverse sinh then draws dim objects nearer to bright ones.
    """
    pixels = picture.pixels.astype(np.float32)
    front = _likely_foreground(pixels.mean(-1))
    pixels -= np.median(pixels[~front], 0)
    grey = pixels.mean(-1)
    contrast = (grey[front].mean() if front.any() else 0) or 1
    layers = [grey, pixels[..., 0] - grey, pixels[..., -1] - grey] if colour else [grey]
    return torch.from_numpy(np.stack(layers) * np.float32(4 / contrast)).asinh()


def _likely_foreground(grey: np.ndarray) -> np.ndarray:
    """Of the light and the dark pixels, those that are clearly fewer; or else the less even."""
    light = _light(grey)
    if abs(light.mean() - 0.5) > 0.2:
        return light if light.mean() < 0.5 else ~light
    slopes = np.abs(np.diff(grey, axis=0, append=grey[-1:])) + np.abs(np.diff(grey, append=grey[:, -1:]))
    return light if slopes[light].mean() > slopes[~light].mean() else ~light


def tiles(pictures: Sequence[Picture], colour: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Squares that cover the pictures, their masks, and which of their pixels are not padding."""
    cut = []
    for picture in pictures:
        mask = torch.tensor(picture.mask, dtype=torch.float32)[None]
        layers = torch.cat([standardised(picture, colour), mask, torch.ones_like(mask)])
        layers = F.pad(layers, [0, max(TILE - mask.shape[2], 0), 0, max(TILE - mask.shape[1], 0)])
        tops, lefts = (np.linspace(0, side - TILE, -(-side // TILE)).astype(int) for side in layers.shape[1:])
        cut += [layers[:, top : top + TILE, left : left + TILE] for top in tops for left in lefts]
    stacked = torch.stack(cut)
    return stacked[:, :-2].contiguous(), stacked[:, -2].bool(), stacked[:, -1].bool()


def otsu(picture: Picture) -> np.ndarray:
    """The baseline: a threshold, with the smaller part as foreground."""
    light = _light(picture.pixels.mean(-1))
    return light if light.mean() <= 0.5 else ~light


def _light(grey: np.ndarray) -> np.ndarray:
    """The pixels above the threshold that best parts the grey levels in two (Otsu 1979)."""
    counts, edges = np.histogram(grey, 256)
    below, moment = counts.cumsum(), (counts * np.arange(256.0)).cumsum()
    between = (moment[-1] * below - moment * grey.size) ** 2 / np.maximum(below * (grey.size - below), 1)
    return grey >= edges[1 + between.argmax()]
