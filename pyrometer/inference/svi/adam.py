"""Stochastic gradient ascent that sets its own rate, and stops when it has converged."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import sqrt

import numpy as np
import torch
from torch import Tensor

from pyrometer.data.records import stored

Gradient = Callable[[Tensor, int], tuple[float, Tensor]]
_HALVINGS = 4  # of the rate, before the ascent may stop
_FIRST_WINDOW = 30  # steps: three times the memory of Adam's mean, so that a window's average has settled
_NEGLIGIBLE = 0.02  # nats


@stored("ascent")
@dataclass
class Adam:
    """Adam in windows, with iterates averaged over each (Polyak and Juditsky 1992).

    While a window's ELBO beats the last one's, the rate holds, and a parameter that is still travelling one way
    has its own rate doubled. On a plateau the rate halves and windows lengthen. It has converged once the rate
    has halved four times, and halving it gains nothing more.
    """

    position: Tensor
    rate: float
    mean: Tensor
    square: Tensor
    boost: Tensor
    average: Tensor
    history: list[float] = field(default_factory=list)
    levels: list[tuple[float, float]] = field(default_factory=list)  # each window's ELBO, and its error
    halvings: int = 0
    fresh: bool = False  # whether the last window was followed by a halving
    converged: bool = False

    @classmethod
    def starting_at(cls, position: Tensor, rate: float, unit: Tensor | None = None) -> "Adam":
        zero, boost = torch.zeros_like(position), torch.ones_like(position) if unit is None else unit
        return cls(position.clone(), rate, zero, zero.clone(), boost, position.clone())

    @property
    def window(self) -> int:
        return int(_FIRST_WINDOW * 1.6 ** min(self.halvings, _HALVINGS + 1))

    def climb(self, gradient: Gradient, steps: int) -> None:
        """One window of Adam's steps. A step whose ELBO or gradient is not finite is skipped."""
        total, rate = torch.zeros_like(self.position), self.rate * self.boost
        for _ in range(steps):
            elbo, grad = gradient(self.position, len(self.history))
            self.history.append(elbo)
            if np.isfinite(elbo):
                warm = len(self.history)
                self.mean.lerp_(grad, 0.1)
                self.square.lerp_(grad * grad, max(0.02, 1 / warm))
                ramp = min(1, warm / 10)
                self.position.addcdiv_(self.mean * rate, self.square.sqrt().add_(1e-8), value=ramp)
            total += self.position
        self.average = total / steps

    def judge(self, before: Tensor, steps: int, may_slow: bool, may_hasten: bool, slight: float = 0) -> None:
        """Adjust the rates after a window of `steps` that began at `before`. A `slight` gain counts as none."""
        recent = np.array(self.history[-steps:])
        recent = recent[np.isfinite(recent)]
        if len(recent) < max(2, steps / 2):  # it has stepped out of where the ELBO is finite
            self.position, self.average, self.rate = before, before, self.rate / 2
            self.mean.zero_()
            return
        # From successive differences, so that a trend does not pass for noise.
        self.levels.append((float(recent.mean()), float(np.diff(recent).std() / sqrt(2 * len(recent)))))
        drift = (self.position - before).abs() / (self.rate * self.boost * steps)
        if may_hasten:
            self.boost = torch.where(
                drift > 0.6, 2 * self.boost, torch.where(self.boost > 1, self.boost / 2, self.boost)
            )
            self.boost.clamp_(max=1e6)
        if len(self.levels) < 2 or not may_slow:
            return
        (old, old_error), (new, error) = self.levels[-2:]
        gain, noise = new - old, sqrt(old_error**2 + error**2)
        # A slow climb hides in one window's noise, so a travelling parameter holds the rate, while that pays.
        pays = len(self.levels) < 12 or new - self.levels[-12][0] > max(2 * noise, _NEGLIGIBLE)
        travelling = bool((drift > 0.4).any()) and gain > -noise and pays and max(20 * gain, noise) > _NEGLIGIBLE
        improving = (travelling or gain > max(2 * noise, _NEGLIGIBLE)) and (gain > slight or not slight)
        self.converged = not improving and self.halvings >= _HALVINGS and self.fresh
        self.fresh = not improving
        if not improving:
            self.rate, self.halvings = self.rate / 2, self.halvings + 1
