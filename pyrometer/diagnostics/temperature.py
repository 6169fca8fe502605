"""The bias of a sampler that never rejects, from its own draws and gradients.

Integration by parts gives E[(xᵢ - mᵢ) ∂ᵢ log p] = -1 and E[∂ᵢ log p] = 0 under p. The first, negated, is the
configurational temperature: 1.2 means that variances are about a fifth too large. Unbiased mini-batch
gradients serve as well as exact ones.
"""

import numpy as np

from pyrometer.diagnostics.findings import Diagnostics, check

_OVERALL, _SINGLE, _SHIFT = 0.1, 0.25, 0.15  # variances, for sds 5% and 12% off; and a guide's limit on means
_RUNAWAY = 3.0  # a temperature that no noise excuses
_ADVICE = "The step is too large: lower it, raise batch_size, or use adjusted=True."


def review_temperature(positions: np.ndarray, gradients: np.ndarray, overflows: int) -> Diagnostics:
    """Both arrays are (chain, draw, coordinate)."""
    from arviz_stats.base import array_stats  # which takes as long to import as torch

    with np.errstate(all="ignore"):
        heat = -(positions - positions.mean((0, 1))) * gradients
        score = gradients / np.sqrt(np.square(gradients).mean((0, 1)))
    if overflows or not np.isfinite(heat + score).all() or positions.shape[1] < 8:
        return check(False, "blew_up", f"The chains blew up, or are too short to check for bias. {_ADVICE}")

    def beyond_noise(values: np.ndarray, expected: float) -> float:
        values = values.transpose(2, 0, 1)
        return float((np.abs(values.mean((1, 2)) - expected) - 3 * array_stats.mcse(values)).max())

    temperatures = heat.mean((0, 1))
    worst = temperatures[np.abs(temperatures - 1).argmax()]
    even = beyond_noise(heat.mean(2, keepdims=True), 1) <= _OVERALL and beyond_noise(heat, 1) <= _SINGLE
    even &= temperatures.mean() < _RUNAWAY  # chains that are flying apart make their own noise enormous
    return Diagnostics(figures={"temperature": float(temperatures.mean())}) + check(
        even and beyond_noise(score, 0) <= _SHIFT,
        "temperature",
        f"The draws are biased: their temperature is {temperatures.mean():.2f}, and {worst:.2f} in the worst "
        f"direction, where it should be 1. {_ADVICE}",
    )
