"""The No-U-Turn sampler, over many chains at once."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from math import ceil, log2
from typing import ClassVar

import torch
from torch import Tensor

from pyrometer.data.records import stored
from pyrometer.diagnostics.findings import Diagnostics, check
from pyrometer.diagnostics.hamiltonian import review_divergences, review_energy
from pyrometer.errors import InputError
from pyrometer.guides.whitening import Whitening
from pyrometer.inference import budgets
from pyrometer.inference.engine import Packed
from pyrometer.inference.engine.control import State
from pyrometer.inference.mcmc.jumps import JOINS
from pyrometer.inference.mcmc.kernel import KernelChains, Run, scalar
from pyrometer.inference.mcmc.metric import DENSE_UP_TO
from pyrometer.inference.mcmc.pyro_own import PyroChains
from pyrometer.inference.mcmc.sampler import Chains, Plan, Record, Sampler
from pyrometer.inference.mcmc.trajectory import Draw
from pyrometer.inference.mcmc.transition import Transition
from pyrometer.inference.mcmc.warmup import Warmup
from pyrometer.inference.method import Context
from pyrometer.inference.problem import Problem
from pyrometer.inference.target.audit import audit
from pyrometer.inference.target.density import Target, space_of
from pyrometer.inference.target.search import searched_start
from pyrometer.inference.target.stalls import review_continuity, review_propriety

_FAR_ENOUGH = 2.0  # whitened time: a quarter of an orbit is 1.57, and a U-turn comes at 3.14
_TRIAL = 60  # draws with shortened trajectories, after which they get their length back if
_SLUGGISH = 0.5  # any lag-1 autocorrelation is above this
_MANY, _SUPERCHAINS = 64, 8  # from this many chains up, they start in groups and are judged by nested R-hat
_CRAWLING, _COLLAPSED = 0.02, 1e-5  # step sizes, where the metric has made the posterior's sds about 1
_STALLED_DEPTH = 4  # a run that has no hope still returns some draws, cheaply
_ACCEPTANCES = (0.8, 0.9, 0.97)  # Stan's default, then those at which steps are refined too
_ROUGH = 0.015  # of warm-up's last trajectories: so many divergences will not pass
_GENEROUS = 16_000  # draws, which leave a mean an error of 0.01 sd
_STRIDE, _LONGEST_STRIDE = 0.3, 32  # between a tree's points: whitened time, and steps


@stored("nuts")
@dataclass(frozen=True, kw_only=True)
class NUTS(Sampler):
    """Hamiltonian Monte Carlo that chooses its own trajectory lengths, step size and mass matrix.

    Leapfrog steps follow H(x, r) = -log p(x) + ½ rᵀ M⁻¹ r until a U-turn, and a point is drawn in proportion to
    exp(-H) (Hoffman and Gelman 2014; Betancourt 2017). Discrete sites are summed out, and drawn afterwards. It breaks
    on separate modes, between which chains do not move, and on funnels that no centring straightens; R-hat and
    divergences then say so.

    target_accept: left out, it starts at 0.8; if trajectories diverge it rises, and steps are refined.
    max_depth: a trajectory has at most 2^max_depth steps.
    reparameterize: centre or decentre each element of hierarchical sites, as its data suggests.
    jumps: if chains sit in separate modes, add moves between them, and so weigh the modes.
    """

    name: ClassVar[str] = "nuts"
    target_accept: float | None = None
    max_depth: int = 10
    reparameterize: bool = True
    jumps: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target_accept is not None and not 0 < self.target_accept < 1:
            raise InputError(f"target_accept must lie between 0 and 1, not {self.target_accept!r}.")
        if self.max_depth < 1:
            raise InputError(f"max_depth must be at least 1, not {self.max_depth!r}.")

    def start(self, problem: Problem, context: Context) -> Chains:
        own = context.engine == "pyro"
        target = Target(space_of(problem, context), context, recentre=self.reparameterize and not own)
        if own:
            warmup = 400 if self.warmup is None else self.warmup
            return PyroChains(target, self.chains or 2, warmup, self.target_accept or 0.8, self.max_depth)
        state = target.spread_chains(self.chains)
        if target.is_fast and target.size <= DENSE_UP_TO:
            chains = NutsChains(self, target, *searched_start(target, len(state.log_density)))
        else:
            chains = NutsChains(self, target, state)
        if chains.native and not problem.scenario:
            chains.lengthen()
        return chains


class NutsChains(KernelChains):
    audited = refining = False
    recorded = tuple(name for name in Draw._fields if name != "gradient")

    def __init__(
        self,
        method: NUTS,
        target: Target,
        state: Packed,
        metric: Whitening | None = None,
        budget: float = budgets.SAMPLING,
        draws: int | None = None,
    ) -> None:
        super().__init__(target, state, target.evaluate.lanes)
        self.method, self.allowed, self.depth, self.length = method, budget, method.max_depth, 32
        # Chains that are many only because the threads are must pass the usual R-hat, which is the stricter.
        nested = self.count >= _MANY and not self.count % _SUPERCHAINS and bool(method.chains or state.flat.is_cuda)
        fewest, most = (50, 1000) if nested else (250, 8000)
        self.plan = Plan(draws=draws or max(4000 // self.count, fewest), max_draws=max(64_000 // self.count, most))
        if nested:
            self.superchains = _SUPERCHAINS
            self.state = target(state.position[:_SUPERCHAINS].repeat_interleave(self.count // _SUPERCHAINS, 0))
        self.acceptance, *self.cautious = [method.target_accept] if method.target_accept else _ACCEPTANCES
        self.stall, self.joins, self.trial = Diagnostics(), JOINS * method.jumps, list[Tensor]()
        self.warm = Warmup(self, metric)
        last = self.warm.run(method.warmup)
        if self.stall.ok and last and target.size <= DENSE_UP_TO and last.field("diverged").double().mean() > 0.05:
            self.stall = audit(target, last.field("position"))
        self._fix_depth(last)
        if self.stall.ok and self.cautious and last and last.field("diverged").double().mean() > _ROUGH:
            self._take_care()

    def lengthen(self) -> None:
        """Plan more draws where they cost less than setting up did, and will not weigh on predictions."""
        prototype = self.target.space.prototype
        scalars = self.target.size + sum(shape.numel() for shape in prototype.deterministic.values())
        checks = self.count * (budgets.CHECKED_SCALAR * min(scalars, 100) + budgets.SCREENED_SCALAR * scalars)
        cheap = budgets.SPARE / (self.cost * self.length + checks)
        data = sum(torch.as_tensor(site["value"]).numel() for site in prototype.observed.values())
        most = min(_GENEROUS, budgets.SPARE_PREDICTIONS / max(data, 1)) / self.count
        self.plan = replace(self.plan, draws=max(self.plan.draws, int(min(cheap, most)) // 50 * 50))

    def _fix_depth(self, last: Run | None) -> None:
        """On a posterior that the metric has made round, the last doubling before a U-turn is wasted.

        It carries a chain to the far side, which costs half of all the work and leaves spreads and tails worse
        explored. So if warm-up's trajectories all turned by then, they are stopped one doubling sooner.
        """
        depth = ceil(log2(1 + _FAR_ENOUGH / max(self.step_size[0].item(), 1e-9)))
        lengths = last.field("steps") if last else torch.zeros(0)
        turned = lengths.numel() >= 100 and (lengths >= 2 ** (depth + 1)).double().mean() <= 0.01
        depth = _STALLED_DEPTH if not self.stall.ok else depth if turned else self.method.max_depth
        self.depth, self.trial = min(self.method.max_depth, depth), []

    def settings(self, depth_cut: int) -> State:
        # Long trajectories under a poor metric cost much and teach little.
        depth = min(self.depth, max(9 - depth_cut, 5)) if depth_cut else self.depth
        step = max(self.step_size.median().item(), 1e-9)
        # Among many latents a U-turn that falls between two doublings is missed, and so may every later one be.
        depth = ceil(min(depth, max(log2(1 + _FAR_ENOUGH * self.widest / step), 3)))
        stride = 1 if depth_cut else 2 ** int(log2(max(_STRIDE / step, 1)))
        self.stride = min(stride, _LONGEST_STRIDE, 2 ** max(depth - 3, 0))
        most = 2**depth // self.stride - 1
        return scalar(most, self.step_size), scalar(self.stride - 1, self.step_size), *super().settings(depth_cut)

    def transition(self) -> Transition:
        return Transition(self.target, self.method.max_depth, self.refining)

    @property
    def form(self) -> Hashable:
        return self.refining, super().form

    def lengths(self, run: Run) -> Tensor:
        return run.field("steps") + run.field("refinements")

    def stalls(self, run: Run) -> bool:
        positions, gradients = (run.field(name).transpose(0, 1).flatten(0, 1) for name in ("position", "gradient"))
        if self.target.space.has_flat:
            self.stall = review_propriety(self.target, positions, gradients)
        step = self.step_size.median().item()
        if self.stall.ok and step < _CRAWLING and run.field("steps").mean() > 2**self.method.max_depth / 8:
            self.stall = review_continuity(self.target, positions)
            if self.stall.ok:
                self.stall = check(
                    step > _COLLAPSED or self.warm.iterations < 100,
                    "step_collapsed",
                    f"The step size collapsed to {step:.1g}, so the chains cannot move. Look for a density that is "
                    "unbounded, or rough with rounding, and for a gradient that is not the density's.",
                )
        return not self.stall.ok

    @property
    def budget(self) -> float:
        return self.allowed if self.stall.ok else 0

    def next_draws(self, most: int, thin: int) -> Record:
        tried = sum(each.shape[1] for each in self.trial)
        on_trial = self.depth < self.method.max_depth and self.stall.ok and tried < _TRIAL
        record = super().next_draws(min(most, _TRIAL - tried) if on_trial else most, thin)
        if on_trial:
            self.trial.append(record["position"])
            whole = tried + record["position"].shape[1] == _TRIAL
            if whole and _lag_one_autocorrelation(torch.cat(self.trial, 1)) > _SLUGGISH:
                self.depth = self.method.max_depth
        return record

    def retuned(self, kept: Record) -> bool:
        diverging, positions = kept["diverged"].numpy(force=True), kept["position"].numpy(force=True)
        # Divergences too few to fail the check can still cut a tail off, so a cheap run refines its steps for any two.
        stubborn = diverging.sum() > 1 and not self.exhausted(0.02)
        if not self.cautious or self.exhausted(0.3) or (review_divergences(diverging, positions).ok and not stubborn):
            return False
        self.stall = audit(self.target, kept["position"])  # a shorter step is no cure for where the model fails
        if not self.stall.ok:
            return False
        self._take_care()
        return True

    def _take_care(self) -> None:
        self.acceptance, self.step_size, self.depth = self.cautious.pop(0), self.step_size / 1.5, self.method.max_depth
        self.refining = True
        self._fix_depth(self.warm.tune_step(48))

    def review(self, kept: Record) -> Diagnostics:
        audited = audit(self.target, kept["position"], self.audited) if self.stall.ok else self.stall
        self.audited = audited.ok
        traces = {name: kept[name].numpy(force=True) for name in ("log_density", "energy", "steps")}
        traces["diverging"] = kept["diverged"].numpy(force=True)
        depth_hits = int((kept["steps"] >= 2**self.method.max_depth - self.stride).sum())
        figures = {
            "depth_hits": depth_hits,
            "acceptance": float(kept["acceptance"].nanmean()),
            "step_size": float(self.step_size[0]),
            "warmup": self.warm.iterations,
            "gradients": int(self.gradients * self.count),
        }
        figures |= {"superchains": self.superchains} if self.superchains else {}
        hit = f"{depth_hits} trajectories reached the depth limit. That costs time, not accuracy."
        found = Diagnostics(notes=(hit,) if depth_hits else (), figures=figures, traces=traces)
        energy = review_energy(traces["diverging"], traces["energy"], kept["position"].numpy(force=True))
        return audited + energy + found + self.target.notes


def _lag_one_autocorrelation(positions: Tensor) -> float:
    """The greatest lag-1 autocorrelation of positions shaped (chain, draw, size)."""
    deviations = positions - positions.mean((0, 1))
    return ((deviations[:, 1:] * deviations[:, :-1]).mean((0, 1)) / deviations.square().mean((0, 1))).max().item()
