"""Langevin dynamics: on mini-batches, or Metropolis-adjusted on all the rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import ceil
from typing import ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from pyrometer.data.records import stored
from pyrometer.density.space import Substitute
from pyrometer.diagnostics.findings import Diagnostics
from pyrometer.diagnostics.temperature import review_temperature
from pyrometer.errors import InputError
from pyrometer.guides.whitening import Whitening
from pyrometer.inference import budgets
from pyrometer.inference.engine import Batched, CachedKernel, Packed
from pyrometer.inference.mcmc.kernel import Move
from pyrometer.inference.mcmc.metropolis import Walk, WalkChains, accept
from pyrometer.inference.mcmc.sampler import Chains, Plan, Record, Sampler
from pyrometer.inference.mcmc.warmup import Warmup
from pyrometer.inference.method import Context, Outcome
from pyrometer.inference.posterior import Sites
from pyrometer.inference.problem import Problem
from pyrometer.inference.state.devices import Mover
from pyrometer.inference.svi.elbo import BatchSize, MiniBatches
from pyrometer.inference.target.audit import audit
from pyrometer.inference.target.density import Point, Target, backward, space_of
from pyrometer.inference.target.search import searched_start

_LONGEST_STEP = 0.5  # in posterior sds; beyond it, skew and heavy tails bring a visible bias
_NOISE_HEAT = 0.03  # the share of variance that the batches' noise may add
_ENOUGH_DRAWS = 2000  # R-hat falls with each chain's length, however many chains there are


class Preconditioner(Protocol):
    """A linear map Σ^½, on the last dimension of a batch of flat unconstrained vectors."""

    def forward(self, u: Tensor) -> Tensor: ...

    def transposed(self, gradient: Tensor) -> Tensor:
        """The transpose of `forward`."""


@stored("sgld")
@dataclass(frozen=True, kw_only=True)
class SGLD(Sampler):
    """x' = x + ε²/2 Σ ĝ(x) + ε Σ^½ ξ, with Σ fitted to the posterior (Welling and Teh 2011).

    ĝ comes from a mini-batch, with a control variate at the posterior's centre (Baker et al. 2019). ξ is the
    mean of this step's noise and the last's, which removes the step's bias on a Gaussian (Leimkuhler and
    Matthews 2013). Other bias grows with ε, so the verdict measures the temperature that the chains reach.

    step: ε, in posterior sds. Left out, the largest that is stable and keeps the batches' noise small.
    batch_size: rows a step, or a number for each plate by name. Left out, what the model's plates ask for.
    adjusted: accept or reject each step, on all the rows (Roberts and Tweedie 1996). There is then no bias.
    init, metric: the sites' values at the posterior's centre, and a `Preconditioner`. Together they
        replace the search, which on a very large model is slow and finds only a diagonal.
    """

    name: ClassVar[str] = "sgld"
    step: float | None = None
    batch_size: BatchSize = None
    adjusted: bool = False
    init: Mapping[str, Tensor] | None = None
    metric: Preconditioner | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step is not None and not self.step > 0:
            raise InputError(f"step must be above 0, not {self.step!r}.")
        if self.adjusted and self.batch_size is not None:
            raise InputError("adjusted=True needs all the rows at each step: leave batch_size out.")

    def run(self, problem: Problem, context: Context) -> Outcome:
        """A given metric is code, so the fit does not keep it."""
        outcome = super().run(problem, context)
        return outcome if self.metric is None else replace(outcome, method=replace(self, init=None, metric=None))

    def start(self, problem: Problem, context: Context) -> Chains:
        space = space_of(problem, context)
        if self.init is not None or self.metric is not None:
            if self.init is None or self.metric is None or self.init.keys() != space.latents.keys():
                raise InputError(f"Give metric together with init, for the sites {', '.join(space.latents)}.")
            if self.adjusted or self.batch_size is not None:
                raise InputError("With a given metric, leave adjusted and batch_size out.")
            init, metric = Mover(space.device)((dict(self.init), self.metric))
            return _Preconditioned(self, Target(space, context), space.unconstrain(init), metric)
        target = Target(space, context, recentre=True)
        state, metric = searched_start(target, len(target.spread_chains(self.chains, self.adjusted).log_density))
        if self.adjusted or metric.dense:
            chains = WalkChains(target, _Adjusted(target), state, (0.574, 4 + int(target.size ** (1 / 3))))
            Warmup(chains, metric).run(self.warmup)
            metric, state = chains.metric, chains.state
            if self.adjusted:
                if self.step:
                    chains.step_size = torch.full_like(chains.step_size, self.step)
                return chains
        return _Unadjusted(self, target, MiniBatches(space, self.batch_size), state.position, metric)


class _Adjusted(Walk):
    @staticmethod
    def _propose(point: Point, step_size: Tensor, metric: Whitening) -> Tensor:
        push = step_size / 2 * metric.transposed(point.gradient) + torch.randn_like(point.position)
        return point.position + step_size * metric.forward(push)

    @staticmethod
    def _decide(old: Point, new: Point, step_size: Tensor, metric: Whitening) -> Move:
        along = ((old.position - new.position) * (old.gradient + new.gradient)).sum() / 2
        steepness = metric.transposed(old.gradient).square().sum() - metric.transposed(new.gradient).square().sum()
        return accept(old, new, along + step_size**2 / 8 * steepness)


class _Unadjusted(Chains):
    def __init__(self, method: SGLD, target: Target, batches: MiniBatches, position: Tensor, metric: Whitening) -> None:
        self.target, self.batches, self.metric = target, batches, metric
        self.centre = target(position.mean(0).expand_as(position)).unpack()
        self.estimate = Batched(self._estimate, target.context.for_checks().engine)
        self.advance = CachedKernel(_advance)
        self.step_size = method.step or self._safe_step(position)
        self.settings = (Packed.shared(position.new_tensor(self.step_size)), Packed.shared(metric))
        self.state = Packed.of({"value": position, "noise": torch.randn_like(position), "lost": position[:, 0] * 0})
        self.steps, self.gradients = 0, self._gradients(position)
        used = self.estimate if batches.sizes else target.evaluate
        self.tier, self.reason, self.work = (
            used.tier,
            used.reason,
            (used.work if used.tier == "compiled" else target.work),
        )
        memory = max(budgets.LANGEVIN_VALUES // position.numel(), 25)
        draws, thin = min(8000 // len(position), memory), ceil(1 / self.step_size**2)
        self.plan = Plan(draws, max_draws=min(max(16 * draws, _ENOUGH_DRAWS), memory), thin=min(thin, 1000))
        for _ in range(50 * self.plan.thin if method.warmup is None else method.warmup):
            self.step()

    def _estimate(self, position: Tensor, rows: dict[str, Tensor]) -> Tensor:
        def gradient(at: Tensor) -> Tensor:
            flat = at.detach().requires_grad_()
            substitute = Substitute(self.target.space, flat, self.target.weights(self.target.centring.flat))
            log_density = self.target.space.log_density(substitute, rows)
            with backward(self.target.space):
                return torch.autograd.grad(log_density, flat)[0]

        return gradient(position) - gradient(self.centre.position[0]) + self.centre.gradient[0]

    def _gradients(self, position: Tensor) -> Tensor:
        if not self.batches.sizes:
            return self.target(position).gradient
        return self.estimate(position, Packed.shared(self.batches.next())).value

    def _safe_step(self, position: Tensor) -> float:
        exact = self.target(position).gradient
        stable = _stable_step(
            lambda move: self.metric.transposed(exact - self.target(position + self.metric.forward(move)).gradient),
            position,
        )
        errors = [
            self.metric.transposed(self._gradients(position) - exact) for _ in range(20 if self.batches.sizes else 1)
        ]
        noise = torch.cat(errors).square().mean(0).max().item()
        return min(_LONGEST_STEP, stable, 2 * (_NOISE_HEAT / max(noise, 1e-12)) ** 0.5)

    def exhausted(self) -> bool:
        return self.steps * len(self.gradients) * (self.work + 4 * budgets.CALL) > budgets.SAMPLING / 2

    def step(self) -> Record:
        self.steps += 1
        self.state = self.advance(self.state, self.gradients, *self.settings)
        position = self.state.value
        self.gradients = self._gradients(position)
        probed = slice(None, None, 1 + self.target.size // 200)
        return {
            "position": position.float() if self.target.size > 10_000 else position.clone(),
            "gradient": self.gradients[:, probed].clone(),
            "lost": self.state.lost.clone(),
        }

    def sites(self, kept: Record) -> Sites:
        return self.target.sites(kept["position"])

    def review(self, kept: Record) -> Diagnostics:
        positions, gradients = (kept["position"][..., :: 1 + self.target.size // 200].double(), kept["gradient"])
        if self.metric.dense and self.target.size <= 200:  # whitened, the measure is least noisy
            positions, gradients = self.metric.inverse(positions), self.metric.transposed(gradients)
        lost = int(np.sum(kept["lost"][:, -1].numpy(force=True)))
        found = review_temperature(positions.numpy(force=True), gradients.numpy(force=True), lost)
        found += audit(self.target, kept["position"]) if found.ok else Diagnostics()
        return found + Diagnostics(figures={"step_size": self.step_size, "acceptance": 1.0}) + self.target.notes


class _Preconditioned(Chains):
    """Chains that move in the given metric's whitened coordinates, on all the rows."""

    def __init__(self, method: SGLD, target: Target, centre: Tensor, metric: Preconditioner) -> None:
        self.target, self.centre, self.metric, self.steps = target, centre, metric, 0
        count, self.probed = method.chains or 8, slice(None, None, 1 + target.size // 200)
        self.white, self.noise = torch.randn(2, count, target.size, device=centre.device)
        self.position, self.whitened_gradient = self._evaluate(self.white)
        self.tier, self.reason = target.evaluate.tier, target.evaluate.reason
        self.step_size = method.step or min(
            _LONGEST_STEP,
            _stable_step(lambda move: self.whitened_gradient - self._evaluate(self.white + move)[1], self.white),
        )
        memory, self.budget = (
            max(budgets.LANGEVIN_VALUES // self.white.numel(), 16),
            budgets.PRECONDITIONED_MOVES // self.white.numel(),
        )
        draws = min(2000 // count + 1, memory)
        thin = max(min(ceil(2.5 / self.step_size**2), self.budget // (2 * draws)), 1)
        self.plan = Plan(draws, max_draws=memory, thin=thin)
        for _ in range(min(20 * thin, self.budget // 6) if method.warmup is None else method.warmup):
            self.step()

    def _evaluate(self, white: Tensor) -> tuple[Tensor, Tensor]:
        position = self.centre + self.metric.forward(white)
        return position, self.metric.transposed(self.target(position).gradient.to(white.dtype))

    def exhausted(self) -> bool:
        return self.steps > self.budget

    def step(self) -> Record:
        self.steps, noise = self.steps + 1, torch.randn_like(self.white)
        self.white += self.step_size / 2 * (self.step_size * self.whitened_gradient + noise + self.noise)
        (self.position, self.whitened_gradient), self.noise = self._evaluate(self.white), noise
        return {
            "position": self.position.float(),
            "white": self.white[:, self.probed].double(),
            "gradient": self.whitened_gradient[:, self.probed].double(),
        }

    def sites(self, kept: Record) -> Sites:
        space, positions = self.target.space, kept["position"]
        if space.prototype.deterministic or space.discrete or not all(v.unbounded for v in space.latents.values()):
            return self.target.sites(positions.double())
        return {  # views, since the draws are most of the memory
            name: positions[..., space.spans[name]].reshape(*positions.shape[:2], *latent.shape).numpy(force=True)
            for name, latent in space.latents.items()
        }

    def review(self, kept: Record) -> Diagnostics:
        found = review_temperature(kept["white"].numpy(force=True), kept["gradient"].numpy(force=True), 0)
        found += audit(self.target, kept["position"]) if found.ok else Diagnostics()
        return found + Diagnostics(figures={"step_size": self.step_size}) + self.target.notes


def _stable_step(response: Callable[[Tensor], Tensor], like: Tensor) -> float:
    """From the greatest curvature, by power iteration on the whitened gradient's `response` to a move."""
    direction, length = torch.randn_like(like), 1e-2 * max(1, like.shape[1] ** 0.5 / 30)  # above rounding
    for _ in range(20):
        direction = response(length * direction / direction.norm(dim=1, keepdim=True)) / length
    return (1.2 / direction.norm(dim=1).nan_to_num(1).max().sqrt()).item()


def _advance(state: dict[str, Tensor], gradient: Tensor, step_size: Tensor, metric: Whitening) -> dict[str, Tensor]:
    """One step. A chain whose step overflows stays where it is, and the loss is counted."""
    noise = torch.randn_like(gradient)
    push = step_size / 2 * metric.transposed(gradient) + (noise + state["noise"]) / 2
    kept = push.square().sum() < 1e12
    position = torch.where(kept, state["value"] + step_size * metric.forward(push), state["value"])
    return {"value": position, "noise": noise, "lost": state["lost"] + (~kept).double()}
