"""Predictions of a model whose target is Gaussian at each posterior draw."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from pyrometer.diagnostics import scores

COLUMNS = pd.Index(["mean", "sd", "epistemic_sd", "lower", "upper"])


@dataclass(frozen=True)
class Gaussians:
    """For each row, an even mixture over draws. Both arrays broadcast to (draw, row)."""

    means: np.ndarray
    noise: np.ndarray

    def cdf(self, values: np.ndarray) -> np.ndarray:
        return ndtr((values - self.means) / self.noise).mean(0)

    def summary(self, level: float) -> np.ndarray:
        """`COLUMNS`, for each row."""
        mean, doubt = self.means.mean(0, dtype=float), self.means.std(0, dtype=float)
        sd = np.sqrt(doubt**2 + np.square(self.noise).mean(0))
        bounds = [self._quantile(share, mean, sd) for share in ((1 - level) / 2, (1 + level) / 2)]
        return np.column_stack([mean, sd, doubt, *bounds])

    def log_density(self, values: np.ndarray) -> np.ndarray:
        """At each draw, as (draw, row)."""
        return -0.5 * ((values - self.means) / self.noise) ** 2 - np.log(self.noise * np.sqrt(2 * np.pi))

    def _quantile(self, share: float, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
        """Newton's method on the probit of the distribution function, which is nearly a straight line."""
        value = mean + sd * ndtri(share)
        for _ in range(4):
            probit = ndtri(np.clip(self.cdf(value), 1e-12, 1 - 1e-12))
            slope = np.exp(self.log_density(value)).mean(0) * np.sqrt(2 * np.pi) * np.exp(probit**2 / 2)
            value = value - np.clip((probit - ndtri(share)) / np.maximum(slope, 0.05 / sd), -sd, sd)
        return value


def point_scores(observed: np.ndarray, predicted: pd.DataFrame) -> dict[str, float]:
    """RMSE and coverage of a table of predictions."""
    mean, lower, upper = (predicted[name].to_numpy() for name in ("mean", "lower", "upper"))
    return {"rmse": scores.rmse(observed, mean), "coverage": scores.coverage(observed, lower, upper)}
