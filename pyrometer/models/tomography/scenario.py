"""The `tomography` scenario."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrometer.data.files import make_folder
from pyrometer.data.records import stored
from pyrometer.data.splits import split_at_random
from pyrometer.data.tilts import TiltSeries, check_voxels, read_angles, read_mrc, read_series, write_mrc
from pyrometer.diagnostics import scores
from pyrometer.errors import InputError, unknown
from pyrometer.inference.discrete.exact import Exact
from pyrometer.inference.mcmc.nuts import NUTS
from pyrometer.inference.mcmc.sgld import SGLD
from pyrometer.inference.method import Method
from pyrometer.inference.posterior import Posterior, Sites
from pyrometer.inference.problem import Problem
from pyrometer.inference.scenario import Baseline, Scenario
from pyrometer.inference.svi.method import SVI
from pyrometer.models.gaussian import COLUMNS, Gaussians, point_scores
from pyrometer.models.restatement import gaussians, laws_at
from pyrometer.models.tomography import model, simulate
from pyrometer.models.tomography.projector import back_project, centred, project, projector
from pyrometer.models.tomography.spectrum import Spectrum
from pyrometer.models.tomography.start import Started

REGION = 4  # voxels a side
_DRAWS = 40  # that a prediction averages over
_FAMILY = 5  # plausible volumes that are written out


@stored("tomography")
@dataclass(frozen=True)
class Tomography(Scenario):
    """A 3-D volume, and its uncertainty, from a noisy tilt series with a missing wedge.

    The data is an aligned MRC stack, tilted about its y axis.
    angles: a file with each tilt's degrees, one a line. By default, the .tlt file of the stack's name.
    thickness: the volume's depth in voxels. By default, the images' width.
    prior: smooth (Gaussian), or edges (total variation). Their scales are fitted to the images.
    strength: multiplies the prior's energy; above 1 it smooths more.
    energy: your own prior in their place, a torch function from a volume (z, y, x) to minus its log density.
    density, max_tilt, snr: with no data, simulate the series from this MRC map, at this tilt and noise.
    """

    name: ClassVar[str] = "tomography"
    unlisted: ClassVar[str] = "is too slow for this many voxels. Use sgld, normal, map or exact."
    angles: str | tuple[float, ...] | None = None
    thickness: int | None = None
    prior: Literal["smooth", "edges"] = "smooth"
    strength: float = 1.0
    energy: model.Energy | None = None
    density: str | None = None
    max_tilt: float = 60.0
    snr: float = 0.5
    priors: Mapping[str, Any] | None = None
    shape: tuple[int, ...] = field(default=(), repr=False)
    spacing: float = field(default=1.0, repr=False)
    spectrum: Spectrum | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.prior not in ("smooth", "edges"):
            raise unknown("prior", self.prior, ["smooth", "edges"])
        for name in ("strength", "max_tilt", "snr", "thickness"):
            value, kind = (getattr(self, name), int | np.integer if name == "thickness" else int | float | np.number)
            if value is not None and not (isinstance(value, kind) and 0 < value < np.inf):
                raise InputError(f"{name} must be a {'whole ' * (name == 'thickness')}number above 0, not {value!r}.")
        if self.angles is not None:  # read now, so that a saved fit does not need the file
            object.__setattr__(self, "angles", read_angles(self.angles))

    @property
    def compared(self) -> tuple[str, ...]:  # type: ignore[override]
        gaussian = self.prior == "smooth" and not self.energy and not self.priors
        return ("map", "normal", "sgld", "exact")[: 3 + gaussian]

    def read(self, source: Any) -> TiltSeries:
        return read_series(source, self.angles)

    def simulate(self, seed: int) -> Problem:
        density, spacing = read_mrc(self.density) if self.density else (simulate.vesicle(seed), 1.0)
        angles = simulate.wedge(self.max_tilt) if self.angles is None else np.array(self.angles)
        series = simulate.tilt_series(density, angles, self.snr, seed, spacing)
        return replace(self, thickness=len(density)).encode(series)

    def encode(self, data: TiltSeries) -> Problem:
        images = torch.from_numpy(data.images)
        if len(set(data.angles)) < 3 or not centred(images).any():
            raise InputError("A reconstruction takes images that are not blank, at 3 or more different angles.")
        if np.ptp(data.angles) <= 2 * np.pi:
            raise InputError(f"The angles span only {np.ptp(data.angles):.2f}. Give them in degrees, not radians.")
        shape = (self.thickness or images.shape[2], *images.shape[1:])
        check_voxels(shape)
        rays = projector(data.angles, shape[0], shape[2])
        spectrum = Spectrum.fit(rays, images)
        learned = replace(self, shape=shape, spacing=data.spacing, spectrum=spectrum)
        return Problem.of(learned, data, model.tomogram, learned._energy(spectrum), rays, images, spectrum.noise)

    def _energy(self, spectrum: Spectrum) -> model.Energy | None:
        if self.energy is not None:
            value = self.energy(torch.rand(self.shape, dtype=torch.float64, requires_grad=True))
            if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
                raise InputError("energy must compute one number from the volume, in torch operations.")
            return self.energy
        if self.priors:
            return None
        if self.prior == "edges":
            return model.Edges(spectrum.slope(self.shape) / self.strength, spectrum.level)
        return model.Smooth(spectrum.sd(self.shape) / self.strength**0.5)

    def split(self, data: TiltSeries, share: float, seed: int) -> tuple[TiltSeries, TiltSeries]:
        order = pd.DataFrame(index=range(len(data)))
        train, test = split_at_random(order, share, seed, strata=data.angles.argsort().argsort() // 5)
        return data[train.index.to_numpy()], data[test.index.to_numpy()]

    def predict(self, posterior: Posterior, data: TiltSeries, level: float) -> pd.DataFrame:
        """A row for each pixel of each tilt: its value, less its image's mean."""
        summary = np.concatenate([each.summary(level) for each in self._predictive(posterior, data)])
        tilt, y, x = np.indices(data.images.shape).reshape(3, -1)
        places = pd.DataFrame({"angle": data.angles[tilt], "y": y, "x": x})
        return places.join(pd.DataFrame(summary, columns=COLUMNS))

    def score(self, posterior: Posterior, data: TiltSeries) -> pd.Series:
        found = point_scores(_observed(data).ravel(), self.predict(posterior, data, 0.9))
        found["region_sd"] = float(region_means(posterior.pooled("volume")).std(0).mean())
        return pd.Series(found | _correlation(posterior.moments("volume")[0], data))

    def pit(self, posterior: Posterior, data: TiltSeries) -> np.ndarray:
        pairs = zip(self._predictive(posterior, data), _observed(data), strict=True)
        return np.concatenate([law.cdf(image.ravel()) for law, image in pairs])

    def baseline(self, train: TiltSeries, test: TiltSeries) -> Baseline:
        """Back-projection, with the gain that best fits the training images."""
        rays, images = self._rays(train), centred(torch.from_numpy(train.images))
        volume = back_project(rays, images)
        seen = project(rays, volume)
        predicted = project(self._rays(test), volume * (seen * images).sum() / seen.square().sum()).numpy()
        found = {"rmse": scores.rmse(_observed(test), predicted)} | _correlation(volume.numpy(), test)
        return Baseline("back-projection", pd.Series(found))

    def volumes(self, posterior: Posterior) -> dict[str, np.ndarray]:
        """Each voxel's `mean` and `sd`, and plausible volumes from `draw_1` on. `map` has only the first."""
        mean, sd = posterior.moments("volume")
        family = {f"draw_{n}": each for n, each in enumerate(posterior.pooled("volume", _FAMILY), 1)}
        return {"mean": mean, "sd": sd, **family} if len(family) > 1 else {"mean": mean}

    def slices(self, posterior: Posterior, data: TiltSeries | None = None) -> dict[str, dict[str, np.ndarray]]:
        """The three central planes of the `mean`, the `sd`, a `draw`, and the `truth` if `data` knows it."""
        found = self.volumes(posterior)
        shown = {"mean": found["mean"], "sd": found.get("sd"), "draw": found.get("draw_1")}
        z, y, x = (side // 2 for side in self.shape)
        return {
            name: {"xy": volume[z], "xz": volume[:, y], "yz": volume[:, :, x]}
            for name, volume in (shown | {"truth": data.truth if data else None}).items()
            if volume is not None
        }

    def export(self, posterior: Posterior, data: TiltSeries | None, folder: Path) -> list[Path]:
        paths = {make_folder(folder) / f"{name}.mrc": each for name, each in self.volumes(posterior).items()}
        for path, volume in paths.items():
            write_mrc(path, volume, self.spacing)
        return list(paths)

    def identified(self, draws: Sites) -> Sites:
        """The means of up to 27 regions spread through the volume, and a voxel of each."""
        regions = region_means(draws["volume"])
        z, y, x = np.ix_(*(np.unique(np.linspace(0, n - 1, 3).astype(int)) for n in regions.shape[2:]))
        voxels = draws["volume"][:, :, REGION * z, REGION * y, REGION * x]
        return {"region": regions[:, :, z, y, x], "voxel": voxels}

    @property
    def methods(self) -> Mapping[str, Method]:
        assert self.spectrum
        guess, guide = self.spectrum.sd(self.shape), SVI(rate=0.05, steps=300, particles=2)
        plain: dict[str, Method] = {"auto": SGLD(), "sgld": SGLD(), "svi": guide, "exact": Exact()}
        started: dict[str, Method] = {name: Started(method, guess) for name, method in plain.items()}
        return started | ({"nuts": NUTS()} if np.prod(self.shape) <= 20**3 else {})

    def _rays(self, data: TiltSeries) -> Tensor:
        if data.images.shape[1:] != self.shape[1:]:
            raise InputError(f"These images are {data.images.shape[1:]}, but the fit's were {self.shape[1:]}.")
        return projector(data.angles, self.shape[0], self.shape[2])

    def _predictive(self, posterior: Posterior, data: TiltSeries) -> list[Gaussians]:
        """One for each tilt."""
        assert self.spectrum
        args = None, self._rays(data), torch.from_numpy(data.images), self.spectrum.noise
        volumes = torch.tensor(posterior.pooled("volume", _DRAWS))
        laws = [gaussians(laws_at({"volume": each.double()}, model.tomogram, *args), "images") for each in volumes]
        return [
            Gaussians(*map(np.stack, zip(*((law.means[n].ravel(), law.noise[n].ravel()) for law in laws), strict=True)))
            for n in range(len(data))
        ]


def region_means(volumes: np.ndarray) -> np.ndarray:
    """The mean of each whole block of 4³ voxels, over the last three dimensions."""
    for axis in (-3, -2, -1):
        side = min(REGION, volumes.shape[axis])
        along = np.moveaxis(volumes, axis, 0)
        whole = len(along) // side * side
        volumes = np.moveaxis(along[:whole].reshape(-1, side, *along.shape[1:]).mean(1), 0, axis)
    return volumes


def _observed(data: TiltSeries) -> np.ndarray:
    return centred(torch.from_numpy(data.images)).numpy()


def _correlation(volume: np.ndarray, data: TiltSeries) -> dict[str, float]:
    if data.truth is None or data.truth.shape != volume.shape:
        return {}
    return {"correlation": float(np.corrcoef(volume.ravel(), data.truth.ravel())[0, 1])}
