"""Which variables each term depends on.

Following values through the model tells which sites a term reads. Which of their elements it reads is found
by changing them: an element of a plate most often matters only to the terms at its own index.
"""

from __future__ import annotations

import numpy as np
import scipy
import torch

from pyrometer.inference.discrete.terms import BATCH_VALUES, Terms

PROBES = 24  # states at which a dependence is looked for
SMALL_TABLE = 4096  # up to this many joint values, assuming a dependence is cheaper than testing it


def scopes(terms: Terms) -> scipy.sparse.csr_array:
    """A (term, variable) matrix, true where the term depends on the variable."""
    aligned = _aligned(terms)
    rows, columns = [np.zeros(0, int)], [np.zeros(0, int)]
    doubtful = []
    for name, index in terms.index.items():
        sure: list[np.ndarray] = []
        unsure: list[np.ndarray] = []
        for parent in sorted((terms.parents[name] | terms.maybe[name]) & terms.sites.keys()):
            variables = terms.sites[parent].variables
            links = aligned[name, parent].reshape(-1, 1) if (name, parent) in aligned else variables.reshape(1, -1)
            certain = parent in terms.parents[name] and (links.shape[1] == 1 or index.size == 1)
            (sure if certain else unsure).append(links)
        if sum(np.log(terms.sizes[links[0]]).sum() for links in sure + unsure) <= np.log(SMALL_TABLE):
            sure += unsure
        elif unsure:
            doubtful.append((index, np.concatenate([links.ravel() for links in unsure])))
        for links in sure:
            rows.append(np.repeat(index.ravel(), links.shape[1]))
            columns.append(np.broadcast_to(links, (index.size, links.shape[1])).ravel())
    if doubtful:
        watched, suspects = (
            np.unique(np.concatenate([p.ravel() for p in part])) for part in zip(*doubtful, strict=True)
        )
        for variable in suspects:
            rows.append(watched[_moved_by(terms, variable)[watched]])
            columns.append(np.full(len(rows[-1]), variable))
    row, column = np.concatenate(rows), np.concatenate(columns)
    return scipy.sparse.csr_array((np.ones(len(row), bool), (row, column)), shape=(terms.count, terms.width))


def colours(links: scipy.sparse.csr_array) -> np.ndarray:
    """A colour for each column, such that the columns of any one row all differ."""
    by_column = scipy.sparse.csc_array(links)
    taken = [0] * links.shape[0]  # each row's colours, as bits
    found = np.zeros(links.shape[1], int)
    for column in np.flatnonzero(np.diff(by_column.indptr)):
        rows = by_column.indices[by_column.indptr[column] : by_column.indptr[column + 1]].tolist()
        used = 0
        for row in rows:
            used |= taken[row]
        free = ~used & (used + 1)
        found[column] = free.bit_length() - 1
        for row in rows:
            taken[row] |= free
    return found


def _aligned(terms: Terms) -> dict[tuple[str, str], np.ndarray]:
    """For each site and parent that broadcast element against element, the variable behind each term."""
    found = {}
    for parent, site in terms.sites.items():
        variables = site.variables
        if variables.size == 1:
            continue
        states, rest = terms.random(PROBES), terms.scattered(PROBES)
        changed = np.zeros(states.shape, bool)
        changed[:, variables.ravel()] = (torch.rand(PROBES, variables.size) < 0.5).numpy()
        moved = _differ(terms(states, rest), terms(np.where(changed, _other(states, terms.sizes), states), rest))
        for name, index in terms.index.items():
            if parent not in terms.parents[name] | terms.maybe[name]:
                continue
            for events in range(index.ndim + 1):  # trailing dimensions that belong to the term alone
                shape = variables.shape + (1,) * events
                pairs = zip(shape[::-1], index.shape[::-1], strict=False)
                if len(shape) > index.ndim or any(n not in (1, m) for n, m in pairs):
                    continue
                behind = np.broadcast_to(variables.reshape(shape), index.shape).ravel()
                seen = moved[:, index.ravel()]
                if seen.any() and not (seen & ~changed[:, behind]).any():
                    found[name, parent] = behind
                    break
    return found


def _moved_by(terms: Terms, variable: int) -> np.ndarray:
    """Whether each term ever changes when `variable` alone does."""
    size = terms.sizes[variable]
    states = np.repeat(terms.random(PROBES)[:, None], size, 1)
    states[..., variable] = np.arange(size)
    moved = np.zeros(terms.count, bool)
    for part in np.array_split(states, min(PROBES, 1 + PROBES * size * terms.count // BATCH_VALUES)):
        rest = {name: values.repeat_interleave(size, 0) for name, values in terms.scattered(len(part)).items()}
        values = terms(part.reshape(-1, terms.width), rest).reshape(len(part), size, -1)
        moved |= _differ(values, values[:, :1]).any((0, 1))
    return moved


def _other(states: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return (states + 1 + (torch.rand(states.shape).numpy() * (sizes - 1)).astype(int)) % sizes


def _differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Beyond the last bits of float32, in which a vectorised kernel's rows can differ."""
    return ~np.isclose(a, b, rtol=5e-7, atol=1e-9)
