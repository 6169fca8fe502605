"""The two likelihoods, as Newton's method needs them: for a predictor of given mean and variance."""

from typing import Protocol

import numpy as np
from scipy.special import expit


class Family(Protocol):
    noisy: bool  # whether there is a noise sd to learn

    def loss(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: float) -> float:
        """The expected negative log likelihood, up to what does not depend on `mean`."""

    def derivatives(
        self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's slope of the log likelihood in `mean`, and its curvature as a positive weight."""


class Gaussian(Family):
    noisy = True

    def loss(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: float) -> float:
        return float(np.square((y - mean) / noise).sum() / 2)

    def derivatives(
        self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: float
    ) -> tuple[np.ndarray, np.ndarray]:
        return (y - mean) / noise**2, np.full(len(y), noise**-2.0)


class Bernoulli(Family):
    """Doubt flattens the curve: E sigmoid(x) ≈ sigmoid(mean / √(1 + π variance / 8)) (MacKay 1992)."""

    noisy = False

    def loss(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: float) -> float:
        flattening = np.sqrt(1 + np.pi / 8 * variance)
        return float((flattening * np.logaddexp(0, mean / flattening) - y * mean).sum())

    def derivatives(
        self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: float
    ) -> tuple[np.ndarray, np.ndarray]:
        flattening = np.sqrt(1 + np.pi / 8 * variance)
        probability = expit(mean / flattening)
        return y - probability, probability * (1 - probability) / flattening
