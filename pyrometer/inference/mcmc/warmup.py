"""Warm-up that pools what all the chains learn, and goes on until it has settled."""

from collections.abc import Iterator
from itertools import count
from math import sqrt
from typing import Protocol

import torch
from torch import Tensor

from pyrometer.guides.whitening import Whitening
from pyrometer.inference.engine import Packed
from pyrometer.inference.mcmc.metric import as_if_gaussian, diagonal, fisher_scale, refitted
from pyrometer.inference.target.density import Target

_FIRST_WINDOWS = (5, 5, 5, 10, 10, 15, 20)  # short, as pooled gradients fit a metric from few draws
_MOST_ITERATIONS = 1000  # Stan's default warm-up


class MarkovKernel(Protocol):
    """A Markov kernel with a step size and a metric."""

    acceptance: float  # the rate to aim for
    smooth: bool  # whether the density's gradient tells of its shape, which it does not where that jumps
    iterations_a_step: int  # how many of its iterations go as far as one of NUTS

    def move(self, state: Packed, step_size: Packed, metric: Packed, depth_cut: int) -> tuple[Packed, Tensor]:
        """The next state, and each chain's acceptance. `depth_cut` falls to 0 as the metric becomes trustworthy."""

    def exhausted(self, share: float) -> bool:
        """Whether it has spent this share of its budget."""

    def stalls(self, states: list[Packed], step_size: Tensor) -> bool:
        """Whether a window's states show that no more tuning will help."""


