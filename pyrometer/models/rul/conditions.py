"""Operating conditions: found among the columns, so that each sensor is standardised within them."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from pyrometer.data.records import stored
from pyrometer.models.rul.fleet import Fleet

_MOST = 32  # conditions
_FEWEST_ROWS = 20
_TIGHT = 1e-6  # a smaller share of variance within levels is as good as none
_GAP = 0.05  # of a column's range: the least empty stretch between two of its levels


@stored("rul.conditions")
@dataclass(frozen=True)
class Conditions:
    """Each condition's `mean` and `sd` of every column. A row's is the nearest in the `settings` columns.

    Settings are standardised over all rows, so the network still sees the duty. An infinite sd stands for a
    column that is constant in that condition.
    """

    settings: np.ndarray
    centres: np.ndarray
    mean: np.ndarray
    sd: np.ndarray

    @classmethod
    def find(cls, values: np.ndarray, fleet: Fleet) -> "Conditions":
        """A column is a setting if it keeps to a few levels, and they explain much of the others."""
        complete = fleet.filled(values - np.nanmean(values, 0))
        labels, settings = np.zeros(len(values), int), list[int]()
        levels = [_levels(each) for each in complete.T]
        # The tightest first, or a sensor that follows a setting would be taken for it.
        blur = [
            max(_within(own, each[:, None]).var() / (each.var() or 1), _TIGHT)
            for own, each in zip(levels, complete.T, strict=True)
        ]
        for index in np.argsort(blur, kind="stable").tolist():
            finer = np.unique(labels * len(values) + levels[index], return_inverse=True)[1]
            if labels.max() < finer.max() < _MOST and _explains(finer, labels, complete, index, fleet):
                labels, settings = finer, [*settings, index]
        groups = [np.ma.masked_invalid(values[labels == label]) for label in range(labels.max() + 1)]
        mean = np.stack([np.ma.filled(group.mean(0), np.nan) for group in groups])
        sd = np.stack([np.ma.filled(group.std(0), 0) for group in groups])
        sd[~(sd > 1e-9 * np.abs(mean))] = np.inf
        overall = np.nanmean(values[:, settings], 0), np.nanstd(values[:, settings], 0)
        centres = (mean[:, settings] - overall[0]) / overall[1]
        mean[:, settings], sd[:, settings] = overall
        return cls(np.array(settings, int), centres, np.nan_to_num(mean), sd)

    def standardise(self, values: np.ndarray, fleet: Fleet) -> tuple[np.ndarray, np.ndarray]:
        """The sorted rows in sds from their condition's mean, and their settings' distance from it."""
        if not len(self.settings):
            return fleet.filled((values - self.mean) / self.sd), np.zeros(len(values))
        duty = fleet.filled(((values - self.mean[0]) / self.sd[0])[:, self.settings])
        distances = cdist(duty, self.centres)
        nearest = distances.argmin(1)
        return fleet.filled((values - self.mean[nearest]) / self.sd[nearest]), distances.min(1)


def _levels(values: np.ndarray) -> np.ndarray:
    """Each value's level, where levels are parted by empty stretches. The far tails make none."""
    grid = np.quantile(values, np.linspace(0.005, 0.995, 200), method="nearest")
    gaps = np.flatnonzero(np.diff(grid) > _GAP * (grid[-1] - grid[0]))
    gaps = gaps[(gaps > 1) & (gaps < len(grid) - 3)]
    return np.searchsorted((grid[gaps] + grid[gaps + 1]) / 2, values)


def _explains(finer: np.ndarray, labels: np.ndarray, values: np.ndarray, own: int, fleet: Fleet) -> bool:
    """Whether the finer labels halve the variance of a quarter of the other columns.

    A coarsely rounded sensor would do that too, through wear. So they must also halve the jumps between
    rows, unless each unit keeps to one label and shares it with others.
    """
    if np.bincount(finer).min() < _FEWEST_ROWS:
        return False
    others = np.delete(values, own, 1)
    before, after = _within(labels, others), _within(finer, others)
    varies = before.var(0) > 1e-18 * others.var(0)
    halved = varies & (after.var(0) < before.var(0) / 2)
    if (finer != finer[fleet.first]).any() or np.bincount(finer[~fleet.follows]).min() < 3:
        old, new = (np.square(np.diff(each, axis=0)[fleet.follows[1:]]).sum(0) for each in (before, after))
        halved &= new < old / 2
    return bool(halved.sum() >= max(varies.sum() / 4, 1))


def _within(labels: np.ndarray, values: np.ndarray) -> np.ndarray:
    totals = np.zeros((labels.max() + 1, values.shape[1]))
    np.add.at(totals, labels, values)
    return values - (totals / np.bincount(labels).clip(1)[:, None])[labels]
