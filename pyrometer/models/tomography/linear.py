"""Under the Gaussian prior the posterior is Gaussian, and questions about it are linear systems."""

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor

from pyrometer.models.tomography.cosines import from_waves, to_waves
from pyrometer.models.tomography.projector import back_project, project

_PROBES = 4


class GaussianPosterior:
    """The precision of the cosine waves, sd⁻² + C AᵀA Cᵀ / noise², which is applied and never formed."""

    def __init__(self, sd: Tensor, rays: Tensor, noise: float) -> None:
        self.sd, self.rays, self.noise = sd, rays, noise
        self.images = (rays.shape[0] // sd.shape[2], *sd.shape[1:])
        random = torch.Generator().manual_seed(0)
        probes = noise * torch.randn(_PROBES, *self.images, dtype=sd.dtype, generator=random)
        # The data's part of the diagonal is the same at each frequency along the tilt axis.
        seen = torch.stack([self.information(probe) for probe in probes]).square().mean((0, 2))[:, None]
        self.scale = (seen + sd**-2) ** -0.5

    def information(self, images: Tensor) -> Tensor:
        """The precision times the posterior mean, had these been the images."""
        return to_waves(back_project(self.rays, images)) / self.noise**2

    def solve(self, target: Tensor, tolerance: float = 3e-3) -> Tensor:
        """The covariance times `target`, by conjugate gradients."""

        def scaled(u: np.ndarray) -> np.ndarray:
            waves = self.scale * torch.from_numpy(u).reshape(target.shape)
            return (self.scale * (self.information(project(self.rays, from_waves(waves))) + waves / self.sd**2)).numpy()

        matrix = LinearOperator((target.numel(),) * 2, scaled, dtype=float)
        solved = cg(matrix, (self.scale * target).numpy().ravel(), rtol=tolerance)[0]
        return self.scale * torch.from_numpy(solved).reshape(target.shape)

    def deviation(self) -> Tensor:
        """An exact draw less the mean, from perturbed data and prior (Papandreou and Yuille 2010)."""
        shaken = self.information(self.noise * torch.randn(self.images, dtype=self.sd.dtype))
        return from_waves(self.solve(shaken + torch.randn_like(self.sd) / self.sd))
