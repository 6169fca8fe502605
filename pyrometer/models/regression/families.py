"""The two likelihoods, as Newton's method needs them: for a predictor of given mean and variance."""

from typing import Protocol

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.special import expit

_NODES, _WEIGHTS = hermegauss(5)
_WEIGHTS /= _WEIGHTS.sum()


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
    """Averaged over the predictor's doubt by quadrature. The usual probit shortcut overstates rare events."""

    noisy = False

    def loss(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: float) -> float:
        points = _points(mean, variance)
        softplus = np.log1p(np.exp(-np.abs(points))) + points.clip(0)  # logaddexp is not vectorised
        return float((_WEIGHTS @ softplus - y * mean).sum())

    def derivatives(
        self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: float
    ) -> tuple[np.ndarray, np.ndarray]:
        probability = expit(_points(mean, variance))
        return y - _WEIGHTS @ probability, _WEIGHTS @ (probability * (1 - probability))


def _points(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return mean + _NODES[:, None] * np.sqrt(variance)
