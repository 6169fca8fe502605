"""Summing out, and drawing, discrete variables in plates: tensor variable elimination (Obermeyer et al. 2019)."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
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


class PlatedVariable(NamedTuple):
    symbol: str
    size: int
    plates: frozenset[str]


def aligned(table: Tensor, own: str, symbols: str) -> Tensor:
    """`table`, whose dimensions are `own`, with a dimension for each of `symbols`."""
    order = sorted(range(len(own)), key=lambda dim: symbols.index(own[dim]))
    return table.permute(order).reshape([table.shape[own.index(each)] if each in own else 1 for each in symbols])


class Elimination:
    """`total` is log Σ exp of the factors' sum, over every value of every variable in every row."""

    def __init__(self, factors: Sequence[PlatedFactor], variables: Sequence[PlatedVariable]) -> None:
        self.homes = {each.symbol: each.plates for each in variables}
        self.steps: list[PlatedFactor] = []  # each variable's table given those eliminated later; it comes first in it
        pending = [self._collected(each._replace(table=each.table.clamp(min=_NEVER))) for each in factors]
        for variable in _order(tuple(each.variables for each in factors), tuple(variables)):
            holding = [each for each in pending if variable in each.variables]
            symbols = "".join(dict.fromkeys(variable + "".join(each.variables for each in holding)))
            plates = holding[0].plates
            first, *rest = (aligned(each.table, each.variables + each.plates, symbols + plates) for each in holding)
            self.steps.append(PlatedFactor(sum(rest, first), symbols, plates))
            summed = self._collected(PlatedFactor(self.steps[-1].table.logsumexp(0), symbols[1:], plates))
            pending = [*(each for each in pending if variable not in each.variables), summed]
        total = sum((each.table for each in pending[1:]), pending[0].table)
        self.total = torch.where(total < _NEVER / 2, -torch.inf, total)

    def _collected(self, factor: PlatedFactor) -> PlatedFactor:
        """The sum over the rows of each plate that none of its variables lies in."""
        table, variables, plates = factor
        needed = _union(self.homes, variables)
        if not needed <= set(plates):
            raise ValueError("a site outside a plate depends on a discrete site inside it")
        spare = [len(variables) + dim for dim, plate in enumerate(plates) if plate not in needed]
        return PlatedFactor(table.sum(spare) if spare else table, variables, "".join(p for p in plates if p in needed))

    def drawn(self) -> dict[str, PlatedFactor]:
        """One joint draw: each variable's position in its support, for each row of its plates."""
        drawn: dict[str, PlatedFactor] = {}
        for table, symbols, plates in reversed(self.steps):
            for dim, other in enumerate(symbols[1:], 1):
                index = aligned(drawn[other].table, drawn[other].plates, symbols + plates)
                table = table.gather(dim, index.expand(*table.shape[:dim], 1, *table.shape[dim + 1 :]))
            table = table.reshape(len(table), *table.shape[len(symbols) :])
            gumbel = -(-torch.rand_like(table).log()).log()
            drawn[symbols[0]] = PlatedFactor((table - table.amax(0) + gumbel).argmax(0), "", plates)
        return drawn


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

    order, costs = [], {variable: entries(variable) for variable in linked}
    while costs:
        order.append(min(costs, key=costs.__getitem__))
        least, others = costs.pop(order[-1]), linked[order[-1]] - {order[-1]}
        if least == torch.inf:
            raise ValueError("a site depends on discrete sites in plates of which neither holds the other")
        if least > _MOST_ENTRIES:
            raise ValueError(f"together they take over {_MOST_ENTRIES:,} values")
        for other in others:
            linked[other] = (linked[other] | others) - {order[-1]}
        costs |= {other: entries(other) for other in others}
    return order
