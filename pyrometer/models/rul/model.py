"""A Weibull law for the remaining life, whose scale and shape an LSTM reads from a window of sensors."""

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor, nn

from pyrometer.models.networks import bayesian, mini_batch


class CensoredWeibull(dist.TorchDistribution):
    """The Weibull's density where the unit `failed`, and its survival where life is only known to be longer.

    log S(t) = -(t / scale)^shape is written out, since log(1 - cdf) is -inf far in the tail.
    """

    support = dist.constraints.positive

    def __init__(self, log_scale: Tensor, log_shape: Tensor, failed: Tensor) -> None:
        self.log_scale, self.log_shape, self.failed = log_scale, log_shape, failed
        super().__init__(torch.broadcast_shapes(log_scale.shape, failed.shape), validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        log_hazard = self.log_shape.exp() * (value.log() - self.log_scale)  # the cumulative one
        return self.failed * (self.log_shape - value.log() + log_hazard) - log_hazard.exp()

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return dist.Weibull(self.log_scale.exp(), self.log_shape.exp()).sample(sample_shape)


class WeibullLSTM(nn.Module):
    """From windows (row, step, input) to the Weibull's log scale and log shape (row, 2)."""

    def __init__(self, inputs: int, hidden: int = 32) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, hidden, batch_first=True)
        self.head = nn.Linear(hidden, 2)

    def forward(self, windows: Tensor) -> Tensor:
        return self.head(self.lstm(windows)[1][0][0])


def weibull_lstm(
    network: nn.Module,
    readings: Tensor,
    history: Tensor,
    life: Tensor,
    failed: Tensor,
    weight: float = 1.0,
    batch: int | None = None,
    prior_sd: float = 0.3,
) -> None:
    """Row i's window is `readings[history[i]]`. Neighbouring rows say the same, so each has a `weight`."""
    weibull = bayesian(network, life.new_tensor(prior_sd))
    with mini_batch("rows", len(life), batch, life.device) as rows, poutine.scale(scale=weight):
        log_scale, log_shape = weibull(readings[history[rows]]).unbind(-1)
        pyro.sample("life", CensoredWeibull(log_scale, log_shape, failed[rows]), obs=life[rows])
