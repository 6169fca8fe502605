"""Summing out, and drawing, discrete variables in plates: tensor variable elimination (Obermeyer et al. 2019)."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from heapq import heappop, heappush
from itertools import cycle
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

_NEVER = -1e200  # stands for log 0, whose gradient through a logsumexp would be NaN
_MOST_ENTRIES = 1_000_000  # of one table, for each row of its plates


class PlatedFactor(NamedTuple):
    """A log density with one symbol a dimension: first discrete sites', then plates'."""

    table: Tensor
    variables: str
    plates: str


class Siblings(NamedTuple):
    """Factors of one shape, along the first dimension of `table`, or all alike. Each has its own variables."""

    table: Tensor
    scopes: list[str]
    plates: str


class PlatedVariable(NamedTuple):
    symbol: str
    size: int
    plates: frozenset[str]


def aligned(table: Tensor, own: str, symbols: str) -> Tensor:
    """`table`, whose dimensions are `own`, with a dimension for each of `symbols`."""
    if own == symbols:
        return table
    order, sizes = sorted(range(len(own)), key=lambda dim: symbols.index(own[dim])), table.shape
    table = table if order == sorted(order) else table.permute(order)
    return (
        table if len(own) == len(symbols) else table.reshape([sizes[own.index(s)] if s in own else 1 for s in symbols])
    )


class Elimination:
    """`total` is log Σ exp of the factors' sum, over every value of every variable in every row."""

    def __init__(self, factors: Sequence[Siblings], variables: Sequence[PlatedVariable]) -> None:
        self.homes = {each.symbol: each.plates for each in variables}
        self.steps: list[PlatedFactor] = []  # each variable's table given those eliminated later; it comes first in it
        order = _order(tuple(scope for each in factors for scope in each.scopes), tuple(variables))
        turns = {variable: turn for turn, variable in enumerate(order)}
        buckets: list[list[PlatedFactor]] = [[] for _ in range(len(order) + 1)]  # the last holds what has no variable

        def put(factor: PlatedFactor) -> None:
            buckets[min(map(turns.__getitem__, factor.variables), default=-1)].append(self._collected(factor))

        for tables, scopes, plates in factors:
            for table, scope in zip(cycle(tables.clamp(min=_NEVER).unbind()), scopes):
                put(PlatedFactor(table, scope, plates))
        for variable, holding in zip(order, buckets, strict=False):
            holding.sort(key=lambda each: len(each.variables))  # the small ones are added while they are small
            symbols = "".join(dict.fromkeys(variable + "".join(each.variables for each in holding)))
            plates = holding[0].plates
            self.steps.append(PlatedFactor(_added(holding, symbols + plates), symbols, plates))
            put(PlatedFactor(self.steps[-1].table.logsumexp(0), symbols[1:], plates))
        total = _added(buckets[-1], "")
        self.total = torch.where(total < _NEVER / 2, -torch.inf, total)

    def _collected(self, factor: PlatedFactor) -> PlatedFactor:
        """The sum over the rows of each plate that none of its variables lies in."""
        table, variables, plates = factor
        needed = _union(self.homes, variables)
        if not needed <= set(plates):
            raise ValueError("a site outside a plate depends on a discrete site inside it")
        spare = [len(variables) + dim for dim, plate in enumerate(plates) if plate not in needed]
        return PlatedFactor(table.sum(spare) if spare else table, variables, "".join(p for p in plates if p in needed))

    def drawn(self, gumbels: Mapping[str, Tensor]) -> dict[str, PlatedFactor]:
        """One joint draw: each variable's position in its support, for each row of its plates.

        `gumbels` has standard Gumbel noise for each value of each variable in each row.
        """
        drawn: dict[str, PlatedFactor] = {}
        for table, symbols, plates in reversed(self.steps):
            for dim in range(len(symbols) - 1, 0, -1):
                index = aligned(drawn[symbols[dim]].table, drawn[symbols[dim]].plates, plates)
                table = _chosen(table, dim, index)
            noise = gumbels[symbols[0]]
            noise = noise if noise.shape == table.shape else noise.reshape(table.shape)
            drawn[symbols[0]] = PlatedFactor((table - table.amax(0) + noise).argmax(0), "", plates)
        return drawn


def _chosen(table: Tensor, dim: int, index: Tensor) -> Tensor:
    """The entries at `index` along `dim`, after which come the plates that `index` has."""
    return table.gather(dim, index.expand(*table.shape[:dim], 1, *table.shape[dim + 1 :])).squeeze(dim)


def _added(factors: Sequence[PlatedFactor], symbols: str) -> Tensor:
    total, own = factors[0].table, factors[0].variables + factors[0].plates
    for table, variables, plates in factors[1:]:
        other = variables + plates
        both = own if other == own else "".join(each for each in symbols if each in own + other)
        total, own = aligned(total, own, both) + aligned(table, other, both), both
    return aligned(total, own, symbols)


def _union(homes: Mapping[str, frozenset[str]], variables: str | set[str]) -> frozenset[str]:
    return frozenset[str]().union(*(homes[each] for each in variables))


@lru_cache(maxsize=32)
def _order(scopes: tuple[str, ...], variables: tuple[PlatedVariable, ...]) -> list[str]:
    """Inner plates' variables first, and among them the one whose table is smallest."""
    sizes, homes = {each.symbol: each.size for each in variables}, {each.symbol: each.plates for each in variables}
    linked: dict[str, set[str]] = {}
    for scope in scopes:
        for variable in scope:
            linked.setdefault(variable, set()).update(scope)

    def entries(variable: str) -> float:
        innermost = _union(homes, linked[variable]) == homes[variable]
        return prod(sizes[each] for each in linked[variable]) if innermost else torch.inf

    places = {variable: place for place, variable in enumerate(sizes)}  # ties go in the model's own order
    order, costs = [], {variable: entries(variable) for variable in linked}
    queue = sorted((cost, places[variable], variable) for variable, cost in costs.items())
    while costs:
        least, _, variable = heappop(queue)
        if costs.get(variable) != least:
            continue
        del costs[variable]
        order.append(variable)
        others = linked[variable] - {variable}
        if least == torch.inf:
            raise ValueError("a site depends on discrete sites in plates of which neither holds the other")
        if least > _MOST_ENTRIES:
            raise ValueError(f"together they take over {_MOST_ENTRIES:,} values")
        for other in others:
            linked[other] = (linked[other] | others) - {variable}
            costs[other] = entries(other)
            heappush(queue, (costs[other], places[other], other))
    return order
