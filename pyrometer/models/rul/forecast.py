"""From draws of the weights to each row's remaining life: an even mixture of Weibulls."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import gammainc, gammaln
from torch import Tensor

from pyrometer.models.networks import Weights, run_network
from pyrometer.models.rul.model import CensoredWeibull, WeibullLSTM

_UNROLLED_UP_TO = 16  # rows
_BISECTIONS = 18


def weibulls(network: WeibullLSTM, weights: Weights, windows: Tensor) -> Tensor:
    """Log scale and log shape as (draw, row, 2). The encoder's weights may be one draw, shared by all."""
    if len(windows) > _UNROLLED_UP_TO and len(weights["lstm.bias_ih_l0"]) == len(weights["head.bias"]):
        return run_network(network, weights, windows)
    return encoded(weights, windows) @ weights["head.weight"].mT + weights["head.bias"][:, None]


def encoded(weights: Weights, windows: Tensor) -> Tensor:
    """The LSTM's last state as (draw, row, unit), unrolled over all draws at once.

    For a few rows, this costs less than calling torch's kernel once for each draw.
    """
    bias = weights["lstm.bias_ih_l0"] + weights["lstm.bias_hh_l0"]
    steps = windows.transpose(0, 1).flatten(0, 1).expand(len(bias), -1, -1)
    inputs = torch.baddbmm(bias[:, None], steps, weights["lstm.weight_ih_l0"].mT)
    recurrent = weights["lstm.weight_hh_l0"].mT
    hidden = cell = windows.new_zeros(len(bias), len(windows), size := recurrent.shape[1])
    for step in inputs.split(len(windows), 1):
        gates = torch.baddbmm(step, hidden, recurrent)
        enter, keep, _, leave = gates.sigmoid().chunk(4, -1)
        cell = torch.addcmul(keep * cell, enter, gates[..., 2 * size : 3 * size].tanh())
        hidden = leave * cell.tanh()
    return hidden


def minus_brier(network: WeibullLSTM, windows: Tensor, life: Tensor, failed: Tensor, weights: Weights) -> float:
    """Minus the Brier score of the survival curves, wherever the outcome is known.

    The log density would be ruled by the one most surprising unit, and would stop training far too early.
    """
    log_scale, log_shape = weibulls(network, weights, windows).unbind(-1)
    times = torch.linspace(0.02, 0.98, 25)[:, None, None] * life.max()
    alive = torch.exp(-(log_shape.exp() * (times.log() - log_scale)).exp()).mean(1)
    lasted = life > times[:, 0]
    return -float((alive - lasted.float()).square()[lasted | (failed > 0)].mean())


@dataclass(frozen=True)
class Forecast:
    """life + `shift` is Weibull, with parameters as (draw, row). The shift lets a last row have life 0."""

    log_scale: np.ndarray
    log_shape: np.ndarray
    shift: float

    def _hazard(self, log_time: np.ndarray | float) -> np.ndarray:
        return np.exp(np.minimum(np.exp(self.log_shape) * (log_time - self.log_scale), 700))

    def survival(self, life: np.ndarray | float) -> np.ndarray:
        """Each row's chance of lasting longer than `life`."""
        return np.exp(-self._hazard(np.log(life + self.shift))).mean(0)

    def log_density(self, life: np.ndarray, failed: np.ndarray) -> np.ndarray:
        law = CensoredWeibull(*map(torch.from_numpy, (self.log_scale, self.log_shape, failed)))
        return law.log_prob(torch.from_numpy(life + self.shift)).numpy()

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
