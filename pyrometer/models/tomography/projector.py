"""Line integrals through a volume (z, y, x) that is tilted about y."""

import numpy as np
import torch
from torch import Tensor


def projector(angles: np.ndarray, depth: int, width: int) -> Tensor:
    """A sparse matrix from one slice (z, x) to its line in each image (tilt, u), at u = x cos θ + z sin θ.

    Every y shares it. A ray samples each layer that it crosses by linear interpolation (Joseph 1982), so a
    voxel has two entries a tilt.
    """
    z, x = (np.indices((depth, width)).reshape(2, -1).T - [(depth - 1) / 2, (width - 1) / 2]).T
    cos, sin = np.cos(np.radians(angles))[:, None], np.sin(np.radians(angles))[:, None]
    centre, reach = x * cos + z * sin + (width - 1) / 2, np.maximum(abs(cos), abs(sin))
    pixel = np.floor(centre).astype(int) + np.arange(2)[:, None, None]
    weight = (1 - abs(pixel - centre) / reach) / reach
    hit = (weight > 1e-9) & (pixel >= 0) & (pixel < width)
    _, tilt, voxel = hit.nonzero()
    places = torch.from_numpy(np.stack([tilt * width + pixel[hit], voxel]))
    with torch.sparse.check_sparse_tensor_invariants():  # given only check_invariants=True, torch 2.11 still warns
        rays = torch.sparse_coo_tensor(places, torch.from_numpy(weight[hit]), (len(angles) * width, depth * width))
    return rays.coalesce()


def project(rays: Tensor, volume: Tensor) -> Tensor:
    """Images (tilt, y, x), each less its own mean, since the beam's brightness is not known."""
    _, height, width = volume.shape
    return centred((rays @ volume.mT.reshape(-1, height)).reshape(-1, width, height).mT)


def back_project(rays: Tensor, images: Tensor) -> Tensor:
    """The transpose of `project`."""
    _, height, width = images.shape
    return (rays.T @ centred(images).mT.reshape(-1, height)).reshape(-1, width, height).mT


def centred(images: Tensor) -> Tensor:
    return images - images.mean((-2, -1), keepdim=True)
