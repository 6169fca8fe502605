"""How far one posterior's draws are from a reference's."""

from collections.abc import Mapping
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from pyrometer.diagnostics.convergence import labels
from pyrometer.diagnostics.findings import Diagnostics, check

Sites = Mapping[str, np.ndarray]
TOLERANCE = 0.15  # of means, in sds, and of sds, unless a method sets its own
DISAGREEMENTS = ("means_off", "sds_too_small", "sds_too_large", "shape_off", "probabilities_off")
_MEASURES = ("mean_error", "sd_ratio", "distance", "sd_noise", "escaped")
_LEVELS = (np.arange(50) + 0.5) / 50
_MOST_VARIATION = 0.08  # mean total variation over a discrete site
_WORST_VARIATION = 0.125  # and of any one element: a quarter of a fair coin's sd
_COUNT = 4  # an sd past which whole numbers take so many values that their total variation is mostly noise
_HEAVY, _DOMINANT = 0.8, 1.2  # the `sd_noise` of a kurtosis of 3.6, and of 6.8
_ESCAPED = (0.004, 0.012)  # from twice a guide's own share to what a t(3) leaves beyond its Gaussian,
_FLATTERED = 0.25  # the tolerance for such a tail falls to this much of itself
_ADVICE = {
    **dict.fromkeys(("normal", "low_rank", "AutoNormal", "AutoDiagonalNormal"), "Try full_rank, then flow, or nuts."),
    "mixture": "Try flow or nuts.",
    "flow": "Try mixture or nuts.",
    "gumbel": "Try nuts or gibbs.",
    "sgld": "Try a smaller step, or nuts.",
    **dict.fromkeys(("nuts", "gibbs", "metropolis"), "Take more draws, and look for separate modes."),
}


def agreement(draws: Sites, reference: Sites, weights: np.ndarray | None = None) -> pd.DataFrame:
    """A row for each scalar that both have, and that varies in the reference, whose draws may be weighted.

    mean_error is in reference sds. Under a heavy tail it and sd_ratio are by the median and the 15–85% range, if worse.
    distance is the 1-Wasserstein distance in reference sds, which also sees skew
    and modes; for a `discrete` site, which has no mean_error or sd_ratio, it is the total variation. sd_noise is
    the sd of log sd_ratio if the reference had one effective draw. escaped is the reference's share outside the range
    that holds all but 0.2% of the draws.
    """
    index: list[str] = []
    found: dict[str, list[np.ndarray]] = {column: [] for column in ("site", "discrete", *_MEASURES)}
    for name in (name for name in reference if name in draws and draws[name].shape[2:] == reference[name].shape[2:]):
        own, other = (
            each[name].reshape(np.prod(each[name].shape[:2]), -1).astype(float) for each in (draws, reference)
        )
        share = np.full(len(other), 1 / len(other)) if weights is None else weights / weights.sum()
        with np.errstate(all="ignore"):  # a guide's draws may overflow, and the reference may be constant
            discrete = bool((other == other.round()).all() and other.size and np.ptp(other) <= 1000)
            discrete = discrete and np.median(other.std(0)) < _COUNT
            measures = _discrete(own, other, share) if discrete else _continuous(own, other, share)
            kept = discrete | (np.ptp(other, axis=0) > 1e-12 * np.abs(other).max(0))
        index += compress(labels(name, reference[name].shape[2:]), kept)
        columns: dict[str, Any] = {"site": name, "discrete": discrete, **measures}
        for column, parts in found.items():
            parts.append(np.broadcast_to(columns.get(column, np.nan), kept.shape)[kept])
    return pd.DataFrame({column: np.concatenate(parts or [np.empty(0)]) for column, parts in found.items()}, index)


