"""Warm-up that pools what all the chains learn, and goes on until it has settled."""

from collections.abc import Iterator
from itertools import count
from math import exp, log, sqrt

import torch
from torch import Tensor

from pyrometer.guides.whitening import Whitening
from pyrometer.inference.mcmc.kernel import KernelChains, Run
from pyrometer.inference.mcmc.metric import as_if_gaussian, diagonal, economical, fisher_scale, refitted, widest

_FIRST_WINDOWS = (5, 5, 5, 10, 10, 15, 20)  # short, as pooled gradients fit a metric from few draws
_MOST_ITERATIONS = 1000  # Stan's default warm-up
_APART = 0.5  # the variance of chains' means over a window, as a share of that within: some five effective draws each
_CROWD = 100  # latents, among which no single one's excursion into its tail delays a U-turn
_ROUNDS = 6  # in which the last step size is found


class Warmup:
    """Brings chains to the posterior, and fits their metric, step size and centring.

    It runs in windows. Within one, each chain tunes a step size of its own, since chains far apart need
    different ones. After it, the metric is refitted to the draws and gradients of all of them.
    """

    def __init__(self, chains: KernelChains, metric: Whitening | None = None) -> None:
        self.target, self.chains = chains.target, chains
        self.scale = (1 / chains.state.gradient.abs().mean(0).sqrt()).clamp(1e-10, 1)
        self.informed = metric is not None
        chains.metric = diagonal(self.scale) if metric is None else metric
        chains.step_size = torch.full_like(chains.state.log_density, 0.5 * self.target.size**-0.25)
        self.iterations = 0

    def run(self, iterations: int | None) -> Run | None:
        """Adapt for about this many iterations; or, given None, until nothing changes much. Gives the last of them."""
        chains, state = self.chains, self.chains.state
        last = 25 * chains.iterations_a_step if iterations is None else iterations // 4
        most = _MOST_ITERATIONS * chains.iterations_a_step if iterations is None else iterations - last
        if len(self.target.hierarchical) and not self.informed:
            weights = _whole_in_raw_units(torch.full_like(state.loc[0], 0.5), state.log_scale)
            chains.state = self.target.recentred(state, weights)
        with self.target.context.bar("warm-up", iterations) as self.bar:
            for number, length in enumerate(self._windows()):
                length = min(length, most - self.iterations)
                if length < 3 or chains.exhausted(0.4):
                    break
                depth_cut = max(0, (2 if self.informed else 5) - number)
                run = self._window(length, 2.5 if depth_cut else 1.5, depth_cut)
                if not depth_cut and chains.stalls(run):
                    chains.step_size = chains.step_size.median().expand(chains.count)
                    return None
                settled = self._adapt(run, number)
                if settled and iterations is None and number >= (3 if self.informed else 5):
                    break
            chains.metric = economical(chains.metric, chains.step_work)
            return self.tune_step(last)

    def _windows(self) -> Iterator[int]:
        longer = (int(30 * 1.5**number) for number in count())
        for lengths in (_FIRST_WINDOWS, longer):
            yield from (length * self.chains.iterations_a_step for length in lengths)

    def _window(self, length: int, gain: float = 0, depth_cut: int = 0) -> Run:
        thin = self.chains.iterations_a_step if length >= 3 * self.chains.iterations_a_step else 1
        runs = []
        for run in self.chains.blocks(length // thin, thin, gain, depth_cut):
            runs.append(run)
            self.bar.update(thin * run.history.shape[1])
        self.iterations += length
        return Run.joined(runs)

    def _adapt(self, run: Run, number: int) -> bool:
        """Learn from a window. True if that changed little."""
        chains, log_density = self.chains, run.field("log_density")
        half, size = log_density.shape[1] // 2, self.target.size
        level = log_density[:, half:].mean(1)
        # A chain this far below the best is in a place that holds no mass, whatever its volume.
        keeping_up = level >= level.max() - 25 - 2 * size
        if not keeping_up.all() and (sound := self.target.rounding(chains.state.position) < 1).any():
            keeping_up = sound & (level >= level[sound].max() - 25 - 2 * size)  # rounding can make up any height
        noise = sqrt(size / 2) + 1
        climbing = bool((level - log_density[:, :half].mean(1))[keeping_up].mean() > noise)
        good = keeping_up if number >= 2 else torch.ones_like(keeping_up)
        positions, gradients = (run.field(name)[good, half * climbing :] for name in ("position", "gradient"))
        roaming = min(positions.shape[:2]) < 2 or (positions.mean(1).var(0) < _APART * positions.var(1).mean(0)).all()
        too_few = self.informed and number < 3 and positions.shape[:2].numel() < size  # to improve on the search's
        change = torch.inf if too_few else self._refit(positions, gradients, number < 2 and not self.informed)
        if size > _CROWD and positions.shape[:2].numel() > 8:
            chains.widest = widest(chains.metric, positions.flatten(0, 1))
        if number >= 3 and not keeping_up.all():
            leaders = keeping_up.nonzero()[:, 0]
            own = torch.arange(len(level), device=level.device)
            source = torch.where(keeping_up, own, leaders[own % len(leaders)])
            chains.state, chains.step_size = self.target(chains.state.position[source]), chains.step_size[source]
        recentred = number >= 2 and self._recentre(positions.flatten(0, 1), gradients.flatten(0, 1))
        return bool(keeping_up.all() and not climbing and not recentred and change < 2 and roaming)

    def _refit(self, positions: Tensor, gradients: Tensor, diagonal_only: bool) -> float:
        """Refit the metric to (chain, draw, size) values. Returns how far it moved, as a ratio."""
        # Each chain about its own mean: chains in different modes say nothing of the shape of either.
        positions, gradients = ((each - each.mean(1, keepdim=True)).flatten(0, 1) for each in (positions, gradients))
        chains, old = self.chains, self.chains.metric
        gradients = gradients if chains.smooth else as_if_gaussian(positions)
        self.scale = fisher_scale(positions, gradients, self.scale)
        chains.metric = diagonal(self.scale) if diagonal_only else refitted(old, positions, gradients, chains.step_work)
        before, after = (metric.transposed(gradients).square().mean() for metric in (old, chains.metric))
        wider = old.inverse(positions).square().mean() / chains.metric.inverse(positions).square().mean()
        chains.step_size = (chains.step_size * (before / after).sqrt().nan_to_num(1).clamp(0.01, 100)).clamp(max=2)
        return float((wider * before / after).nan_to_num(torch.inf))

    def _recentre(self, positions: Tensor, gradients: Tensor) -> bool:
        """Centre each hierarchical element as far as its own data pins it down. True if that changed.

        With prior scale σ and likelihood precision q, the best weight is qσ² / (1 + qσ²). The gradient g of the
        centred coordinate gives it, since the mean of g² is 1/σ² + q.
        """
        chains, elements = self.chains, self.target.hierarchical
        if not len(elements):
            return False
        old, log_scales = self.target.centring.flat[elements], self.target.probed(positions).log_scale
        best = 1 - 1 / (gradients[:, elements] * (old * log_scales).exp()).square().mean(0).clamp(min=1)
        weights = torch.where(best < 0.45, 0, torch.where(best > 0.9, 1, best))
        weights = _whole_in_raw_units(weights, log_scales)
        for span in self.target.space.spans.values():
            site = (elements >= span.start) & (elements < span.stop)
            if site.any() and best[site].median() < 0.35:  # a lone high estimate in such a site is mostly noise
                weights[site & (best < 0.7)] = 0
        if ((weights - old).abs() > 0.3).double().mean() < 0.1:
            return False
        growth = ((weights - old) * log_scales.mean(0)).exp()
        chains.state = self.target.recentred(self.target(chains.state.position), weights)
        self.scale = self.scale.index_put([elements], self.scale[elements] * growth)
        chains.metric = chains.metric.rescaled(torch.ones_like(self.scale).index_put([elements], growth))
        return True

    def tune_step(self, iterations: int) -> Run | None:
        """Settle on one step size for all the chains, with the metric fixed. Gives the later of the iterations."""
        chains, rounds = self.chains, min(_ROUNDS, iterations)
        log_step, tried, runs = chains.step_size.log().median().item(), [], []
        for number in range(rounds):
            chains.step_size = torch.full_like(chains.step_size, exp(log_step))
            runs.append(self._window(-(-iterations // rounds)))
            rate = runs[-1].field("acceptance").nan_to_num(chains.acceptance - 0.1).mean().item()
            log_step += _step_change(rate, chains.acceptance) / sqrt(1 + number)
            tried.append(log_step)
            if chains.exhausted(0.5):
                break
        later = tried[len(tried) // 2 :] or [log_step]
        chains.step_size = torch.full_like(chains.step_size, exp(sum(later) / len(later)))
        return Run.joined(runs[1:]) if len(runs) > 1 else None


def _step_change(rate: float, goal: float) -> float:
    """In the log step size. The odds against acceptance go roughly as the step's square."""
    rate = min(max(rate, 0.02), 1 - (1 - goal) / 20)
    return min(max(log(rate / (1 - rate) * (1 - goal) / goal) / 2, -1.5), 1)


def _whole_in_raw_units(weights: Tensor, log_scales: Tensor) -> Tensor:
    """A part-centred coordinate mixes c loc with scale^c, which are in proportion only where the scale is near 1."""
    return torch.where(log_scales.mean(0).abs() > 5, (weights >= 0.5).to(weights), weights)
