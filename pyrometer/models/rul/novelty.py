"""How unlike the training units a unit's recent readings are.

The network's epistemic sd barely rises for a stuck, spiking or drifting sensor, so this is a separate score.
Each sensor is measured against what the others imply, and against its usual noise, in several signs. Each is
scaled by its 99.5th percentile in training, and the score is the greatest.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pyrometer.data.records import stored
from pyrometer.models.ensemble import FOLDS, held_out
from pyrometer.models.rul.fleet import Fleet

SIGNS = ("drifting", "drifting", "spiking", "noisy or flat", "stuck")
_SHORT, _LONG = 5, 20  # rows
_USUAL = 0.995
_LEAST_SCALE = 2.5  # sds; a sign that never moved in training must not turn rounding into an alarm
_MOST_ROWS = 30_000  # of whole units, to learn from


class Readings(NamedTuple):
    """A fleet's sorted rows as read, in sds within their condition, and their distance from any condition."""

    fleet: Fleet
    raw: np.ndarray
    standard: np.ndarray
    stray: np.ndarray

    def of(self, units: np.ndarray) -> "Readings":
        rows = units[self.fleet.unit]
        unit = (units.cumsum() - 1)[self.fleet.unit[rows]]
        fleet = Fleet(np.arange(len(unit)), unit, self.fleet.time[rows], np.searchsorted(unit, unit))
        return Readings(fleet, self.raw[rows], self.standard[rows], self.stray[rows])


@stored("rul.novelty")
@dataclass(frozen=True)
class Novelty:
    """`held_out` holds quantiles of the score on units that it had not learned from."""

    contrast: np.ndarray  # from standardised readings to each one's departure from what the others imply
    noise: np.ndarray  # the variance of that departure from row to row
    lasting: np.ndarray  # and its variance that no averaging removes
    repeat: np.ndarray  # the surprise, in nats, of a reading that equals the last
    scales: np.ndarray
    stray: float
    held_out: np.ndarray

    @classmethod
    def learn(cls, readings: Readings) -> "Novelty":
        fleet = readings.fleet
        kept = max(fleet.units * _MOST_ROWS // len(fleet), 2 * FOLDS)
        readings = readings.of(np.random.default_rng(0).permutation(fleet.units) < kept)
        units = readings.fleet.units
        folds = [held_out(units, number, 0) for number in range(min(FOLDS, units))]
        scores = [cls._fitted(readings.of(~held)).score(readings.of(held))[0] for held in folds]
        return replace(cls._fitted(readings), held_out=np.quantile(np.concatenate(scores), np.linspace(0, 1, 2001)))

    @classmethod
    def _fitted(cls, readings: Readings) -> "Novelty":
        fleet, raw, standard, stray = readings
        precision = np.linalg.inv(standard.T @ standard / len(fleet) + 1e-3 * np.eye(standard.shape[1]))
        contrast = precision / np.sqrt(np.diag(precision))
        departures, follows = standard @ contrast, fleet.follows[1:]
        pairs = max(follows.sum(), 1)
        noise = np.square(np.diff(departures, axis=0)[follows]).sum(0) / (2 * pairs) + 1e-4
        lasting = np.maximum(np.square(departures).mean(0) - noise, 0)
        repeat = -np.log(((raw[1:] == raw[:-1])[follows].sum(0) + 1) / (pairs + 1))
        reach = max(3 * float(np.quantile(stray, _USUAL)), 0.05)
        rough = cls(contrast, noise, lasting, repeat, np.ones(0), reach, np.zeros(0))
        return replace(rough, scales=np.quantile(rough._signs(readings), _USUAL, axis=0).clip(_LEAST_SCALE))

    def score(self, readings: Readings) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's score, with the sign and the sensor that gave it: -1 for an unknown condition."""
        signs = (self._signs(readings) / self.scales).reshape(len(readings.fleet), -1)
        sign, sensor = np.divmod(signs.argmax(1), len(self.noise))
        score, stray = signs.max(1), readings.stray / self.stray
        return np.maximum(score, stray), sign, np.where(stray > np.minimum(score, 1), -1, sensor)

    def limit(self, false_alarms: float) -> float:
        return float(np.quantile(self.held_out, 1 - false_alarms))

    def _signs(self, readings: Readings) -> np.ndarray:
        """(row, sign, sensor), each about the size of a standard normal for a sound sensor."""
        fleet, raw, standard, _ = readings
        departures, rows = standard.clip(-1e3, 1e3) @ self.contrast, np.arange(len(fleet))
        signs = []
        for span in (_SHORT, _LONG):
            start = np.maximum(rows - span + 1, fleet.first)
            count = (rows - start + 1)[:, None]
            mean = fleet.sums(departures, start) / count
            signs.append(np.abs(mean) / np.sqrt(self.lasting + self.noise / count))
        peak = np.abs(departures) / np.sqrt(self.lasting + self.noise)
        for lag in (1, 2, 4, 8, _LONG - 16):  # the greatest of the last `_LONG`, by doubling
            peak = np.maximum(peak, peak[np.maximum(rows - lag, fleet.first)])
        earlier = np.maximum(rows - 1, fleet.first)
        jumps = fleet.sums(np.square(departures - departures[earlier]), start) / (2 * self.noise)
        # A chi-square's cube root is near normal (Wilson and Hilferty 1931). Jumps overlap: 3 count as 2.
        pairs = (rows - np.maximum(start - 1, fleet.first))[:, None]
        spread = 1 / (3 * np.maximum(pairs, 1))
        rough = np.abs(np.cbrt(jumps / np.maximum(pairs, 1)) - 1 + spread) / np.sqrt(spread) * (pairs > 0)
        changed = (raw != raw[earlier]) | ~fleet.follows[:, None]
        run = rows[:, None] - np.maximum.accumulate(np.where(changed, rows[:, None], 0))
        return np.stack([*signs, peak, rough, np.sqrt(2 * run * self.repeat)], 1)