def _continuous(own: np.ndarray, other: np.ndarray, share: np.ndarray) -> dict[str, np.ndarray]:
    mean = share @ other
    squares = np.square(other - mean)
    sd = np.sqrt(share @ squares)
    ranked = np.sort(np.ascontiguousarray(own.T))
    low, high = ranked[:, len(own) // 1000], ranked[:, -1 - len(own) // 1000]
    quantiles, wanted = ranked[:, (_LEVELS * len(own)).astype(int)], _quantiles(other, share)
    error, ratio = np.abs(own.mean(0) - mean) / sd, own.std(0) / sd
    sd_noise = np.sqrt(np.maximum(share @ np.square(squares / sd**2) - 1, 0)) / 2
    # A heavy tail decides the sd, and could hide any error in the bulk.
    width, own_width = (each[:, -8] - each[:, 7] for each in (wanted, quantiles))
    bulk = (sd_noise > _DOMINANT) & (width > 0)
    return {
        "mean_error": np.where(bulk, np.maximum(error, 2 * np.abs(quantiles - wanted)[:, 25] / width), error),
        "sd_ratio": np.where(
            bulk & (np.abs(np.log(own_width / width)) > np.abs(np.log(ratio))), own_width / width, ratio
        ),
        "distance": np.abs(quantiles - wanted).mean(1) / sd,
        "sd_noise": sd_noise,
        "escaped": share @ ((other < low) | (other > high)),
    }


def _quantiles(draws: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Of each column, as a row."""
    rows = np.ascontiguousarray(draws.T)
    if not np.ptp(share):  # a sort is many times faster than an argsort
        return np.sort(rows)[:, (_LEVELS * len(draws)).astype(int)]
    order = rows.argsort()
    ranks = np.array([np.searchsorted(reached, _LEVELS) for reached in share[order].cumsum(1)], int)
    return np.take_along_axis(rows, np.take_along_axis(order, ranks.reshape(-1, len(_LEVELS)), 1), 1)


def _discrete(own: np.ndarray, other: np.ndarray, share: np.ndarray) -> dict[str, np.ndarray]:
    overlap = sum(np.minimum((own == value).mean(0), share @ (other == value)) for value in np.unique(other))
    return {"distance": 1 - np.asarray(overlap)}


def review_agreement(table: pd.DataFrame, source: str, tolerance: float, ess: float, method: str = "") -> Diagnostics:
    """Hold `method`'s `agreement` table to `tolerance`, plus a bounded allowance for the reference's own noise."""
    advice = _ADVICE.get(method, "Try flow, mixture or nuts.")
    if table.empty:
        return check(False, "nothing_shared", f"It shares no quantity with {source}, so it could not be checked.")
    discrete, found = table.discrete.to_numpy(bool), Diagnostics()
    if discrete.any():
        variation, each = table[discrete].groupby("site").distance.mean(), table.distance[discrete]
        strays = each.max() > _WORST_VARIATION + min(2 / np.sqrt(ess), 0.1)
        variation = each if strays and variation.max() <= _MOST_VARIATION else variation
        found = check(
            variation.max() <= _MOST_VARIATION,
            "probabilities_off",
            f"The probabilities of {variation.idxmax()} are off by {variation.max():.2f} in total variation, against "
            f"{source}. Use nuts or gibbs.",
        )
    if discrete.all():
        return found
    names, noise = table.index[~discrete], 1 / np.sqrt(ess)
    error, ratio, distance, sd_noise, escaped = (
        np.nan_to_num(table[name].to_numpy(float)[~discrete], nan=np.inf, posinf=np.inf) for name in _MEASURES
    )
    shift = tolerance + min(2.5 * noise, 0.5 * tolerance)
    limit = tolerance + np.minimum(2 * noise * np.minimum(sd_noise, 1e9), 0.2 * tolerance)
    # Any finite run understates a heavy tail, and so flatters a guide that lacks it.
    left = np.minimum(tolerance, max(tolerance, TOLERANCE) * np.interp(escaped, _ESCAPED, (1, _FLATTERED)))
    excess = np.log(np.maximum(ratio, 1e-300)) / np.where(
        (escaped > _ESCAPED[0]) & (sd_noise > _HEAVY) & (ratio < 1), left, limit
    )
    narrow, wide = np.where(excess < -1, ratio, np.inf).argmin(), excess.argmax()
    found += check(
        error.max() <= shift,
        "means_off",
        f"Its means are off: {names[error.argmax()]} by {error.max():.2f} sd, against {source}. {advice}",
    )
    found += check(
        excess.min() >= -1,
        "sds_too_small",
        f"Its sds are too small: {(excess < -1).sum()} of {len(names)} are too narrow, and {names[narrow]} "
        f"has {ratio[narrow]:.2f} of its sd under {source}. {advice}",
    )
    found += check(
        excess.max() <= 1,
        "sds_too_large",
        f"Its sds are too large: {names[wide]} has {ratio[wide]:.2f} times its sd under {source}. {advice}",
    )
    return found + check(
        not found.ok or distance.max() <= shift + tolerance / 3,
        "shape_off",
        f"Its moments agree with {source}, but the shape of {names[distance.argmax()]} does not (Wasserstein distance "
        f"{distance.max():.2f} sd). {advice}",
    )
