"""Blocked Gibbs on tables: each block of variables is drawn jointly, by elimination, given the others.

Jensen, Kjærulff and Kong (1995), "Blocking Gibbs sampling in very large probabilistic expert systems".
Zeros in the tables can cut the states into islands, between which small blocks cannot move. So blocks are as
large as `block_size` allows and overlap. Where a zero still spans blocks, the chains must prove free.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import scipy
import torch

from pyrometer.diagnostics.findings import Diagnostics, check
from pyrometer.errors import InputError
from pyrometer.inference.discrete.elimination import Eliminated, eliminate, ordering, sample
from pyrometer.inference.discrete.factors import Factor, log_weight
from pyrometer.inference.discrete.terms import Terms
from pyrometer.inference.mcmc.sampler import Chains, Plan, Record
from pyrometer.inference.posterior import Sites

EXPLORING_SWEEPS = 40
STRONG = 50  # a factor whose weights differ by more than this ratio holds its variables together


@dataclass(frozen=True)
class _Block:
    order: list[int]
    free: frozenset[int]
    factors: list[int]


class BlockedChains(Chains):
    """Chains over the variables of `factors`. With no `blocks`, they are chosen to fit `block_size`."""

    plan = Plan(draws=100, max_draws=4000)

    def __init__(
        self, terms: Terms, factors: list[Factor], blocks: list[list[int]] | None, block_size: int, chains: int
    ) -> None:
        self.terms, self.factors = terms, factors
        self.random = np.random.default_rng(int(torch.randint(2**62, ())))
        self.touching = defaultdict(list)
        for place, factor in enumerate(factors):
            for variable in factor.scope:
                self.touching[variable].append(place)
        self.blocks = [self._block(each, 2**62) for each in blocks] if blocks else self._cover(block_size)
        self.states = self.random.integers(terms.sizes, size=(chains, terms.width))
        self.whole: list[Eliminated] | None = None

    def warm_up(self, sweeps: int) -> None:
        """Anneal from independent random states, so that chains settle in whatever islands there are."""
        if len(self.blocks) == 1:  # nothing is conditioned on, so every sweep is an independent draw
            self.whole, total = eliminate(self.factors, self.blocks[0].order, self.terms.sizes)
            if total[0] == -np.inf:
                raise InputError("The observations are impossible: the model gives them probability zero.")
            return
        for heat in np.linspace(0.05, 1, max(sweeps // 2, EXPLORING_SWEEPS)):
            # A zero costs ever more, but stays finite so that a chain can cross it to a possible state.
            self._sweep(self.states, [_softened(factor, heat) for factor in self.factors])
        possible = np.flatnonzero(log_weight(self.factors, self.states) > -np.inf)
        if not len(possible):
            raise InputError(
                "No chain found a possible state: the observations are impossible, or nearly so. exact can tell which."
            )
        self.states = self.states[np.resize(possible, len(self.states))]
        for _ in range(sweeps - sweeps // 2):
            self._sweep(self.states, self.factors)

    def step(self) -> Record:
        if self.whole:
            sample(self.whole, self.states, self.random)
        else:
            self._sweep(self.states, self.factors)
        return {"state": torch.tensor(self.states, dtype=torch.int32)}

    def sites(self, kept: Record) -> Sites:
        states = kept["state"]
        derived = self.terms.deterministic(states.flatten(0, 1).numpy())
        return {name: values.numpy() for name, values in self.terms.values(states).items()} | {
            name: values.reshape(*states.shape[:2], *values.shape[1:]) for name, values in derived.items()
        }

    def review(self, kept: Record) -> Diagnostics:
        found = Diagnostics(figures={"acceptance": 1.0, "blocks": len(self.blocks)})
        if self._zeros_lie_within_blocks():
            return found
        cut_off = self._unreached(kept["state"].numpy())
        names = [name for name, site in self.terms.sites.items() if cut_off[site.variables].any()]
        return found + check(
            not names,
            "trapped",
            f"Zeros in the tables may trap the chains: they cannot be shown to reach every value of "
            f"{', '.join(names[:5])}. Raise block_size, block them with their neighbours, or use exact.",
        )

    def _sweep(self, states: np.ndarray, factors: list[Factor]) -> None:
        for block in self.blocks:
            given = [factors[place].given(block.free, states) for place in block.factors]
            sample(eliminate(given, block.order, self.terms.sizes)[0], states, self.random)

    def _block(self, variables: list[int], largest: int) -> _Block:
        near = sorted({place for variable in variables for place in self.touching[variable]})
        order, _ = ordering([self.factors[p].scope for p in near], variables, self.terms.sizes, largest)
        free = frozenset(order)
        return _Block(order, free, [p for p in near if not free.isdisjoint(self.factors[p].scope)])

    def _cover(self, largest: int) -> list[_Block]:
        """One block of all that fits, then one grown around each strong factor and variable left out."""
        blocks = [self._block(list(range(self.terms.width)), largest)]
        strong = [factor for factor in self.factors if factor.table.min() < factor.table.max() - np.log(STRONG)]
        wanted = [factor.scope for factor in sorted(strong, key=lambda factor: factor.table.min())]
        for scope in wanted + [(variable,) for variable in range(self.terms.width)]:
            if not any(block.free.issuperset(scope) for block in blocks):
                block = self._block(list(scope), largest)
                while block.free.issuperset(scope):
                    ring = {variable for p in block.factors for variable in self.factors[p].scope}
                    grown = self._block(sorted(ring), largest)
                    if not grown.free > block.free:
                        break
                    block = grown
                if not any(other.free >= block.free for other in blocks):
                    blocks.append(block)
        return blocks

    def _zeros_lie_within_blocks(self) -> bool:
        """If so, the possible states are a product over blocks, and a chain can reach them all."""
        graph = scipy.sparse.lil_array((self.terms.width, self.terms.width), dtype=bool)
        for factor in self.factors:
            if factor.scope and factor.table.min() == -np.inf:
                graph[factor.scope[0], list(factor.scope)] = True
        count, group = scipy.sparse.csgraph.connected_components(graph, directed=False)
        groups = [np.flatnonzero(group == each).tolist() for each in range(count)]
        return all(any(block.free.issuperset(each) for block in self.blocks) for each in groups)

    def _unreached(self, draws: np.ndarray) -> np.ndarray:
        """Whether each variable has a value that the tables allow and the first chain cannot reach."""
        sizes, variables = self.terms.sizes, np.arange(self.terms.width)
        flat = [Factor(f.scope, np.where(f.table > -np.inf, 0, -np.inf)) for f in self.factors]
        walkers = draws[0, self.random.integers(draws.shape[1], size=256)]
        reached = np.zeros((len(sizes), sizes.max()), bool)
        reached[variables, draws[0]] = True
        for _ in range(EXPLORING_SWEEPS):
            self._sweep(walkers, flat)
            reached[variables, walkers] = True
        return (_allowed(self.factors, sizes) & ~reached).any(1)


def _softened(factor: Factor, heat: float) -> Factor:
    return Factor(factor.scope, np.where(factor.table > -np.inf, heat * factor.table, -60 * heat**2))


def _allowed(factors: list[Factor], sizes: np.ndarray) -> np.ndarray:
    """The (variable, value) pairs that survive arc consistency."""
    allowed = np.arange(sizes.max()) < sizes[:, None]
    while True:
        before = allowed.sum()
        for factor in factors:
            cells = np.argwhere(factor.table[..., 0] > -np.inf)
            cells = cells[allowed[list(factor.scope), cells].all(1)]
            for variable, values in zip(factor.scope, cells.T, strict=True):
                allowed[variable] &= np.isin(np.arange(sizes.max()), values)
        if allowed.sum() == before:
            return allowed
