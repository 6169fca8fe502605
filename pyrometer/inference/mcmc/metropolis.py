"""Metropolis-Hastings, over many chains at once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from pyrometer.data.records import stored
from pyrometer.density.arithmetic import Arithmetic
from pyrometer.density.space import placing
from pyrometer.diagnostics.findings import Diagnostics
from pyrometer.errors import InputError
from pyrometer.guides.whitening import Whitening
from pyrometer.inference.engine import Batched, CachedKernel, Layout, Packed
from pyrometer.inference.mcmc.jumps import JOINS
from pyrometer.inference.mcmc.kernel import KernelChains, Move, blank_move
from pyrometer.inference.mcmc.metric import diagonal
from pyrometer.inference.mcmc.sampler import Chains, Plan, Record, Sampler
from pyrometer.inference.mcmc.warmup import Warmup
from pyrometer.inference.method import Context
from pyrometer.inference.problem import Problem
from pyrometer.inference.target.audit import audit
from pyrometer.inference.target.density import Point, Target, space_of
from pyrometer.inference.target.search import is_tiny
from pyrometer.inference.target.stalls import review_continuity

Proposal = Callable[[dict[str, Tensor]], Mapping[str, Any]]


def accept(old: Point, new: Point, correction: Tensor) -> Move:
    """Move with probability min(1, p(new) / p(old) × exp(correction))."""
    log_ratio = new.log_density - old.log_density + correction
    chance = torch.where(log_ratio < torch.inf, log_ratio.clamp(max=0).exp(), 0)
    moves = torch.rand_like(chance) < chance
    return Move._make([*(torch.where(moves, b, a) for a, b in zip(old, new, strict=True)), chance])


def best_acceptance(size: int) -> float:
    """The rate at which a random walk is most efficient: 0.44 in one dimension, falling to 0.234 in many."""
    return 0.234 + 0.206 / size


def walk_iterations(size: int) -> int:
    """How many steps of a random walk go as far as one of NUTS, capped so that warm-up stays affordable."""
    return min(3 * size + 2, 200)


class Walk:
    """One random-walk step for each chain: `Walk(target)(point, step_size, metric, *conditions)` is a `Move`."""

    def __init__(self, target: Target) -> None:
        self.target, self.gives = target, Layout.of(blank_move(target))
        self.propose, self.decide = CachedKernel(self._propose), CachedKernel(self._decide)

    @staticmethod
    def _propose(point: Point, step_size: Tensor, metric: Whitening) -> Tensor:
        return point.position + step_size * metric.forward(torch.randn_like(point.position))

    @staticmethod
    def _decide(old: Point, new: Point, step_size: Tensor, metric: Whitening) -> Move:
        return accept(old, new, torch.zeros_like(step_size))

    def __call__(self, old: Packed, step_size: Packed, metric: Packed, *conditions: Packed) -> Packed:
        new = self.target.evaluate(self.propose(old, step_size, metric), *conditions)
        return self.decide(old, new.head(self.target.point), step_size, metric)


@stored("metropolis")
@dataclass(frozen=True, kw_only=True)
class Metropolis(Sampler):
    """Propose x' ~ q(· | x), and accept with probability min(1, p(x') q(x | x') / p(x) q(x' | x)).

    The rule is Hastings's (1970).
    By default q is a Gaussian random walk in unconstrained space. Warm-up fits its covariance, and its step
    towards acceptance 0.44 in one dimension and 0.23 in many (Roberts and Rosenthal 2001). It needs about as many
    steps for each effective draw as there are latents, three times over, so it breaks down past a few dozen.

    step: a fixed sd for the walk, with no adaptation.
    proposal: your own q. It takes the continuous sites' values and returns a distribution for each, both in the
        model's own space. It need not be symmetric.
    jumps: as for `NUTS`.
    """

    name: ClassVar[str] = "metropolis"
    step: float | None = None
    proposal: Proposal | None = None
    jumps: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step is not None and not self.step > 0:
            raise InputError(f"step must be above 0, not {self.step!r}.")
        if self.step is not None and self.proposal is not None:
            raise InputError("Give a step or a proposal, not both.")

    def start(self, problem: Problem, context: Context) -> Chains:
        adapting = self.step is None and self.proposal is None
        target = Target(space_of(problem, context), context, recentre=adapting)
        state = target.spread_chains(self.chains, threaded=self.proposal is None)
        chains = WalkChains(target, _Hastings(target, self.proposal) if self.proposal else Walk(target), state)
        chains.joins = JOINS * self.jumps
        if adapting:
            chains.smooth = review_continuity(target, state.position).ok
            Warmup(chains).run(self.warmup)
            return chains
        ones = torch.ones_like(state.position)
        chains.step_size, chains.metric = (self.step or 1) * ones[:, 0], diagonal(ones[0])
        for _ in chains.blocks(100 * chains.iterations_a_step if self.warmup is None else self.warmup):
            pass
        return chains


class _Hastings:
    """A step with the user's proposal, which lives in the model's own space."""

    def __init__(self, target: Target, proposal: Proposal) -> None:
        self.target, self.proposal, self.gives = target, proposal, Layout.of(blank_move(target))
        self.propose = Batched(self._propose, target.context.for_checks().engine)
        self.decide = CachedKernel(accept)

    def _offers(self, values: dict[str, Tensor]) -> Mapping[str, Any]:
        with placing(self.target.space.device), Arithmetic(self.target.space.widening):
            offers = self.proposal(dict(values))
        if not isinstance(offers, Mapping) or offers.keys() != values.keys():
            raise InputError(f"The proposal must return a dict with a distribution for each of {', '.join(values)}.")
        return offers

    def _propose(self, point: Point) -> dict[str, Tensor]:
        space = self.target.space
        old = space.constrain(point.position)
        forth = self._offers(old.values)
        values = {name: offer.sample().to(old.values[name]) for name, offer in forth.items()}
        for name, value in values.items():
            if value.shape != old.values[name].shape:
                shapes = tuple(value.shape), tuple(old.values[name].shape)
                raise InputError(f"The proposal for {name!r} has shape {shapes[0]}, but the site has {shapes[1]}.")
        position = space.unconstrain(values)
        new, back = space.constrain(position), self._offers(values)
        odds = sum(back[n].log_prob(old.values[n]).sum() - forth[n].log_prob(values[n]).sum() for n in values)
        # Some maps clamp a value from outside the support. It then fails to come back, and is refused.
        gap = sum(((new.values[n] - values[n]).abs() / (1e-3 + values[n].abs())).sum() for n in values)
        correction = torch.where(torch.as_tensor(gap) < 1e-3, odds + old.log_jacobian - new.log_jacobian, -torch.inf)
        return {"value": position, "correction": correction}

    def __call__(self, old: Packed, *_: Packed) -> Packed:
        proposed = self.propose(old)
        return self.decide(old, self.target(proposed.value).head(self.target.point), proposed.correction)


class WalkChains(KernelChains):
    """Chains that make one proposal a step. `iterations_a_step` of their steps go about as far as one of NUTS."""

    def __init__(
        self, target: Target, walk: Walk | _Hastings, state: Packed, tuning: tuple[float, int] | None = None
    ) -> None:
        """`tuning` is the acceptance to aim for and `iterations_a_step`, where they are not a random walk's."""
        super().__init__(target, state, target.evaluate.lanes * isinstance(walk, Walk))
        self.walk = walk
        self.acceptance, self.iterations_a_step = tuning or (best_acceptance(target.size), walk_iterations(target.size))
        self.plan = Plan(
            draws=max(8000 // self.count, 100),
            max_draws=max(400_000 // self.count, 1000),
            thin=max(
                self.iterations_a_step // (1 if self.lanes and is_tiny(target) and not self.interleaved else 4), 1
            ),
        )

    def transition(self) -> Walk | _Hastings:
        return type(self.walk)(self.target) if isinstance(self.walk, Walk) else self.walk

    def review(self, kept: Record) -> Diagnostics:
        figures = {"acceptance": kept["acceptance"].mean().item(), "step_size": self.step_size[0].item()}
        traces = {"log_density": kept["log_density"].numpy(force=True)}
        return Diagnostics(figures=figures, traces=traces) + audit(self.target, kept["position"]) + self.target.notes
