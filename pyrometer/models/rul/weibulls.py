"""From draws of the weights to each row's Weibull: by the model, or faster where that agrees with the model."""

from collections import OrderedDict
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from pyrometer.models.networks import Weights, run_network
from pyrometer.models.restatement import bare, departures, laws_at, refusal
from pyrometer.models.rul import model
from pyrometer.models.rul.forecast import Forecast
from pyrometer.models.rul.windows import STEPS

_UNROLLED_UP_TO = 16  # rows; for so few, a call of torch's kernel for each draw costs more than the arithmetic


@dataclass(frozen=True)
class Weibulls:
    """`weights` has draws of the whole `network`, or of its head above one fixed `encoder`."""

    network: model.WeibullLSTM
    weights: Weights
    encoder: Weights

    def __call__(self, windows: Tensor) -> Tensor:
        """Log scale and log shape as (draw, row, 2)."""
        if self._unrolls:  # and so the model's Weibull is the network's output as it stands
            if self.encoder or len(windows) <= _UNROLLED_UP_TO:
                return unrolled({**self.weights, **self.encoder}, windows)
            return run_network(self.network, self.weights, windows)
        life, failed = _trial_lives(len(windows))
        law = bare(laws_at(self.weights, self._model, windows, life, failed)["life"])
        if isinstance(law, model.CensoredWeibull):
            weibulls = torch.stack([law.log_scale, law.log_shape], -1)
            # `Forecast` has the Weibull's formulas. Float32 keeps four digits of so steep a power.
            if np.allclose(_log_density(weibulls, life, failed).exp(), law.log_prob(life).exp(), 1e-3, 1e-4):
                return weibulls
        raise refusal("A forecast, which is for a censored Weibull,", ["life"])

    def _model(self, windows: Tensor, life: Tensor, failed: Tensor) -> None:
        parts = last_layer(self.network, self.encoder, windows) if self.encoder else (self.network, windows)
        model.weibull_lstm(*parts, torch.arange(len(life)), life, failed)

    @cached_property
    def _unrolls(self) -> bool:
        shape = (_UNROLLED_UP_TO, STEPS, self.network.lstm.input_size)
        windows, lives = torch.randn(shape, generator=torch.Generator().manual_seed(0)), _trial_lives(shape[0])

        def restated(values: Weights) -> Weights:
            weights = {**{name: each[None] for name, each in values.items()}, **self.encoder}
            return {"life": _log_density(unrolled(weights, windows), *lives)}

        return "life" not in departures(restated, self._model, windows, *lives)


def last_layer(network: model.WeibullLSTM, encoder: Weights, windows: Tensor) -> tuple[nn.Module, Tensor]:
    """The network's head, and what the rest of it gives the head under the `encoder`'s weights."""
    body = deepcopy(network)
    body.add_module("head", nn.Identity())
    return nn.Sequential(OrderedDict(head=deepcopy(network.head))), run_network(body, encoder, windows)[0]


def unrolled(weights: Weights, windows: Tensor) -> Tensor:
    """The network's output as (draw, row, 2), for all draws at once. The LSTM's weights may be one draw."""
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
    return hidden @ weights["head.weight"].mT + weights["head.bias"][:, None]


def minus_brier(network: model.WeibullLSTM, windows: Tensor, life: Tensor, failed: Tensor, weights: Weights) -> float:
    """Minus the Brier score of the survival curves, wherever the outcome is known (Graf et al. 1999).

    The log density would be ruled by the one most surprising unit, and would stop training far too early.
    """
    forecast, lives = Forecast.of(Weibulls(network, weights, {})(windows)), life.numpy()
    times = np.linspace(0.02, 0.98, 25) * lives.max()
    alive, lasted = np.stack([forecast.survival(time) for time in times]), lives > times[:, None]
    return -float(np.square(alive - lasted)[lasted | (failed.numpy() > 0)].mean())


def _trial_lives(rows: int) -> tuple[Tensor, Tensor]:
    """Lives about the typical one, every other one censored."""
    return torch.linspace(0.2, 2, rows), torch.arange(1.0, rows + 1) % 2


def _log_density(weibulls: Tensor, life: Tensor, failed: Tensor) -> Tensor:
    return torch.from_numpy(Forecast.of(weibulls).log_density(life.numpy(), failed.numpy())).float()
