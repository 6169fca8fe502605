"""NUTS or Metropolis within Gibbs: the continuous sites move given the others, which then move given them."""

from dataclasses import replace
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from pyrometer.diagnostics.findings import Diagnostics
from pyrometer.inference.discrete.terms import Values
from pyrometer.inference.engine import Batched, Packed
from pyrometer.inference.gibbs.sitewise import SitewiseChains
from pyrometer.inference.mcmc.metropolis import Metropolis, Walk, WalkChains
from pyrometer.inference.mcmc.nuts import NUTS, NutsChains
from pyrometer.inference.mcmc.sampler import Chains, Record
from pyrometer.inference.mcmc.warmup import Warmup
from pyrometer.inference.method import Context
from pyrometer.inference.posterior import Sites
from pyrometer.inference.problem import Problem
from pyrometer.inference.target.density import Evaluation, Target, space_of


class ConditionalTarget(Target):
    """The density of the continuous sites that `others` does not draw, given those that it does."""

    def __init__(self, others: SitewiseChains, context: Context) -> None:
        terms, given = others.terms, others.given()
        self.others, self.given = others, Packed.of(given)
        self.held = {name: values[0] for name, values in given.items()}
        model = poutine.condition(terms.problem.model, self.held)
        space = space_of(Problem(model, *terms.problem.args, **terms.problem.kwargs), context)
        space.padded = terms.padded  # or the two halves of a sweep would follow different densities
        # A position must keep its meaning when the other sites move, or else be worked out again.
        self.moving = bool(terms.bounded & space.latents.keys())
        for name, latent in space.latents.items():
            free = not terms.parents[name] and not terms.maybe[name] and not self.moving
            transform = None if name in terms.bounded else latent.transform
            space.latents[name] = replace(latent, hierarchical=latent.hierarchical and free, transform=transform)
        super().__init__(space, context, recentre=True)
        self.evaluate = Batched(self._evaluate_given, context.engine)
        self.values = Batched(self._values_given, context.engine)
        self.position = Batched(self._position_given, context.engine)

    @property
    def conditions(self) -> tuple[Packed, ...]:
        return self.centring, self.given

    def probed(self, positions: Tensor) -> Packed:
        """Given the first chain's values of the other sites."""
        return self.evaluate(
            positions, self.centring, Packed(self.given.layout, self.given.flat[:, [0] * len(positions)])
        )

    def traced(self, position: Tensor, space: Any = None) -> Any:
        self._hold({name: values[0] for name, values in self.given.unpack().items()})
        return super().traced(position, space)

    def alternate(self, state: Packed) -> Packed:
        """Sweep the other sites given `state`, and evaluate the same continuous values under the result."""
        position, others = state.position, self.others
        values = self.values(position, *self.conditions)
        others.rest |= {name: each.to(others.rest[name].dtype) for name, each in values.unpack().items()}
        others.sweep()
        self.given = Packed.of(others.given())
        return self(self.position(values, self.given) if self.moving else position)

    def _hold(self, given: Values) -> None:
        self.held.update({name: value.to(self.held[name].dtype) for name, value in given.items()})

    def _evaluate_given(self, position: Tensor, centring: Tensor, given: Values) -> Evaluation:
        self._hold(given)
        return self._evaluate(position, centring)

    def _values_given(self, position: Tensor, centring: Tensor, given: Values) -> Values:
        self._hold(given)
        with torch.no_grad():
            return self.space.constrain(position, self.weights(centring)).values

    def _position_given(self, values: Values, given: Values) -> Tensor:
        self._hold(given)
        return self.space.unconstrain({n: value.to(self.space.latents[n].dtype) for n, value in values.items()})


class _Alternating:
    """Makes every transition of a kernel, in warm-up too, alternate with a sweep of the other sites."""

    target: Any
    interleaved = True

    def between(self, state: Packed) -> Packed:
        return self.target.alternate(self._kernel().between(state))

    def next_draws(self, most: int, thin: int) -> Record:
        """The other sites' record is of the sweep that goes first, which holds the last draw's continuous values."""
        for _ in range(thin):
            record = self._kernel().next_draws(1, 1)
        return record | {name: values[:, None] for name, values in self.target.others.record().items()}

    def sites(self, kept: Record) -> Sites:
        return self.target.others.sites(kept)

    def review(self, kept: Record) -> Diagnostics:
        return self.target.others.review(kept) + self._kernel().review(kept)

    def _kernel(self) -> Any:
        return super()


class _Nuts(_Alternating, NutsChains):
    pass


class _Walk(_Alternating, WalkChains):
    pass


def within(kernel: NUTS | Metropolis, others: SitewiseChains, context: Context) -> Chains:
    """Warmed-up chains in which `kernel` draws the continuous sites that `others` does not."""
    others.warm_up(2)
    others.leave_the_impossible()  # where the kernel could not start
    target = ConditionalTarget(others, context)
    state = target.starts(len(others.states))
    if isinstance(kernel, NUTS):
        return _Nuts(kernel, target, state)
    chains = _Walk(target, Walk(target), state)
    Warmup(chains).run(kernel.warmup)
    return chains
