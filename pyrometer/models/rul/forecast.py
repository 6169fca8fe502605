"""Each row's remaining life: an even mixture of Weibulls, one for each draw of the weights."""

from dataclasses import dataclass

import numpy as np
from scipy.special import gammainc, gammaln
from torch import Tensor

_BISECTIONS = 18  # which leave 4e-6 of the range of the draws' quantiles


@dataclass(frozen=True)
class Forecast:
    """life + `shift` is Weibull, with parameters as (draw, row). The shift lets a last row have life 0."""

    log_scale: np.ndarray
    log_shape: np.ndarray
    shift: float

    @classmethod
    def of(cls, weibulls: Tensor, typical: float = 1, shift: float = 0) -> "Forecast":
        """From log scale and log shape as (draw, row, 2), of lives in units of `typical`."""
        log_scale, log_shape = weibulls.double().unbind(-1)
        return cls(log_scale.numpy() + np.log(typical), log_shape.numpy(), shift)

    def _hazard(self, log_time: np.ndarray | float) -> np.ndarray:
        return np.exp(np.minimum(np.exp(self.log_shape) * (log_time - self.log_scale), 700))

    def survival(self, life: np.ndarray | float) -> np.ndarray:
        """Each row's chance of lasting longer than `life`."""
        return np.exp(-self._hazard(np.log(life + self.shift))).mean(0)

    def log_density(self, life: np.ndarray, failed: np.ndarray) -> np.ndarray:
        """At each draw: log h(t) - H(t) where the unit failed, and -H(t) where not, for H = (t / scale)^shape."""
        log_time = np.log(life + self.shift)
        log_hazard = self.log_shape - log_time + np.exp(self.log_shape) * (log_time - self.log_scale)
        return failed * log_hazard - self._hazard(log_time)

    def quantiles(self, shares: np.ndarray) -> np.ndarray:
        """(share, row), by bisection between the least and the greatest of the draws' own quantiles."""
        shares = shares[:, None, None]
        own = self.log_scale + np.log(-np.log1p(-shares)) / np.exp(self.log_shape)
        low, width = own.min(1, keepdims=True), np.ptp(own, axis=1, keepdims=True)
        for _ in range(_BISECTIONS):
            width = width / 2
            low = low + width * (np.exp(-self._hazard(low + width)).mean(1, keepdims=True) > 1 - shares)
        return np.exp(low + width / 2)[:, 0] - self.shift

    def summary(self, level: float, cap: float) -> np.ndarray:
        """The mean, sd, epistemic sd and interval of min(life, cap), as (row, 5)."""
        first, second = (self._moment(order, cap + self.shift) for order in (1, 2))
        mean = first.mean(0)
        sd = np.sqrt(np.maximum(second.mean(0) - mean**2, first.var(0)))
        lower, upper = self.quantiles(np.array([1 - level, 1 + level]) / 2).clip(0, cap)
        return np.column_stack([(mean - self.shift).clip(0, cap), sd, first.std(0), lower, upper])

    def _moment(self, order: int, end: float) -> np.ndarray:
        """E min(W, end)ⁿ = scaleⁿ Γ(1 + n/k) P(n/k, (end / scale)ᵏ), with P the regularised gamma."""
        power = order / np.exp(self.log_shape)
        whole = np.exp(order * self.log_scale + gammaln(1 + power))
        hazard = self._hazard(np.log(end))
        return np.where(hazard > 1e-300, whole * gammainc(power, hazard), end**order)
