"""Rank R-hat and bulk and tail ESS (Vehtari et al. 2021), for many scalars at once.

ArviZ takes a scalar at a time, which is a third of a small fit. A test holds these equal to its own.
"""

from functools import lru_cache

import numpy as np
import torch

_TAILS = (0.05, 0.95)


@np.errstate(divide="ignore", invalid="ignore")  # a chain that is stuck has no variance
def rank_statistics(values: np.ndarray, superchains: int = 0) -> np.ndarray:
    """Columns ess_bulk, ess_tail and r_hat, from values shaped (scalar, chain, draw).

    Chains in `superchains` equal groups get the nested R-hat of Margossian et al. (2024).
    """
    half = values.shape[2] // 2
    halves = np.stack([values[..., :half], values[..., -half:]], 2).reshape(len(values), -1, half)
    bulk, ranked = _normal_scores(halves)
    median = ranked[:, [(ranked.shape[1] - 1) // 2, ranked.shape[1] // 2]].mean(1)
    folded, _ = _normal_scores(np.abs(halves - median[:, None, None]))
    whole = np.sort(values.reshape(len(values), -1)) if values.shape[2] % 2 else ranked
    limits = [_quantile(whole, share) for share in _TAILS]
    tails = np.minimum(*(_ess((halves <= limit[:, None, None]).astype(float)) for limit in limits))
    r_hats = [_nested_r_hat(each, superchains) if superchains else _r_hat(each) for each in (bulk, folded)]
    table = np.column_stack([_ess(bulk), tails, np.where(r_hats[1] > r_hats[0], r_hats[1], r_hats[0])])
    return np.where(np.isnan(values).any((1, 2))[:, None], np.nan, table)


def _quantile(ranked: np.ndarray, share: float) -> np.ndarray:
    below, rest = divmod(share * (ranked.shape[1] - 1), 1)
    return ranked[:, int(below)] + rest * (ranked[:, int(below) + 1] - ranked[:, int(below)])


@lru_cache(maxsize=4)
def _scores(count: int) -> np.ndarray:
    """Blom's normal score of each rank, by halves."""
    return torch.special.ndtri(torch.from_numpy((np.arange(2 * count - 1) / 2 + 5 / 8) / (count + 1 / 4))).numpy()


def _normal_scores(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With ties at their mean rank; and the values in order."""
    flat = values.reshape(len(values), -1)
    order = (flat.argsort() + flat.shape[1] * np.arange(len(flat))[:, None]).ravel()
    ranked, scores = flat.ravel()[order].reshape(flat.shape), np.empty(flat.size)
    begins = np.ones(flat.shape, bool)
    begins[:, 1:] = ranked[:, 1:] != ranked[:, :-1]
    first = np.flatnonzero(begins)
    lengths = np.diff(first, append=flat.size)
    scores[order] = np.repeat(_scores(flat.shape[1])[2 * (first % flat.shape[1]) + lengths - 1], lengths)
    return scores.reshape(values.shape), ranked


def _r_hat(values: np.ndarray) -> np.ndarray:
    return np.sqrt(values.mean(2).var(1, ddof=1) / values.var(2, ddof=1).mean(1) + 1 - 1 / values.shape[2])


def _nested_r_hat(values: np.ndarray, superchains: int) -> np.ndarray:
    means = values.mean(2).reshape(len(values), superchains, -1)
    within = values.var(2, ddof=1).mean(1) + means.var(2, ddof=1).mean(1)
    return np.sqrt(1 + means.mean(2).var(1, ddof=1) / within)


def _ess(values: np.ndarray) -> np.ndarray:
    """By Geyer's (1992) initial monotone sequence of autocorrelations in pairs."""
    count, length, means = values[0].size, values.shape[2], values.mean(2, keepdims=True)
    spectrum = np.fft.rfft(values - means, padded := 1 << (2 * length - 1).bit_length())
    covariance = np.fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(1), padded)[:, :length] / length
    total = covariance[:, :1] + means.var(1, ddof=1)
    correlation = 1 - (covariance[:, :1] * length / (length - 1) - covariance) / total
    correlation[:, 0] = 1
    even, odd = (correlation[:, start : 2 * max((length - 1) // 2, 1) : 2] for start in (0, 1))
    pairs = even + odd
    positive = np.logical_and.accumulate(pairs > 0, axis=1)
    positive[:, -1] = False
    last = np.arange(len(values)), positive.sum(1)
    tail = np.where((even[last] > 0) | (pairs[last] >= 0), even[last], 0)
    time = 2 * (np.minimum.accumulate(pairs, axis=1) * positive).sum(1) - 1 + tail
    return np.where(total[:, 0] > 0, count / np.maximum(time, 1 / np.log10(count)), count)
