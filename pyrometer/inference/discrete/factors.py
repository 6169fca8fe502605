"""The terms of an all-discrete model, written out as tables."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from pyrometer.errors import Unsupported
from pyrometer.inference.discrete.structure import PROBES, colours
from pyrometer.inference.discrete.terms import Terms

MOST_VALUES = 100_000_000  # states times terms that one pass may evaluate: 800 MB


class TooLarge(Unsupported):
    """The model's tables would not fit in memory."""


@dataclass(frozen=True)
class Factor:
    """Log weights, with an axis for each variable of `scope`, in rising order, then one for chains."""

    scope: tuple[int, ...]
    table: np.ndarray

    def given(self, free: frozenset[int], states: np.ndarray) -> Factor:
        """This factor with the variables outside `free` fixed at each chain's state."""
        kept = [axis for axis, variable in enumerate(self.scope) if variable in free]
        fixed = [axis for axis, variable in enumerate(self.scope) if variable not in free]
        if not fixed:
            return self
        table = self.table[..., 0].transpose(kept + fixed)
        index: Any = (..., *[states[:, self.scope[axis]] for axis in fixed])
        return Factor(tuple(self.scope[axis] for axis in kept), table[index])


def tabulate(terms: Terms, links: scipy.sparse.csr_array) -> list[Factor]:
    """One factor for each distinct scope, by running the model at every joint value of that scope.

    Variables that share no term take their values together, so a plate costs no more runs than one element.
    """
    tables: dict[tuple[int, ...], np.ndarray] = {}
    for members in _passes(terms, links):
        count = max(math.prod(shape) for *_, shape in members)
        states = np.zeros((count, terms.width), np.int32)
        for _, variables, colour, shape in members:
            digits = np.stack(np.unravel_index(np.arange(count) % math.prod(shape), shape), 1)
            states[:, variables] = np.minimum(digits[:, colour], terms.sizes[variables] - 1)
        values = terms(states)
        for index, variables, colour, shape in members:
            colour_of = dict(zip(variables.tolist(), colour.tolist(), strict=True))
            for term in index.tolist():
                scope = tuple(links.indices[links.indptr[term] : links.indptr[term + 1]].tolist())
                axes = [colour_of[variable] for variable in scope]
                grid = np.moveaxis(values[: math.prod(shape), term].reshape(shape), axes, range(len(axes)))
                cut: Any = (*[slice(terms.sizes[variable]) for variable in scope], *[0] * (len(shape) - len(axes)))
                tables[scope] = tables.get(scope, 0) + np.asarray(grid[cut])[..., None]
    factors = [Factor(scope, table) for scope, table in tables.items()]
    verify(terms, factors, terms.random(PROBES))
    return factors


def log_weight(factors: list[Factor], states: np.ndarray) -> np.ndarray:
    """The sum of the factors at each state."""
    return sum((factor.given(frozenset(), states).table for factor in factors), np.zeros(len(states)))


def verify(terms: Terms, factors: list[Factor], states: np.ndarray) -> None:
    """Refuse tables that do not give the model's own density at `states`."""
    if not np.allclose(log_weight(factors, states), terms(states).sum(1), rtol=1e-5, atol=1e-4):
        raise Unsupported(
            "The model's density differs from the tables read from it: it draws random numbers outside "
            "pyro.sample, or a dependence shows only at rare values. Index discrete values as tensors."
        )


_Member = tuple[np.ndarray, np.ndarray, np.ndarray, tuple[int, ...]]  # terms, variables, colours, grid


def _passes(terms: Terms, links: scipy.sparse.csr_array) -> list[list[_Member]]:
    """The sites, packed into groups that share no variable and so can be tabulated in the same runs."""
    passes: list[tuple[set[int], list[_Member]]] = []
    for name, index in terms.index.items():
        own = links[index.ravel()]
        variables = np.unique(own.indices)
        colour = colours(own)[variables]
        shape = tuple(int(terms.sizes[variables[colour == each]].max()) for each in np.unique(colour)) or (1,)
        if math.prod(shape) * terms.count > MOST_VALUES:
            raise TooLarge(
                f"The site {name!r} ties {len(shape)} discrete variables together, and their table would "
                "not fit in memory. Use gibbs."
            )
        group = next((group for group in passes if group[0].isdisjoint(variables.tolist())), None)
        if group is None:
            passes.append(group := (set(), []))
        group[0].update(variables.tolist())
        group[1].append((index.ravel(), variables, colour, shape))
    return [members for _, members in passes]
