"""The No-U-Turn sampler, over many chains at once."""

from collections import deque
from dataclasses import dataclass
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
from pyrometer.inference.mcmc.jumps import JOINS, Joinable
from pyrometer.inference.mcmc.metric import DENSE_UP_TO
from pyrometer.inference.mcmc.pyro_own import PyroChains
from pyrometer.inference.mcmc.sampler import Chains, Plan, Record, Sampler
from pyrometer.inference.mcmc.trajectory import Transition, Tree
from pyrometer.inference.mcmc.warmup import Warmup
from pyrometer.inference.method import Context
from pyrometer.inference.posterior import Sites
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
_ACCEPTANCES = (0.8, 0.93, 0.99)  # Stan's default, then steps towards the 0.99 that its manual advises
_STATISTICS = Tree._fields[Tree._fields.index("log_density") : Tree._fields.index("stopped") + 1]


@stored("nuts")
@dataclass(frozen=True, kw_only=True)
class NUTS(Sampler):
    """Hamiltonian Monte Carlo that chooses its own trajectory lengths, step size and mass matrix.

    Leapfrog steps follow H(x, r) = -log p(x) + ½ rᵀ M⁻¹ r until a U-turn, and a point is drawn in proportion to
    exp(-H) (Hoffman and Gelman 2014; Betancourt 2017). Discrete sites are summed out, and drawn afterwards. It breaks
    on separate modes, between which chains do not move, and on funnels that no centring straightens; R-hat and
    divergences then say so.

    target_accept: left out, it starts at 0.8 and rises if trajectories diverge.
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
            return NutsChains(self, target, *searched_start(target, len(state.log_density)))
        return NutsChains(self, target, state)


class NutsChains(Joinable):
    iterations_a_step = 1
    smooth = gives_up = True
    audited = False

    def __init__(
        self,
        method: NUTS,
        target: Target,
        state: Packed,
        metric: Whitening | None = None,
        budget: float = budgets.SAMPLING,
        draws: int | None = None,
    ) -> None:
        self.method, self.target, self.budget = method, target, budget
        self.tier, self.reason = target.evaluate.tier, target.evaluate.reason
        self.count = len(state.log_density)
        self.plan = Plan(draws=draws or max(4000 // self.count, 50), max_draws=max(64_000 // self.count, 1000))
        if self.count >= _MANY and not self.count % _SUPERCHAINS:
            self.superchains = _SUPERCHAINS
            state = target(state.position[:_SUPERCHAINS].repeat_interleave(self.count // _SUPERCHAINS, 0))
        self.acceptance, *self.cautious = [method.target_accept] if method.target_accept else _ACCEPTANCES
        self.transition = Transition(target)
        self.lengths: list[Tensor] = []
        self.latest: deque[Packed] = deque(maxlen=25 if target.size <= DENSE_UP_TO else 0)
        self.stall, self.joins = Diagnostics(), JOINS * method.jumps
        self.warm = Warmup(target, self, state, metric)
        self.warm.run(method.warmup)
        if self.stall.ok and self.latest and torch.cat([tree.diverged for tree in self.latest]).double().mean() > 0.05:
            self.stall = audit(target, torch.cat([tree.position for tree in self.latest]))
        self._fix_settings()

    def _fix_settings(self) -> None:
        self.state = self.warm.state
        self.settings = (Packed.of(self.warm.step_size), Packed.shared(self.warm.metric))
        self.depth = min(self.method.max_depth, self._enough_depth() if self.stall.ok else _STALLED_DEPTH)
        self.trial: list[Tensor] = []

    def _enough_depth(self) -> int:
        """On a posterior that the metric has made round, the last doubling before a U-turn is wasted.

        It carries a chain to the far side, which costs half of all the work and leaves spreads and tails worse
        explored. So if warm-up's trajectories all turned by then, they are stopped one doubling sooner.
        """
        depth = ceil(log2(1 + _FAR_ENOUGH / max(self.warm.step_size[0].item(), 1e-9)))
        lengths = torch.cat(self.lengths[-25:]) if len(self.lengths) >= 25 else None
        turned = lengths is not None and (lengths >= 2 ** (depth + 1)).double().mean() <= 0.01
        return depth if turned else self.method.max_depth

    def move(self, state: Packed, step_size: Packed, metric: Packed, depth_cut: int) -> tuple[Packed, Tensor]:
        # Long trajectories under a poor metric cost much and teach little.
        depth = min(
            self.method.max_depth, max(10 - depth_cut - (depth_cut > 0), 5) if depth_cut else self.method.max_depth
        )
        tree = self.transition(state, step_size, metric, depth)
        self.lengths.append(tree.steps.clone())
        self.latest.append(tree)
        return tree, torch.where(tree.steps > 0, tree.acceptance / tree.steps, self.acceptance - 0.1)

    def stalls(self, states: list[Packed], step_size: Tensor) -> bool:
        positions, gradients = (
            torch.cat([getattr(each, name) for each in states]) for name in ("position", "gradient")
        )
        if self.target.space.has_flat:
            self.stall = review_propriety(self.target, positions, gradients)
        step, steps = step_size.median().item(), torch.cat(self.lengths[-len(states) :]).mean().item()
        if self.stall.ok and step < _CRAWLING and steps > 2**self.method.max_depth / 8:
            self.stall = review_continuity(self.target, positions)
            if self.stall.ok:
                self.stall = check(
                    step > _COLLAPSED or self.warm.iterations < 100,
                    "step_collapsed",
                    f"The step size collapsed to {step:.1g}, so the chains cannot move. Look for a density that is "
                    "unbounded, or rough with rounding, and for a gradient that is not the density's.",
                )
        return not self.stall.ok

    def exhausted(self, share: float = 1) -> bool:
        step = self.target.work + budgets.CALL + budgets.LATENT * self.target.size // self.target.speed
        return not self.stall.ok or self.transition.gradients * self.count * step > share * self.budget

    def step(self) -> Record:
        self.state = self.transition(self.jump(self.state), *self.settings, self.depth)
        if self.depth < self.method.max_depth and self.stall.ok and len(self.trial) < _TRIAL:
            self.trial.append(self.state.position.clone())
            if len(self.trial) == _TRIAL and _lag_one_autocorrelation(torch.stack(self.trial, 1)) > _SLUGGISH:
                self.depth = self.method.max_depth
        return {"position": self.state.copy("position"), "statistics": self.state.copy(_STATISTICS[0], _STATISTICS[-1])}

    def sites(self, kept: Record) -> Sites:
        return self.target.sites(kept["position"])

    def retuned(self, kept: Record) -> bool:
        diverging, positions = _statistics(kept)["diverged"].numpy(force=True) > 0, kept["position"].numpy(force=True)
        # Where a tail has already needed a shorter step, the few divergences that are left still cut it off.
        stubborn = self.acceptance != _ACCEPTANCES[0] and diverging.sum() > 1 and not self.exhausted(0.02)
        if not self.cautious or self.exhausted(0.3) or (review_divergences(diverging, positions).ok and not stubborn):
            return False
        self.stall = audit(self.target, kept["position"])  # a shorter step is no cure for where the model fails
        if not self.stall.ok:
            return False
        self.acceptance = self.cautious.pop(0)
        self.warm.state, self.warm.step_size = self.state, self.warm.step_size / 2
        self.warm.tune_step(60)
        self._fix_settings()
        return True

    def review(self, kept: Record) -> Diagnostics:
        audited = audit(self.target, kept["position"], self.audited) if self.stall.ok else self.stall
        self.audited = audited.ok
        positions, kept = kept["position"].numpy(force=True), _statistics(kept)
        traces = {name: kept[name].numpy(force=True) for name in ("log_density", "energy", "steps")}
        traces["diverging"] = kept["diverged"].numpy(force=True) > 0
        depth_hits = int(((kept["stopped"] == 0) & (kept["steps"] >= 2**self.method.max_depth - 1)).sum())
        figures = {
            "depth_hits": depth_hits,
            "acceptance": float(kept["acceptance"].sum() / kept["steps"].sum()),
            "step_size": float(self.warm.step_size[0]),
            "warmup": self.warm.iterations,
            "gradients": self.transition.gradients * self.count,
        }
        figures |= {"superchains": self.superchains} if self.superchains else {}
        hit = f"{depth_hits} trajectories reached the depth limit. That costs time, not accuracy."
        found = Diagnostics(notes=(hit,) if depth_hits else (), figures=figures, traces=traces)
        return audited + review_energy(traces["diverging"], traces["energy"], positions) + found + self.target.notes


def _statistics(kept: Record) -> Record:
    """They are recorded as one tensor, since on a small model a copy of each would cost a quarter of a draw."""
    return dict(zip(_STATISTICS, kept["statistics"].movedim(-1, 0).contiguous(), strict=True))


def _lag_one_autocorrelation(positions: Tensor) -> float:
    """The greatest lag-1 autocorrelation of positions shaped (chain, draw, size)."""
    deviations = positions - positions.mean((0, 1))
    return ((deviations[:, 1:] * deviations[:, :-1]).mean((0, 1)) / deviations.square().mean((0, 1))).max().item()
