"""Variable elimination: sum the variables out one by one, keeping each one's conditional given those left.

Dechter (1999), "Bucket elimination". Read backwards, the conditionals give exact draws and exact marginals.
The cost is the size of the largest table, which grows exponentially with the graph's treewidth.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from pyrometer.inference.discrete.factors import Factor

Eliminated = tuple[int, Factor]  # a variable, and its probabilities given the rest of the factor's scope
MOST_NEIGHBOURS = 40  # no table over more variables fits in memory


def ordering(
    scopes: Iterable[Sequence[int]], variables: Iterable[int], sizes: np.ndarray, largest: int
) -> tuple[list[int], int]:
    """An order in which to eliminate `variables`, by least fill-in, and the total size of its tables.

    Where no table would stay within `largest`, the best-connected variable is left out of the order, to be
    conditioned on instead.
    """
    graph: dict[int, set[int]] = {variable: set() for variable in variables}
    for scope in scopes:
        inside = graph.keys() & scope
        for variable in inside:
            graph[variable].update(inside - {variable})
    size = sizes.tolist()

    def cost(variable: int) -> tuple[float, int, int]:
        near = graph[variable]
        if len(near) <= MOST_NEIGHBOURS:
            table = size[variable] * math.prod(size[other] for other in near)
            if table <= largest or not near:
                return sum(len(near - graph[other]) - 1 for other in near), table, variable
        return math.inf, -len(near), variable

    costs = {variable: cost(variable) for variable in graph}
    queue = sorted(costs.values())
    order, total = [], 0
    while queue:
        fill, table, variable = entry = heapq.heappop(queue)
        if costs.get(variable) != entry:
            continue
        del costs[variable]
        near = graph.pop(variable)
        if fill < math.inf:
            order.append(variable)
            total += table
        for other in near:
            graph[other].discard(variable)
            if fill < math.inf:
                graph[other].update(near - {other})
        for other in near:
            costs[other] = cost(other)
            heapq.heappush(queue, costs[other])
    return order, total


def eliminate(factors: Iterable[Factor], order: list[int], sizes: np.ndarray) -> tuple[list[Eliminated], np.ndarray]:
    """Each variable's conditional, in `order`, and each chain's log of the total weight."""
    rank = {variable: place for place, variable in enumerate(order)}
    buckets: dict[int | None, list[Factor]] = defaultdict(list)
    for factor in factors:
        buckets[min(factor.scope, key=rank.__getitem__, default=None)].append(factor)
    steps = []
    for variable in order:
        bucket = buckets.pop(variable, [])
        scope = tuple(sorted({variable}.union(*(factor.scope for factor in bucket))))
        table = np.zeros([sizes[each] if each == variable else 1 for each in scope] + [1])
        for factor in bucket:
            table = table + _spread(factor, scope)
        axis = scope.index(variable)
        top = table.max(axis, keepdims=True)
        possible = top > -np.inf
        weights = np.exp(table - np.where(possible, top, 0))
        total = np.where(possible, weights.sum(axis, keepdims=True), 1)
        steps.append((variable, Factor(scope, weights / total)))
        message = Factor(scope[:axis] + scope[axis + 1 :], (top + np.log(total)).squeeze(axis))
        buckets[min(message.scope, key=rank.__getitem__, default=None)].append(message)
    return steps, sum((factor.table for factor in buckets[None]), np.zeros(1))


def sample(steps: Sequence[Eliminated], states: np.ndarray, random: np.random.Generator) -> None:
    """Overwrite the eliminated variables of each row of `states` with a joint draw."""
    rows = np.arange(len(states))
    for variable, factor in reversed(steps):
        table = np.moveaxis(factor.table, factor.scope.index(variable), -1)
        given = [states[:, other] for other in factor.scope if other != variable]
        below = table[(*given, rows % table.shape[-2])].cumsum(1)
        states[:, variable] = (below[:, :-1] <= random.random((len(rows), 1)) * below[:, -1:]).sum(1)


def marginals(steps: Sequence[Eliminated]) -> dict[int, np.ndarray]:
    """Each variable's probabilities. A step's other variables all lie in the scope of the next to go."""
    rank = {variable: place for place, (variable, _) in enumerate(steps)}
    joints: dict[int, Factor] = {}
    found = {}
    for variable, factor in reversed(steps):
        table = factor.table
        if others := tuple(each for each in factor.scope if each != variable):
            table = table * _spread(_onto(joints[min(others, key=rank.__getitem__)], others), factor.scope)
        joints[variable] = Factor(factor.scope, table)
        found[variable] = _onto(joints[variable], (variable,)).table[:, 0]
    return found


def _spread(factor: Factor, scope: tuple[int, ...]) -> np.ndarray:
    return factor.table[tuple(slice(None) if variable in factor.scope else None for variable in scope)]


def _onto(factor: Factor, scope: tuple[int, ...]) -> Factor:
    axes = tuple(axis for axis, variable in enumerate(factor.scope) if variable not in scope)
    return Factor(scope, factor.table.sum(axes))
