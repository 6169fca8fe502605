"""An image's foreground, and how uncertain it is."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from pyrometer.data.files import atomic
from pyrometer.data.images import Picture
from pyrometer.models.networks import Weights
from pyrometer.models.restatement import laws_at
from pyrometer.models.segmentation import model

_PIECE, _MARGIN = 512, 32  # a large image goes through in pieces, with more margin than the network can see


class Maps(NamedTuple):
    """Arrays of the image's height and width.

    `doubt` is the entropy of `probability`, in bits. `epistemic` is the part of it that more labelled images
    could remove: the mutual information between label and weights. `mask` is the truth, if given.
    """

    image: np.ndarray
    probability: np.ndarray
    doubt: np.ndarray
    epistemic: np.ndarray
    mask: np.ndarray | None

    @classmethod
    def of(cls, picture: Picture, chances: Tensor) -> "Maps":
        mean = chances.mean(0, dtype=torch.float64)
        entropy, noise = _bits(mean), sum(_bits(each.double()) for each in chances) / len(chances)
        layers = (each.float().numpy() for each in (mean, entropy, (entropy - noise).clamp(min=0)))
        return cls(picture.pixels.mean(-1), *layers, picture.mask)  # type: ignore[call-arg]

    def write(self, folder: Path, stem: str) -> list[Path]:
        """The foreground as an 8-bit PNG, and the rest as 16-bit ones in which 65,535 stands for 1."""
        layers = {"foreground": (self.probability > 0.5).astype(np.uint8) * 255}
        for name in ("probability", "doubt", "epistemic"):
            layers[name] = np.round(getattr(self, name) * 65535).astype(np.uint16)
        paths = [folder / f"{stem}_{name}.png" for name in layers]
        for path, values in zip(paths, layers.values(), strict=True):
            with atomic(path) as temporary:
                Image.fromarray(values).save(temporary)
        return paths


def foreground(network: model.UNet, weights: Weights, images: Tensor) -> Tensor:
    """The mean of the model's mask, as (draw, image, y, x)."""
    everywhere = torch.ones_like(images[:, 0], dtype=torch.bool)
    return laws_at(weights, model.u_net, network, images, everywhere, everywhere)["mask"].mean


def chances(network: model.UNet, weights: Weights, image: Tensor) -> Tensor:
    """The probability of foreground, as (draw, y, x)."""
    height, width = image.shape[1:]
    padded = F.pad(image[None], [0, -width % model.MULTIPLE, 0, -height % model.MULTIPLE], "replicate")

    def piece(top: int, left: int) -> Tensor:
        y, x = min(top, _MARGIN), min(left, _MARGIN)
        seen = padded[..., top - y : top + _PIECE + _MARGIN, left - x : left + _PIECE + _MARGIN]
        return foreground(network, weights, seen)[:, 0, y : y + _PIECE, x : x + _PIECE]

    rows = [torch.cat([piece(top, left) for left in range(0, width, _PIECE)], 2) for top in range(0, height, _PIECE)]
    return torch.cat(rows, 1)[:, :height, :width]


def iou(found: np.ndarray, mask: np.ndarray) -> float:
    """Intersection over union of two foregrounds: 1 if both are empty."""
    union = (found | mask).sum()
    return float((found & mask).sum() / union) if union else 1.0


def _bits(chance: Tensor) -> Tensor:
    return (torch.special.entr(chance) + torch.special.entr(1 - chance)) / np.log(2)
