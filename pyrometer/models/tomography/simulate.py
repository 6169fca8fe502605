"""A density, and the tilt series that a microscope would take of it."""

import numpy as np
from scipy.ndimage import gaussian_filter, rotate

from pyrometer.data.tilts import TiltSeries

_STEP = 3  # degrees


def vesicle(seed: int = 0, size: int = 16) -> np.ndarray:
    """A closed membrane and a few particles, as (z, y, x)."""
    random = np.random.default_rng(seed)
    points = np.moveaxis(np.indices((size,) * 3), 0, -1) / (size - 1) * 2 - 1
    radius = np.linalg.norm((points - random.uniform(-0.1, 0.1, 3)) / random.uniform(0.5, 0.7, 3), axis=-1)
    density = 1.0 * (np.abs(radius - 1) < 0.15)
    for centre in random.uniform(-0.6, 0.6, (6, 3)):
        density += 1.5 * (np.linalg.norm(points - centre, axis=-1) < 0.18)
    return gaussian_filter(density, 0.7)


def tilt_series(
    density: np.ndarray, angles: np.ndarray, snr: float = 0.5, seed: int = 0, spacing: float = 1.0
) -> TiltSeries:
    """Turn the density with cubic splines and sum it, which is not how the model projects.

    `snr` is the variance of the clean images over that of the noise.
    """
    depth, _, width = density.shape
    margin = int(np.ceil((np.hypot(depth, width) - depth) / 2)) + 1
    padded = np.pad(density, [(margin, margin), (0, 0), (0, 0)])
    clean = np.stack([rotate(padded, angle, (0, 2), reshape=False, mode="grid-constant").sum(0) for angle in angles])
    noise = np.random.default_rng(seed).normal(0, np.sqrt(clean.var() / snr), clean.shape)
    return TiltSeries(clean + noise, np.asarray(angles, float), spacing, density)


def wedge(most: float = 60) -> np.ndarray:
    """Angles from -`most` to `most`, about 3 degrees apart."""
    return np.linspace(-most, most, 2 * max(round(most / _STEP), 1) + 1)
