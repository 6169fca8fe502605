"""One labelling of a mixture's components for all draws, since the likelihood is the same under any."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from pyrometer.inference.posterior import Sites


def relabelled(draws: Sites, centres: np.ndarray, sites: Iterable[str], labels: str = "segment") -> Sites:
    """`draws` with the components of `sites` sorted, and the values of `labels` renumbered to match.

    `centres` is (chain, draw, component, feature), and each of `sites` is (chain, draw, component, ...).
    """
    order = component_order(centres)
    result = dict(draws)
    for site in sites:
        result[site] = np.take_along_axis(draws[site], order.reshape(order.shape + (1,) * (draws[site].ndim - 3)), 2)
    if labels in draws:
        result[labels], numbers = np.empty_like(draws[labels]), order.argsort(2)
        for draw in np.ndindex(order.shape[:2]):  # all at once would hold two more copies of the largest site
            result[labels][draw] = numbers[draw][draws[labels][draw].astype(int, copy=False)]
    return result


def component_order(centres: np.ndarray) -> np.ndarray:
    """For each draw, its components in the order of their average centres, led by the first feature.

    Sorting each draw on one feature would mix up components that differ only in another. So draws are matched
    to their average in all the features (Stephens 2000), and it is the average that is sorted.
    """
    flat = centres.reshape(-1, *centres.shape[2:]).astype(float)
    average = flat[0]
    for _ in range(2):
        closeness = np.einsum("kf,sjf->skj", average, flat)
        order = np.array([linear_sum_assignment(each, maximize=True)[1] for each in closeness])
        average = np.take_along_axis(flat, order[..., None], 1).mean(0)
    # Later features count for less and less, and settle the order of components that tie in the first.
    rank = np.argsort(average @ (np.pi / 10) ** np.arange(average.shape[1]))
    return order[:, rank].reshape(centres.shape[:3])


def memberships(labels: np.ndarray, count: int, index: pd.Index) -> pd.DataFrame:
    """The share of the draws (chain, draw, row) in which each row has each label."""
    return pd.DataFrame({f"segment_{k}": (labels == k).mean((0, 1)) for k in range(count)}, index)
