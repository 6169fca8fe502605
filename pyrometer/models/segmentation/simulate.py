"""Blurred, noisy cells among specks of dust."""

import numpy as np
from scipy.ndimage import gaussian_filter

from pyrometer.data.images import Picture


def cells(seed: int = 0, images: int = 20) -> list[Picture]:
    """Images of mixed sizes under uneven light, every third one dark on light, with their true masks."""
    random, pictures = np.random.default_rng(seed), []
    for number in range(images):
        y, x = np.indices(random.integers(48, 97, 2).tolist())
        mask, glow = np.zeros(y.shape, bool), np.zeros(y.shape)
        for _ in range(y.size // 800):
            centre, radii = random.random(2) * y.shape, random.uniform(4, 8, 2)
            cell = np.hypot((y - centre[0]) / radii[0], (x - centre[1]) / radii[1]) < 1
            mask, glow = mask | cell, np.maximum(glow, cell * random.uniform(0.4, 1))
        dust = 6.0 * (random.random(y.shape) < 0.003)
        image = gaussian_filter(glow + dust, 1) + 0.15 * x / x.max() + random.normal(0, 0.12, y.shape)
        grey = np.clip(50 + 140 * image, 0, 255).astype(np.uint8)
        pictures.append(Picture(f"cells_{number:02}.png", (grey if number % 3 else 255 - grey)[..., None], mask))
    return pictures
