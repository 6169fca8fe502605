"""What a Gaussian at one value of a sampled scale misses, found by quadrature over that scale.

Adding λ to the prior precision of a block with posterior covariance U diag(s) U' and mean U a multiplies the
marginal likelihood by Π (1 + λ s)^(-1/2) exp(-λ a² / 2 (1 + λ s)), apart from the prior's own normaliser.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from pyrometer.models.regression.evidence import Prior
from pyrometer.models.regression.layout import Effect, slices
from pyrometer.models.regression.model import LEVEL_SCALE, LOG_SCALE_SD

_GRID = np.sinh(np.linspace(-6, 6, 161)) / 30  # about the log scale: fine where a sharp posterior lies, and long


class Marginal(NamedTuple):
    """With the scale integrated out."""

    log_scale: tuple[float, float]  # of the lognormal with the scale's mean and sd
    shape_error: float  # that lognormal's Wasserstein distance from the scale's posterior, in sds
    mean_error: np.ndarray  # how far each weight's mean moves, in sds
    sd_error: np.ndarray  # and its sd, as a share


def marginal(prior: Prior, effect: Effect, mean: np.ndarray, covariance: np.ndarray) -> Marginal:
    block, scale = slices(prior.evidence.joint)[effect.site], prior.evidence.scales[effect.name]
    centre, sd = prior.given.get(f"{effect.name}.scale", (np.log(LEVEL_SCALE * prior.layout.unit), LOG_SCALE_SD))
    spectrum, axes = np.linalg.eigh(covariance[block, block])
    grid = _GRID * min(float(sd), 1.0)
    along, added = mean[block] @ axes, np.expm1(-2 * grid)[:, None] / scale**2
    stretch = (1 + added * spectrum).clip(1e-12)
    gain, values = added / stretch, scale * np.exp(grid)
    log_density = -len(along) * grid - (np.log(stretch).sum(1) + gain @ along**2) / 2
    share = softmax(log_density - np.square((np.log(values) - centre) / sd) / 2 + np.log(np.gradient(grid)))
    reach = covariance[:, block] @ axes
    moves, variance = (gain * along) @ reach.T, np.diag(covariance)
    shift = share @ moves
    mixed = variance - np.square(reach) @ (share @ gain) + share @ np.square(moves - shift)
    average = share @ values
    spread = max(np.sqrt(share @ np.square(values - average)), 1e-9 * average)
    log_sd = float(np.sqrt(np.log1p((spread / average) ** 2)))
    log_mean = float(np.log(average) - log_sd**2 / 2)
    fitted = softmax(-np.square((np.log(values) - log_mean) / log_sd) / 2 + np.log(np.gradient(grid)))
    distance = float(np.abs(np.cumsum(share - fitted))[:-1] @ np.diff(values) / spread)
    return Marginal((log_mean, log_sd), distance, np.abs(shift) / np.sqrt(mixed), np.abs(np.sqrt(variance / mixed) - 1))
