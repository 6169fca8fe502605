"""Everything that `rul` learns from the training table before any weight."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pyrometer.data.records import stored
from pyrometer.models.rul.conditions import Conditions
from pyrometer.models.rul.fleet import Fleet
from pyrometer.models.rul.novelty import Novelty, Readings
from pyrometer.models.rul.sensors import Sensors
from pyrometer.models.rul.windows import Clock, Windows


@stored("rul.encoding")
@dataclass(frozen=True)
class Encoding:
    """`used` marks the sensors that vary within a condition. The model counts life in units of `typical`."""

    sensors: Sensors
    conditions: Conditions
    used: np.ndarray
    clock: Clock
    novelty: Novelty
    typical: float

    @classmethod
    def learn(
        cls, table: pd.DataFrame, fleet: Fleet, sensors: Sensors, life: np.ndarray, window: float | None
    ) -> "Encoding":
        clock, raw = Clock.learn(fleet, window), sensors(table)[fleet.order]
        conditions = Conditions.find(raw, fleet)
        used = np.isfinite(conditions.sd).any(0)
        novelty = Novelty.learn(_readings(raw, fleet, conditions, used))
        return cls(sensors, conditions, used, clock, novelty, float(np.nanmean(life)) + clock.step / 2)

    @property
    def names(self) -> list[str]:
        return [name for name, used in zip(self.sensors.names, self.used, strict=True) if used]

    @property
    def shift(self) -> float:
        """A failure comes, on average, half a step after the row that is counted as the last."""
        return self.clock.step / 2

    @property
    def notes(self) -> tuple[str, ...]:
        """What was left out, and the conditions that were found."""
        unused = {
            name: "it is constant within each operating condition"
            for name in self.sensors.names
            if name not in self.names
        } | dict(self.sensors.unused)
        notes = [
            f"Left out {', '.join(str(name) for name in unused if unused[name] == why)}: {why}."
            for why in dict.fromkeys(unused.values())
        ]
        if settings := [self.sensors.names[index] for index in self.conditions.settings]:
            notes += [f"Found {len(self.conditions.mean)} operating conditions, by {', '.join(settings)}."]
        return tuple(notes)

    def readings(self, table: pd.DataFrame, fleet: Fleet) -> Readings:
        return _readings(self.sensors(table)[fleet.order], fleet, self.conditions, self.used)

    def windows(self, table: pd.DataFrame, fleet: Fleet, shortened: float = 0) -> Windows:
        return self.clock.windows(self.readings(table, fleet).standard, fleet, shortened)


def _readings(raw: np.ndarray, fleet: Fleet, conditions: Conditions, used: np.ndarray) -> Readings:
    standard, stray = conditions.standardise(raw, fleet)
    return Readings(fleet, fleet.filled(raw[:, used]), standard[:, used], stray)
