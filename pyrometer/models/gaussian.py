"""Predictions of a model whose target is Gaussian at each posterior draw."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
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
        mean, epistemic_sd = self.means.mean(0, dtype=float), self.means.std(0, dtype=float)
        sd = np.sqrt(epistemic_sd**2 + np.square(self.noise).mean(0))
        width = np.sqrt(2, dtype=np.float32) * self.noise
        offsets = torch.from_numpy(((self.means - mean) / width).astype(np.float32))
        rates = torch.from_numpy((sd / width).astype(np.float32))
        below, above = (_reach(side * offsets, rates, (1 - level) / 2) for side in (1, -1))
        return np.column_stack([mean, sd, epistemic_sd, mean - below * sd, mean + above * sd])

    def log_density(self, values: np.ndarray) -> np.ndarray:
        """At each draw, as (draw, row)."""
        return -0.5 * ((values - self.means) / self.noise) ** 2 - np.log(self.noise * np.sqrt(2 * np.pi))


def _reach(offsets: torch.Tensor, rates: torch.Tensor, share: float) -> np.ndarray:
    """For each row, the z at which the mean over draws of erfc(offset + rate z) / 2 is `share`.

    Newton's method runs on the probit of that tail, which is nearly a straight line. Torch's erfc in float32 is
    over ten times faster than SciPy's, and keeps its digits in the tail.
    """
    goal = ndtri(share)
    reach = np.full(offsets.shape[1], -goal)
    for _ in range(4):
        at = torch.addcmul(offsets, rates, torch.from_numpy(reach).float()).clamp_(-9, 9)  # spares the underflow
        probit = ndtri(np.clip(at.erfc().mean(0).numpy().astype(float) / 2, 1e-12, 1 - 1e-12))
        gradient = at.square_().neg_().exp_().mul_(rates).mean(0).numpy() * np.sqrt(2) * np.exp(probit**2 / 2)
        reach += np.clip((probit - goal) / np.maximum(gradient, 0.05), -1, 1)
    return reach


def point_scores(observed: np.ndarray, predicted: pd.DataFrame) -> dict[str, float]:
    """RMSE and coverage of a table of predictions."""
    mean, lower, upper = (predicted[name].to_numpy() for name in ("mean", "lower", "upper"))
    return {"rmse": scores.rmse(observed, mean), "coverage": scores.coverage(observed, lower, upper)}
