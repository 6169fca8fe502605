"""The orthonormal cosine transform of a volume, in which smoothness priors are diagonal."""

from functools import cache

import numpy as np
import torch
from scipy.fft import dct
from torch import Tensor


@cache
def _basis(size: int) -> np.ndarray:
    return dct(np.eye(size), axis=0, norm="ortho")


def to_waves(volume: Tensor, inverse: bool = False) -> Tensor:
    """The transform over the last three dimensions."""
    for _ in range(3):
        basis = torch.from_numpy(_basis(volume.shape[-1])).to(volume)
        volume = (volume @ (basis if inverse else basis.T)).movedim(-1, -3)
    return volume


def from_waves(waves: Tensor) -> Tensor:
    return to_waves(waves, inverse=True)


def roughness(shape: tuple[int, ...], stretch: float = 1) -> np.ndarray:
    """Each wave's sum of squared differences between neighbours, those along y counted `stretch` times."""
    parts = np.meshgrid(*(2 - 2 * np.cos(np.pi * np.arange(n) / n) for n in shape), indexing="ij", sparse=True)
    return sum(parts, (stretch - 1) * parts[-2])
