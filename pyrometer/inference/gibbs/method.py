"""The `gibbs` method, which chooses the kind of sweep that a model allows."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Protocol

import numpy as np
import torch

from pyrometer.data.records import stored
from pyrometer.errors import InputError, Unsupported, unknown
from pyrometer.inference.discrete.factors import TooLarge, tabulate
from pyrometer.inference.discrete.structure import scopes
from pyrometer.inference.discrete.terms import Terms
from pyrometer.inference.gibbs.blocked import BlockedChains
from pyrometer.inference.gibbs.sitewise import Conditional, SitewiseChains
from pyrometer.inference.gibbs.within import within
from pyrometer.inference.mcmc.metropolis import Metropolis
from pyrometer.inference.mcmc.nuts import NUTS
from pyrometer.inference.mcmc.sampler import Chains, Sampler
from pyrometer.inference.method import Context, Outcome
from pyrometer.inference.problem import Problem


class Conditionals(Chains, Protocol):
    """What `Scenario.conditionals` returns: chains whose `step` sweeps the model's own conditionals."""

    on_device: bool = False  # whether they compute on the context's device, and not always on the CPU

    def start(self, chains: int | None, warmup: int | None) -> None:
        """Spread the chains out and warm them up. None leaves a setting to the model."""


@stored("gibbs")
@dataclass(frozen=True, kw_only=True)
class Gibbs(Sampler):
    """Gibbs sampling (Geman and Geman 1984), with the conditionals of discrete sites found from the model.

    Each block in turn is drawn from p(block | all else).
    It mixes slowly where sites that it draws apart are strongly dependent: block them.

    blocks: lists of discrete sites to draw jointly. Sites of one shape are joined element by element.
        Left out, an all-discrete model gets the largest blocks that `block_size` allows.
    block_size: the most joint values that a block's tables may hold.
    conditionals: `{site: function}`. Each takes a dict of one chain's latents and returns the site's full
        conditional, as a distribution. It is checked against the model.
    kernel: what draws the continuous sites that have no conditional.
    """

    name: ClassVar[str] = "gibbs"
    blocks: Sequence[Sequence[str]] | None = None
    block_size: int = 4096
    conditionals: Mapping[str, Conditional] | None = None
    kernel: Literal["nuts", "metropolis"] = "nuts"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kernel not in ("nuts", "metropolis"):
            raise unknown("kernel", self.kernel, ["nuts", "metropolis"])
        if any(isinstance(block, str) or not block for block in self.blocks or ()):
            raise InputError(f"blocks must be lists of sites, as in [['a', 'b'], ['c', 'd']], not {self.blocks!r}.")

    def run(self, problem: Problem, context: Context) -> Outcome:
        chains, on_device = self._started(problem, context)
        outcome = self.draw(chains, problem, context)
        return outcome if on_device else outcome.from_cpu(self.name, context)

    def start(self, problem: Problem, context: Context) -> Chains:
        return self._started(problem, context)[0]

    def _started(self, problem: Problem, context: Context) -> tuple[Chains, bool]:
        """The chains, and whether they are on the context's device. Sweeps found from the model are on the CPU."""
        if problem.scenario and not (self.blocks or self.conditionals):
            own: Conditionals | None = problem.scenario.conditionals(problem, context)
            if own is not None:
                own.start(self.chains, self.warmup)
                return own, own.on_device
        on_cpu = replace(context, device=torch.device("cpu"))
        terms = Terms(problem.to(on_cpu.device), frozenset(self.conditionals or ()))
        self._refuse_unserved(terms)
        kernel = (NUTS if self.kernel == "nuts" else Metropolis)(chains=self.chains, warmup=self.warmup)
        if not (terms.sites or terms.counts or self.conditionals):
            return kernel.start(problem, context), True
        return self._sweeps(terms, kernel, on_cpu), False

    def _sweeps(self, terms: Terms, kernel: NUTS | Metropolis, context: Context) -> Chains:
        conditionals, links = self.conditionals or {}, scopes(terms)
        if not terms.rest:
            with suppress(TooLarge):
                blocked = BlockedChains(
                    terms, tabulate(terms, links), self._blocks(terms), self.block_size, self.chains or 32
                )
                blocked.warm_up(100 if self.warmup is None else self.warmup)
                return blocked
        others = SitewiseChains(terms, links, self._groups(terms), conditionals, self.chains or 8, context.engine)
        if terms.rest.keys() == {*conditionals, *terms.counts}:
            others.warm_up(300 if self.warmup is None else self.warmup)
            return others
        return within(kernel, others, context)

    def _refuse_unserved(self, terms: Terms) -> None:
        if not terms.sites and not terms.rest:
            raise Unsupported("The model has no latent site, so there is nothing to infer.")
        for name in set(self.conditionals or ()) - terms.rest.keys():
            raise unknown("latent site", name, [*terms.sites, *terms.rest])
        for name in {name for block in self.blocks or () for name in block} - terms.sites.keys():
            raise unknown("discrete site", name, terms.sites)
        for name, support in terms.supports.items():
            if support.is_discrete and name not in (*terms.counts, *(self.conditionals or ())):
                raise Unsupported(
                    f"gibbs cannot list the values of {name!r}. Give Gibbs(conditionals=...) for it, "
                    "or write it as a Categorical over the values that matter."
                )

    def _blocks(self, terms: Terms) -> list[list[int]] | None:
        """The variables of each of the user's blocks, and of each other site."""
        if not self.blocks:
            return None
        return [np.concatenate([terms.sites[n].variables.ravel() for n in b]).tolist() for b in self._named(terms)]

    def _groups(self, terms: Terms) -> list[np.ndarray]:
        """For each block, the variables to draw jointly, as (group, member)."""
        groups = []
        for block in self._named(terms):
            parts = [terms.sites[name].variables for name in block]
            if len({part.shape for part in parts}) == 1:
                groups.append(np.stack([part.ravel() for part in parts], 1))
            else:
                groups.append(np.concatenate([part.ravel() for part in parts])[None])
            if len(block) > 1 and np.prod(terms.sizes[groups[-1][0]], dtype=float) > self.block_size:
                raise InputError(f"The block {list(block)} has more joint values than block_size, {self.block_size}.")
        return groups

    def _named(self, terms: Terms) -> list[Sequence[str]]:
        named = {name for block in self.blocks or () for name in block}
        return [*(self.blocks or ()), *([name] for name in terms.sites if name not in named)]