class Warmup:
    """Brings chains to the posterior, and fits their metric, step size and centring.

    It runs in windows. Within one, each chain tunes a step size of its own, since chains far apart need
    different ones. After it, the metric is refitted to the draws and gradients of all of them.
    """

    def __init__(self, target: Target, kernel: MarkovKernel, state: Packed, metric: Whitening | None = None) -> None:
        self.target, self.kernel, self.state = target, kernel, state
        self.scale = (1 / state.gradient.abs().mean(0).sqrt()).clamp(1e-10, 1)
        self.informed = metric is not None
        self.metric = diagonal(self.scale) if metric is None else metric
        self.step_size = torch.full_like(state.log_density, 0.5 * target.size**-0.25)
        self.iterations = 0

    def run(self, iterations: int | None) -> None:
        """Adapt for about this many iterations; or, given None, until nothing changes much."""
        last = (25 if iterations is None else iterations // 4) * (
            self.kernel.iterations_a_step if iterations is None else 1
        )
        most = _MOST_ITERATIONS * self.kernel.iterations_a_step if iterations is None else iterations - last
        if len(self.target.hierarchical) and not self.informed:
            self.state = self.target.recentred(
                self.state, _whole_in_raw_units(torch.full_like(self.state.loc[0], 0.5), self.state.log_scale)
            )
        with self.target.context.bar("warm-up", iterations) as self.bar:
            for number, length in enumerate(self._windows()):
                length = min(length, most - self.iterations)
                if length < 3 or self.kernel.exhausted(0.4):
                    break
                depth_cut = max(0, (2 if self.informed else 5) - number)
                states = self._window(length, depth_cut)
                if not depth_cut and self.kernel.stalls(states, self.step_size):
                    self.step_size = self.step_size.median().expand(len(self.step_size))
                    return
                settled = self._adapt(states, number)
                if settled and iterations is None and number >= (3 if self.informed else 5):
                    break
            self.tune_step(last)

    def _windows(self) -> Iterator[int]:
        longer = (int(30 * 1.3**number) for number in count())
        for lengths in (_FIRST_WINDOWS, longer):
            yield from (length * self.kernel.iterations_a_step for length in lengths)

    def _window(self, length: int, depth_cut: int) -> list[Packed]:
        metric, states = Packed.shared(self.metric), []
        for iteration in range(length):
            self.state, acceptance = self.kernel.move(self.state, Packed.of(self.step_size), metric, depth_cut)
            gain = (2.5 if depth_cut else 1.5) / sqrt(1 + iteration / 2)
            self.step_size = self.step_size * (gain * (acceptance - self.kernel.acceptance)).exp()
            if (iteration + 1) % self.kernel.iterations_a_step == 0 or length < 3 * self.kernel.iterations_a_step:
                states.append(self.target(self.state.position) if len(self.target.hierarchical) else self.state)
            self.bar.update()
        self.iterations += length
        self.state = states[-1]
        return states

    def _adapt(self, states: list[Packed], number: int) -> bool:
        """Learn from a window's states. True if that changed little."""
        log_density = torch.stack([state.log_density for state in states])
        half, size = len(states) // 2, self.target.size
        level = log_density[half:].mean(0)
        # A chain this far below the best is in a place that holds no mass, whatever its volume.
        keeping_up = level >= level.max() - 25 - 2 * size
        if not keeping_up.all() and (sound := self.target.rounding(self.state.position) < 1).any():
            keeping_up = sound & (level >= level[sound].max() - 25 - 2 * size)  # rounding can make up any height
        noise = sqrt(size / 2) + 1
        climbing = (level - log_density[:half].mean(0))[keeping_up].mean() > noise
        recent = states[half:] if climbing else states
        good = keeping_up if number >= 2 else torch.ones_like(keeping_up)
        positions, gradients = (
            torch.stack([getattr(state, name)[good] for state in recent]) for name in ("position", "gradient")
        )
        change = self._refit(positions, gradients, diagonal_only=number < 2 and not self.informed)
        if number >= 3 and not keeping_up.all():
            leaders = keeping_up.nonzero()[:, 0]
            own = torch.arange(len(level), device=level.device)
            source = torch.where(keeping_up, own, leaders[own % len(leaders)])
            self.state, self.step_size = self.target(self.state.position[source]), self.step_size[source]
        recentred = number >= 2 and self._recentre(recent, good)
        return bool(keeping_up.all() and not climbing and not recentred and change < 2)

    def _refit(self, positions: Tensor, gradients: Tensor, diagonal_only: bool) -> float:
        """Refit the metric to (draw, chain, size) values. Returns how far it moved, as a ratio."""
        # Each chain about its own mean: chains in different modes say nothing of the shape of either.
        positions, gradients = ((values - values.mean(0)).flatten(0, 1) for values in (positions, gradients))
        gradients = gradients if self.kernel.smooth else as_if_gaussian(positions)
        self.scale = fisher_scale(positions, gradients, self.scale)
        old, self.metric = (
            self.metric,
            (diagonal(self.scale) if diagonal_only else refitted(self.metric, positions, gradients)),
        )
        before, after = (metric.transposed(gradients).square().mean() for metric in (old, self.metric))
        wider = old.inverse(positions).square().mean() / self.metric.inverse(positions).square().mean()
        self.step_size = self.step_size * (before / after).sqrt().nan_to_num(1).clamp(0.01, 100)
        self.step_size = self.step_size.clamp(max=2)
        return float((wider * before / after).nan_to_num(torch.inf))

    def _recentre(self, states: list[Packed], good: Tensor) -> bool:
        """Centre each hierarchical element as far as its own data pins it down. True if that changed.

        With prior scale σ and likelihood precision q, the best weight is qσ² / (1 + qσ²). The gradient g of the
        centred coordinate gives it, since the mean of g² is 1/σ² + q.
        """
        elements = self.target.hierarchical
        if not len(elements):
            return False
        old = self.target.centring.flat[elements]
        gradients = torch.cat([(state.gradient[:, elements] * (old * state.log_scale).exp())[good] for state in states])
        best = 1 - 1 / gradients.square().mean(0).clamp(min=1)
        weights = torch.where(best < 0.45, 0, torch.where(best > 0.9, 1, best))
        weights = _whole_in_raw_units(weights, self.state.log_scale[good])
        for span in self.target.space.spans.values():
            site = (elements >= span.start) & (elements < span.stop)
            if site.any() and best[site].median() < 0.35:  # a lone high estimate in such a site is mostly noise
                weights[site & (best < 0.7)] = 0
        if ((weights - old).abs() > 0.3).double().mean() < 0.1:
            return False
        growth = ((weights - old) * self.state.log_scale[good].mean(0)).exp()
        self.state = self.target.recentred(self.state, weights)
        self.scale = self.scale.index_put([elements], self.scale[elements] * growth)
        self.metric = self.metric.rescaled(torch.ones_like(self.scale).index_put([elements], growth))
        return True

    def tune_step(self, iterations: int) -> None:
        """Settle on one step size for all the chains, with the metric fixed."""
        metric, log_step, tried = Packed.shared(self.metric), self.step_size.log().median(), []
        for iteration in range(iterations):
            step_size = Packed.of(log_step.exp().expand(len(self.step_size)))
            self.state, acceptance = self.kernel.move(self.state, step_size, metric, 0)
            miss = (acceptance.mean() - self.kernel.acceptance) / max(1 - self.kernel.acceptance, 0.2) / 5
            log_step = log_step + 2 * miss / sqrt(1 + iteration / 2)
            tried.append(log_step)
            if self.kernel.exhausted(0.5):
                break
        if tried:
            self.step_size = torch.stack(tried[len(tried) // 2 :]).mean().exp().expand(len(self.step_size))
        self.iterations += len(tried)


def _whole_in_raw_units(weights: Tensor, log_scales: Tensor) -> Tensor:
    """A part-centred coordinate mixes c loc with scale^c, which are in proportion only where the scale is near 1."""
    return torch.where(log_scales.mean(0).abs() > 5, (weights >= 0.5).to(weights), weights)
