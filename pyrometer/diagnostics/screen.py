"""Which of many scalars are likeliest to have mixed worst. Ranking them all would take longer than drawing them."""

from functools import partial

import numpy as np

from pyrometer.threads import mapped

PARTS = 10  # of each chain
_CUTS = (0.01, 0.05, 0.2, 0.4, 0.6, 0.8, 0.95, 0.99)  # evenly spaced on a normal scale, roughly
_BLOCK = 100_000  # numbers scored at once, which stay in the cache


def worst_first(sites: list[np.ndarray]) -> np.ndarray:
    """An order for the scalars of all the sites, each of which is shaped (chain, draw, scalar).

    First come those whose level or spread differs most among half-chains, which R-hat measures, and among shorter
    stretches, which shows a small effective size with less noise. Values count by their place among a few quantiles,
    as a heavy tail would blind a variance.
    """
    short = np.concatenate([_moments(values) for values in sites], -1)
    halves = short.reshape(3, -1, PARTS // 2, short.shape[-1]).mean(2)
    ranks = []
    for level, spread, square in (halves, short):
        with np.errstate(divide="ignore", invalid="ignore"):
            unevenness = np.fmax(*(each.var(0) / (square - each**2).mean(0) for each in (level, spread)))
        ranks.append(np.argsort(np.argsort(-np.nan_to_num(unevenness))))
    return np.argsort(np.minimum(*ranks))


def _moments(values: np.ndarray) -> np.ndarray:
    """Each stretch's mean score, absolute score and squared score, as (3, stretch, scalar)."""
    chains, draws, size = values.shape
    thinned = np.sort(values[:, :: 1 + chains * draws // 500].reshape(-1, size).T)
    cuts = np.ascontiguousarray(thinned[:, [int(cut * thinned.shape[1]) for cut in _CUTS]].T)
    stretches = values[:, : draws // PARTS * PARTS].reshape(chains, PARTS, -1, size)
    groups = np.array_split(stretches, min(1 + values.size // (4 * _BLOCK), chains))
    return np.concatenate(mapped(partial(_scored, cuts), groups), 1).reshape(3, -1, size)


def _scored(cuts: np.ndarray, stretches: np.ndarray) -> np.ndarray:
    sums, length = np.zeros((3, *stretches.shape[:2], stretches.shape[3]), np.int64), stretches.shape[2]
    for block in np.array_split(stretches, min(1 + stretches.size // _BLOCK, length), axis=2):
        scores = np.full(block.shape, -len(cuts) // 2, np.int8)
        for cut in cuts:
            scores += (block > cut).view(np.int8)
        for total, each in zip(sums, (scores, np.abs(scores), scores * scores), strict=True):
            total += each.sum(2, dtype=np.int32)
    return sums / length
