"""The noise and the prior's smoothness, from the tilt images alone."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.fft import dctn
from scipy.optimize import minimize
from torch import Tensor

from pyrometer.data.records import stored
from pyrometer.models.tomography.cosines import roughness
from pyrometer.models.tomography.linear import GaussianPosterior
from pyrometer.models.tomography.projector import centred, project

_POWERS = (1.0, 3.0)
_REFINEMENTS = 4
_QUIETEST = 1e-4  # the noise's least variance, as a share of the images'


@stored("tomography.spectrum")
@dataclass(frozen=True)
class Spectrum:
    """A Matérn field, whose wave of roughness r has variance `height` (r + `knee`)^-`power`, seen in `noise`.

    Roughness along the tilt axis counts `stretch` times. `level` is the sd of the volume's mean.
    """

    height: float
    knee: float
    power: float
    stretch: float
    noise: float
    level: float

    @classmethod
    def fit(cls, rays: Tensor, images: Tensor) -> "Spectrum":
        """Maximise Whittle's (1953) approximation to the evidence.

        An image's spectrum is a central slice of the volume's, times the rays' length, plus the noise's.
        """
        tilts, height, width = images.shape
        box = project(rays, images.new_ones(rays.shape[1] // width, height, width))
        level = (box * images).sum() / box.square().sum().clamp(min=1e-9)
        rest = centred(images - level * box).numpy()
        unit = rest.var()
        seen = np.square(dctn(rest, axes=(1, 2), norm="ortho")).reshape(tilts, -1)[:, 1:] / unit
        length = (rays @ images.new_ones(rays.shape[1], 1)).reshape(tilts, -1).mean(1, keepdim=True).numpy()

        def misfit(free: np.ndarray) -> float:
            waves = roughness((height, width), np.exp(free[4])).ravel()[1:]
            variance = length * np.exp(free[0]) * (waves + np.exp(free[1])) ** -free[2] + np.exp(free[3])
            return float(np.mean(np.log(variance) + seen / variance))

        bounds = [(-30, 5), (2 * np.log(1 / max(height, width)), 2), _POWERS, (np.log(_QUIETEST), 1), (-3, 3)]
        starts = ([np.log(0.1**power / length.mean()), -2, power, -0.5, 0] for power in _POWERS)
        found = (minimize(misfit, start, bounds=bounds, options={"ftol": 1e-12, "gtol": 1e-8}) for start in starts)
        scale, knee, power, noise, stretch = min(found, key=lambda result: result.fun).x
        rough = cls(
            float(unit * np.exp(scale)),
            float(np.exp(knee)),
            float(power),
            float(np.exp(stretch)),
            float(np.sqrt(unit * np.exp(noise))),
            float(2 * abs(level) + np.sqrt(unit) / length.mean()),
        )
        return rough._refined(rays, images)

    def _refined(self, rays: Tensor, images: Tensor) -> "Spectrum":
        """With the `height` of greatest evidence, which Whittle's form misjudges where a box is small.

        There, the mean's energy is half the number of waves that the data settle (MacKay 1992).
        """
        shape, spectrum = (rays.shape[1] // images.shape[2], *images.shape[1:]), self
        probe = torch.randn(images.shape, dtype=images.dtype, generator=torch.Generator().manual_seed(0)).sign()
        for _ in range(_REFINEMENTS):
            posterior = GaussianPosterior(spectrum.sd(shape), rays, self.noise)
            mean, echo = (posterior.solve(posterior.information(each)) for each in (images, self.noise * probe))
            settled = (echo * posterior.information(self.noise * probe)).sum()  # Hutchinson's estimate of a trace
            change = float((mean / posterior.sd).square().sum() / settled)
            spectrum = replace(spectrum, height=spectrum.height * float(np.clip(change, 0.1, 10)))
        return spectrum

    def sd(self, shape: tuple[int, ...]) -> Tensor:
        """Of each cosine wave."""
        sd = np.sqrt(self.height * (roughness(shape, self.stretch) + self.knee) ** -self.power)
        sd.flat[0] = self.level * np.sqrt(sd.size)
        return torch.from_numpy(sd)

    def slope(self, shape: tuple[int, ...]) -> float:
        """The root mean square of the field's gradient."""
        return float(np.sqrt(np.mean(roughness(shape) * self.sd(shape).numpy() ** 2)))
