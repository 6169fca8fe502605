"""Whether the draws pin down a scalar's spread. With a long tail or a far shoulder, ESS does not say."""

import numpy as np

from pyrometer.threads import in_blocks

_MOST_ERROR = 0.06  # so that an error of a fifth is over three standard errors
_USUAL, _HEAVY = 6, 15  # kurtoses: up to the first ESS is enough, and past the second an sd means little
_GROUPS = 16  # the halves of eight chains


def spread_noise(values: np.ndarray) -> np.ndarray:
    """For each of (scalar, chain, draw), the relative standard error of its spread over the most that is allowed.

    The spread is its sd and its 16–84% range, or for a heavy tail the range alone. Errors are by the jackknife.
    """
    return np.concatenate(in_blocks(_noise, values))


def _noise(values: np.ndarray) -> np.ndarray:
    noise = np.zeros(len(values))
    flat = values.reshape(len(values), -1)[:, : values[0].size // _GROUPS * _GROUPS]
    if flat.shape[1] < 10 * _GROUPS:
        return noise
    with np.errstate(all="ignore"):
        standard = flat - flat.mean(1, keepdims=True)
        squares = np.square(standard / np.abs(standard).max(1, keepdims=True))
        kurtosis = np.square(squares).mean(1) / np.square(squares.mean(1))
        for index in np.flatnonzero(kurtosis > _USUAL):
            if (flat[index] != flat[index].round()).any() or np.ptp(flat[index]) > 1e15:  # a rare class is no tail
                noise[index] = _error(standard[index], kurtosis[index] < _HEAVY)
    return np.nan_to_num(noise) / _MOST_ERROR


def _error(draws: np.ndarray, with_sd: bool) -> float:
    order = draws.argsort()
    ranked, group = draws[order], order // (len(draws) // _GROUPS)
    spreads = []
    for left_out in range(_GROUPS):
        rest = ranked[group != left_out]
        spreads.append([rest[int(0.84 * len(rest))] - rest[int(0.16 * len(rest))], rest.std() if with_sd else 1.0])
    return float(np.nan_to_num(np.log(spreads).std(0)).max() * (_GROUPS - 1) ** 0.5)
