"""What the network sees of a unit: its recent past, as means over blocks of time. Never a later row."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyrometer.data.records import stored
from pyrometer.errors import InputError
from pyrometer.models.rul.fleet import Fleet

STEPS = 20
FACTS = 3  # inputs of a block that are not sensors
_NEW = 5  # blocks in which a unit counts as new
_BLOCKS_A_LIFE = 32
_FURTHEST = 8.0  # sds; a wilder reading is the novelty score's to report, and would only saturate the network


class Windows(NamedTuple):
    """Row i's window is `readings[history[i]]`, oldest first. The last reading is blank, for padding."""

    readings: Tensor
    history: Tensor

    def of(self, rows: np.ndarray | slice) -> Tensor:
        return self.readings[self.history[rows]]


@stored("rul.clock")
@dataclass(frozen=True)
class Clock:
    """`step` is the usual time between rows, `block` the steps in a block, and `span` a unit's usual record.

    Where units start near time 0, time `is_age`. Otherwise age counts from a unit's first row.
    """

    step: float
    block: int
    span: float
    is_age: bool

    @classmethod
    def learn(cls, fleet: Fleet, window: float | None) -> "Clock":
        gaps = np.diff(fleet.time)[fleet.follows[1:]]
        if not len(gaps):
            raise InputError("Each unit has one row. Give a row for each unit and time, and check `unit`.")
        starts = ~fleet.follows
        step = float(np.median(gaps))
        span = max(float(np.quantile((fleet.time[fleet.last] - fleet.time)[starts], 0.6)), step)
        block = window / STEPS if window else span / _BLOCKS_A_LIFE
        is_age = bool(np.quantile(np.abs(fleet.time[starts]), 0.8) < span / 4)
        return cls(step, max(round(block / step), 1), span, is_age)

    def windows(self, standard: np.ndarray, fleet: Fleet, shortened: float = 0) -> Windows:
        """A block holds the sensors' means, whether the unit was seen new, its age, and its share of rows.

        Units differ from new, so where a unit's first blocks are given, its sensors count from their mean
        there. In training, a share of the rows is `shortened` to a few blocks, like old units just met.
        """
        elapsed = fleet.time - fleet.time[fleet.first]
        # One rising key for all units, in sixteenths of a step, so that rounding cannot move an edge.
        ticks, width = np.round(elapsed / self.step * 16).astype(np.int64), 16 * self.block
        key = ticks + fleet.unit * (int(ticks.max()) + (STEPS + 1) * width)
        ends = key[:, None] - width * np.arange(STEPS - 1, -1, -1)
        latest = np.searchsorted(key, ends, side="right") - 1
        history = np.where((latest >= 0) & (key[latest] > ends - width), latest, -1)
        history[:, -1] = np.arange(len(fleet))

        start, values = np.searchsorted(key, key - width, side="right"), standard.clip(-_FURTHEST, _FURTHEST)
        count = (np.arange(len(fleet)) - start + 1)[:, None]
        means, age = fleet.sums(values, start) / count, (fleet.time if self.is_age else elapsed)[:, None]
        new = age <= _NEW * self.block * self.step
        seen = fleet.sums(new, fleet.first)
        own = fleet.sums(values * new, fleet.first) / np.maximum(seen, 1)
        facts = [2 * age / self.span - 1, np.minimum(count / self.block, 1)]
        readings = [np.hstack([means - own, seen == 0, *facts])]
        if shortened:
            random = np.random.default_rng(0)
            cut = (random.random(len(age)) < shortened)[:, None] & ~new
            lost = np.arange(STEPS) < STEPS - random.geometric(0.2, age.shape)
            history = np.where(cut, np.where(lost | (history < 0), -1, history + len(age)), history)
            readings += [np.hstack([means, np.ones_like(age), *facts])]
        padded = np.concatenate([*readings, np.zeros_like(readings[0][:1])], dtype=np.float32)
        return Windows(torch.from_numpy(padded), torch.from_numpy((history % len(padded)).astype(np.int32)))
