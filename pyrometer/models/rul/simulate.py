"""Pumps that wear out, under two duties."""

import numpy as np
import pandas as pd


def pumps(seed: int = 0, units: int = 100, running: float = 0.0) -> tuple[pd.DataFrame, pd.Series]:
    """A row for each unit and cycle, and the true remaining life at each.

    Wear grows exponentially, and a pump fails as it nears 1. Six sensors follow it and the load, one is
    noise and one is constant. About the share `running` of the units are last seen before they fail, at a
    time that has nothing to do with their health, and have `failed` false.
    """
    random = np.random.default_rng(seed)
    lives = np.round(40 + 70 * random.weibull(3, units)).astype(int)
    seen = 15 + random.exponential(1, units) * (87 / -np.log1p(-running) if running else np.inf)
    lengths = np.minimum(lives, seen).astype(int)
    unit = np.repeat(np.arange(units), lengths)
    cycle = np.concatenate([np.arange(1, length + 1) for length in lengths])
    left = lives[unit] - cycle
    wear = random.lognormal(0, 0.08, units)[unit] * np.exp(-left / random.uniform(22, 32, units)[unit])
    heavy = random.random(len(unit)) < 0.4
    table = pd.DataFrame({"unit": unit + 1, "cycle": cycle, "load": 60 + 30 * heavy})
    table["load"] += random.normal(0, 0.2, len(unit))
    sensors = {  # a level, the load's effect, wear's effect, and the noise
        "temperature": (70, 15, 6, 0.7),
        "vibration": (2, 1.5, 1.2, 0.15),
        "pressure": (9, 3, -1, 0.15),
        "flow": (120, 50, -10, 2),
        "current": (31, 12, 2.5, 0.5),
        "noise_level": (78, 6, 3, 0.6),
        "humidity": (45, 0, 0, 4),
    }
    for name, (level, load, effect, noise) in sensors.items():
        own = random.normal(0, noise / 4, units)[unit] + random.normal(0, noise, len(unit))
        table[name] = (level + load * heavy + effect * wear + own).round(3)
    table["voltage"] = 400.0
    if running:
        table["failed"] = (lengths == lives)[unit]
    return table, pd.Series(left, name="remaining_life")
